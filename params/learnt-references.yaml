# Does relevance help only a grader that was trained with references? `pocket` is `pocket-plain`, so trained.
name: learnt-references
data: {source: planted, per_subset: 24}
pool: {source: planted}
retrieval: {questions: 32}
arms:
  plain-random: {grader: {model: pocket-plain}, references: random}
  plain-retrieved: {grader: {model: pocket-plain}, references: retrieved}
  learnt-random: {grader: {model: pocket}, references: random}
  learnt-retrieved: {grader: {model: pocket}, references: retrieved}
contrasts: [[plain-random, plain-retrieved], [learnt-random, learnt-retrieved]]
