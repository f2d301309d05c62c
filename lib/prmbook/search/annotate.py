"""Generate step labels by search. No other module of this package uses a gold answer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched, product

from prmbook.contracts.search_prompts import ACTIONS, ACTIONS_ON_IMAGES, RETHINK
from prmbook.search import parts
from prmbook.search.context import Annotation, SearchContext, StepDraw, get_step_texts
from prmbook.search.core import Node, NodeValues, Search
from prmbook.search.methods import alphamath, ar_mcts, astar, rstar_math


async def estimate_monte_carlo_values(annotation: Annotation, completions: int = 4, iterations: int = 3) -> Node:
    """Return an AR-MCTS tree: a step's value is the fraction of its `completions` that reach the gold answer."""

    async def expand(context: SearchContext, node: Node) -> list[Node]:
        sample_indices = range(node.sample_count, node.sample_count + parts.WIDTH)
        return node.add_children(await ar_mcts.sample_with_insights(context, node.path, sample_indices))

    async def evaluate(context: SearchContext, nodes: list[Node]) -> NodeValues:
        paths = await context.complete([StepDraw(node.path, k) for node in nodes for k in range(completions)])
        outcomes_by_node = batched(await annotation.check_answers(paths), completions, strict=True)
        return [(node, sum(outcomes) / completions) for node, outcomes in zip(nodes, outcomes_by_node, strict=True)]

    search = Search(parts.descend(parts.uct(2**0.5)), expand, evaluate, parts.backup_mean, parts.choose_by_value)
    return await search.grow(annotation.context, Node(), iterations)


async def _compute_terminal_rewards(annotation: Annotation, leaves: list[Node]) -> NodeValues:
    outcomes = await annotation.check_answers([leaf.path for leaf in leaves]) if leaves else []
    return [(leaf, 2.0 * is_correct - 1) for leaf, is_correct in zip(leaves, outcomes, strict=True)]


async def estimate_rstar_values(annotation: Annotation, ppm_guided: bool = False, rollouts: int = 8) -> Node:
    """Return an rStar-Math tree: each rollout backs up +1 or -1. A step starts at 0, or at its PPM score."""
    search = rstar_math.build_search(lambda _, leaves: _compute_terminal_rewards(annotation, leaves), ppm_guided)
    return await search.grow(annotation.context, Node(), rollouts)


async def estimate_alphamath_values(annotation: Annotation, simulations: int = 10) -> Node:
    """Return an AlphaMath tree, by its terminal indicator: the value head at inner nodes, and +1 or -1 at leaves."""

    async def evaluate(context: SearchContext, nodes: list[Node]) -> NodeValues:
        rewards = await _compute_terminal_rewards(annotation, [node for node in nodes if node.finished])
        return [*await alphamath.search.evaluate(context, [node for node in nodes if not node.finished]), *rewards]

    return await replace(alphamath.search, evaluate=evaluate).grow(annotation.context, Node(), simulations)


def find_solved_leaves(root: Node) -> list[Node]:
    """Return the leaves with a correct answer, in a tree of terminal rewards."""
    return [leaf for leaf in root.list_finished_leaves() if leaf.visits and leaf.value > 0]


def compute_quality_values(
    node: Node, solved: list[Node], value: float = 0, default_distance: int = 1
) -> Iterator[tuple[Node, float]]:
    """Yield each descendant's ReST-MCTS* quality: `value` ± (1 - `value`) / the steps left to a `solved` leaf."""
    for child in node.children:
        via_child = [leaf for leaf in solved if leaf is child or child in leaf.iter_ancestors()]
        leaves = via_child or [leaf for leaf in solved if node in leaf.iter_ancestors()]
        distance = min((len(leaf.path) - len(node.path) for leaf in leaves), default=default_distance)
        quality = max(0, value + (1 if via_child else -1) * (1 - value) / distance)
        yield child, quality
        yield from compute_quality_values(child, solved, quality, distance)


def compute_td_returns(values: Sequence[float], reward: float, td_lambda: float = 0.95) -> list[float]:
    """Return TS-LLM's TD(lambda) target for each step of a finished path, from its step `values` and final `reward`."""
    returns = [reward]
    for next_value in reversed(values[1:]):
        bootstrap = next_value if len(returns) > 1 else reward  # the last step's value is its outcome
        returns.insert(0, (1 - td_lambda) * bootstrap + td_lambda * returns[0])
    return returns


def build_preference_pairs(root: Node, solved: list[Node]) -> Iterator[tuple[Node, Node]]:
    """Yield rStar-Math's pairs: under each node, the two best steps that reach `solved` and the two worst that fail."""
    for parent in (root, *root.iter_descendants()):
        positives, negatives = list[Node](), list[Node]()
        for node in sorted(parent.children, key=lambda node: -node.value):
            leaves = [leaf for leaf in (node, *node.list_finished_leaves()) if leaf.finished and leaf.visits]
            if len(positives) < 2 and any(leaf in solved for leaf in leaves):
                positives.append(node)
            elif any(leaf not in solved for leaf in leaves):
                negatives.append(node)
        for better, worse in product(positives, negatives[-2:]):
            if better.value > worse.value:
                yield better, worse


def build_reflective_path(leaf: Node) -> tuple[str, ...] | None:
    """Return Mulberry's reflective path to `leaf`: the first failed sibling and RETHINK precede the correct step."""
    for index, node in enumerate(leaf.get_lineage()):
        assert node.parent
        worst = min(node.parent.children, key=lambda sibling: sibling.value)
        if worst.value < 0 and worst is not node:
            steps = get_step_texts(leaf.path)
            return (*steps[:index], f"{worst.path[-1].text} {RETHINK}", *steps[index:])
    return None


def score_card(reward: float, action_count: int, k: float = 0.95) -> float:
    return k * reward - (1 - k) * action_count


async def build_thought_card(context: SearchContext, rollouts: int = 4, completions: int = 4) -> tuple[int, list[str]]:
    """Return AStar's (complexity, actions), by a search whose only reward is self-consistency, not the gold answer."""
    actions: dict[Node, list[str]] = {}
    convergence_flags = []
    hints = ACTIONS_ON_IMAGES if context.has_images else ACTIONS

    async def expand(context: SearchContext, node: Node) -> list[Node]:
        paths = await context.sample([StepDraw(node.path, node.sample_count, hint=hint) for hint in hints.values()])
        new_children = []
        for name, path in zip(hints, paths, strict=True):
            for child in node.add_children([path]):
                actions[child] = [*actions.get(node, ()), name]
                new_children.append(child)
        return new_children

    async def evaluate(context: SearchContext, nodes: list[Node]) -> NodeValues:
        values = []
        for node in nodes:
            paths = await context.complete([StepDraw(node.path, k) for k in range(completions)])
            groups = await context.group_answers(paths)
            values.append((node, parts.compute_self_consistency(groups)))
            convergence_flags.append(astar.has_converged(groups))
        return values

    select, backup = parts.descend(parts.uct(2)), parts.backup_blended
    search = Search(select, expand, evaluate, backup, parts.choose_by_value, stop=lambda _: any(convergence_flags))
    await search.grow(context, Node(), rollouts)
    best = max(actions, key=lambda node: score_card(node.value, len(actions[node])))  # by Q, after the backups
    return astar.estimate_complexity(context.problem), actions[best]
