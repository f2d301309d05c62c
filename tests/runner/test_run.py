"""Whole studies, through the command and papermill."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pandas as pd
import psutil
import pytest

import tiny
from prmbook import contract
from prmbook.analysis.loading import load_results
from prmbook.cli import main
from prmbook.config.model_settings import GraderSettings
from prmbook.data.synthetic import injected_effect
from prmbook.errors import PrmbookError
from prmbook.model import load_contract
from prmbook.runner.arm_stage import ArmStage
from prmbook.runner.executor import execute_notebook
from prmbook.runner.pipeline import complete_run
from prmbook.runner.run_validation import validate_run
from prmbook.runner.study_types import open_notebook_run, open_run
from prmbook.utils import file_io
from prmbook.utils.hub import fetch_model_directory
from reports import read_report

pytestmark = pytest.mark.usefixtures("warm_kernels")

COMMAND = [sys.executable, "-m", "prmbook"]
SECRET = "hf_" + "s3cret" * 6
posix = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


def read_scores(output_directory, arm="A"):
    return {row["id"]: row for row in file_io.read_rows(output_directory / "arms" / arm / "scores.jsonl")}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("run") / "a {b} é"
    assert main(["run", "demo", "--set", "data.per_subset=2", "--out", str(output_directory)]) == 0
    return output_directory


def test_demo_writes_documented_files(demo):
    f1, contrasts = (pd.read_csv(demo / "tables" / f"{name}.csv") for name in ("f1", "contrasts"))
    assert list(f1)[:7] == ["arm", "rule", "subset", "n", "error_acc", "correct_acc", "f1"]
    assert len(f1) == 5 * 2 * 4
    assert " ".join(list(contrasts)[:12]) == "first second rule sample subset delta low high gained lost p p_holm"
    assert " ".join((contrasts["first"] + contrasts.second).unique()) == "AB AC CB AD DB AE DE EB"
    assert {f"04_run_arm_{arm}.ipynb" for arm in "ABCDE"} < {path.name for path in (demo / "notebooks").iterdir()}
    assert (demo / "figures" / "error_types.pdf").read_bytes().startswith(b"%PDF")
    report = read_report(demo)
    assert all(text in report for text in ("135M demo grader", "RQ3", "What differs between the arms"))


def test_arms_share_references_and_control_matches_their_length(demo):
    arms = {arm: read_scores(demo, arm) for arm in "ABCDE"}
    for key in arms["A"]:
        for a, b, c, d, e in zip(*(arm[key]["steps"] for arm in arms.values()), strict=False):
            assert b["references"] == d["references"] == e["references"] != c["references"]
            assert (len(a["references"]), len(b["references"])) == (0, 2)
            assert c["prompt_tokens"] == pytest.approx(b["prompt_tokens"], rel=0.02)


def test_finished_run_scores_nothing_again(demo):
    before = {path: path.stat().st_mtime_ns for path in demo.glob("*/**/*") if "arm" in str(path.relative_to(demo))}
    complete_run(open_run("demo", ["data.per_subset=2"], demo))
    assert all(
        path.stat().st_mtime_ns == mtime for path, mtime in before.items() if path.suffix in (".jsonl", ".ipynb")
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("grader.precision=bf16", "precision: nf4 -> bf16"),
        ("pool.size=200", "pool: "),
        ("arms.B.labels=words", "labels"),
    ],
)
def test_changed_settings_are_rejected_and_rows_preserved(demo, capsys, change, message):
    before = read_scores(demo, "B"), (demo / "study.json").read_bytes()
    assert main(["run", "demo", "--set", change, "--out", str(demo)]) == 1
    assert message in capsys.readouterr().err
    assert (read_scores(demo, "B"), (demo / "study.json").read_bytes()) == before


def test_encoder_change_is_detected_by_content(demo, tmp_path):
    shutil.copytree(fetch_model_directory(open_run().study.retrieval.encoder), tmp_path / "encoder")
    arguments = "demo", [f"retrieval.encoder={tmp_path / 'encoder'}", "data.per_subset=2"], demo
    assert ArmStage(open_run(*arguments), "B").pending() == []
    with (tmp_path / "encoder" / "1_Pooling" / "config.json").open("a", encoding="utf-8") as file:
        file.write(" ")
    with pytest.raises(PrmbookError, match="encoder: "):
        ArmStage(open_run(*arguments), "B").pending()


def test_incomplete_arm_is_excluded_from_analysis(demo, tmp_path):
    copy = shutil.copytree(demo, tmp_path / "copy")
    file_io.write_rows(copy / "arms" / "C" / "scores.jsonl", list(read_scores(demo, "C").values())[:-1])
    results = load_results([copy])
    assert results.arms == list("ABDE")
    assert results.notes[0].startswith(f"{injected_effect.EFFECT_NOTE} Of this sample's 6 solutions")
    assert results.notes[1:] == ["Arm C has scored 5 of 6 solutions, so it is not analysed."]
    with pytest.raises(PrmbookError, match="5 of 6"):
        load_results([copy / "arms" / "C" / "scores.jsonl"])


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def dump_outputs(notebook):
    return json.dumps([cell.get("outputs") for cell in notebook.cells])


def test_exploring_applies_overrides_without_modifying_run(demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = read_all_files(demo)
    explored = execute_notebook(
        "05_contrasts", tmp_path / "a.ipynb", overrides=["data.subsets=[longer]"], out=str(demo)
    )
    assert "longer" in dump_outputs(explored)
    assert "familiar" not in dump_outputs(explored)
    (copy,) = tmp_path.glob("outputs/explored/*")
    assert not list(copy.glob("notebooks/04*")), "the rows that the run already has are not scored again"
    unchanged = execute_notebook("06_failure", tmp_path / "b.ipynb", out=str(demo))
    assert "False alarms on" in dump_outputs(unchanged)
    another = open_notebook_run("guard", ["data.per_subset=2", "arms.B.labels=words"], str(demo), exploring=True)
    assert (len(ArmStage(another, "A").pending()), len(ArmStage(another, "B").pending())) == (0, 6)
    assert read_all_files(demo) == before


def test_contract_edit_invalidates_only_affected_arms(demo, monkeypatch):
    def list_pending(arm):
        return ArmStage(open_run(str(demo)), arm).pending()

    monkeypatch.setattr(contract, "INTRODUCTION", "Some steps.")
    assert list_pending("A") == []
    with pytest.raises(PrmbookError, match="reference_prompt: "):
        list_pending("B")
    monkeypatch.setattr(contract, "CURRENT_STEP_PREFIX", "Current step: ")
    with pytest.raises(PrmbookError, match="prompt: "):
        list_pending("A")


def drop_second_half(text):
    return "".join(text.splitlines(keepends=True)[: text.count("\n") // 2])


@pytest.mark.parametrize(
    ("pattern", "corrupt", "message"),
    [
        ("solutions.jsonl", drop_second_half, "solutions.jsonl is missing, truncated or changed"),
        ("index/references-*.jsonl", drop_second_half, "is truncated"),
        ("index/pool-*.jsonl", drop_second_half, "is not the pool that arm B was run with"),
        ("arms/A/scores.jsonl", lambda text: "{}\n" + text, "scores.jsonl, line 1: damaged, since 'id' is missing"),
        ("arms/A/scores.jsonl", lambda text: text + "[]\n", "line 7: damaged"),
        ("arms/A/scores.jsonl", lambda text: text.replace('"math"', '"m"', 1), "'math' is not a probability"),
        ("arms/A/manifest.json", lambda text: "{}", "manifest.json is damaged"),
        ("study.json", lambda text: text.replace('"format": 2', '"format": 3'), "has format 3"),
    ],
)
def test_corrupt_file_is_named_in_error(demo, tmp_path, pattern, corrupt, message):
    for path in shutil.copytree(demo, tmp_path / "copy").glob(pattern):
        path.write_text(corrupt(path.read_text(encoding="utf-8")), encoding="utf-8")
    with pytest.raises(PrmbookError, match=message):
        load_results([tmp_path / "copy"])


@pytest.mark.parametrize("name", ["solutions.jsonl", "report.html", "study.json", "arms/A/notes.txt"])
def test_run_overwrites_no_user_file(small_study, tmp_path, capsys, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(tmp_path / "data.jsonl", tmp_path / name)
    before = read_all_files(tmp_path)
    assert main(["run", small_study[0], "--out", str(tmp_path)]) == 1
    assert "prmbook did not write it" in capsys.readouterr().err
    assert read_all_files(tmp_path) == before


def test_run_directory_is_rejected_as_own_input_or_output_of_another_study(demo, tmp_path, capsys):
    before = read_all_files(demo)
    tiny.write_rows(tmp_path / "p.jsonl", [{"id": "a", "label": -1, "prediction": -1}])
    for arguments, message in [
        (["run", "demo", "--set", f"data.source={demo / 'solutions.jsonl'}"], "this run's own output"),
        (["run", "demo-best-of-n"], "another kind of study"),
        (["analyse", str(tmp_path / "p.jsonl")], "whose report would be replaced"),
    ]:
        assert main([*arguments, "--out", str(demo)]) == 1
        assert message in capsys.readouterr().err
    assert read_all_files(demo) == before


def start_scoring(study, output_directory, **options):
    """Start `prmbook run`, and return its process and its kernel's once it has stored a new row."""
    initial_count = len(read_scores(output_directory))
    process = subprocess.Popen(
        [*COMMAND, "run", study, "--out", output_directory], stderr=subprocess.PIPE, text=True, **options
    )
    deadline = time.monotonic() + 120
    while len(read_scores(output_directory)) == initial_count:
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return process, psutil.Process(process.pid).children(recursive=True)[-1]


def assert_exits(process, kernel, status, message):
    assert process.wait(60) == status
    deadline = time.monotonic() + 20
    while kernel.is_running() and kernel.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline, "the kernel outlived its run"
        time.sleep(0.1)
    stderr = process.stderr.read()
    assert message in stderr.splitlines()[-1]
    assert "Traceback" not in stderr
    assert "Warning" not in stderr


@posix
def test_run_resumes_after_kernel_death_sigint_full_disk_and_sigkill(small_study, tiny_grader, capsys):
    import resource

    study, output_directory = small_study
    scores = output_directory / "arms" / "A" / "scores.jsonl"

    process, kernel = start_scoring(study, output_directory)
    kernel.suspend()
    assert main(["run", study, "--out", str(output_directory)]) == 1
    assert "Another run is scoring arm A" in capsys.readouterr().err
    kernel.kill()
    assert_exits(process, kernel, 1, "died")

    process, kernel = start_scoring(study, output_directory)
    process.send_signal(signal.SIGINT)
    assert_exits(process, kernel, 130, "interrupted")

    # Past this size a write fails as on a full disk, after tearing the last line.
    process, kernel = start_scoring(study, output_directory)
    kernel.rlimit(resource.RLIMIT_FSIZE, (scores.stat().st_size + 5000,) * 2)
    assert_exits(process, kernel, 1, "File too large")

    process, kernel = start_scoring(study, output_directory)
    process.kill()
    assert_exits(process, kernel, -signal.SIGKILL, "")

    complete_lines = scores.read_bytes().rpartition(b"\n")[0]
    scores.write_bytes(complete_lines.rpartition(b"\n")[0] + b'\n{"id": "torn')
    complete_run(run := open_run(study, output_directory=output_directory))
    assert scores.read_bytes().startswith(complete_lines.rpartition(b"\n")[0])
    assert len(file_io.read_rows(scores)) == len(run.solutions)
    stored = read_scores(output_directory)
    for row in tiny_grader.score(tiny.build_requests(run.solutions)):
        assert stored[row["id"]]["steps"] == tiny.approx_steps(row["steps"], 1e-5)


def test_larger_sample_scores_only_new_solutions_and_detects_changed_inputs(small_study, tiny_model, tmp_path):
    study, output_directory = small_study
    model = shutil.copytree(tiny_model, tmp_path / "model")
    complete_run(open_run(study, ["data.per_subset=3"], output_directory))
    first = (output_directory / "arms" / "A" / "scores.jsonl").read_bytes()
    grown = open_run(study, ["data.per_subset=5", f"grader.model={model}", "arms={A: {}, again: {}}"], output_directory)
    assert [len(stage.pending()) for stage in grown.stages] == [4, 10]
    complete_run(grown, ["A"])
    assert (output_directory / "arms" / "A" / "scores.jsonl").read_bytes().startswith(first)
    assert len(read_scores(output_directory)) == 10

    tiny.save_checkpoint(model, seed=1)
    with pytest.raises(PrmbookError, match="model: "):
        validate_run(open_run(study, [f"grader.model={model}"], output_directory))
    data = tiny.build_solution_rows(400)
    data[0]["steps"][0] += "!"
    tiny.write_rows(tmp_path / "data.jsonl", data)
    with pytest.raises(PrmbookError, match="data: "):
        validate_run(open_run(study, output_directory=output_directory))


def test_offline_run_grades_unlabelled_data_and_stores_no_token(tmp_path, pocket_grader):
    (tmp_path / "mine.csv").write_text('id,problem,steps\n=cmd(),Add 1 and 2.,"1 + 2 = 3.\n\nIt is 4."\n', "utf-8")
    (tmp_path / "mine.yaml").write_text("data: {source: mine.csv}", "utf-8")
    options = {"env": os.environ | {"HF_HUB_OFFLINE": "1", "HF_TOKEN": SECRET}, "cwd": tmp_path, "capture_output": True}
    subprocess.run([*COMMAND, "run", "mine.yaml"], check=True, **options)
    output_directory = tmp_path / "outputs" / "mine"
    assert set(pd.read_csv(output_directory / "tables" / "first_errors.csv").id) == {"'=cmd()"}
    assert "no first-error labels" in read_report(output_directory)
    assert not [path for path in output_directory.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]

    missing = subprocess.run([*COMMAND, "run", "mine.yaml", "--set", "grader.model=nobody/nothing"], **options)
    assert missing.returncode == 1
    assert b"no model of that name is cached" in missing.stderr.splitlines()[-1]


def test_leaderboard_excludes_too_long_solution_for_all_graders(tmp_path, tiny_model):
    short = tiny.save_checkpoint(tmp_path / "short", max_position_embeddings=600)
    long = {"id": "longer-99", "problem": "p", "steps": ["7" * 700], "label": -1}
    tiny.write_rows(tmp_path / "data.jsonl", [*tiny.build_solution_rows(), long])
    graders = {"one": {"model": tiny_model}, "two": {"model": short, "contract": "rlhflow-prm"}}
    (tmp_path / "board.yaml").write_text(json.dumps({"graders": graders, "data": {"source": "data.jsonl"}}), "utf-8")
    assert main(["run", str(tmp_path / "board.yaml"), "--out", str(tmp_path / "out")]) == 0
    board = pd.read_csv(tmp_path / "out" / "tables" / "leaderboard.csv")
    assert set(board.grader + " " + board.rule) == {"one full", "two threshold"}
    assert board.gap.tolist() == pytest.approx((board.f1 - board.f1.max()).tolist(), abs=1e-3)
    assert set(pd.read_csv(tmp_path / "out" / "tables" / "f1.csv").query("subset == 'mean'").n) == {8}
    assert "1 of 9 solutions are too long" in read_report(tmp_path / "out")


def test_analysis_notebook_scores_pending_work_first(small_study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    execute_notebook(
        "07_error_types", tmp_path / "by-hand.ipynb", study=small_study[0], overrides=["data.per_subset=2"]
    )
    (output_directory,) = tmp_path.glob("outputs/explored/small-*")
    assert len(read_scores(output_directory)) == 4


def test_check_warns_about_random_model_and_stores_no_score(small_study, capsys):
    study, output_directory = small_study
    assert main(["check", study, "--out", str(output_directory), "--seconds", "1"]) == 0
    stdout = capsys.readouterr().out
    assert all(
        text in stdout for text in ("400 solutions", "does not answer in this contract's tokens", "Estimated time")
    )
    assert not read_scores(output_directory)


def test_prm800k_references_match_control_length_on_processbench(real_data, tiny_model, tmp_path):
    overrides = [f"data.source={real_data / 'processbench'}", "data.per_subset=4", f"grader.model={tiny_model}"]
    run = open_run("demo", [*overrides, f"pool.source={real_data / 'prm800k'}", "pool.size=300"], tmp_path)

    build_prompts = load_contract(GraderSettings(model=tiny_model)).build_prompts
    references = {
        arm: [step for request in ArmStage(run, arm).build_requests() for step in request.references] for arm in "BCDE"
    }
    lengths = [sum(len(build_prompts("p", ["s"], step)[0].ids) for step in references[arm]) for arm in "BC"]
    assert lengths[1] == pytest.approx(lengths[0], rel=0.02)
    assert references["B"] == references["D"] == references["E"] != references["C"]
