"""The ProcessBench metric, and the bootstrap behind every interval.

An array of `draws` has the observed value in row 0, and one further row per resample.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.stats import beta

from prmbook.records import compute_digest
from prmbook.scoring import THRESHOLD

Floats = NDArray[np.float64]
THRESHOLD_GRID = np.arange(101) / 100  # the thresholds that tuning tries
BLOCK_SIZE = 2**19  # random weights per block, which bounds memory
RARE_COUNT = 5  # an outcome with a lower count has too little variance in resamples


def to_percent(numerator: ArrayLike, denominator: ArrayLike) -> Floats:
    """Return the ratio in percent; NaN for 0 / 0."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return 100 * np.asarray(numerator, float) / np.asarray(denominator, float)


def compute_harmonic_mean(first: Floats, second: Floats) -> Floats:
    """Return ProcessBench's F1 of two accuracies: 0 if both are 0, and NaN if either is NaN."""
    return 2 * first * second / np.maximum(first + second, 1e-300)


def compute_f1(labels: ArrayLike, hits: ArrayLike) -> Floats:
    """Return the F1 of each column of `hits`, on one subset."""
    is_clean, hits = np.asarray(labels) == -1, np.asarray(hits, float)
    return compute_harmonic_mean(*(to_percent(hits[mask].sum(0), mask.sum()) for mask in (~is_clean, is_clean)))


def compute_mean_f1(solutions: pd.DataFrame, hits: pd.DataFrame) -> Floats:
    """Return the macro average of the subsets' F1, for each column of `hits`."""
    return np.mean([compute_f1(rows.label, hits.loc[rows.index]) for _, rows in solutions.groupby("subset")], axis=0)


def find_best_threshold(f1: Floats) -> NDArray[np.intp]:
    """Return the index in `THRESHOLD_GRID` of the best `f1` on the last axis. Ties go to the nearest to `THRESHOLD`."""
    return np.argmax(np.nan_to_num(f1) - 1e-9 * np.abs(THRESHOLD_GRID - THRESHOLD), axis=-1)


def sum_by_problem(units: pd.DataFrame, values: ArrayLike) -> Iterator[tuple[str, Floats]]:
    """Yield each subset of `units`, with the sums of `values` over each of its problems."""
    values = np.asarray(values, float)
    subset_codes, subsets = pd.factorize(units.subset.to_numpy(), sort=True)
    problems = units.problem.to_numpy()
    for code, subset in enumerate(subsets):
        in_subset = subset_codes == code
        problem_codes, unique_problems = pd.factorize(problems[in_subset], sort=True)
        totals = np.zeros((len(unique_problems), values.shape[1]))
        np.add.at(totals, problem_codes, values[in_subset])
        yield str(subset), totals


def resample_sums(units: pd.DataFrame, values: ArrayLike, resamples: int, seed: int = 0) -> dict[str, Floats]:
    """Return draws of the column sums of `values`, by subset.

    A resample draws problems with replacement within the subset. The rows of one problem stay together,
    and all columns share the resample, which pairs them.
    """
    rng, sums = np.random.default_rng(seed), {}
    for subset, totals in sum_by_problem(units, values):
        size = len(totals)
        blocks, step = [totals.sum(0, keepdims=True)], max(BLOCK_SIZE // size, 1)
        for start in range(0, resamples, step):
            count = min(step, resamples - start)
            indices = rng.integers(size, size=(count, size)) + size * np.arange(count)[:, None]
            blocks.append(np.bincount(indices.ravel(), minlength=count * size).reshape(count, size) @ totals)
        sums[subset] = np.concatenate(blocks)
    return sums


def _sample_count_noise(size: int, observed_count: float, seed: object) -> Floats:
    """Return noise of up to about one solution for draws of a small `observed_count`. Row 0 gets none.

    No resample of ten correct answers contains a wrong one, though a new sample might.
    """
    noise = np.random.default_rng(int(compute_digest(seed), 16)).standard_normal(size) / np.sqrt(1 + observed_count)
    noise[0] = 0
    return noise


def compute_gap_interval(draws: Floats, differences: ArrayLike, seed: int = 0) -> tuple[float, float, float]:
    """Return a gap between two arms, in points, and its interval: wider if few `differences` of hits are nonzero."""
    differences = np.asarray(differences, float)
    disagreement_count = np.count_nonzero(differences)
    if len(differences) and disagreement_count < 2 * RARE_COUNT:
        noise = _sample_count_noise(len(draws), disagreement_count / RARE_COUNT, seed)
        draws = draws + 100 * noise / len(differences)
    gap, low, high = compute_interval(draws)
    return gap, max(low, -100), min(high, 100)


def _compute_accuracies(hit_counts: Floats, totals: Floats, names: Sequence[object], seed: object) -> Floats:
    """Return `hit_counts` in percent of `totals`, with noise in each column where hits or misses are rare."""
    hit_counts = hit_counts.copy()
    minority_counts = np.minimum(hit_counts[0], totals[0] - hit_counts[0])
    for column in np.flatnonzero(minority_counts < RARE_COUNT).tolist():
        column_seed = seed, str(names[column])
        hit_counts[:, column] += _sample_count_noise(len(hit_counts), minority_counts[column], column_seed)
    return to_percent(hit_counts.clip(0, totals), totals)


def resample_f1(
    solutions: pd.DataFrame, hits: ArrayLike, resamples: int, seed: int = 0, arms: Sequence[str] | None = None
) -> dict[str, Floats]:
    """Return draws of the F1 of each column of `hits`, for each subset and for `mean`.

    `arms` names each column's arm, so that its draws do not depend on the other columns.
    """
    is_clean = (solutions.label == -1).to_numpy()[:, None]
    counts = np.column_stack([np.ones(len(is_clean), bool), np.asarray(hits)])  # column 0 counts the solutions
    counts_by_class, names = np.hstack([counts & ~is_clean, counts & is_clean]), arms or range(counts.shape[1])
    f1 = {}
    for subset, sums in resample_sums(solutions, counts_by_class, resamples, seed).items():
        accuracies = []
        for class_index, half in enumerate(np.hsplit(sums, 2)):
            accuracies.append(_compute_accuracies(half[:, 1:], half[:, :1], names, (seed, subset, class_index)))
        f1[subset] = compute_harmonic_mean(*accuracies)
    return f1 | {"mean": np.mean(list(f1.values()), axis=0)}


def _resample_pooled_sums(units: pd.DataFrame, values: ArrayLike, resamples: int, seed: int) -> tuple[Floats, Floats]:
    columns = np.column_stack([np.ones(len(units)), np.asarray(values)])
    sums = sum(resample_sums(units, columns, resamples, seed).values(), np.zeros((resamples + 1, columns.shape[1])))
    return sums[:, 1:], sums[:, :1]


def resample_mean(units: pd.DataFrame, values: ArrayLike, resamples: int, seed: int = 0) -> Floats:
    """Return draws of the mean of each column of `values`, pooled over subsets."""
    return to_percent(*_resample_pooled_sums(units, values, resamples, seed)) / 100


def resample_rate(units: pd.DataFrame, values: ArrayLike, resamples: int, seed: int = 0) -> Floats:
    """Return draws of the pooled mean in percent, for `values` from 0 to 1."""
    hit_counts, totals = _resample_pooled_sums(units, values, resamples, seed)
    return _compute_accuracies(hit_counts, totals, range(hit_counts.shape[1]), seed)


def compute_interval(draws: Floats) -> tuple[float, float, float]:
    """Return the observed value and its 95% interval, which is NaN unless most resamples are defined.

    F1 is biased low in small samples, so the percentile interval is extended by the resamples' bias.
    """
    resampled = draws[1:][~np.isnan(draws[1:])]
    if 2 * len(resampled) <= len(draws) - 1:
        return float(draws[0]), np.nan, np.nan
    low, high = np.percentile(resampled, [2.5, 97.5])
    bias = resampled.clip(low, high).mean() - draws[0]  # clipped, since the mean of two seeds has very long tails
    return float(draws[0]), float(low - max(bias, 0)), float(high - min(bias, 0))


def compute_rate_interval(draws: Floats, values: ArrayLike) -> tuple[float, float, float]:
    """Return a rate and its interval. For binary `values`, it contains the Clopper-Pearson exact interval."""
    (rate, low, high), values = compute_interval(draws), np.asarray(values, float)
    if len(values) and np.isin(values, (0, 1)).all():
        successes, failures = values.sum(), len(values) - values.sum()
        low = min(low, 100 * beta.ppf(0.025, successes, failures + 1)) if successes else 0
        high = max(high, 100 * beta.ppf(0.975, successes + 1, failures)) if failures else 100
    return rate, max(low, 0), min(high, 100)
