"""The base class of the results of every kind of study."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from prmbook.analysis.options import TitleOptions
from prmbook.analysis.run_loader import check_study_kind, read_stored_study
from prmbook.config.study_config import StudyConfig
from prmbook.storage import run_directory
from prmbook.utils.model_registry import get_caveat


class Results:
    kind: ClassVar[str]  # as `run_directory.get_study_kind` returns it
    options: TitleOptions

    def __init__(self, run: Path | None) -> None:
        """Read the study and notes of `run`. Result files (`run=None`) and a search of format 1 have neither."""
        self.study: StudyConfig | None = None
        self.notes: list[str] = []
        if run:
            check_study_kind(run, self.kind)
        if run and (run / run_directory.DESCRIPTION).exists():
            self.study, self.notes = read_stored_study(run), run_directory.read_description(run)["notes"]

    @property
    def model_names(self) -> Sequence[str | None]:
        return [settings.model for settings in self.study.models] if self.study else []

    @property
    def caveat(self) -> str:
        return get_caveat(self.model_names)
