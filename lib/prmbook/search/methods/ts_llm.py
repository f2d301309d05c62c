"""TS-LLM (arXiv:2309.17179): a value head at inner nodes, and the ORM at leaves."""

from collections.abc import Sequence

from prmbook.search.context import SearchContext, StepPath
from prmbook.search.core import Node, Search
from prmbook.search.parts import WIDTH, backup_mean, descend, next_steps, puct, scored_by, top_endings

simulation = Search(
    select=descend(puct(3, base=19652)),
    expand=next_steps(WIDTH, normalised=True),
    evaluate=scored_by("td_value", at_the_end="orm"),
    backup=backup_mean,
    choose=top_endings(4),
)


def compute_visit_probabilities(visits: Sequence[int], temperature: float = 1) -> list[float]:
    powers = [count ** (1 / temperature) for count in visits]
    return [power / sum(powers) for power in powers]


async def search(context: SearchContext, simulations: int = 3) -> StepPath:
    """Run MCTS-alpha: simulate, commit to a child by its visits, and repeat. Answer by an ORM-weighted vote."""
    context.trees.append(root := Node())
    node, rng = root, context.make_rng("commit")
    while context.has_budget and not root.is_exhausted:
        await simulation.grow(context, node, simulations)
        if children := [child for child in node.open_children if child.visits]:
            context.fired["a commitment by visits"] += len(children) > 1
            (node,) = rng.choices(children, compute_visit_probabilities([child.visits for child in children]))
        else:
            node = root
    return await context.finish(await simulation.choose(context, root))
