"""Paired tests, and the verdict that combines a test with an interval."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.stats import norm

from prmbook.analysis.stats import (
    BLOCK_SIZE,
    Floats,
    compute_gap_interval,
    compute_harmonic_mean,
    compute_interval,
    sum_by_problem,
    to_percent,
)

ALPHA = 0.05
TOLERANCE = 1e-9  # smaller differences are rounding errors
CONCLUSIVE = ("higher", "lower")  # the verdicts that claim a gap
FAILED = "failed"  # replaces the verdict of a contrast with a grader that failed


def _sample_swapped_sums(totals: dict[str, Floats], count: int, seed: int) -> Iterator[dict[str, Floats]]:
    """Yield `count` permutations in blocks. Each sums `totals` over the random problems whose arms are swapped."""
    rng = np.random.default_rng(seed)
    step = max(BLOCK_SIZE // max(max(sums.shape) for sums in totals.values()), 1)
    for start in range(0, count, step):
        size = min(step, count - start)
        yield {subset: rng.integers(2, size=(size, len(sums))) @ sums for subset, sums in totals.items()}


def _get_permutation_count(requested_count: int, test_count: int) -> int:
    """Return enough permutations that the smallest possible p stays significant after the correction."""
    return max(requested_count, int(3 * test_count / ALPHA))


def compute_f1_p_values(
    solutions: pd.DataFrame, first: ArrayLike, second: ArrayLike, permutations: int, seed: int = 0
) -> dict[str, Floats]:
    """Return, by subset and for `mean`, how often swapping whole problems between arms gives as large a gap in F1.

    Each column of `first` and `second` holds the hits of one pair of arms.
    """
    first, second = np.asarray(first, float), np.asarray(second, float)
    is_clean, pair_count = (solutions.label == -1).to_numpy()[:, None], first.shape[1]

    def sum_by_class(values: ArrayLike) -> dict[str, Floats]:
        return dict(sum_by_problem(solutions, np.hstack([values * ~is_clean, values * is_clean])))

    first_hits = {subset: totals.sum(0) for subset, totals in sum_by_class(first).items()}
    counts = {subset: totals.sum(0).repeat(pair_count) for subset, totals in sum_by_class(1).items()}
    gaps = sum_by_class(second - first)

    def compute_shifted_f1(subset: str, shift: Floats) -> Floats:
        return compute_harmonic_mean(*np.hsplit(to_percent(first_hits[subset] + shift, counts[subset]), 2))

    def compute_deltas(swapped_sums: dict[str, Floats]) -> dict[str, Floats]:
        deltas = {}
        for subset, shift in swapped_sums.items():
            deltas[subset] = compute_shifted_f1(subset, gaps[subset].sum(0) - shift) - compute_shifted_f1(subset, shift)
        return deltas | {"mean": np.mean(list(deltas.values()), axis=0)}

    observed = compute_deltas({subset: np.zeros((1, gap.shape[1])) for subset, gap in gaps.items()})
    extreme_counts = {subset: np.zeros(pair_count) for subset in observed}
    count = _get_permutation_count(permutations, pair_count * len(gaps))
    for swapped_sums in _sample_swapped_sums(gaps, count, seed):
        for subset, delta in compute_deltas(swapped_sums).items():
            extreme_counts[subset] += (np.abs(delta) >= np.abs(observed[subset]) - TOLERANCE).sum(0)
    return {
        subset: np.where(np.isnan(observed[subset][0]), np.nan, (extreme_count + 1) / (count + 1))
        for subset, extreme_count in extreme_counts.items()
    }


def compute_mean_p_values(units: pd.DataFrame, differences: ArrayLike, permutations: int, seed: int = 0) -> Floats:
    """Return the permutation p of a gap in a pooled mean. Each column of `differences` is second minus first."""
    totals = dict(sum_by_problem(units, np.column_stack([differences])))
    observed = sum(sums.sum(0) for sums in totals.values())
    extreme_counts, count = np.zeros(np.size(observed)), _get_permutation_count(permutations, np.size(observed))
    for swapped_sums in _sample_swapped_sums(totals, count, seed):
        extreme_counts += (np.abs(observed - 2 * sum(swapped_sums.values())) >= np.abs(observed) - TOLERANCE).sum(0)
    return (extreme_counts + 1) / (count + 1)


def compute_bootstrap_p(draws: Floats) -> float:
    """Return the two-sided tail probability of 0 in `draws`, for a statistic that has no permutation test."""
    resamples = draws[1:][~np.isnan(draws[1:])]
    if np.isnan(compute_interval(draws)[1]):
        return np.nan
    tail_count = min((resamples <= TOLERANCE).sum(), (resamples >= -TOLERANCE).sum())
    return min(2 * (tail_count + 1) / (len(resamples) + 1), 1)


def clamp_p_value(p: float, draws: Floats) -> float:
    """Return the permutation `p`, or the p from the standard error of `draws` if that is larger.

    A permutation test assumes exchangeable arms. It understates p for a strict and a lenient arm with equal F1.
    """
    if np.isnan(p) or np.isnan(compute_interval(draws)[1]):
        return p
    return max(p, 2 * norm.sf(abs(draws[0]) / max(np.nanstd(draws[1:], ddof=1), TOLERANCE)))


def adjust_holm(p: pd.Series) -> pd.Series:
    """Return Holm-adjusted `p`. statsmodels' version collects garbage for each family, which dominates the time."""
    ascending = p.dropna().sort_values()
    multipliers = np.arange(len(ascending), 0, -1)
    return (ascending * multipliers).cummax().clip(upper=1).reindex(p.index)


def _decide_verdict(delta: float, low: float, high: float, p_holm: float) -> str:
    if np.isnan(delta):
        return "undefined"
    if abs(delta) < TOLERANCE:
        return "tie"
    if p_holm < ALPHA and low > 0:
        return "higher"
    if p_holm < ALPHA and high < 0:
        return "lower"
    return "inconclusive"


def add_verdicts(table: pd.DataFrame, family: Sequence[object] = (), value: str = "delta") -> pd.DataFrame:
    """Return `table` with `p_holm`, corrected within each `family`, and the `verdict` on second against first.

    A gap is conclusive only if its corrected test is significant and its interval excludes 0.
    """
    p = table.p.astype(float)
    p_holm = p.groupby(list(family)).transform(adjust_holm) if family and len(table) else adjust_holm(p)
    verdicts = list(map(_decide_verdict, table[value], table.low, table.high, p_holm, strict=True))
    return table.assign(p_holm=p_holm, verdict=verdicts)


def compute_detectable_effect(standard_error: pd.Series, test_count: pd.Series) -> pd.Series:
    """Return the smallest true gap that is detected with 80% power, at Holm's strictest level."""
    return (norm.isf(ALPHA / test_count.astype(float) / 2) + norm.ppf(0.8)) * standard_error


def compute_rate_contrasts(
    units: pd.DataFrame, values: pd.DataFrame, draws: Floats, pairs: Sequence[tuple[object, object]], seed: int = 0
) -> pd.DataFrame:
    """Return `delta`, `low`, `high` and `p` for `pairs` of columns of `values`. `draws` is from `resample_rate`."""
    firsts = [values.columns.get_loc(first) for first, _ in pairs]
    seconds = [values.columns.get_loc(second) for _, second in pairs]
    differences = values.to_numpy(float)[:, seconds] - values.to_numpy(float)[:, firsts]
    deltas = draws[:, seconds] - draws[:, firsts]
    gaps = [compute_gap_interval(delta, column, seed) for delta, column in zip(deltas.T, differences.T, strict=True)]
    table = pd.DataFrame(gaps, columns=["delta", "low", "high"], dtype=float)
    return table.assign(p=compute_mean_p_values(units, differences, len(draws) - 1, seed))
