"""AlphaMath (arXiv:2405.03553): PUCT over a value head on the policy's base model.

Its terminal indicator needs the gold answer: see `annotate.estimate_alphamath_values`.
"""

from prmbook.search.core import Search
from prmbook.search.parts import WIDTH, backup_mean, descend, next_steps, puct, scored_by, top_endings

search = Search(descend(puct(1.25)), next_steps(WIDTH), scored_by("value", signed=True), backup_mean, top_endings())
