# Best-of-16 on GSM8K with 7B models. Arm B asks whether retrieval helps selection.
name: gsm8k-best-of-n
data: {source: openai/gsm8k, split: main/test}
grader: {model: declare-lab/PathFinder-PRM-7B}
pool: {source: declare-lab/PathFinder-600K}
arms:
  A: {references: none}
  B: {references: retrieved, labels: tokens}
best_of_n:
  n: 16
  policy: {model: Qwen/Qwen2.5-7B-Instruct, temperature: 0.8, max_new_tokens: 2048, batch_size: 16}
  orm: {model: RLHFlow/Llama3.1-8B-ORM-Mistral-Data}
