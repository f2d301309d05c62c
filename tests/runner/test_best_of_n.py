"""Best-of-N selectors and studies."""

import json
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from prmbook.analysis import candidate_results
from prmbook.cli import main
from prmbook.contract import PathFinder
from prmbook.errors import PrmbookError
from prmbook.runner.pipeline import complete_run
from prmbook.runner.run_validation import validate_run
from prmbook.runner.study_types import open_run
from prmbook.search.selectors import aggregate_rewards, select_by_score, select_by_vote
from prmbook.utils import file_io
from reports import read_report

pytestmark = pytest.mark.usefixtures("warm_kernels")


def test_reward_product_and_baseline_selectors_match_worked_examples():
    assert np.exp(aggregate_rewards([0.99, 0.98, 0.99, 0.99])["product"]) == pytest.approx(0.950893, abs=1e-6)
    assert aggregate_rewards([1e-200] * 3)["product"] > aggregate_rewards([1e-200] * 4)["product"]
    groups, scores = [0, 0, 0, 1, 1, 2], np.array([0.1, 0.1, 0.1, 0.5, 0.6, 0.9])
    selections = select_by_vote(groups, 6), select_by_score(scores, 6), select_by_vote(groups, 6, np.log(scores))
    assert [groups[selection.argmax()] for selection in selections] == [0, 2, 1]


@given(st.lists(st.tuples(st.integers(-1, 2), st.integers(0, 3)), min_size=1, max_size=7), st.integers(1, 7))
def test_selectors_match_enumeration_of_subsets(candidates, n):
    groups, scores = map(np.array, zip(*candidates, strict=True))
    n, expected = min(n, len(groups)), np.zeros((2, len(groups)))
    subsets = [np.array(subset) for subset in combinations(range(len(groups)), n)]
    for subset in subsets:
        best = subset[scores[subset] == scores[subset].max()]
        expected[0, best] += 1 / len(best)
        votes = {group: (groups[subset] == group).sum() * (group >= 0) for group in groups[subset]}
        winners = [group for group, count in votes.items() if count == max(votes.values())]
        for group in winners:
            expected[1, subset[groups[subset] == group]] += 1 / len(winners) / (groups[subset] == group).sum()
    assert np.allclose([select_by_score(scores, n), select_by_vote(groups, n)], expected / len(subsets))


@given(st.lists(st.sampled_from([np.nan, -np.inf, -1e4, -1, 0]), min_size=1, max_size=7))
def test_unscored_candidate_ranks_below_scored_candidates(scores):
    is_unscored, count = np.isnan(scores), len(scores)
    for probabilities in (select_by_score(scores, count), select_by_vote(range(count), count, scores)):
        assert probabilities.sum() == pytest.approx(1)
        assert probabilities[is_unscored].sum() == pytest.approx(float(is_unscored.all()))


def test_unscored_candidates_neither_win_a_weighted_vote_nor_break_its_tie():
    assert select_by_vote([0, 0, 1], 3, [np.nan, np.nan, -np.inf]).tolist() == [0, 0, 1]
    assert select_by_vote([0, 0, 1], 3, [np.nan, -np.inf, -np.inf])[2] == 0.5


def test_sampled_votes_do_not_depend_on_file_order():
    rng = np.random.default_rng(0)
    groups, log_scores, order = rng.integers(4, size=40), -rng.random(40), rng.permutation(40)
    assert np.allclose(
        select_by_vote(groups, 8, log_scores)[order], select_by_vote(groups[order], 8, log_scores[order])
    )


def test_demo_runs_and_samples_only_new_candidates_for_larger_n(tmp_path):
    overrides = ["data.per_subset=2", "data.subsets=[familiar]", "best_of_n.n=4"]
    assert (
        main(["run", "demo-best-of-n", *(f"--set={override}" for override in overrides), "--out", str(tmp_path)]) == 0
    )
    curves = pd.read_csv(tmp_path / "tables" / "best_of_n.csv")
    assert list(curves) == ["method", "n", "accuracy", "low", "high"]
    wide = curves.pivot(index="n", columns="method", values="accuracy")
    assert {"random", "majority", "orm", "prm_product", "oracle"} < set(wide)
    assert np.allclose(wide.loc[1], wide.random[1])
    assert wide.le(wide.oracle + 1e-3, axis="index").all(axis=None)
    assert {len(row["steps"]) for row in file_io.read_rows(tmp_path / "arms" / "orm" / "scores.jsonl")} == {1}
    assert "prm_soft_product:drilled" in wide
    assert "The highest accuracy among the main selectors is" in read_report(tmp_path)

    assert len(open_run("demo-best-of-n", [*overrides, "best_of_n.n=5"], tmp_path).stages[0].pending()) == 2
    with pytest.raises(PrmbookError, match="other settings"):
        validate_run(open_run("demo-best-of-n", [*overrides, "best_of_n.policy.temperature=0.5"], tmp_path))


def test_pathfinder_reward_matches_published_definition():
    passed, flagged = ({"math": 0.8, "consistency": value, "correctness": 0.3} for value in (0.5, 0.4))
    scoring = PathFinder.scoring
    assert [scoring.get_reward(step) for step in (passed, flagged)] == [0.3, -1]
    assert [scoring.get_probability(step) for step in (passed, flagged)] == [0.3, 0]
    assert scoring.get_soft_reward(flagged) == pytest.approx(0.096)
    assert aggregate_rewards([0.5, -1]) == {"product": -np.inf, "min": -1, "last": -1, "mean": -0.25}
    assert select_by_vote([0, 0, 1], 3, [-np.inf] * 3).tolist() == [0.5, 0.5, 0]


def test_run_resumes_without_source_and_rechecks_answers_after_checker_changes(tmp_path, monkeypatch):
    data = tiny.write_rows(tmp_path / "a.jsonl", [{"problem": "p", "answer": 1, "completions": ["\\boxed{1}"]}])
    study, output_directory = (
        tiny.write_study(tmp_path / "s.yaml", data={"source": data}, best_of_n={}),
        tmp_path / "out",
    )
    complete_run(open_run(study, output_directory=output_directory))
    (tmp_path / "a.jsonl").unlink()
    complete_run(open_run(str(output_directory)))
    candidate_results.CandidateResults(output_directory).check_answers(store=True)
    stored = output_directory / "candidates" / "answers.jsonl"
    stored.write_text(stored.read_text(encoding="utf-8").replace("true", "false"), encoding="utf-8")
    assert candidate_results.CandidateResults(output_directory).build_table().correct.tolist() == [False]
    monkeypatch.setattr(candidate_results, "get_checker_identity", lambda: "another")
    assert candidate_results.CandidateResults(output_directory).build_table().correct.tolist() == [True]


def test_recorded_candidates_use_recorded_correctness(real_data, tmp_path):
    source = real_data / "best-of-n" / "math_qwen2.5-math_n8_rm.jsonl.gz"
    (tmp_path / "study.yaml").write_text(json.dumps({"data": {"source": str(source)}, "best_of_n": {}}), "utf-8")
    assert main(["run", str(tmp_path / "study.yaml"), "--out", str(tmp_path)]) == 0
    accuracy_at_8 = pd.read_csv(tmp_path / "tables" / "best_of_n.csv").query("n == 8").set_index("method").accuracy
    assert accuracy_at_8[["majority", "orm", "oracle"]].tolist() == pytest.approx([93, 94, 96], abs=0.51)
    assert {"gold", "extracted", "ending"} < set(pd.read_csv(tmp_path / "tables" / "rejected_answers.csv"))
