"""LE-MCTS (arXiv:2412.15797): a pool of policies, the PRM for values, and an optimistic backup."""

from prmbook.search.context import SearchContext, StepDraw, get_step_texts
from prmbook.search.core import Node, Search
from prmbook.search.parts import descend, optimistic, scored_by, top_endings, uct


async def expand_with_random_policy(context: SearchContext, node: Node) -> list[Node]:
    policy_index = context.make_rng(get_step_texts(node.path), node.sample_count).randrange(context.policy_count)
    paths = await context.sample([StepDraw(node.path, node.sample_count, policy_index)])
    context.fired["another policy's step"] += policy_index > 0
    return node.add_children(paths)


def is_fully_expanded(node: Node, epsilon: float = 0.1) -> bool:
    """Return whether `node` cannot widen or has a child within `epsilon` of its value. The unscored root counts 0.5."""
    return not node.can_widen or max(child.value for child in node.open_children) > max(node.value, 0.5) - epsilon


search = Search(
    descend(uct(0.5), is_fully_expanded), expand_with_random_policy, scored_by("prm"), optimistic, top_endings()
)
