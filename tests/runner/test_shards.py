"""Studies that are split into shards, on local workers and on Slurm."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from prmbook.config.section_settings import ShardSettings
from prmbook.runner import shards as sharding
from prmbook.runner.arm_stage import ArmStage
from prmbook.runner.pipeline import complete_run
from prmbook.runner.shards import balance_shards
from prmbook.runner.study_types import open_run
from prmbook.utils import file_io

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="submitit needs POSIX")]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def assert_matches_unsharded_scores(run, grader):
    stored = file_io.read_rows(run.output_directory / "arms/A/scores.jsonl")
    expected = {row["id"]: row for row in grader.score(tiny.build_requests(run.solutions))}
    assert sorted(row["id"] for row in stored) == sorted(expected)
    for row in stored:
        assert expected[row["id"]] == row | {"steps": tiny.approx_steps(row["steps"], 1e-5)}
    assert not list(run.output_directory.rglob("*.part"))


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=40), st.integers(1, 9))
def test_shards_cover_every_problem_and_loads_differ_by_at_most_one_problem(sizes, count):
    tokens = {str(index): size for index, size in enumerate(sizes)}
    shards = balance_shards(tokens, count)
    assert sorted(problem for shard in shards for problem in shard) == sorted(tokens)
    loads = [sum(tokens[problem] for problem in shard) for shard in shards]
    assert max(loads) - min(loads) <= max(sizes)


def test_local_workers_resume_from_part_files_of_another_shard_count(small_study, tiny_grader):
    study, output_directory = small_study
    run = open_run(study, ["data.per_subset=10", "shards.count=2"], output_directory)
    stage = ArmStage(run, "A")
    with stage.hold_lock():
        stage.store_rows([], "cpu")
    rows = list(tiny_grader.score(tiny.build_requests(run.solutions[:3])))
    for index, row in enumerate(rows):
        file_io.write_rows(stage.folder / f"scores.jsonl.old-{index}.part", [row, rows[0]])
    complete_run(run)
    assert_matches_unsharded_scores(run, tiny_grader)
    assert len(list((output_directory / "notebooks").glob("*.shard-*.ipynb"))) == 2


def test_candidate_sampling_is_sharded(tmp_path, tiny_model):
    best_of_n = {"n": 2, "policy": {"model": tiny_model, "precision": "fp32", "max_new_tokens": 4}}
    settings = {"data": {"per_subset": 1}, "best_of_n": best_of_n, "shards": {"count": 2}}
    (tmp_path / "study.yaml").write_text(json.dumps(settings), "utf-8")
    complete_run(run := open_run(str(tmp_path / "study.yaml"), output_directory=tmp_path))
    assert len(file_io.read_rows(run.stages[0].rows_file)) == 8
    assert run.stages[0].pending() == []


def test_search_is_sharded(tmp_path, tiny_model):
    overrides = ["data.per_subset=2", "data.subsets=[familiar]", "shards={count: 2}"]
    overrides += ["search.budgets=[60]", "search.methods=[majority]", "search.ablation=false"]
    overrides.append(f"search.policies=[{{model: '{tiny_model}', precision: fp32, max_new_tokens: 4}}]")
    complete_run(run := open_run("demo-search", overrides, tmp_path))
    (stage,) = run.stages
    assert sorted(row["key"] for row in file_io.read_rows(stage.rows_file)) == sorted(job.key for job in stage.jobs)
    assert len(list(tmp_path.glob("notebooks/*.shard-*.ipynb"))) == 2
    assert not list(tmp_path.rglob("*.part"))


@pytest.fixture
def slurm(monkeypatch):
    # In a PID namespace the daemons can signal only their own jobs, and all of them end together.
    unshare_command = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if not shutil.which("slurmctld") or os.geteuid() or subprocess.run([*unshare_command, "true"]).returncode:
        pytest.skip("needs root, PID namespaces, and Debian's slurmctld, slurmd, slurm-client and munge")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as state:
        monkeypatch.setenv("SLURM_CONF", f"{state}/slurm.conf")
        cluster = subprocess.Popen([*unshare_command, "bash", Path(__file__).parents[1] / "support/slurm.sh", state])
        try:
            wait_until(lambda: Path(state, "slurmd.pid").exists(), 30)
            wait_until(lambda: b"idle" in subprocess.run(["sinfo"], capture_output=True).stdout, 30)
            yield
        finally:
            cluster.kill()
            cluster.wait()


def test_slurm_retries_cancelled_shard_and_requeues_preempted_shard(slurm, small_study, tiny_grader):
    study, output_directory = small_study
    setting = "shards={count: 2, scheduler: slurm}"
    process = subprocess.Popen(
        [sys.executable, "-m", "prmbook", "run", study, "--set", setting, "--out", output_directory]
    )

    def query_queue(*fields):
        command = ["squeue", "--noheader", "--array", "--sort=i", f"--format={' '.join(fields)}"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()

    try:
        wait_until(lambda: sum(bool(file_io.read_rows(part)) for part in output_directory.glob("arms/A/*.part")) == 2)
        cancelled, preempted = query_queue("%i")
        subprocess.run(["scancel", cancelled], check=True)
        subprocess.run(["scancel", "--signal=USR2", preempted], check=True)  # the warning that Slurm sends
        wait_until(lambda: f"{preempted} PENDING" in query_queue("%i", "%T"))
        # Skip its 2 minutes, but not the second in which it was killed: Slurm would refuse its credential.
        subprocess.run(["scontrol", "update", f"JobId={preempted}", "StartTime=now+4"], check=True)
        assert process.wait(240) == 0
    finally:
        process.kill()
    assert_matches_unsharded_scores(open_run(study, output_directory=output_directory), tiny_grader)
    assert len(list(output_directory.glob("shards/*/logs/*_log.err"))) == 3
    script = next(output_directory.glob("shards/*/logs/*_submission.sh")).read_text(encoding="utf-8")
    assert "--cpus-per-task=1" in script
    assert "wckey" not in script


@pytest.mark.parametrize(("sbatch", "cpus"), [({"gres": "gpu:1"}, 4), ({"gpus": "1", "cpus-per-task": "8"}, "8")])
def test_slurm_gpu_job_requests_cpus(sbatch, cpus):
    assert sharding._build_sbatch_options(ShardSettings(count=2, sbatch=sbatch))["cpus_per_task"] == cpus
