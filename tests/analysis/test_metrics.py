"""Derived metrics, each compared with an independently computed value."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest, norm

import tiny
from prmbook.cli import main

pytestmark = pytest.mark.usefixtures("warm_kernels")

SUBSETS = ("gsm8k", "math", "olympiadbench")
# Of a subset's 50 erroneous and 50 clean solutions, an arm is correct on this many of each.
HIT_COUNTS = {"first": (20, 20, 20), "second": (22, 26, 30), "third": (20, 20, 22)}


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    directory = tmp_path_factory.mktemp("metrics")
    rows = []
    for arm, counts in HIT_COUNTS.items():
        for subset, count in zip(SUBSETS, counts, strict=True):
            for index in range(100):
                label, is_hit = -(index % 2), index // 2 < count
                is_accepted = is_hit == (label == -1)
                score = 0.85 if is_accepted else 0.25
                rows.append({"id": f"{subset}-{index}", "arm": arm, "label": label, "step_scores": [score]})
    assert main(["analyse", tiny.write_rows(directory / "scores.jsonl", rows), "--out", str(directory / "out")]) == 0
    return {path.stem: pd.read_csv(path) for path in directory.glob("out/tables/*.csv")}


def test_holm_steps_down_from_smallest_p(tables):
    pooled = tables["contrasts"].query("subset == 'mean'")
    smallest, middle, largest = (binomtest(0, gained).pvalue for gained in (36, 32, 4))
    assert pooled.p_mcnemar.tolist() == pytest.approx([smallest, largest, middle], rel=1e-4)
    assert pooled.p_mcnemar_holm.tolist() == pytest.approx([3 * smallest, largest, 2 * middle], rel=1e-4)
    # Of the 16 ways to swap four solutions, two give so large a gap. No permutation matches the other two pairs'.
    assert pooled.p.iloc[1] == pooled.p_holm.iloc[1] == pytest.approx(2 / 16, abs=0.01)
    assert pooled.p_holm.iloc[[0, 2]].tolist() == pytest.approx([3 / 10_001] * 2, rel=1e-4)


def test_detectable_effect_uses_strictest_holm_level(tables):
    gained = np.array([0.04, 0.12, 0.20])  # with equal accuracies on both kinds, F1 is that accuracy
    error = 100 * np.sqrt((gained * (1 - gained) / 100).sum()) / 3
    row = tables["contrasts"].query("subset == 'mean'").iloc[0]
    assert row.detectable == pytest.approx((norm.isf(0.05 / 3 / 2) + norm.ppf(0.8)) * error, rel=0.05)


def test_difficulty_slope_is_in_f1_points_per_subset(tables):
    assert tables["difficulty"].slope.tolist() == pytest.approx([8, 2, -6])


def test_calibration_error_is_weighted_distance_from_diagonal(tables):
    # The first arm gives half of the steps 0.85, of which 40% are correct, and half 0.25, of which 60% are.
    assert tables["calibration"].iloc[0, 1] == pytest.approx(100 * (0.45 + 0.35) / 2)


def test_length_bias_is_selected_step_count_minus_problem_mean(tmp_path):
    candidates = {"completions": ["\\boxed{1}", "a\n\nb\n\n\\boxed{2}"], "scores": [[0.8], [0.9, 0.9, 0.9]]}
    tiny.write_rows(tmp_path / "data.jsonl", [{"problem": f"p{n}", "answer": 2} | candidates for n in range(3)])
    (tmp_path / "study.yaml").write_text(json.dumps({"data": {"source": "data.jsonl"}, "best_of_n": {}}), "utf-8")
    assert main(["run", str(tmp_path / "study.yaml"), "--out", str(tmp_path / "out")]) == 0
    bias = pd.read_csv(tmp_path / "out" / "tables" / "length_bias.csv").set_index("method").steps
    assert bias[["prm_product", "prm_min", "majority", "a right candidate"]].tolist() == [-1, 1, 0, 1]
