"""Importing result files."""

import pytest

import tiny
from prmbook.analysis.estimates import build_f1_table, resample_arm_f1
from prmbook.analysis.loading import load_results
from prmbook.analysis.predictor import NOT_RECORDED
from prmbook.errors import PrmbookError


def load_f1_table(*files, overrides=()):
    results = load_results(files, overrides)
    return build_f1_table(results, resample_arm_f1(results))


def test_processbench_script_outputs_load_as_one_arm(tmp_path):
    rows = [
        row | {"prediction": row["label"] if n % 4 else None, "match": bool(n % 4)}
        for n, row in enumerate(tiny.build_solution_rows())
    ]
    for subset in ("familiar", "longer"):
        subset_rows = [row for row in rows if row["id"].startswith(subset)]
        tiny.write_rows(tmp_path / f"{subset}_error.jsonl", [row for row in subset_rows if row["label"] >= 0])
        tiny.write_rows(tmp_path / f"{subset}_correct.jsonl", [row for row in subset_rows if row["label"] < 0])
    tiny.write_rows(tmp_path / "results.jsonl", [{"config": "familiar", "f1": 1}])
    f1 = load_f1_table(*tmp_path.iterdir())
    assert set(f1.arm) == {tmp_path.name}
    assert (f1.error_acc.tolist(), f1.correct_acc.tolist()) == ([50] * 3, [100] * 3)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("x-1,A,0,0\nx-2,B,0,0", r"differ in solutions \(2 are in one arm only"),
        ("x-1,A,0,0\nx-1,B,-1,0", "'x-1' has label 0 and -1"),
        ("x-1,A,0,0\nx-1,A,0,1", "row 3: arm A already has the id 'x-1'"),
        ("x-1,A,0,", "row 2: 'prediction' is empty"),
    ],
)
def test_unpaired_predictions_raise(tmp_path, lines, message):
    (tmp_path / "p.csv").write_text(f"id,arm,label,prediction\n{lines}\n", encoding="utf-8")
    with pytest.raises(PrmbookError, match=message):
        load_f1_table(tmp_path / "p.csv")


@pytest.fixture
def solutions_file(tmp_path):
    rows = [{"id": f"x-{n}", "problem": "p", "steps": list("abc"), "label": n - 1, "subset": "mine"} for n in range(2)]
    return tiny.write_rows(tmp_path / "data.jsonl", rows)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"step_scores": [0.9, 0.9]}, "line 1: the scores of 'x-0' end after 2 steps, and a verdict .* needs 3"),
        ({"step_scores": [0.9] * 4}, "line 1: it has 4 scores for 3 steps"),
        ({"prediction": 9}, "line 1: prediction 9 is outside the 3 steps"),
        ({"prediction": 0, "n_steps": 5}, "line 1: it has 5 steps, but the solution has 3"),
        ({"prediction": 0, "label": 1}, "line 1: it has label 1, but -1 in the data"),
        ({"prediction": 0, "subset": "other"}, "line 1: it is in subset 'other', but in 'mine' in the data"),
    ],
)
def test_results_are_validated_against_solutions(solutions_file, tmp_path, result, message):
    with pytest.raises(PrmbookError, match=message):
        load_f1_table(tiny.write_rows(tmp_path / "a.jsonl", [{"id": "x-0", "label": -1} | result]), solutions_file)


def test_subset_comes_from_solutions_and_scores_may_end_at_verdict(solutions_file, tmp_path):
    rows = [{"id": "x-0", "label": -1, "step_scores": [0.4]}, {"id": "x-1", "label": 0, "step_scores": [0.9]}]
    files = tiny.write_rows(tmp_path / "a.jsonl", rows), solutions_file
    results = load_results(files)
    assert (results.solution_set.subsets, results.predictions.iloc[:, 0].tolist()) == (["mine"], [0, NOT_RECORDED])
    with pytest.raises(PrmbookError, match="a verdict at threshold 0.3 needs 3"):
        load_f1_table(*files, overrides=["threshold=0.3"])


def write_predictions(path, ids, labels=(0, -1)):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [{"id": name, "label": label, "prediction": label} for name, label in zip(ids, labels, strict=True)]
    return tiny.write_rows(path, rows)


@pytest.mark.parametrize("layout", ["{arm}/{subset}", "{arm}_{subset}", "{subset}/{arm}", "{arm}/{subset}/out"])
@pytest.mark.parametrize("prefix", ["", "{subset}-"])
def test_arm_and_subset_are_inferred_from_paths(tmp_path, layout, prefix):
    for arm in ("mine", "Qwen-Math-7B"):
        for subset in ("gsm8k", "math"):
            ids = [prefix.format(subset=subset) + digit for digit in "01"]
            write_predictions(tmp_path / f"{layout.format(arm=arm, subset=subset)}.jsonl", ids)
    results = load_results([tmp_path])
    assert (sorted(results.arms), results.solution_set.subsets) == (["Qwen-Math-7B", "mine"], ["gsm8k", "math"])
    assert results.ids == ["gsm8k-0", "gsm8k-1", "math-0", "math-1"]


def test_files_with_disjoint_ids_load_as_subsets_of_one_arm(tmp_path):
    write_predictions(tmp_path / "easy.jsonl", "ab")
    write_predictions(tmp_path / "hard.jsonl", "cd")
    results = load_results([tmp_path])
    assert (results.arms, results.solution_set.subsets) == ([tmp_path.name], ["easy", "hard"])
    assert "subsets of one arm" in results.notes[0]
    write_predictions(tmp_path / "hard.jsonl", "ab", (-1, 2))
    with pytest.raises(PrmbookError, match="data.files=subsets"):
        load_results([tmp_path])
    assert load_results([tmp_path], ["data.files=subsets"]).ids == ["easy-a", "easy-b", "hard-a", "hard-b"]


def test_column_mapping_applies_to_files_with_that_column(solutions_file, tmp_path):
    rows = [{"key": "x-0", "out": {"logs": [-0.1] * 3}}, {"key": "x-1", "out": {"logs": [-2]}}]
    files = tiny.write_rows(tmp_path / "a.jsonl", rows), solutions_file
    overrides = ["data.columns.id=key", "data.columns.step_scores=out.logs", "data.score_scale=logs"]
    assert load_f1_table(*files, overrides=overrides).f1.tolist() == [100, 100]
    with pytest.raises(PrmbookError, match="no file has 'gold'"):
        load_f1_table(*files, overrides=[*overrides, "data.columns.label=gold"])
    with pytest.raises(PrmbookError, match="line 1: .*data.columns.prediction"):
        load_f1_table(*files)


def test_retrieval_study_directories_load_as_arms(tmp_path):
    rows = [
        {"uid": "x-0", "gold_label": 1, "predicted_label": 1, "predicted_error_type": "no error"},
        {"uid": "x-1", "gold_label": -1, "predicted_label": -1, "predicted_error_type": None},
    ]
    for arm in "ab":
        (tmp_path / arm).mkdir()
        tiny.write_rows(tmp_path / arm / "predictions.jsonl", rows)
        tiny.write_rows(tmp_path / arm / "traces.jsonl", [{"uid": "x-0"}])
        tiny.write_rows(tmp_path / arm / "metrics.json", [{"f1": 1}])
    for sources in ([tmp_path], [tmp_path / "a", tmp_path / "b"]):
        results = load_results(sources)
        assert results.arms == ["a", "b"]
        assert [row["flagged_by"] for row in results.arm_set.get_rows("a")] == ["correctness", ""]
        assert results.hits.all(axis=None)
