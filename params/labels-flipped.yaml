# Does the grader copy its references' verdicts? Then flipping them should move its own.
# For the 7B, set grader.model; docs/studies.md has the command.
name: labels-flipped
grader: {model: pocket, precision: nf4}
data: {source: planted, per_subset: 24}
pool: {source: planted}
retrieval: {questions: 32}
arms:
  A: {references: none}
  B: {references: retrieved, labels: tokens}
  flipped: {references: retrieved, labels: flipped}
