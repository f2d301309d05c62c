# Does the result depend on how close a reference's question may come to the problem?
# For the 7B, set grader.model; docs/studies.md has the command.
name: guard
grader: {model: pocket, precision: nf4}
data: {source: planted, per_subset: 24}
pool: {source: planted}
retrieval: {questions: 32}
arms:
  A: {references: none}
  B: {references: retrieved, labels: tokens}
  guard-0.85: {references: retrieved, labels: tokens, guard: 0.85}
  guard-0.99: {references: retrieved, labels: tokens, guard: 0.99}
