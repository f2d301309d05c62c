# The published study in small: a grader that never saw a reference in training, and nothing planted.
name: demo-plain
grader: {model: pocket-plain, precision: nf4}
data: {source: generated, per_subset: 20}
pool: {source: generated}
arms:
  A: {references: none}
  B: {references: retrieved, labels: tokens}
  C: {references: random, labels: tokens}
  D: {references: retrieved, labels: none}
  E: {references: retrieved, labels: words}
