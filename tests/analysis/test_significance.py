"""Verdicts and intervals, validated on simulated studies with known F1."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest
from statsmodels.stats.multitest import multipletests

from prmbook.analysis.formatting import describe_ranking
from prmbook.analysis.significance import (
    add_verdicts,
    adjust_holm,
    clamp_p_value,
    compute_f1_p_values,
    compute_rate_contrasts,
)
from prmbook.analysis.simulation import compute_true_f1, simulate_study
from prmbook.analysis.stats import compute_gap_interval, compute_rate_interval, resample_f1, resample_rate

TRIALS = 200
BALANCED, UNBALANCED = (0.6, 0.6), (0.4, 0.9)  # each is correct on 60% of the solutions, with F1 60 and 55.4
SCENARIOS = {
    "alike": [BALANCED] * 4,
    "equal F1, unequal accuracy": [(0.4, 0.8), (0.8, 0.4), (8 / 15, 8 / 15)],
    "equal accuracy, unequal F1": [BALANCED, UNBALANCED, (0.8, 0.3)],
    "near the ceiling": [(0.85, 0.95), (0.9, 0.95), (0.85, 0.95)],
}


def compute_contrasts(solutions, hits, seed):
    """Return a row for every pair of arms, in every subset and in the mean."""
    first, second = map(list, zip(*combinations(range(hits.shape[1]), 2), strict=True))
    draws = resample_f1(solutions, hits, 500, seed)
    p = compute_f1_p_values(solutions, hits[:, first], hits[:, second], 500, seed)
    rows = []
    for subset, f1 in draws.items():
        subset_hits = hits[(solutions.subset.astype(str) == subset) | (subset == "mean")].astype(int)
        for pair_index, (left, right) in enumerate(zip(first, second, strict=True)):
            delta = f1[:, right] - f1[:, left]
            gap = compute_gap_interval(delta, subset_hits[:, right] - subset_hits[:, left], seed)
            rows.append((seed, subset == "mean", left, right, *gap, clamp_p_value(p[subset][pair_index], delta)))
    return rows


def simulate(arms, per_subset, trials=TRIALS, agreement=0):
    """Return the family-wise error rate and the interval coverage, each for means and for subsets."""
    rng, rows = np.random.default_rng(per_subset), []
    for trial in range(trials):
        solutions, hits = simulate_study(rng, arms, per_subset)
        hits = np.where(rng.random((len(hits), 1)) < agreement, hits[:, :1], hits)
        rows += compute_contrasts(solutions, hits, trial)
    table = pd.DataFrame(rows, columns=["trial", "is_mean", "first", "second", "delta", "low", "high", "p"])
    table = add_verdicts(table, [table.trial, table.is_mean])
    f1 = np.array([compute_true_f1(agreement * np.array(arms[0]) + (1 - agreement) * np.array(arm)) for arm in arms])
    truth = (f1[table.second] - f1[table["first"]]).round(9)
    is_false = ((table.verdict == "higher") & (truth <= 0)) | ((table.verdict == "lower") & (truth >= 0))
    error_rate = is_false.groupby([table.is_mean, table.trial]).any().groupby("is_mean").mean()
    return error_rate, ((table.low <= truth) & (truth <= table.high)).groupby(table.is_mean).mean()


@pytest.mark.slow
@pytest.mark.parametrize("per_subset", [20, 50, 250])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_error_rate_and_coverage_are_nominal(scenario, per_subset):
    error_rate, coverage = simulate(SCENARIOS[scenario], per_subset)
    assert binomtest(round(error_rate.max() * TRIALS), TRIALS, 0.05, alternative="greater").pvalue > 0.05
    assert coverage.min() >= 0.93


@settings(max_examples=8)
@given(st.lists(st.floats(0, 1), min_size=1, max_size=9))
def test_holm_matches_statsmodels(p):
    assert adjust_holm(pd.Series([*p, np.nan])).tolist()[:-1] == pytest.approx(multipletests(p, method="holm")[1])


@pytest.mark.slow
def test_coverage_is_nominal_for_arms_that_rarely_disagree():
    assert simulate([BALANCED, (0.75, 0.75)], 20, agreement=0.9)[1].min() >= 0.93


def test_f1_gap_is_detected_at_equal_accuracy():
    solutions, hits = simulate_study(np.random.default_rng(0), [BALANCED, (0.8, 0.3)], 250)
    assert hits[:, 0].mean() == pytest.approx(hits[:, 1].mean(), abs=0.03)
    assert compute_f1_p_values(solutions, hits[:, :1], hits[:, 1:], 2000)["mean"] < 0.001


@pytest.mark.slow
def test_family_wise_error_rate_of_fifteen_null_contrasts_is_nominal():
    rng, false_positives = np.random.default_rng(0), []
    units = pd.DataFrame({"subset": np.arange(96) % 4, "problem": range(96)})
    for trial in range(200):
        hits = pd.DataFrame(rng.normal(size=(96, 1)) + rng.normal(size=(96, 16)) > 0)
        gaps = compute_rate_contrasts(
            units, hits, resample_rate(units, hits, 500, trial), [(0, n) for n in range(1, 16)]
        )
        false_positives.append(add_verdicts(gaps).verdict.isin(["higher", "lower"]).any())
    assert np.mean(false_positives) <= 0.06


@pytest.mark.parametrize(("hit_count", "count", "low"), [(26, 26, 86.8), (10, 11, 58.7), (0, 5, 0)])
def test_rate_interval_matches_clopper_pearson(hit_count, count, low):
    units, values = pd.DataFrame({"subset": "x", "problem": range(count)}), np.arange(count) < hit_count
    assert compute_rate_interval(resample_rate(units, values, 2000)[:, 0], values)[1] == pytest.approx(low, abs=0.051)


@pytest.mark.parametrize(
    ("scores", "verdict", "expected"),
    [
        ([50, 50], "tie", "is 50.0, and a and b tie there."),
        ([52, 50], "inconclusive", "from a. It leads b by 2.0. Its lead over b could be chance."),
        ([70, 50], "lower", "from a. It leads b by 20.0. Its lead over b is more than chance could give."),
    ],
)
def test_ranking_sentence_follows_verdict(scores, verdict, expected):
    row = {"first": "a", "second": "b", "delta": scores[1] - scores[0], "low": -30, "high": 5, "verdict": verdict}
    assert describe_ranking(pd.Series(scores, ["a", "b"]), pd.DataFrame([row]), "F1").endswith(expected)
