# The pocket PRM. It differs from the pocket ORM in its labels alone: the samples, start and updates are the same.
name: train-pocket-prm
data: {source: generated}
training:
  model: pocket-policy
  contract: rlhflow-prm
  loss: steps
  data: {source: pocket-samples, size: 800}
  learning_rate: 5e-4
  updates: 100
  held_out: 160
  evaluations: 2
