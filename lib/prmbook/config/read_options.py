"""The options for reading a source's files, and the notes to the user that are collected while reading."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

# Maps a standard column name to the file's. A list joins several, and None ignores the file's column of that name.
Columns = Mapping[str, str | Sequence[str] | None]
Backslashes = Literal["escapes", "literal"]
ScoreScale = Literal["probabilities", "logs", "logits"]


@dataclass
class ReadOptions:
    """The keys of a study's `data` section that specify what cannot be inferred from a file."""

    columns: Columns = field(default_factory=dict)
    encoding: str | None = None
    sheet: str | None = None
    backslashes: Backslashes | None = None
    step_separator: str | None = None
    labels_from: int = 0
    score_scale: ScoreScale = "probabilities"
    section: str = "data"  # the study section that holds these settings, for error messages
    images: dict[str, bytes] | None = None  # the images read so far; if None, a row with an image is rejected
    _notes: list[str] = field(default_factory=list)
    _first_locations: dict[str, str] = field(default_factory=dict)
    _counts: Counter[str] = field(default_factory=Counter)

    def format_setting(self, key: str, value: str) -> str:
        return f"`{self.section}.{key}: {value}`"

    def get_mapped_columns(self, column: str) -> list[str]:
        sources = self.columns.get(column) or []
        return [sources] if isinstance(sources, str) else list(sources)

    @property
    def mapped_sources(self) -> list[str]:
        return [source for column in self.columns for source in self.get_mapped_columns(column)]

    def add_note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)

    def count_note(self, note: str, location: str) -> None:
        """Count a `note` that may apply to many rows. It is reported once, with its first `location`."""
        self._first_locations.setdefault(note, location)
        self._counts[note] += 1

    @property
    def notes(self) -> list[str]:
        notes = list(self._notes)
        for note, location in self._first_locations.items():
            notes.append(f"{note} ({self._counts[note]:,} in all; the first is {location}).")
        return notes
