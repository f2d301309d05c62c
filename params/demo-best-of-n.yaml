# Process against outcome rewards, with 135M demo models on generated problems.
name: demo-best-of-n
data: {source: generated, per_subset: 12}
graders:
  fair: {model: pocket-prm} # trained just as the ORM was
  drilled: {model: pocket-plain} # trained far longer, on planted errors
best_of_n:
  n: 16
  policy: {model: pocket-policy, temperature: 0.8, max_new_tokens: 160, batch_size: 128}
  orm: {model: pocket-orm}
