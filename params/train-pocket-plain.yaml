# A grader that has never seen a reference. docs/pocket.md says how the shipped weights differ from this recipe's.
name: train-pocket-plain
data: {source: generated}
training:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  contract: pathfinder
  data: {source: generated, size: 10000}
  learning_rate: 1e-3
  batch_size: 8
