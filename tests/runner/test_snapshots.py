"""A run resolves its study once, and stores no row that disagrees with study.json."""

import shutil

import pytest
import transformers

import tiny
from prmbook import paths
from prmbook.cli import main
from prmbook.errors import PrmbookError
from prmbook.report.builders import Report
from prmbook.runner import pipeline, stage_runner
from prmbook.runner.analysis_inputs import resolve_analysis_inputs
from prmbook.runner.arm_stage import ArmStage
from prmbook.runner.executor import execute_notebook
from prmbook.runner.run_description import write_run_description
from prmbook.runner.study_types import open_notebook_run, open_run
from prmbook.storage import run_directory
from prmbook.utils import file_io

pytestmark = pytest.mark.usefixtures("warm_kernels")

CONTRACT = "from prmbook.contracts.third_party import RlhflowPrm\n\nclass Mine(RlhflowPrm):\n    separator = ' '\n"


@pytest.fixture
def study(tmp_path, tiny_model):
    """Two arms: A with an adapter, and B with a contract file."""
    for seed in (1, 2):
        tiny.save_adapter(
            tmp_path / f"lora-{seed}", transformers.AutoModelForCausalLM.from_pretrained(tiny_model), seed
        )
    (tmp_path / "mine.py").write_text(CONTRACT, encoding="utf-8")
    tiny.write_rows(tmp_path / "data.jsonl", tiny.build_solution_rows(4))
    arms = {"A": {"grader": {"adapter": "lora-1"}}, "B": {"grader": {"contract": "mine.py"}}}
    grader = {"model": tiny_model, "precision": "fp32"}
    return tiny.write_study(tmp_path / "s.yaml", grader=grader, data={"source": "data.jsonl"}, arms=arms)


def call_before_kernel(monkeypatch, callback):
    """Call `callback` once, after the command has resolved its study and before its first kernel starts."""
    run_notebook = stage_runner.run_notebook

    def start_kernel(*arguments, **parameters):
        monkeypatch.setattr(stage_runner, "run_notebook", run_notebook)
        callback(parameters)
        return run_notebook(*arguments, **parameters)

    monkeypatch.setattr(stage_runner, "run_notebook", start_kernel)


def test_yaml_edit_and_concurrent_command_do_not_affect_running_arm(study, tmp_path, monkeypatch, capsys):
    output_directory, expected = tmp_path / "out", open_run(study).stages[0].settings

    def edit_study_and_run_concurrently(_):
        pipeline.complete_run(open_run(study, ["grader.device=cpu", "data.per_subset=1"], output_directory), ["B"])
        text = (tmp_path / "s.yaml").read_text(encoding="utf-8")
        (tmp_path / "s.yaml").write_text(text.replace("lora-1", "lora-2"), encoding="utf-8")
        assert main(["run", study, "--arm", "B", "--out", str(output_directory)]) == 1
        assert "with other settings for arms/A (adapter: " in capsys.readouterr().err

    call_before_kernel(monkeypatch, edit_study_and_run_concurrently)
    pipeline.complete_run(open_run(study, output_directory=output_directory), ["A"])
    assert run_directory.read_manifest(output_directory / "arms/A")["settings"] == expected
    assert len(file_io.read_rows(output_directory / "arms/A/scores.jsonl")) == 4
    stored_arms = run_directory.read_description(output_directory)["study"]["arms"]
    assert stored_arms["A"]["grader"]["adapter"].endswith("lora-1")


def test_run_fails_if_adapter_is_replaced_before_kernel_starts(study, tmp_path, monkeypatch, capsys):
    call_before_kernel(
        monkeypatch, lambda _: shutil.copytree(tmp_path / "lora-2", tmp_path / "lora-1", dirs_exist_ok=True)
    )
    assert main(["run", study, "--out", str(tmp_path / "out")]) == 1
    assert "changed during the run (adapter: " in capsys.readouterr().err
    assert not list(tmp_path.glob("out/arms/*/scores.jsonl"))


@pytest.mark.parametrize(("file_name", "setting"), [("mine.py", "contract"), ("template.txt", "instruction")])
def test_no_row_is_stored_after_file_content_changes(study, tmp_path, file_name, setting):
    (tmp_path / "template.txt").write_text("{problem} {tagged_response}", encoding="utf-8")
    critic = [f"arms.B.grader={{contract: critic, instruction: '{tmp_path / 'template.txt'}'}}"]
    stage = ArmStage(open_run(study, critic if setting == "instruction" else [], tmp_path / "out"), "B")

    def generate_rows():
        (tmp_path / file_name).touch()
        yield {"id": "before"}
        with (tmp_path / file_name).open("a", encoding="utf-8") as file:
            file.write("# edited")
        yield {"id": "after"}

    with stage.hold_lock(), pytest.raises(PrmbookError, match=rf"changed during the run \({setting}: "):
        stage.append(stage.rows_file, generate_rows())
    assert file_io.read_rows(stage.rows_file) == [{"id": "before"}]


def test_queued_job_uses_snapshot_until_other_settings_replace_it(study, tmp_path, monkeypatch):
    output_directory, jobs = tmp_path / "out", []
    monkeypatch.setattr(
        stage_runner, "run_shards", lambda run, stage, suffix, costs, parameters: jobs.append(parameters)
    )
    run = open_run(study, ["shards.count=2"], output_directory)
    pipeline.complete_run(run, ["A"])
    (tmp_path / "s.yaml").rename(tmp_path / "moved.yaml")
    late_job = jobs[0]["study"], jobs[0]["overrides"], str(output_directory), False
    assert open_notebook_run(*late_job).study == run.study
    changes = ["shards.count=2", f"arms.A.grader.adapter={tmp_path / 'lora-2'}"]
    pipeline.complete_run(open_run(str(tmp_path / "moved.yaml"), changes, output_directory), ["B"])
    with pytest.raises(PrmbookError, match="other settings has replaced this job's snapshot"):
        open_notebook_run(*late_job)


def test_papermill_runs_arm_and_analysis_repeats_after_study_json_changes(study, tmp_path, monkeypatch):
    output_directory, thresholds = tmp_path / "by-hand", []
    parameters = {"study": study, "arm": "B", "overrides": ["all_steps=true"], "out": str(output_directory)}
    execute_notebook("04_run_arm", tmp_path / "arm.ipynb", **parameters)
    assert len(file_io.read_rows(output_directory / "arms/B/scores.jsonl")) == 4

    def record_threshold(*_, **__):
        thresholds.append(run_directory.read_description(output_directory)["study"].get("threshold"))
        write_run_description(open_run(study, ["all_steps=true", "threshold=0.7"], output_directory))

    monkeypatch.setattr(pipeline, "run_notebook", record_threshold)
    monkeypatch.setattr(Report, "write", lambda report, executed: report)
    report = pipeline.analyse_results([output_directory], output_directory)
    assert set(report.context["results"].predictor.thresholds.values()) == {0.7}
    assert thresholds[0] is None
    assert thresholds[-len(report.notebook_names) :] == [0.7] * len(report.notebook_names)


@pytest.mark.parametrize(("study_name", "overrides"), [("", []), ("demo", []), ("", ["threshold=0.7"])])
@pytest.mark.parametrize("directory_name", ["report", "mistyped"])
def test_analysis_starts_no_work_in_directory_without_run(tmp_path, study_name, overrides, directory_name):
    (tmp_path / "report").mkdir()
    (tmp_path / "report/report.html").touch()
    with pytest.raises(PrmbookError, match=f"{directory_name} holds no run"):
        resolve_analysis_inputs(study_name, overrides, str(tmp_path / directory_name), [], exploring=True)
    assert [path.name for path in tmp_path.rglob("*")] == ["report", "report.html"]


def test_file_exports_default_to_outputs_and_never_overwrite_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (
        resolve_analysis_inputs("", [], "", ["a.csv"], exploring=False).export_directory
        == tmp_path / "outputs/analysis"
    )
    file_io.write_json(tmp_path / "run/study.json", {"format": 2, "study": {}})
    with pytest.raises(PrmbookError, match="whose tables would be replaced"):
        resolve_analysis_inputs("", [], "run", ["a.csv"], exploring=False)


def test_paths_resolve_against_parent_only_in_book_notebooks_directory(tmp_path, monkeypatch):
    (tmp_path / "notebooks").mkdir()
    for directory, seed in ((tmp_path, 1), (tmp_path / "notebooks", 2)):
        tiny.write_study(directory / "mine.yaml", seed=seed)
    monkeypatch.chdir(tmp_path / "notebooks")
    assert [open_run(name).study.seed for name in ("./mine.yaml", "mine.yaml", "../mine.yaml")] == [2, 2, 1]
    assert open_run("mine.yaml").output_directory == tmp_path / "notebooks/outputs/mine"
    shutil.copy(paths.NOTEBOOKS / "04_run_arm.py", tmp_path / "notebooks")
    assert [open_run(name).study.seed for name in ("./mine.yaml", "mine.yaml", "../mine.yaml")] == [2, 1, 1]
    assert open_run("mine.yaml").output_directory == tmp_path / "outputs/mine"
