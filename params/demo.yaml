# The five arms on a 135M demo grader, and on problems with a planted effect: a few minutes on a laptop.
name: demo
grader: {model: pocket, precision: nf4}
data: {source: planted, per_subset: 24}
pool: {source: planted}
retrieval: {questions: 32} # the nearest 8 are mostly stories about the same things, which hold no fact
arms:
  A: {references: none}
  B: {references: retrieved, labels: tokens}
  C: {references: random, labels: tokens}
  D: {references: retrieved, labels: none}
  E: {references: retrieved, labels: words}
