"""Mulberry (arXiv:2412.18319): policies expand and judge together, and truncate a path at its first error."""

from collections.abc import Sequence
from itertools import takewhile
from statistics import fmean

from prmbook.contracts.search_prompts import RETHINK
from prmbook.search.context import SearchContext, StepDraw, StepPath, list_prefixes
from prmbook.search.core import Node, NodeValues, Search
from prmbook.search.parts import top_endings, uct

compute_ucb = uct(0.5, offset=1)


def truncate_at_first_error(ratings: Sequence[float], threshold: float = 0) -> list[float]:
    return list(takewhile(lambda rating: rating >= threshold, ratings))


def build_negative_sibling_hint(node: Node) -> str:
    """Return the hint for a new step from `node`: its worst child and RETHINK, if that child has a low score."""
    worst = min(node.children, key=compute_ucb, default=None)
    return f"{worst.path[-1].text} {RETHINK}" if worst and worst.has_low_score else ""


async def _rate_paths(context: SearchContext, paths: Sequence[StepPath]) -> list[float]:
    """Return each path's mean judge score over all policies, mapped to [-1, 1]."""
    scores_by_policy = [await context.score("judge", paths, model_index=k) for k in range(context.policy_count)]
    return [2 * fmean(scores) - 1 for scores in zip(*scores_by_policy, strict=True)]


async def expand_collectively(context: SearchContext, node: Node) -> list[Node]:
    """Complete `node` with each policy and judge with all. Return the new nodes before each path's first error."""
    policy_indices, hint, accepted = range(context.policy_count), build_negative_sibling_hint(node), []
    paths = await context.sample([StepDraw(node.path, node.sample_count + k, k, hint) for k in policy_indices])
    context.fired["a negative sibling"] += bool(hint)
    paths = await context.complete([StepDraw(path, node.sample_count + k, k) for k, path in enumerate(paths)])
    rated_paths = [(path, await _rate_paths(context, list_prefixes(path)[len(node.path) :])) for path in paths]
    for path, ratings in rated_paths:
        valid_length, step = len(truncate_at_first_error(ratings)), node
        context.fired["a cut at an error"] += valid_length < len(ratings)
        for index, rating in enumerate(ratings):  # a pruned step stays in the tree, but is never backed up or expanded
            prefix_score = 1.0 if step.score is None else step.score
            step = step.get_or_add_child(path[: len(step.path) + 1])
            if step.score is None:
                step.score, step.value = min(prefix_score, (rating + 1) / 2), rating
                accepted += [step] if index < valid_length else []
    return accepted


async def _get_ratings(context: SearchContext, nodes: list[Node]) -> NodeValues:
    return [(node, node.value) for node in nodes]


def update_parent_value(node: Node, rating: float) -> None:
    """Set the parent's V to (N V + the sum of its accepted children's ratings) / (N + their count). Go no higher."""
    node.visits += 1
    if parent := node.parent:
        parent.visits += 1
        parent.value += (rating - parent.value) / parent.visits


def _list_candidates(root: Node) -> list[Node]:
    return [node for node in (root, *root.iter_descendants()) if node.can_widen and not node.has_low_score]


search = Search(
    # A node loses priority with each expansion.
    select=lambda root: max(_list_candidates(root), key=lambda node: compute_ucb(node) - 0.1 * node.sample_count),
    expand=expand_collectively,
    evaluate=_get_ratings,
    backup=update_parent_value,
    choose=top_endings(),
    stop=lambda root: not _list_candidates(root),
)
