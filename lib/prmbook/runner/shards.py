"""Split a stage's work by problem, and run a papermill job for each shard through submitit."""

import getpass
import heapq
import json
import os
import shutil
import subprocess
import threading
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm
lazy import submitit
lazy import torch
lazy from submitit.helpers import DelayedSubmission

from prmbook.config.section_settings import ShardSettings
from prmbook.errors import PrmbookError
from prmbook.records import Row, compute_digest
from prmbook.runner.executor import execute_notebook
from prmbook.runner.run import Run
from prmbook.runner.stage_interface import StageInterface
from prmbook.utils import file_io, output_registry

MAX_ATTEMPTS = 2  # for each shard
CPUS_PER_GPU_JOB = 4  # for tokenizing and building prefix trees while the GPU computes


def balance_shards(costs: Mapping[str, float], count: int) -> list[list[str]]:
    """Assign the problems in `costs` to at most `count` shards: in descending cost, each to the least loaded."""
    shards: list[list[str]] = [[] for _ in range(min(count, len(costs)))]
    loads = [(0.0, index) for index in range(len(shards))]
    for problem in sorted(costs, key=lambda problem: -costs[problem]):
        load, index = loads[0]
        heapq.heapreplace(loads, (load + costs[problem], index))
        shards[index].append(problem)
    return shards


@dataclass
class ShardJob:
    """The callable that submitit pickles."""

    notebook_name: str
    output_path: Path
    parameters: dict[str, Any]
    environment: dict[str, str] = field(default_factory=dict)
    parent_pid: int | None = None  # a local job exits with this process
    failures: list[str] = field(default_factory=list)

    def __call__(self) -> str | None:
        """Execute the notebook. Return None, or the error message."""
        os.environ.update(self.environment)
        if self.parent_pid:
            parent = psutil.Process(self.parent_pid)
            threading.Thread(target=lambda: (parent.wait(), os._exit(1)), daemon=True).start()
        try:
            execute_notebook(self.notebook_name, self.output_path, **self.parameters)
        except PrmbookError as error:
            return str(error)
        return None

    def checkpoint(self) -> Any:
        """On pre-emption, ask Slurm for the same job again. Its finished rows are already on disk."""
        return DelayedSubmission(self)


def _build_sbatch_options(settings: ShardSettings) -> Row:
    options: Row = {"requeue": True} | {key.replace("-", "_"): value for key, value in settings.sbatch.items()}
    if not any(key.startswith("cpus_per_") for key in options):
        has_gpu = "gpu" in options.get("gres", "") or any(key.startswith("gpus") for key in options)
        options["cpus_per_task"] = CPUS_PER_GPU_JOB if has_gpu else 1
    return options


def _create_executor(settings: ShardSettings, log_directory: Path) -> Any:
    if os.name != "posix":
        raise PrmbookError("`shards` needs Linux or macOS, as submitit does.")
    if settings.scheduler == "local":
        executor: Any = submitit.LocalExecutor(log_directory)
        executor.update_parameters(timeout_min=10**6)
        return executor
    if not shutil.which("sbatch"):
        raise PrmbookError("shards.scheduler is slurm, but there is no `sbatch` on the PATH.")
    executor = submitit.SlurmExecutor(log_directory, max_num_timeout=1000)
    # submitit would send a default wckey, which some sites reject.
    executor.update_parameters(
        job_name="prmbook", time=settings.minutes, wckey=None, additional_parameters=_build_sbatch_options(settings)
    )
    return executor


def _build_worker_environments(count: int) -> list[dict[str, str]]:
    """Return the environment of each concurrent worker: one per GPU, or else `count`. They share the CPU cores."""
    indices = [str(index) for index in range(torch.cuda.device_count())]
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(indices)).split(",")[: len(indices)]
    threads = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // (len(gpus) or count), 1))}
    return [threads | {"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus] or [threads] * count


def _query_squeue(jobs: list[Any]) -> list[bool]:
    """Return whether squeue lists each job. submitit would ask sacct, which needs accounting on the cluster."""
    command = ["squeue", "--noheader", "--array", "--format=%i", "--user", getpass.getuser()]
    result = subprocess.run(command, capture_output=True, text=True)
    return [bool(result.returncode) or job.job_id in result.stdout.split() for job in jobs]


def _get_error_message(job: Any) -> str | None:
    if not job.paths.result_pickle.exists():
        return f"it was cancelled or killed (see {job.paths.stderr})"
    return f"see {job.paths.stderr}" if job.exception() else job.result()


def _build_jobs(
    run: Run, notebook_name: str, directory: Path, shards: list[list[str]], parameters: Row
) -> list[ShardJob]:
    batch_id, jobs = uuid.uuid4().hex[:8], []
    for index, problems in enumerate(shards):
        shard_path = directory / f"{batch_id}-{index}.json"
        shard_path.write_text(json.dumps([compute_digest(problem) for problem in problems]), encoding="utf-8")
        path = output_registry.register_output(run.output_directory, f"notebooks/{directory.name}.shard-{index}.ipynb")
        shard_parameters = {"out": str(run.output_directory), "shard": str(shard_path), "exploring": False}
        jobs.append(ShardJob(notebook_name, path, parameters | shard_parameters))
    return jobs


class _ShardQueue:
    """A queue that submits shards as workers become free, and retries those that fail."""

    def __init__(self, shards: list[ShardJob], settings: ShardSettings, log_directory: Path) -> None:
        self.executor, self.is_local = _create_executor(settings, log_directory), settings.scheduler == "local"
        self.waiting = list(shards)
        self.running: list[tuple[ShardJob, Any]] = []
        self.free_workers = _build_worker_environments(len(shards)) if self.is_local else []

    def submit_waiting(self) -> None:
        while self.waiting and self.free_workers:
            shard = self.waiting.pop(0)
            shard.environment, shard.parent_pid = self.free_workers.pop(), os.getpid()
            self.running.append((shard, self.executor.submit(shard)))
        if self.waiting and not self.is_local:
            with self.executor.batch():  # one job array
                self.running += [(shard, self.executor.submit(shard)) for shard in self.waiting]
            self.waiting = []

    def collect_finished(self) -> None:
        time.sleep(1 if self.is_local else 5)
        jobs = [job for _, job in self.running]
        alive = [not job.done() for job in jobs] if self.is_local else _query_squeue(jobs)
        for (shard, job), is_alive in zip(list(self.running), alive, strict=True):
            if is_alive:
                continue
            self.running.remove((shard, job))
            if self.is_local:
                self.free_workers.append(shard.environment)
            if message := _get_error_message(job):
                shard.failures.append(message)
                if len(shard.failures) < MAX_ATTEMPTS:
                    self.waiting.append(shard)


def run_shards(run: Run, stage: StageInterface, suffix: str, costs: Mapping[str, float], parameters: Row) -> None:
    """Execute the stage's first notebook on shards of the problems in `costs`, and merge their rows."""
    settings, label = run.study.shards, stage.chapters[0] + suffix
    assert settings
    # Queued jobs of an earlier run stop when their shard files are missing.
    directory = output_registry.register_output(run.output_directory, "shards") / label
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    shards = _build_jobs(run, stage.chapters[0], directory, balance_shards(costs, settings.count), parameters)
    queue = _ShardQueue(shards, settings, directory / "logs")
    with tqdm(desc=f"{label}, {len(shards)} shards", total=len(stage.pending()), smoothing=0) as progress:
        try:
            while queue.waiting or queue.running:
                queue.submit_waiting()
                queue.collect_finished()
                row_count = sum(part.read_bytes().count(b"\n") for part in file_io.list_part_files(stage.rows_file))
                progress.update(row_count - progress.n)
        finally:
            for _, job in queue.running:
                job.cancel(check=False)
    file_io.merge_parts(stage.folder)
    if failed := [shard for shard in shards if len(shard.failures) == MAX_ATTEMPTS]:
        raise PrmbookError(
            f"{len(failed)} of {len(shards)} shards failed twice, such as {failed[0].output_path.stem}: "
            f"{failed[0].failures[-1]}. Run the same command to resume."
        )
