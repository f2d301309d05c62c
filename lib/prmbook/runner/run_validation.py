"""The checks on a run that need no loaded model."""

from pathlib import Path

from prmbook.config.arm_settings import ThresholdTuning
from prmbook.errors import PrmbookError, suggest_alternative
from prmbook.runner.run import Run
from prmbook.storage import run_directory
from prmbook.utils import output_registry


def _check_sources_are_not_outputs(run: Run) -> None:
    outputs = output_registry.list_outputs(run.output_directory)
    for section in (run.study.data, run.study.pool):
        if section and output_registry.is_output(Path(section.source), run.output_directory, outputs):
            raise PrmbookError(f"{section.source} is this run's own output. Use another output directory.")


def _check_threshold_tuning(run: Run) -> None:
    solutions = run.inputs.solutions
    for section in (run.study, *run.study.arms.values()):
        if not isinstance(section.threshold, ThresholdTuning):
            continue
        subset, subsets = section.threshold.tune_on, dict.fromkeys(solution.subset for solution in solutions)
        if subset not in subsets:
            raise PrmbookError(f"threshold.tune_on: no subset '{subset}'. {suggest_alternative(subset, subsets)}")
        if len({solution.label == -1 for solution in solutions if solution.subset == subset}) < 2:
            raise PrmbookError(f"threshold.tune_on: {subset} needs solutions labelled erroneous, and clean ones.")


def _check_no_other_study(run: Run) -> None:
    """Raise if replacing study.json would leave stored rows that it does not describe."""
    directory = run.output_directory
    if run_directory.contains_run(directory) and run_directory.get_study_kind(directory) != run.study.kind:
        raise PrmbookError(f"{directory} holds another kind of study. Use another output directory.")
    for path in directory.glob(f"arms/*/{run_directory.MANIFEST}"):
        is_other_arm = path.parent.name not in run.study.arm_names
        if is_other_arm and run_directory.read_manifest(path.parent)["settings"]["data"] != run.inputs.digest:
            raise PrmbookError(f"{path.parent} holds rows on other data. Use another output directory.")


def validate_run(run: Run) -> None:
    """Raise for any error that can be detected before a model is loaded. The fastest checks come first."""
    _check_sources_are_not_outputs(run)
    question_files = [] if run.study.kind == "arms" else [run_directory.QUESTIONS]
    for name in (run_directory.DESCRIPTION, run_directory.SOLUTIONS, *question_files, "report.html"):
        output_registry.check_writable(run.output_directory, name)
    if run.inputs.images:
        output_registry.check_writable(run.output_directory, run_directory.IMAGES)
    _check_threshold_tuning(run)
    _check_no_other_study(run)
    for stage in run.stages:
        output_registry.check_writable(run.output_directory, stage.folder_name)
        stage.validate()
