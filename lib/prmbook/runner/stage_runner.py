"""Run the stages that have pending work: lock them, then execute their notebooks or shards."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from prmbook.backends.deployments import get_deployment
from prmbook.runner import serving
from prmbook.runner.run import Run
from prmbook.runner.run_description import write_run_description
from prmbook.runner.run_validation import validate_run
from prmbook.runner.stage_interface import StageInterface
from prmbook.runner.stages import hold_run_snapshot
from prmbook.utils import file_io, output_registry
lazy from prmbook.runner.executor import run_notebook
lazy from prmbook.runner.kernels import share_imports
lazy from prmbook.runner.shards import run_shards


def probe_servers(stages: Sequence[StageInterface]) -> Iterator[str]:
    """Probe the servers of each stage that has pending work, or will get some from a shared stage before it."""
    for index, stage in enumerate(stages):
        served = [(model, needs) for model, needs in stage.list_requirements() if get_deployment(model).is_remote]
        if served and any(other.pending() for other in stages[: index + 1] if other is stage or other.is_shared):
            for settings, requirements in served:
                yield serving.probe_server(stage.folder, settings, requirements)


def _execute_stage(run: Run, stage: StageInterface, snapshot_path: Path) -> None:
    parameters = {"study": str(snapshot_path), "overrides": []} | ({"arm": stage.arm} if stage.arm else {})
    suffix = f"_{stage.arm}" if stage.arm else ""
    if run.study.shards and (costs := stage.estimate_costs()):
        run_shards(run, stage, suffix, costs, parameters)
    else:
        for notebook_name in stage.chapters:
            run_notebook(notebook_name, run.output_directory, suffix, **parameters)


def complete(run: Run, stages: Sequence[StageInterface]) -> None:
    """Do the pending work of `stages`, in order. A finished stage starts no kernel."""
    validate_run(run)
    for line in dict.fromkeys(probe_servers(stages)):
        print(line, file=sys.stderr)
    with ExitStack() as stack:
        # These locks are acquired first, so that a run which fails to acquire one has changed nothing.
        for stage in stages:
            output_registry.register_output(run.output_directory, stage.folder_name)
            if not stage.is_shared:
                stack.enter_context(file_io.hold_lock(stage.folder / ".run.lock", stage.lock_error_message))
        snapshot_path = stack.enter_context(hold_run_snapshot(run))
        write_run_description(run)
        for stage in stages:
            with file_io.hold_lock(stage.folder / ".stage.lock"):
                file_io.merge_parts(stage.folder)
                if stage.pending():
                    stack.enter_context(share_imports(for_models=not run.study.shards))
                    _execute_stage(run, stage, snapshot_path)
                    if stage.is_shared:
                        write_run_description(run)
