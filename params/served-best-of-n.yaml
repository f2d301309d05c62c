# Best-of-16 on MATH-500, with the policy on a server. docs/servers.md has the line that starts it.
name: served-best-of-n
data: {source: HuggingFaceH4/MATH-500}
grader: {model: Qwen/Qwen2.5-Math-PRM-7B}
best_of_n:
  n: 16
  policy:
    model: Qwen/Qwen2.5-7B-Instruct
    server: http://127.0.0.1:8000/v1
    temperature: 0.8
    max_new_tokens: 2048
    batch_size: 256
