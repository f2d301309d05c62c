# Does retrieving by step add anything to retrieving by question?
# For the 7B, set grader.model; docs/studies.md has the command.
name: question-level
grader: {model: pocket, precision: nf4}
data: {source: planted, per_subset: 24}
pool: {source: planted}
retrieval: {questions: 32}
arms:
  A: {references: none}
  B: {references: retrieved, labels: tokens}
  by-question: {references: retrieved, labels: tokens, level: question}
