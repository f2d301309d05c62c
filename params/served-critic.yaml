# A 72B critic on a server against a 7B PRM, on ProcessBench. docs/servers.md has the line that starts it.
name: served-critic
data: {source: Qwen/ProcessBench, per_subset: 50}
grader: {model: Qwen/Qwen2.5-72B-Instruct, contract: critic, server: "http://127.0.0.1:8000/v1"}
arms:
  prm: {grader: {model: Qwen/Qwen2.5-Math-PRM-7B, contract: qwen-prm, precision: bf16, server: null}}
  greedy: {}
  vote: {grader: {votes: 8}}
contrasts: [[prm, greedy], [greedy, vote]]
