"""`analyse --set`: declarations of an arm's references, and settings that cannot apply."""

import pytest

import tiny
from prmbook.analysis.loading import load_results
from prmbook.analysis.summaries import StudySummarizer
from prmbook.cli import main
from prmbook.errors import PrmbookError

PRMBENCH_SOLUTION = {
    "idx": "a",
    "classification": "circular",
    "modified_question": "p",
    "modified_process": ["s", "t"],
    "error_steps": [2],
}


def write_predictions(path, **columns):
    return tiny.write_rows(path, [{"id": n, "label": -n, "prediction": -n} | columns for n in range(2)])


@pytest.fixture
def sources(tmp_path):
    verdicts = [{"idx": "circular_a", "scores": {"step_level_validity_labels": [True, False]}}]
    return {
        "predictions": [write_predictions(tmp_path / "a.jsonl", arm="a")],
        "scores": [write_predictions(tmp_path / "b.jsonl", step_scores=[0.9])],
        "verdicts": [
            tiny.write_rows(tmp_path / "c.jsonl", verdicts),
            tiny.write_rows(tmp_path / "data.jsonl", [PRMBENCH_SOLUTION]),
        ],
    }


def test_roles_come_from_declarations_and_not_from_arm_names(tmp_path):
    files = [write_predictions(tmp_path / f"{name}.jsonl") for name in ("B", "rag-1.5")]
    assert load_results(files).arm_set.roles == {}
    results = load_results(files, ["arms.B.references=none", "arms.rag-1.5.references=retrieved"])
    assert results.arm_set.roles == {"A": "B", "B": "rag-1.5"}
    assert StudySummarizer(results).format_label("B") == "B (no references)"


def test_roles_come_from_columns_only_if_they_hold_settings(tmp_path):
    plain = write_predictions(tmp_path / "x.jsonl", references="none", labels="none")
    declared = write_predictions(tmp_path / "y.jsonl", references="retrieved", labels="words")
    assert load_results([plain, declared]).arm_set.roles == {"A": "x", "E": "y"}
    with pytest.raises(PrmbookError, match="labels=tokens contradicts .*y.jsonl, which records labels=words"):
        load_results([plain, declared], ["arms.y.labels=tokens"])
    unrelated = write_predictions(tmp_path / "z.jsonl", references=["a text"], labels=[1, 0])
    assert load_results([plain, unrelated]).arm_set.roles == {}


def test_arms_of_different_models_get_no_baseline_role(tmp_path):
    files = [write_predictions(tmp_path / f"{name}.jsonl", model=name) for name in "xy"]
    assert "A" not in load_results(files, ["arms={x: {references: none}, y: {references: retrieved}}"]).arm_set.roles


def test_mapped_prediction_takes_precedence_over_step_scores(tmp_path):
    file = write_predictions(tmp_path / "a.jsonl", step_scores=[0.9], guess=0)
    assert load_results([file], ["data.columns.prediction=guess"]).predictions["a", "recorded"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("predictions", ["threshold=0.9"], "no step scores"),
        ("predictions", ["data.score_scale=logits"], "data.score_scale cannot apply"),
        ("predictions", ["data.sheet=one"], "data.sheet cannot apply"),
        ("predictions", ["data.step_separator=;"], "data.step_separator cannot apply"),
        ("predictions", ["data.backslashes=literal"], "data.backslashes cannot apply"),
        ("predictions", ["data.files=subsets"], "data.files cannot apply"),
        ("predictions", ["arms.a.labels=words"], "arms.a.labels cannot apply"),
        ("scores", ["threshold=0.9", "arms.b.threshold=0.2"], "threshold cannot apply"),
        ("verdicts", ["threshold=0.9"], "line 1: a threshold needs step scores"),
        ("verdicts", ["data.score_scale=logits"], "data.score_scale cannot apply"),
        ("verdicts", ["data.labels_from=1"], "data.labels_from cannot apply"),
        ("verdicts", ["baseline=c"], "baseline cannot apply"),
        ("verdicts", ["resamples=500"], "resamples cannot apply"),
        ("verdicts", ["arms.c.group=g"], "arms.c.group cannot apply"),
    ],
)
def test_inapplicable_override_on_files_raises(sources, kind, overrides, message):
    with pytest.raises(PrmbookError, match=message):
        load_results(sources[kind], overrides)


@pytest.mark.parametrize(
    ("run", "override", "message"),
    [
        ("demo", "arms.A.references=retrieved", "which records references=none"),
        ("demo", "arms.A.labels=words", "arms.A.labels cannot apply"),
        ("demo", "data.labels_from=1", "data.labels_from cannot apply"),
        ("demo/arms/A", "data.columns.label=gold", "data.columns cannot apply"),
        ("best-of-n", "threshold=0.9", "unknown key 'threshold'"),
        ("search", "baseline=beam", "unknown key 'baseline'"),
        ("training", "seed=1", "unknown key 'seed'"),
    ],
)
def test_inapplicable_override_on_run_fails_command(stored_runs, tmp_path, capsys, run, override, message):
    assert main(["analyse", str(stored_runs / run), "--set", override, "--out", str(tmp_path)]) == 1
    assert message in capsys.readouterr().err


def test_declaration_may_repeat_stored_settings(stored_runs):
    results = load_results([stored_runs / "demo"], ["arms.E={references: retrieved, labels: words}"])
    assert results.arm_set.roles == {name: name for name in "ABCDE"}


def test_recheck_needs_gold_answers(tmp_path, capsys):
    data = tiny.write_rows(tmp_path / "a.jsonl", [{"problem": "p", "completions": ["a"], "correct": [True]}])
    study = tiny.write_study(tmp_path / "s.yaml", data={"source": data}, best_of_n={"recheck": True})
    assert main(["run", study, "--out", str(tmp_path / "out")]) == 1
    assert "best_of_n.recheck cannot apply" in capsys.readouterr().err
