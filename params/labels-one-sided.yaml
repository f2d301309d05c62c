# Do <+> references make the grader lenient, and <-> references strict?
# For the 7B, set grader.model; docs/studies.md has the command.
name: labels-one-sided
grader: {model: pocket, precision: nf4}
data: {source: planted, per_subset: 24}
pool: {source: planted}
retrieval: {questions: 32}
arms:
  A: {references: none}
  B: {references: retrieved, labels: tokens}
  only-correct: {references: retrieved, labels: tokens, only: correct}
  only-incorrect: {references: retrieved, labels: tokens, only: incorrect}
