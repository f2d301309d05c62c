"""ReST-MCTS* (arXiv:2406.03816): a learned quality of each path, refined by a short greedy rollout."""

from math import sqrt

from prmbook.search.context import SearchContext, StepDraw, is_finished
from prmbook.search.core import Node, NodeValues, Search
from prmbook.search.parts import WIDTH, backup_visit_weighted, descend, next_steps, top_endings, uct


async def roll_out(context: SearchContext, nodes: list[Node], depth: int = 2, alpha: float = 0.5) -> NodeValues:
    for node, quality in zip(nodes, await context.score("quality", [node.path for node in nodes]), strict=True):
        node.value = quality
        # Quality grows along a correct path, so a low value indicates an error only at a finished node.
        node.score = quality if node.finished else None
    best = max(nodes, key=lambda node: node.value)
    path, qualities = best.path, list[float]()
    while len(qualities) < depth and not is_finished(path):
        (path,) = await context.sample([StepDraw(path)])
        qualities += await context.score("quality", [path])
    context.fired["a greedy rollout"] += bool(qualities)
    return [(best, (1 - alpha) * best.value + alpha * max(qualities, default=best.value))]


search = Search(
    select=descend(uct(0.4 * sqrt(2), unvisited=0.8)),
    expand=next_steps(WIDTH),
    evaluate=roll_out,
    backup=backup_visit_weighted,
    choose=top_endings(),
    stop=lambda root: any(node.value >= 0.9 for node in root.list_finished_leaves()),
)
