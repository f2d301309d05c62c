# Do four references do more than two?
# For the 7B, set grader.model; docs/studies.md has the command.
name: four-references
grader: {model: pocket, precision: nf4}
data: {source: planted, per_subset: 24}
pool: {source: planted}
retrieval: {questions: 32}
arms:
  A: {references: none}
  B: {references: retrieved, labels: tokens}
  four: {references: retrieved, labels: tokens, count: 4}
