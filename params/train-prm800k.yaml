# A PRM from human step labels. docs/training.md says how to test it.
name: train-prm800k
data: {source: Qwen/ProcessBench} # kept out of training
training:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  contract: trl
  data: {source: trl-lib/prm800k, size: 1000}
  learning_rate: 5e-4
  batch_size: 16
  held_out: 100
  evaluations: 2
