# The searches on MATH-500 with 7B models. Make the heads first: docs/search.md has the command.
name: math500-search
data: {source: HuggingFaceH4/MATH-500}
grader: {model: declare-lab/PathFinder-PRM-7B}
pool: {source: declare-lab/PathFinder-600K}
search:
  budgets: [4000, 8000, 16000]
  max_depth: 20
  policies:
    - {model: Qwen/Qwen2.5-7B-Instruct, temperature: 0.8, max_new_tokens: 256, batch_size: 32}
    - {model: Qwen/Qwen2.5-Math-7B-Instruct, temperature: 0.8, max_new_tokens: 256, batch_size: 32}
  orm: {model: RLHFlow/Llama3.1-8B-ORM-Mistral-Data}
  values: ../outputs/math500-search/values
