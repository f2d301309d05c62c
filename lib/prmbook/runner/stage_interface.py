"""The interface through which a run uses its stages. To add a stage, subclass `stages.Stage`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from prmbook.records import Question, Row
from prmbook.runner.serving import ModelRequirements


class StageInterface(ABC):
    chapters: tuple[str, ...]  # notebook names; the first computes the rows
    folder_name: str
    is_shared = False  # whether concurrent runs of different arms all need it, and so wait for its lock
    lock_error_message = "Another run is working on this stage."
    arm: str | None = None

    @property
    @abstractmethod
    def folder(self) -> Path: ...

    @property
    @abstractmethod
    def rows_file(self) -> Path: ...

    @abstractmethod
    def pending(self) -> Sequence[Any]:
        """Return the work items that have no row yet; in a shard, only those of its problems."""

    @abstractmethod
    def get_identity(self) -> Row:
        """Return everything that the stage's rows depend on."""

    def estimate_costs(self) -> Mapping[str, float] | None:
        """Return the pending cost of each problem, for balancing shards, or None if the stage is not sharded."""
        return None

    def validate(self) -> None:
        """Raise if the settings are invalid, or do not match the stored rows."""
        return

    def list_requirements(self) -> ModelRequirements:
        """Return each model with the capabilities that it needs. Servers are probed for them before any work."""
        return []

    def extend_description(self, description: Row) -> None:
        """Add to `description`, the content of study.json, the keys by which the analysis finds the stage's rows."""
        return

    def extend_questions(self, questions: list[Question]) -> list[Question]:
        """Return `questions` with the stage's results added."""
        return questions
