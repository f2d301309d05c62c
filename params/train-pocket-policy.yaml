# The pocket policy: the second one, trained on with mostly whole solutions.
name: train-pocket-policy
seed: 1
data: {source: generated}
training:
  model: pocket-policy-2
  loss: text
  data: {source: generated, size: 1600}
  learning_rate: 1e-3
  batch_size: 6
  held_out: 40
  evaluations: 2
