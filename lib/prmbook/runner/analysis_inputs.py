"""Resolve an analysis notebook's parameters to its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from prmbook import paths
from prmbook.errors import PrmbookError
from prmbook.storage import run_directory
lazy from prmbook.runner.stage_runner import complete
lazy from prmbook.runner.study_types import open_notebook_run


@dataclass
class AnalysisInputs:
    sources: list[Path]
    overrides: Sequence[str]  # those that the analysis must still apply
    export_directory: Path | None  # for tables and figures. None while exploring: they are only displayed.


def _get_export_directory(sources: list[Path], out: str) -> Path:
    directory = paths.resolve_path(out or paths.get_outputs_directory() / "analysis")
    if run_directory.contains_run(directory) and sources != [directory]:
        raise PrmbookError(f"{directory} holds a run, whose tables would be replaced. Use another output directory.")
    return directory


def resolve_analysis_inputs(
    study: str, overrides: Sequence[str], out: str, files: Sequence[str], exploring: bool, default_study: str = "demo"
) -> AnalysisInputs:
    """Return `files`; or the run in `out`, unchanged; or else the run of `study`, after completing its pending work.

    Without `files`, a non-empty `out` must contain a run: a mistyped path would otherwise start a whole study.
    """
    if files and study:
        raise PrmbookError("Give `files` or a `study`, and leave the other empty.")
    if files:
        sources = [paths.resolve_path(file) for file in files]
        return AnalysisInputs(sources, overrides, None if exploring else _get_export_directory(sources, out))
    directory = paths.resolve_path(out)
    if out and not run_directory.contains_run(directory):
        raise PrmbookError(
            f"{directory} holds no run. Set `out` to a run's directory, give recorded results as `files`, "
            "or leave `out` empty to run the study in its default directory."
        )
    if out and not study and not overrides:
        return AnalysisInputs([directory], (), None)
    run = open_notebook_run(study, overrides, out, exploring=True, default_study=default_study)
    if not run_directory.contains_run(run.output_directory) or any(stage.pending() for stage in run.stages):
        complete(run, run.stages)
    return AnalysisInputs([run.output_directory], (), None)
