# The second pocket policy, and the first one's start. It learns verdicts, steps under hints, reflections and Python.
name: train-pocket-policy-2
data: {source: generated}
training:
  model: pocket-plain # which has learnt some arithmetic
  loss: text
  data: {source: pocket-lessons, size: 2600}
  learning_rate: 1e-3
  batch_size: 10
  held_out: 60
  evaluations: 2
