# Sixteen searches on 135M demo models and generated problems.
name: demo-search
data: {source: generated, per_subset: 48, subsets: [familiar, reworded]} # of 2 or 3 steps
grader: {model: pocket-plain}
pool: {source: generated}
search:
  budgets: [600, 1200]
  policies: # the first writes for every method; LE-MCTS and Mulberry use them all
    - {model: pocket-policy, temperature: 0.8, max_new_tokens: 40, batch_size: 128}
    - {model: pocket-policy-2, temperature: 0.5, max_new_tokens: 40, batch_size: 128}
  orm: {model: pocket-orm}
