"""The steps of `prmbook run`: describe the run, complete its stages, then analyse it and write the report."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from prmbook.analysis.leakage import describe_leakage
from prmbook.backends.deployments import get_deployment
from prmbook.config.model_settings import GraderSettings
from prmbook.errors import PrmbookError
from prmbook.records import Row
from prmbook.report.builders import REPORTS
from prmbook.runner.arm_stage import ArmStage
from prmbook.runner.executor import run_notebook
from prmbook.runner.kernels import share_imports
from prmbook.runner.run import Run
from prmbook.runner.run_validation import validate_run
from prmbook.runner.stage_runner import complete
from prmbook.storage import run_directory
from prmbook.utils import file_io, output_registry

MAX_LISTED_FILES = 6


def _format_source(source: str, files: Sequence[str]) -> str:
    if not files or list(files) == [Path(source).name]:
        return source
    more = f" and {len(files) - MAX_LISTED_FILES} more" if len(files) > MAX_LISTED_FILES else ""
    return f"{source} ({', '.join(files[:MAX_LISTED_FILES])}{more})"


def _describe_models(run: Run) -> Iterator[str]:
    study = run.study
    if not study.models:
        yield "No model runs: the candidates and any scores are recorded."
        return
    on_cluster = bool(study.shards and study.shards.scheduler == "slurm")
    for settings in study.models:
        placement = get_deployment(settings).describe_placement(on_cluster)
        adapter = f" with adapter {settings.adapter}" if settings.adapter else ""
        if study.training:
            yield f"Training: {settings.model}{adapter}, on {study.training.data.source}, {placement}."
        elif isinstance(settings, GraderSettings):
            yield f"Grader: {settings.model}{adapter}, contract {settings.contract_name}, {placement}."
        else:
            yield f"Policy: {settings.model}{adapter}, {placement}."


def describe_run(run: Run) -> Iterator[str]:
    """Validate `run`, and yield lines that describe it. Devices come first, to be checked before any download."""
    study = run.study
    yield f"Study {study.name}, in {run.output_directory}"
    yield from dict.fromkeys(_describe_models(run))
    inputs = run.inputs
    count, noun = len(inputs.solutions or inputs.questions), "solutions" if inputs.solutions else "problems"
    if not study.training:
        yield f"Data: {count:,} of {inputs.total:,} {noun} from {_format_source(study.data.source, inputs.files)}."
    elif count:
        yield f"Kept out: the problems of {_format_source(study.data.source, inputs.files)}."
    yield from inputs.notes
    validate_run(run)
    if study.pool and study.uses_pool:
        metadata = run.index.pool_metadata
        counts, source = metadata["counts"], _format_source(study.pool.source, metadata["files"])
        yield f"Pool: {counts['drawn']:,} distinct steps of {counts['steps read']:,} from {source}."
        yield from metadata.get("notes", [])


def complete_run(run: Run, arms: Sequence[str] = ()) -> None:
    """Do the pending work of `run`; with `arms`, only the work that those arms need."""
    if arms and run.study.search:
        raise PrmbookError("A search study has no arms. Choose methods with --set search.methods=[...].")
    if arms and run.study.training:
        raise PrmbookError("A training has no arms. Leave out --arm.")
    selected_arms = {ArmStage(run, name).arm for name in arms}  # raises for an unknown name
    complete(run, [stage for stage in run.stages if not selected_arms or stage.arm in (None, *selected_arms)])


def _find_runs(paths: Sequence[Path]) -> list[Path]:
    """Return the run directories that `paths` name directly, by an arm's directory, or by an arm's scores file."""
    runs = []
    for path in paths:
        directory = path.parent if path.name == run_directory.SCORES else path
        runs.append(directory.parents[1] if directory.parent.name == "arms" else directory)
    directories = dict.fromkeys([*paths, *runs])
    return [path for path in directories if file_io.is_run_description(path / run_directory.DESCRIPTION)]


def _read_descriptions(runs: Sequence[Path]) -> list[bytes]:
    return [(run / run_directory.DESCRIPTION).read_bytes() for run in runs]


def analyse_results(sources: Sequence[str | Path], output_directory: Path, overrides: Sequence[str] = ()) -> Path:
    """Execute the analysis notebooks that apply to `sources`, write the report, and return its path."""
    paths = [Path(source).resolve() for source in sources]
    is_one_run = len(paths) == 1 and run_directory.contains_run(paths[0])
    if run_directory.contains_run(output_directory) and paths != [output_directory]:
        raise PrmbookError(
            f"{output_directory} holds a run, whose report would be replaced. Use another output directory."
        )
    outputs = output_registry.list_outputs(output_directory)
    for path in paths:
        if output_registry.is_output(path, output_directory, outputs):
            raise PrmbookError(f"{path} is this analysis's own output. Use another output directory.")
    output_registry.check_writable(output_directory, "report.html")
    runs, kind = _find_runs(paths), run_directory.get_study_kind(paths[0]) if is_one_run else "arms"
    parameters: Row = {"files": [str(path) for path in paths], "overrides": list(overrides)}
    while True:  # each kernel reads study.json, so the analysis is repeated if a concurrent command has changed that
        descriptions = _read_descriptions(runs)
        report = REPORTS[kind](paths, overrides, output_directory)
        for run in runs:
            report.context["notes"] = [*report.context["notes"], *describe_leakage(run)]
        with share_imports(), output_registry.remove_stale_exports(output_directory):
            executed = [run_notebook(name, output_directory, **parameters) for name in report.notebook_names]
            if _read_descriptions(runs) == descriptions:
                return report.write(executed)
