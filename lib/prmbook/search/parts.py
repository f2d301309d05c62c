"""Interchangeable functions for the fields of `Search`."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import exp, inf, isnan, log, sqrt

import numpy as np

from prmbook.errors import PrmbookError
from prmbook.search.context import ScoreSource, SearchContext, StepDraw, StepPath
from prmbook.search.core import Choose, Evaluate, Expand, Node, NodeValues, Select
from prmbook.search.selectors import select_by_score, select_by_vote

WIDTH = 3  # steps per expansion; the same for all methods, so that they share samples
Priority = Callable[[Node], float]

# Selection


def _get_parent_visits(node: Node) -> int:
    return max(node.parent.visits if node.parent else 1, 1)


def uct(c: float, unvisited: float = inf, offset: int = 0) -> Priority:
    def compute_priority(node: Node) -> float:
        visits = node.visits + offset
        return node.value + (c * sqrt(log(_get_parent_visits(node)) / visits) if visits else unvisited)

    return compute_priority


def puct(c: float, base: float = inf) -> Priority:
    """Return the PUCT priority. With a finite `base`, `c` grows with the parent's visits, as in AlphaZero."""

    def compute_priority(node: Node) -> float:
        if isnan(node.prior):
            raise PrmbookError("PUCT needs the policy's log-probabilities, and its server returns none.")
        visits = _get_parent_visits(node)
        return node.value + (c + log(1 + (visits + 1) / base)) * node.prior * sqrt(visits) / (1 + node.visits)

    return compute_priority


def has_promising_child(node: Node) -> bool:
    """Return False if `node` can be expanded and all its open children have low scores."""
    return not node.can_widen or any(not child.has_low_score for child in node.open_children)


def descend(priority: Priority, is_full: Callable[[Node], bool] = has_promising_child) -> Select:
    """Return a selection that follows the open child of highest `priority` while `is_full(node)` holds."""

    def select(node: Node) -> Node:
        while (children := node.open_children) and is_full(node):
            node = max(children, key=priority)
        return node

    return select


# Expansion


def next_steps(n: int, hint: Callable[[], str] = str, normalised: bool = False, must_run: bool = False) -> Expand:
    """Return an expansion that samples `n` steps. With `must_run`, it drops code steps that fail."""

    async def expand(context: SearchContext, node: Node) -> list[Node]:
        paths = await context.sample([StepDraw(node.path, node.sample_count + k, hint=hint()) for k in range(n)])
        valid_paths = [path for path in paths if not (must_run and path[-1].failure)]
        node.sample_count += n - len(valid_paths)
        context.fired["code: dropped"] += n - len(valid_paths)
        new_children = node.add_children(valid_paths)
        priors = [exp(child.path[-1].log_probability) for child in node.children]
        for child, prior in zip(node.children, priors, strict=True):
            child.prior = prior / sum(priors) if normalised else prior
        return new_children

    return expand


# Evaluation


async def score_nodes(context: SearchContext, source: ScoreSource, nodes: Sequence[Node]) -> list[float]:
    """Set and return each node's score, from its whole path, so that a good step cannot hide an earlier error."""
    scores = await context.score_paths(source, [node.path for node in nodes])
    for node, score in zip(nodes, scores, strict=True):
        node.score = score
    return scores


def scored_by(source: ScoreSource, signed: bool = False, at_the_end: ScoreSource | None = None) -> Evaluate:
    """Return an evaluation without rollouts. `signed` maps scores to [-1, 1], which some methods' constants assume."""

    async def evaluate(context: SearchContext, nodes: list[Node]) -> NodeValues:
        inner = [node for node in nodes if not (at_the_end and node.finished)]
        leaves = [node for node in nodes if node not in inner]
        scores = await score_nodes(context, source, inner) + await score_nodes(context, at_the_end or source, leaves)
        return [(node, 2 * score - 1 if signed else score) for node, score in zip(inner + leaves, scores, strict=True)]

    return evaluate


def compute_self_consistency(groups: Sequence[int]) -> float:
    """Return the fraction of samples that give the most common answer."""
    return max(Counter(group for group in groups if group >= 0).values(), default=0) / len(groups)


# Backup


def backup_mean(node: Node, value: float) -> None:
    for path_node in (node, *node.iter_ancestors()):
        path_node.visits += 1
        path_node.value += (value - path_node.value) / path_node.visits


def optimistic(node: Node, value: float) -> None:
    """Update each ancestor from its best child, so that one weak step cannot lower its value."""
    node.value, node.visits = value, node.visits + 1
    for parent in node.iter_ancestors():
        parent.visits += 1
        parent.value += (max(child.value for child in parent.children) - parent.value) / parent.visits


def backup_visit_weighted(node: Node, value: float) -> None:
    node.value, node.visits = value, node.visits + 1
    for parent in node.iter_ancestors():
        parent.visits += 1
        total_visits = sum(child.visits for child in parent.children)
        parent.value = sum(child.visits * child.value for child in parent.children) / total_visits


def backup_blended(node: Node, value: float, alpha: float = 0.5) -> None:
    node.value, node.visits = value, node.visits + 1
    for parent in node.iter_ancestors():
        parent.visits += 1
        value = parent.value = (1 - alpha) * parent.value + alpha * value


# The final choice, by the selectors of best-of-N


def choose_best(context: SearchContext, paths: Sequence[StepPath], scores: Sequence[float]) -> StepPath:
    return context.make_rng("tie").choices(paths, list(select_by_score(scores, len(paths))))[0]


async def choose_by_vote(context: SearchContext, paths: Sequence[StepPath], weights: Sequence[float]) -> StepPath:
    probabilities = select_by_vote(await context.group_answers(paths), len(paths), np.log(np.maximum(weights, 1e-300)))
    return context.make_rng("tie").choices(paths, list(probabilities))[0]


async def choose_by_value(context: SearchContext, root: Node) -> StepPath:
    node = root
    while node.children:
        node = max(node.children, key=lambda child: child.value)
    return node.path


def top_endings(count: int = 1) -> Choose:
    """Return a choice by score-weighted vote among the `count` finished paths of highest score."""

    async def choose(context: SearchContext, root: Node) -> StepPath:
        scores = {node.path: node.score for node in root.list_finished_leaves() if node.score is not None}
        ranked = sorted(scores, key=lambda path: -scores[path])[:count]
        if not ranked:
            return await choose_by_value(context, root)
        return await choose_by_vote(context, ranked, [scores[path] for path in ranked])

    return choose
