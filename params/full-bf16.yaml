# All 3,400 ProcessBench solutions, with the authors' own spelling.
name: full-bf16
grader: {model: declare-lab/PathFinder-PRM-7B, contract: pathfinder, precision: bf16}
data: {source: Qwen/ProcessBench}
pool: {source: declare-lab/PathFinder-600K}
arms:
  A: {references: none}
  B: {references: retrieved, labels: tokens}
  C: {references: random, labels: tokens}
  D: {references: retrieved, labels: none}
  E: {references: retrieved, labels: words}
