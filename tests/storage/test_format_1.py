"""Tests on runs stored in format 1: those of `demo`, `demo-best-of-n` and `demo-search`."""

import tarfile

import pandas as pd
import pytest

from prmbook import contract
from prmbook.analysis.loading import load_results
from prmbook.cli import main
from prmbook.contracts.registry import CONTRACTS
from prmbook.errors import PrmbookError
from prmbook.model import load_grader
from prmbook.runner.arm_stage import ArmStage
from prmbook.runner.run_validation import validate_run
from prmbook.runner.study_types import open_run
from prmbook.storage import format_1, run_directory
from prmbook.utils import file_io
from prmbook.utils.model_registry import ModelFiles
from reports import read_report

pytestmark = pytest.mark.usefixtures("warm_kernels")


@pytest.fixture
def runs_directory(real_data, tmp_path):
    with tarfile.open(real_data / "format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "format-1"


@pytest.fixture
def unchanged_models(runs_directory, monkeypatch):
    """The digests that the pocket models had before they were retrained. A user's model would still be unchanged."""
    digests = {"pocket": "fbf6c8a131959b6e", "pocket-policy": "25de4bb26803b0c2"}
    digests["pocket-orm"] = run_directory.read_manifest(runs_directory / "best-of-n/arms/orm")["settings"]["model"]
    monkeypatch.setattr(ModelFiles, "digest", property(lambda files: digests[files.name]))


def read_tables_around_analysis(directory, *names):
    before = [pd.read_csv(directory / "tables" / f"{name}.csv") for name in names]
    assert main(["analyse", str(directory)]) == 0
    return zip(before, [pd.read_csv(directory / "tables" / f"{name}.csv") for name in names], strict=True)


def assert_same_estimates(before, after):
    columns = [name for name in before if name not in ("low", "high", "p", "p_holm", "detectable")]
    pd.testing.assert_frame_equal(before[columns], after[columns])


def test_demo_analysis_reproduces_stored_tables_with_accurate_summaries(runs_directory):
    names = ("f1", "contrasts", "first_errors", "profile", "control", "contamination", "calibration")
    for before, after in read_tables_around_analysis(runs_directory / "demo", *names):
        assert_same_estimates(before, after)
    report, tables = read_report(runs_directory / "demo"), runs_directory / "demo/tables"
    assert "references do better on harder subsets" not in report
    assert "In every pair, an arm is at the floor or the ceiling." in report
    flags = pd.read_csv(tables / "false_flags.csv").set_index(["arm", "stage"])
    assert flags.steps.nunique() == 1
    assert flags.percent[[("A", "stage 2"), ("B", "stage 2")]].tolist() == pytest.approx(
        [1800 / 78, 6300 / 78], abs=1e-3
    )
    assert pd.read_csv(tables / "typing_accuracy.csv").errors.nunique() == 1


def test_best_of_n_analysis_reproduces_accuracy_with_product_as_soft_product(runs_directory, browser):
    ((before, after),) = read_tables_around_analysis(runs_directory / "best-of-n", "best_of_n")
    current_names = {name: name for name in ("random", "majority", "orm", "oracle")} | {
        "prm_product": "prm_soft_product"
    }
    for old, new in current_names.items():
        assert before.accuracy[before.method == old].tolist() == after.accuracy[after.method == new].tolist()
    page = browser.new_page()
    page.goto((runs_directory / "best-of-n/report.html").as_uri() + "#id=familiar-20")
    page.wait_for_selector("#shown details[open] .scored")
    assert "Gold answer" in page.inner_text("#shown")
    correct_summaries = [text for text in page.locator("#shown summary").all_inner_texts() if "✓ right" in text]
    assert "suspect" not in correct_summaries[0], "no score of it is below 0.5, though the product of a step's three is"


def test_search_analysis_reproduces_stored_tables(runs_directory, browser):
    for before, after in read_tables_around_analysis(
        runs_directory / "search", "search", "search_ablation", "search_contrasts"
    ):
        assert_same_estimates(before, after)
    page = browser.new_page()
    page.goto((runs_directory / "search/report.html").as_uri())
    assert page.wait_for_selector(".tree .chosen").inner_text().endswith("chosen")
    assert "beam:" not in page.inner_text("#answer")
    assert "No method differs clearly from majority" in page.inner_text("#answer")


def test_run_of_earlier_pocket_grader_is_rejected(runs_directory):
    with pytest.raises(PrmbookError, match=r"holds rows made under other settings \(model: "):
        validate_run(open_run(str(runs_directory / "demo")))


@pytest.mark.usefixtures("unchanged_models")
def test_unfinished_arm_resumes_only_with_unchanged_prompts(runs_directory, monkeypatch):
    scores_path = runs_directory / "demo" / "arms" / "B" / "scores.jsonl"
    rows = file_io.read_rows(scores_path)
    file_io.write_rows(scores_path, rows[:-1])
    with monkeypatch.context() as patch:
        patch.setattr(contract, "INTRODUCTION", "Some steps.")
        with pytest.raises(PrmbookError, match="arms/B holds rows made under other settings"):
            validate_run(open_run(str(runs_directory / "demo")))
    arm = ArmStage(open_run(str(runs_directory / "demo")), "B")
    with arm.hold_lock():  # in this process, where the model has its earlier digest
        grader = load_grader(**arm.resolved_arm.grader.non_default_keys)
        arm.store_rows(grader.score(arm.build_requests()), grader.device)
    *previous_rows, new_row = file_io.read_rows(scores_path)
    assert previous_rows == rows[:-1]
    assert new_row["steps"][0]["references"] == rows[-1]["steps"][0]["references"]
    assert load_results([runs_directory / "demo"]).arms == list("ABCDE")


@pytest.mark.usefixtures("unchanged_models")
def test_finished_best_of_n_has_no_pending_work(runs_directory):
    run = open_run(str(runs_directory / "best-of-n"))
    validate_run(run)
    assert [len(stage.pending()) for stage in run.stages] == [0, 0, 0]


@pytest.mark.parametrize("name", ["demo", "best-of-n"])
def test_truncated_solutions_file_is_rejected(runs_directory, capsys, name):
    rows = file_io.read_rows(runs_directory / name / "solutions.jsonl")
    file_io.write_rows(runs_directory / name / "solutions.jsonl", rows[: len(rows) // 2])
    assert main(["analyse", str(runs_directory / name)]) == 1
    assert "solutions.jsonl is truncated" in capsys.readouterr().err


@pytest.mark.parametrize("name", CONTRACTS)
def test_built_in_contract_keeps_format_1_prompts(name):
    assert format_1.has_same_prompts(name, with_references=True)
