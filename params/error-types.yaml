# Are errors typed correctly? PathFinder-600K's test split has gold types; the pool is its train split.
# That split is not held out from PathFinder's training, and the report says so.
name: error-types
grader: {model: declare-lab/PathFinder-PRM-7B, contract: pathfinder, precision: nf4}
data: {source: declare-lab/PathFinder-600K, split: test, per_subset: 2000}
pool: {source: declare-lab/PathFinder-600K, split: train}
all_steps: true
arms:
  A: {references: none}
  B: {references: retrieved, labels: tokens}
  C: {references: random, labels: tokens}
  D: {references: retrieved, labels: none}
  E: {references: retrieved, labels: words}
