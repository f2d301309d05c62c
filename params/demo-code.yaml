# Steps in Python, run in a sandbox, on 135M demo models and generated problems.
name: demo-code
data: {source: generated, per_subset: 4}
grader: {model: pocket-plain}
search:
  code: true
  methods: [majority, alphamath, rstar_math]
  budgets: [1400]
  policies:
    - {model: pocket-policy, temperature: 0.8, max_new_tokens: 40, batch_size: 128}
