"""The results of a study of arms: tables of solutions, predictions and steps."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import pandas as pd

from prmbook.analysis.arm_set import ArmSet
from prmbook.analysis.file_loader import add_files
from prmbook.analysis.option_checks import check_arm_options, check_overrides, check_unlabelled_overrides
from prmbook.analysis.options import ArmStudyOptions, resolve_options
from prmbook.analysis.predictor import FirstErrorPredictor
from prmbook.analysis.results import Results
from prmbook.analysis.run_loader import LoadedResults, add_arm_directories, add_run, list_arm_directories
from prmbook.analysis.solution_set import SolutionSet
from prmbook.analysis.step_table import build_step_table
from prmbook.config.read_options import ReadOptions
from prmbook.data.sources import DataFile, list_data_files
from prmbook.data.synthetic.injected_effect import update_sample_note
from prmbook.errors import PrmbookError


def _add_sources(loaded: LoadedResults, paths: Sequence[Path], options: ArmStudyOptions) -> None:
    read_options = ReadOptions(**options.data.read_option_keys)
    arm_directories: list[Path] = []
    files: list[DataFile] = []
    for path in paths:
        if directories := list_arm_directories(path):
            arm_directories += directories
        else:
            files += list_data_files(str(path), options=read_options)
    add_arm_directories(loaded, arm_directories)
    add_files(loaded, files, read_options, options)
    loaded.notes += read_options.notes
    if not loaded.arms:
        raise PrmbookError(f"No file in {', '.join(map(str, paths))} has a 'prediction' or 'step_scores' column.")


class ArmResults(Results):
    """The finished arms of `run`; or, if that is None, the arms in `paths`."""

    kind = "arms"
    options: ArmStudyOptions

    def __init__(self, run: Path | None, overrides: Sequence[str] = (), paths: Sequence[Path] = ()) -> None:
        super().__init__(run)
        self.options = resolve_options(ArmStudyOptions, self.study, overrides)
        self.loaded = LoadedResults(notes=self.notes)
        if run:
            add_run(self.loaded, run)
        else:
            _add_sources(self.loaded, paths, self.options)
        self.solution_set = SolutionSet(self.loaded, self.options.data.subsets)
        self.arm_set = ArmSet(self.loaded.arms, self.options, self.solution_set.ids)
        self.predictor = FirstErrorPredictor(self.arm_set, self.solution_set)
        self.arms, self.ids = self.arm_set.names, self.solution_set.ids
        check_arm_options(self.arm_set, self.study)
        check_overrides(self.arm_set, overrides)
        if not self.solution_set.is_labelled:
            check_unlabelled_overrides(self.arm_set, overrides, self.has_error_types)
        solutions = [self.loaded.solutions[key] for key in self.ids if key in self.loaded.solutions]
        self.notes = update_sample_note(self.loaded.notes + self.solution_set.notes, solutions)

    @property
    def model_names(self) -> list[str | None]:
        return [arm.manifest.get("model") for arm in self.loaded.arms.values()]

    @property
    def solutions(self) -> pd.DataFrame:
        return self.solution_set.table

    @property
    def predictions(self) -> pd.DataFrame:
        return self.predictor.table

    @cached_property
    def hits(self) -> pd.DataFrame:
        """Whether each prediction equals the label."""
        return self.predictions.eq(self.solutions.label, axis="index")

    @cached_property
    def steps(self) -> pd.DataFrame:
        return build_step_table(self.arm_set, self.solution_set, self.predictor.thresholds)

    @property
    def has_error_types(self) -> bool:
        """Whether a grader predicts error types, and some scored step has a gold type."""
        return "math" in self.steps and bool(self.steps.gold.isin(["math", "consistency", "both"]).any())
