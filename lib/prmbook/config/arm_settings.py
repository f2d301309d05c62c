"""The keys of an arm and of `retrieval`."""

from typing import Annotated, Literal

from pydantic import Discriminator, Field, Tag

from prmbook.config.base import Count, Name, Section
from prmbook.config.model_settings import GraderSettings
from prmbook.errors import suggest_alternative
from prmbook.records import Labels

BM25, DEFAULT_ENCODER = "bm25", "sentence-transformers/all-MiniLM-L6-v2"
# The keys of `StudyConfig` that no arm can override. That class imports this module, so a test keeps them in sync.
STUDY_KEYS = (
    *("name", "data", "pool", "retrieval", "arms", "baseline", "contrasts", "best_of_n", "search", "training"),
    *("all_steps", "shards", "seed", "batch_tokens", "resamples"),
)


class SelectionSettings(Section):
    """The settings that determine a step's references. Arms with equal settings get the same references."""

    count: Count = 2
    questions: Count = 8
    guard: float = Field(default=0.95, gt=0, le=1)
    level: Literal["step", "question"] = "step"
    only: Literal["any", "correct", "incorrect"] = "any"
    encoder: str = DEFAULT_ENCODER


class RetrievalSettings(SelectionSettings):
    dimensions: Count = 128
    max_prompt_tokens: Count = 4096

    @property
    def guard_encoder(self) -> str:
        """The encoder for the guard, whose threshold is a cosine, which BM25 does not provide."""
        return DEFAULT_ENCODER if self.encoder == BM25 else self.encoder


class ThresholdTuning(Section):
    tune_on: str  # a subset's name


Threshold = Annotated[
    Annotated[float, Field(ge=0, le=1), Tag("number")] | Annotated[ThresholdTuning, Tag("tuned")],
    Discriminator(lambda value: "tuned" if isinstance(value, dict | ThresholdTuning) else "number"),
]


class DecisionSettings(Section):
    """The settings that turn stored scores into verdicts."""

    threshold: Threshold | None = None
    rule: str | None = None  # the rule that the report shows first


class ArmSettings(SelectionSettings, DecisionSettings):
    references: Literal["none", "retrieved", "random"] = "none"
    labels: Labels = "tokens"
    grader: GraderSettings = GraderSettings()  # only the keys that are set override the study's grader
    group: Name | None = None

    @classmethod
    def suggest_key(cls, key: str) -> str:
        if key in GraderSettings.model_fields:
            return f"Put it under the arm's `grader`, as in `grader: {{{key}: ...}}`."
        if key in STUDY_KEYS or key in RetrievalSettings.model_fields:
            return "All arms share that setting."
        return super().suggest_key(key)


def check_contrasts(groups: dict[str, str | None], baseline: str | None, contrasts: list[tuple[str, str]]) -> None:
    """Raise ValueError for an invalid group, baseline or contrast. `groups` maps each arm to its group or None."""
    group_names = list(dict.fromkeys(filter(None, groups.values())))
    names = [*groups, *group_names]
    for name in group_names:
        if name in groups:
            raise ValueError(f"'{name}' names both an arm and a group.")
    if baseline is not None and baseline not in names:
        raise ValueError(f"baseline: no arm '{baseline}'. {suggest_alternative(baseline, names)}")
    if baseline and groups.get(baseline):
        raise ValueError(f"baseline: '{baseline}' belongs to the group '{groups[baseline]}'. Name the group.")
    for first, second in contrasts:
        for name in (first, second):
            if name not in names:
                raise ValueError(f"contrasts: no arm '{name}'. {suggest_alternative(name, names)}")
        is_self_contrast = first in (second, groups.get(second)) or second == groups.get(first)
        if is_self_contrast or contrasts.count((first, second)) > 1:
            raise ValueError(f"contrasts: {[first, second]} is repeated, or compares an arm with itself.")
