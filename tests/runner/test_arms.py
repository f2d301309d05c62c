"""Arms that differ in the grader itself: one study is run once, and loaded in several ways."""

import shutil

import pandas as pd
import pytest
import transformers

import tiny
from prmbook.analysis.loading import load_results
from prmbook.backends import hf_grader
from prmbook.cli import main
from prmbook.engine import pretrained
from prmbook.errors import PrmbookError
from prmbook.runner.arm_stage import ArmStage
from prmbook.runner.pipeline import complete_run
from prmbook.runner.study_types import open_run
from prmbook.utils import file_io

pytestmark = pytest.mark.usefixtures("warm_kernels")


@pytest.fixture(scope="module")
def run_path(tmp_path_factory, tiny_model):
    directory = tmp_path_factory.mktemp("arms")
    for seed in (1, 2):
        tiny.save_adapter(
            directory / f"lora-{seed}", transformers.AutoModelForCausalLM.from_pretrained(tiny_model), seed=seed
        )
    arms = {
        "base": {},
        "both": {"grader": {"precision": "nf4", "instruction": "Check the step."}},
        "seed1": {"grader": {"adapter": "lora-1"}, "group": "tuned"},
        "seed2": {"grader": {"adapter": "lora-2"}, "group": "tuned"},
        "bm25": {"references": "retrieved", "encoder": "bm25"},
    }
    shared = {"grader": {"model": tiny_model, "precision": "fp32"}, "pool": {"source": "generated", "size": 200}}
    data = {"source": tiny.write_rows(directory / "data.jsonl", tiny.build_solution_rows(16))}
    path = tiny.write_study(directory / "mine.yaml", arms=arms, baseline="base", data=data, **shared)
    assert main(["run", path, "--out", str(directory / "out")]) == 0
    (directory / "data.jsonl").unlink()  # the run directory must not need its source
    return directory / "out"


def test_contrasts_name_differing_settings(run_path):
    contrasts = pd.read_csv(run_path / "tables" / "contrasts.csv").drop_duplicates("second")
    assert set(contrasts["first"]) == {"base"}
    assert contrasts[["second", "differs_in", "confounded"]].to_numpy().tolist() == [
        ["both", "precision, instruction", True],
        ["tuned", "adapter", False],
        ["bm25", "references", False],
    ]
    f1 = pd.read_csv(run_path / "tables" / "f1.csv").query("subset == 'mean' and rule == 'full'").set_index("arm").f1
    assert f1.tuned == pytest.approx((f1.seed1 + f1.seed2) / 2, abs=1e-3)


def test_every_grader_override_changes_scores(run_path):
    results = load_results([run_path])
    first_scores = {results.arm_set.get_rows(arm)[0]["steps"][0]["math"] for arm in results.arms}
    assert len(first_scores) == 5


def test_arms_from_separate_runs_are_compared(run_path, tmp_path):
    other = shutil.copytree(run_path, tmp_path / "other")
    results = load_results([run_path / "arms" / "base", other / "arms" / "both", other / "arms" / "base"])
    assert results.arm_set.find_differences("out base", "both") == ["precision", "instruction"]
    assert results.arm_set.find_differences("out base", "other base") == []
    assert set(load_results([run_path, other]).arm_set.groups) == {"out tuned", "other tuned"}


def test_roles_require_arms_that_differ_only_in_references(run_path):
    assert load_results([run_path]).arm_set.roles == {"A": "base", "B": "bm25"}
    assert "A" not in load_results([run_path / "arms" / "both", run_path / "arms" / "bm25"]).arm_set.roles
    assert "A" not in load_results([run_path], ["arms.bm25.threshold=0.6"]).arm_set.roles


def test_skipped_row_is_retried_only_after_context_length_grows(tmp_path, tiny_model, monkeypatch):
    data = tiny.write_rows(tmp_path / "d.jsonl", [{"id": "x", "problem": "7" * 300, "steps": ["a"], "label": -1}])
    path = tiny.write_study(
        tmp_path / "s.yaml", grader={"model": tiny_model, "precision": "fp32"}, data={"source": data}
    )

    def score_pending():
        (arm,) = open_run(path, output_directory=tmp_path / "out").stages
        with arm.hold_lock():
            arm.store_rows(arm.load_model().score(arm.build_requests()), "cpu")
        assert arm.pending() == []
        return arm.load_rows()["x"]

    with monkeypatch.context() as patch:
        for module in (pretrained, hf_grader):
            patch.setattr(module, "get_context_length", lambda config: 200)
        assert score_pending()["context_length"] == 200
    assert set(score_pending()) == {"id", "subset", "label", "n_steps", "steps"}


def test_lower_threshold_scores_only_missing_steps(run_path, tiny_grader, tmp_path):
    copy = shutil.copytree(run_path, tmp_path / "copy")
    before = ArmStage(open_run(str(copy)), "base").load_rows()
    with pytest.raises(PrmbookError, match="needs the steps after it"):
        load_results([copy], ["threshold=0"]).predictions  # noqa: B018
    assert ArmStage(open_run(str(copy), ["threshold=0.7"]), "base").pending() == []

    run = open_run(str(copy), ["all_steps=true"])
    requests = ArmStage(run, "base").pending()
    assert requests
    assert all(request.start == len(before[request.solution.id]["steps"]) for request in requests)
    complete_run(run, ["base"])
    after = {row["id"]: row for row in file_io.read_rows(copy / "arms" / "base" / "scores.jsonl")}
    assert len(file_io.read_rows(copy / "arms" / "base" / "scores.jsonl")) == len(before)
    for row in tiny_grader.score(tiny.build_requests(run.solutions)):
        assert after[row["id"]]["steps"] == tiny.approx_steps(row["steps"], 1e-5)
        assert after[row["id"]]["steps"][0] == before[row["id"]]["steps"][0]
