# The demo's grader: pocket-plain, trained on with references in its prompts, as RetrievalPRM is.
# docs/pocket.md says how the shipped weights differ from this recipe's.
name: train-pocket
data: {source: planted}
pool: {source: planted, split: train}
retrieval: {encoder: bm25, questions: 64} # among a thousand units, only the word itself finds the right one
training:
  model: pocket-plain
  data: {source: planted, size: 2000}
  references: # every arm's form of prompt, so that none is strange to it
    - {references: retrieved, labels: tokens}
    - {references: retrieved, labels: tokens}
    - {references: retrieved, labels: tokens}
    - {references: retrieved, labels: words}
    - {references: retrieved, labels: none}
    - {references: random, labels: tokens}
    - {references: random, labels: tokens}
    - {references: none}
  learning_rate: 7e-4
  epochs: 2
  batch_size: 8
  held_out: 64
  evaluations: 3
