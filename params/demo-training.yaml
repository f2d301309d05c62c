# A minute's training: the 135M demo grader gets a new head, which starts at chance, on generated problems.
name: demo-training
data: {source: generated, per_subset: 20}
training:
  model: pocket-plain
  contract: trl
  data: {source: generated, size: 480}
  learning_rate: 5e-4
  batch_size: 8
  held_out: 48
  evaluations: 4
