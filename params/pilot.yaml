# The published pilot's design: the model card's spelling, and 50 solutions a subset.
name: pilot
grader: {model: declare-lab/PathFinder-PRM-7B, contract: pathfinder-card, precision: nf4}
data: {source: Qwen/ProcessBench, per_subset: 50}
pool: {source: declare-lab/PathFinder-600K}
arms:
  A: {references: none}
  B: {references: retrieved, labels: tokens}
  C: {references: random, labels: tokens}
  D: {references: retrieved, labels: none}
  E: {references: retrieved, labels: words}
