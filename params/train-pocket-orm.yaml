# The pocket ORM. It differs from the pocket PRM in its labels alone: the samples, start and updates are the same.
name: train-pocket-orm
data: {source: generated}
training:
  model: pocket-policy
  contract: rlhflow-orm
  loss: outcomes
  data: {source: pocket-samples, size: 800}
  learning_rate: 5e-4
  updates: 100
  held_out: 160
  evaluations: 2
