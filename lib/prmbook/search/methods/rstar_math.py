"""rStar-Math (arXiv:2501.04519): terminal rollouts, guided by a preference model."""

from prmbook.search.context import SearchContext
from prmbook.search.core import Evaluate, Node, NodeValues, Search
from prmbook.search.parts import WIDTH, backup_mean, descend, next_steps, scored_by, top_endings, uct

expand = next_steps(WIDTH, must_run=True)


def build_search(reward: Evaluate, ppm_guided: bool = True) -> Search:
    """Return a search that expands down to a finished node for `reward`. A step's PPM score counts as a visit."""

    async def roll_out(context: SearchContext, nodes: list[Node]) -> NodeValues:
        while nodes:
            unvisited = [node for node in nodes if ppm_guided and not node.visits]
            for node, value in await scored_by("ppm", signed=True)(context, unvisited):
                node.value, node.visits = value, 1
            if (best := max(nodes, key=uct(2))).finished:
                *_, root = best.iter_ancestors()
                context.fired["a further rollout"] += any(leaf.is_closed for leaf in root.list_finished_leaves())
                return await reward(context, [best])
            nodes = await expand(context, best)
        return []  # every sampled step failed to run

    return Search(descend(uct(2)), expand, roll_out, backup_mean, top_endings(4))


search = build_search(scored_by("ppm", signed=True))
