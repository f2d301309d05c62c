# The searches that chapter 18 runs after each round of self-training, on 135M demo models.
name: demo-self-training
data: {source: generated, per_subset: 12, subsets: [familiar]}
grader: {model: pocket-prm} # near chance, so every scorer has all to learn
pool: {source: generated}
search:
  methods: [alphamath, ts_llm, rest_mcts, ar_mcts]
  budgets: [600]
  policies:
    - {model: pocket-policy, temperature: 0.8, max_new_tokens: 40, batch_size: 128}
  orm: {model: pocket-orm}
