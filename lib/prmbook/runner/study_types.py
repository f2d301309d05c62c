"""The study types with their stages, and the functions that open a run of any type."""

import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from prmbook import paths
from prmbook.config.constants import SNAPSHOT_SUFFIX
from prmbook.config.loader import find_study
from prmbook.config.study_config import StudyConfig
from prmbook.errors import PrmbookError
from prmbook.records import compute_digest
from prmbook.runner.arm_stage import ArmStage
from prmbook.runner.candidate_stage import CandidateStage
from prmbook.runner.inputs import questions_of, read_excluded_problems, read_solution_inputs
from prmbook.runner.reference_stage import ReferenceStage
from prmbook.runner.run import Kind, Run, Shard
from prmbook.runner.search_stage import SearchStage
from prmbook.runner.stages import Stage
from prmbook.runner.study_loader import load_study
from prmbook.runner.training_stage import TrainingStage
from prmbook.storage import run_directory
from prmbook.utils import file_io, output_registry


def _build_scoring_stages(run: Run) -> list[Stage]:
    reference_stages = [ReferenceStage(run)] if run.study.uses_pool else []
    return [*reference_stages, *(ArmStage(run, name) for name in run.study.arm_names)]


KINDS = {
    "arms": Kind(read_solution_inputs, _build_scoring_stages),
    "best_of_n": Kind(questions_of, lambda run: [CandidateStage(run), *_build_scoring_stages(run)]),
    "search": Kind(questions_of, lambda run: [SearchStage(run)]),
    "training": Kind(read_excluded_problems, lambda run: [TrainingStage(run)]),
}


def open_run(study: str = "demo", overrides: Sequence[str] = (), output_directory: str | Path = "") -> Run:
    """Open `study` without writing: a YAML file, a bundled name, or a run directory, which is then the default one."""
    config, study_path = load_study(study, overrides), find_study(study)
    default_directory = study_path if study_path.is_dir() else paths.get_outputs_directory() / config.name
    return Run(
        config, KINDS[config.kind], paths.resolve_path(output_directory or default_directory), study_path.is_dir()
    )


def _matches_stored_run(run: Run) -> bool:
    if not file_io.is_run_description(run.output_directory / run_directory.DESCRIPTION):
        return False
    description = run_directory.read_description(run.output_directory)
    execution_keys = {"shards", "batch_tokens"}
    stored = StudyConfig(**description["study"]).model_dump(exclude=execution_keys)
    if stored != run.study.model_dump(exclude=execution_keys):
        return False
    return not description["sample"] or description["sample"]["digest"] == run.inputs.digest


def _copy_run(run: Run) -> Run:
    """Return the same study in a directory under `outputs/explored`, initialized with the rows of `run` that match."""
    source = run.output_directory
    digest = compute_digest(str(source), run.study.model_dump(), run.inputs.digest)
    target = paths.get_outputs_directory() / "explored" / f"{run.study.name}-{digest[:8]}"
    copy = Run(run.study, run.kind, target)
    copy.inputs = run.inputs
    if not target.exists():
        ignore = shutil.ignore_patterns(".*", "*.part")  # locks and unmerged shards
        for stage in copy.stages:
            for name in {"index", stage.folder_name}:
                if (source / name).is_dir() and not (target / name).exists():
                    destination = output_registry.register_output(target, name)
                    shutil.copytree(source / name, destination, ignore=ignore, dirs_exist_ok=True)
            try:
                stage.validate()
            except PrmbookError:
                shutil.rmtree(stage.folder, ignore_errors=True)  # the copied rows were computed with other settings
    print(f"Exploring in {target}; {source} stays as it is.", file=sys.stderr)
    return copy


def open_notebook_run(
    study: str, overrides: Sequence[str], out: str, exploring: bool, shard: str = "", default_study: str = "demo"
) -> Run:
    """Open the run of a notebook's parameters. An empty `study` means the run in `out`, or else `default_study`.

    With `exploring`, a study that differs from the stored one runs in a copy, so the stored run never changes.
    A command passes the path of its snapshot as `study`.
    """
    if not study:
        study = out if out and run_directory.contains_run(paths.resolve_path(out)) else default_study
    run = open_run(study, overrides, out)
    if not exploring or shard:
        if study.endswith(SNAPSHOT_SUFFIX) and not overrides:  # the command has read the data and written study.json
            run.snapshot_path, run.from_directory = paths.resolve_path(study), True
        if shard:
            run.shard = Shard(Path(shard).stem, frozenset(json.loads(Path(shard).read_bytes())))
        return run
    if run_directory.contains_run(run.output_directory):
        return run if _matches_stored_run(run) else _copy_run(run)
    return _copy_run(run) if overrides and not out else run
