# Five graders on ProcessBench, each treated as for its published figure. A hub id picks its own contract.
name: leaderboard
grader: {precision: bf16}
data: {source: Qwen/ProcessBench}
arms:
  PathFinder: {grader: {model: declare-lab/PathFinder-PRM-7B}, rule: typing}
  Qwen: {grader: {model: Qwen/Qwen2.5-Math-PRM-7B}}
  Math-Shepherd: {grader: {model: peiyi9979/math-shepherd-mistral-7b-prm}}
  RLHFlow: {grader: {model: RLHFlow/Llama3.1-8B-PRM-Deepseek-Data}}
  Skywork: {grader: {model: Skywork/Skywork-o1-Open-PRM-Qwen-2.5-1.5B}, threshold: {tune_on: gsm8k}}
