# Searches on generated bar charts, with a 256M vision model as policy and judge.
name: demo-images
data: {source: charts, per_subset: 12}
pool: {source: charts}
search:
  methods: [majority, mulberry, astar, ar_mcts]
  budgets: [400]
  max_depth: 3
  values: charts
  policies: # at its own size, 2048, an image would be 17 tiles
    - {model: HuggingFaceTB/SmolVLM-256M-Instruct, precision: bf16, image_size: 512, max_new_tokens: 40, system: ""}
  orm: {model: pocket-orm} # reads AStar's translation
