"""The probability that each of a problem's candidates is selected from a random subset of N.

No selector receives the gold answer or the candidates' correctness. Ties share the probability equally.
"""

from collections.abc import Sequence
from functools import cache
from itertools import combinations
from math import comb, fsum, inf, log, nan

import numpy as np
from numpy.typing import ArrayLike, NDArray

FloatArray = NDArray[np.float64]
VOTE_SUBSETS = 256  # votes are averaged over all subsets, or over this many if there are more
UNSCORED_WEIGHT = 1e-320  # so far below the minimum scored weight, 1e-300, that it cannot break a tie
DESCRIPTIONS = {
    "random": "a random pick",
    "majority": "majority vote",
    "weighted_vote": "a vote weighted by step rewards",
    "orm": "the outcome score",
    "prm_product": "the product of step rewards",
    "prm_min": "the lowest step reward",
    "prm_last": "the last step reward",
    "prm_mean": "the mean step reward",
    "prm_soft_product": "the soft product",
    "oracle": "the oracle",
}


def aggregate_rewards(rewards: Sequence[float]) -> dict[str, float]:
    """Return each aggregate of a solution's step `rewards`. The product is a logarithm, so that it cannot underflow.

    In the product, which needs probabilities, a reward of -1 counts as 0. Empty `rewards` give NaN.
    """
    if len(rewards) == 0:
        return dict.fromkeys(("product", "min", "last", "mean"), nan)
    product = fsum(map(log, rewards)) if min(rewards) > 0 else -inf
    return {"product": product, "min": min(rewards), "last": rewards[-1], "mean": sum(rewards) / len(rewards)}


@cache
def compute_subset_probabilities(count: int, n: int) -> FloatArray:
    """Return, for k from 0 to `count`, the probability that `n` random candidates all lie among k fixed ones."""
    return np.array([comb(k, n) / comb(count, n) for k in range(count + 1)])


def select_by_score(scores: ArrayLike, n: int) -> FloatArray:
    """Return each candidate's exact probability of having the top score in a random subset of `n`.

    A score is the top one if all of the subset are at or below it, and not all are below.
    NaN marks an unscored candidate, which ranks below every score, including -inf.
    """
    values = np.asarray(scores, float)
    ranks = np.where(np.isnan(values), -1, np.unique(values, return_inverse=True)[1])
    _, levels, tie_counts = np.unique(ranks, return_inverse=True, return_counts=True)
    subset_probabilities, at_or_below = compute_subset_probabilities(len(levels), n), tie_counts.cumsum()
    return ((subset_probabilities[at_or_below] - subset_probabilities[at_or_below - tie_counts]) / tie_counts)[levels]


@cache
def _build_subset_matrix(count: int, n: int) -> FloatArray:
    """Return a [subset, candidate] matrix, with 1 for a member."""
    if comb(count, n) <= VOTE_SUBSETS:
        return np.array([np.isin(np.arange(count), members) for members in combinations(range(count), n)], float)
    # Use whole partitions, so that every candidate is drawn about equally often.
    rng, subset_count = np.random.default_rng(0), count // n
    ranks = [rng.permutation(count) // n for _ in range(-(-VOTE_SUBSETS // subset_count))]
    return np.array([rank == index for rank in ranks for index in range(subset_count)], float)


def select_by_vote(groups: ArrayLike, n: int, log_weights: ArrayLike | None = None) -> FloatArray:
    """Return each candidate's probability of winning a weighted vote of answer `groups` in a random subset of `n`.

    Group -1, no answer, has no vote. If all weights are 0, it is a plain majority vote. NaN in `log_weights` marks an
    unscored candidate, which has no weight unless no scored candidate votes.
    """
    groups = np.asarray(groups)
    logs = np.zeros(len(groups)) if log_weights is None else np.maximum(log_weights, -1e300)
    order = np.lexsort((logs, groups))  # so that the subsets drawn do not depend on the file's order
    groups = groups[order]
    relative: FloatArray = np.exp(logs[order] - np.nanmax(logs, initial=-1e300))
    weights: FloatArray = np.nan_to_num(relative.clip(min=1e-300), nan=UNSCORED_WEIGHT)
    weights[groups < 0] = 0
    _, starts, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    members = _build_subset_matrix(len(groups), n)
    member_counts = np.add.reduceat(members, starts, axis=1)
    totals = np.add.reduceat(members * weights, starts, axis=1)
    winners = (member_counts > 0) & (totals >= totals.max(1, keepdims=True) * (1 - 1e-12))
    shares = winners / winners.sum(1, keepdims=True) / np.maximum(member_counts, 1)
    return (members * shares[:, group_indices]).mean(0)[np.argsort(order)]


def describe_selector(method: str, step_graders: Sequence[str]) -> str:
    """Return a description of `method`, whose suffix names its step grader: by default, the first."""
    name, _, grader = method.partition(":")
    if len(step_graders) > 1 and name.startswith(("prm_", "weighted")):
        return f"{DESCRIPTIONS[name]} ({grader or step_graders[0]})"
    return DESCRIPTIONS[name]
