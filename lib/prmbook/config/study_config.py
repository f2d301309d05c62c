"""A study's keys and their defaults, and the validation of their combinations."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from prmbook.config.arm_settings import (
    ArmSettings,
    DecisionSettings,
    RetrievalSettings,
    SelectionSettings,
    ThresholdTuning,
    check_contrasts,
)
from prmbook.config.base import Name, Resamples, Seed
from prmbook.config.data_settings import DataSettings, PoolSettings
from prmbook.config.model_settings import CRITIC_KEYS, GraderSettings, ModelSettings
from prmbook.config.section_settings import ORM, BestOfNSettings, SearchSettings, ShardSettings, TrainingSettings
from prmbook.scoring import THRESHOLD


class StudyConfig(DecisionSettings):
    name: Name
    grader: GraderSettings = GraderSettings()
    data: DataSettings = DataSettings()
    pool: PoolSettings | None = None
    retrieval: RetrievalSettings = RetrievalSettings()
    arms: dict[Name, ArmSettings] = {}
    baseline: str | None = None
    contrasts: list[tuple[str, str]] | None = None
    best_of_n: BestOfNSettings | None = None
    search: SearchSettings | None = None
    training: TrainingSettings | None = None
    all_steps: bool = False
    shards: ShardSettings | None = None
    seed: Seed = 0
    batch_tokens: int | Literal["auto"] = "auto"
    resamples: Resamples = 10_000

    @model_validator(mode="before")
    @classmethod
    def _expand_graders(cls, values: Any) -> Any:
        """Expand the shorthand `graders: {name: settings}` into arms that each set `grader`."""
        if not isinstance(values, dict) or "graders" not in values:
            return values
        other_values = dict(values)
        graders = other_values.pop("graders")
        if "arms" in other_values or "grader" in other_values or not isinstance(graders, dict):
            raise ValueError("`graders` must map names to graders, and cannot be combined with `grader` or `arms`.")
        return other_values | {"arms": {name: {"grader": grader} for name, grader in graders.items()}}

    @field_validator("batch_tokens", mode="before")
    @classmethod
    def _check_batch_tokens(cls, value: Any) -> Any:
        if value != "auto" and not (str(value).isdecimal() and int(value) >= 64):
            raise ValueError(f"expected `auto` or an integer of at least 64, but got {value}")
        return value

    @field_validator("best_of_n", mode="before")
    @classmethod
    def _enable_if_empty(cls, values: Any) -> Any:
        return {} if values is None else values

    @property
    def kind(self) -> str:
        if self.search:
            return "search"
        if self.training:
            return "training"
        return "best_of_n" if self.best_of_n else "arms"

    @property
    def configured_arms(self) -> dict[str, ArmSettings]:
        """The configured arms, or a default arm A. A search, a training and best-of-N on recorded scores need none."""
        needs_no_arm = self.search or self.training or (self.best_of_n and "grader" not in self.model_fields_set)
        return self.arms or ({} if needs_no_arm else {"A": ArmSettings()})

    @property
    def arm_names(self) -> list[str]:
        """The names of all arms to score, including a best-of-N study's outcome grader."""
        return [*self.configured_arms, ORM] if self.best_of_n and self.best_of_n.orm else list(self.configured_arms)

    @property
    def uses_pool(self) -> bool:
        prompts = self.training.references if self.training else self.arms.values()
        return bool(self.search and self.pool) or any(prompt.references != "none" for prompt in prompts)

    def get_selection(self, arm: ArmSettings | None = None) -> SelectionSettings:
        """Return the study's retrieval settings with the overrides of `arm`."""
        keys = set(SelectionSettings.model_fields)
        overrides = arm.model_dump(include=keys, exclude_unset=True) if arm else {}
        return SelectionSettings(**self.retrieval.model_dump(include=keys) | overrides)

    def get_grader(self, name: str) -> GraderSettings:
        if name not in self.configured_arms and self.best_of_n and self.best_of_n.orm:
            return self.best_of_n.orm
        overrides = self.configured_arms[name].grader.model_dump(exclude_unset=True)
        if self.grader.is_critic and overrides.get("contract", "critic") != "critic":
            overrides = (
                dict.fromkeys(CRITIC_KEYS) | overrides
            )  # a PRM among critics does not inherit their sampling settings
        return self.grader.model_copy(update=overrides)

    def get_stop_threshold(self, name: str) -> float:
        """Return `stop_below` for arm `name`. It is 0 if tuning or rewards need the score of every step."""
        arm = self.configured_arms.get(name, ArmSettings())
        threshold = self.threshold if arm.threshold is None else arm.threshold
        if self.all_steps or self.best_of_n or isinstance(threshold, ThresholdTuning):
            return 0
        return THRESHOLD if threshold is None else threshold

    @property
    def models(self) -> list[ModelSettings]:
        """The distinct models that the study runs."""
        models: list[ModelSettings] = [self.get_grader(name) for name in self.arm_names]
        if self.best_of_n and self.best_of_n.policy:
            models.append(self.best_of_n.policy)
        if self.search:
            models += [self.grader, *self.search.extra_graders.values(), *self.search.policies]
            models += [self.search.value_model] if self.search.value_model else []
        return [self.training] if self.training else list(dict.fromkeys(models))

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        if self.search and (self.best_of_n or self.arms):
            raise ValueError("`search` cannot be combined with `arms` or `best_of_n`.")
        for key in ("grader", "arms", "best_of_n", "search", "shards") if self.training else ():
            if key in self.model_fields_set and getattr(self, key):
                raise ValueError(f"`{key}` does nothing beside `training`. Use the adapter in a study of its own.")
        if self.training and self.uses_pool and not self.pool:
            raise ValueError("training has references, so the study needs a `pool`.")
        if self.best_of_n and {ORM, "recorded"} & set(self.arms):
            raise ValueError(f"in a best-of-N study the names '{ORM}' and 'recorded' are reserved.")
        if self.best_of_n and self.best_of_n.policy and not self.best_of_n.n:
            raise ValueError("best_of_n: a policy needs `n`, the number of candidates to sample.")
        for section in () if self.kind == "arms" else (self, *self.arms.values()):
            for key in ("threshold", "rule", "baseline", "group"):
                if getattr(section, key, None) is not None:
                    raise ValueError(f"`{key}` is for finding first errors, and does nothing beside `{self.kind}`.")
        return self

    @model_validator(mode="after")
    def _check_arms(self) -> Self:
        if len({name.lower() for name in self.arm_names}) < len(self.arm_names):
            raise ValueError(f"two of the arms {self.arm_names} differ only in letter case, and may share a directory.")
        for name, arm in self.arms.items():
            selection = self.get_selection(arm)
            if arm.references == "none" and "encoder" in arm.model_fields_set:
                raise ValueError(f"arm {name} has an encoder and no references. Add `references: retrieved`.")
            if arm.references != "none" and not self.pool:
                raise ValueError(f"arm {name} has references, so the study needs a `pool`.")
            if arm.references != "none" and selection.level == "question" and selection.count > selection.questions:
                raise ValueError(f"arm {name} takes one step per question, so `count` cannot exceed `questions`.")
        for model in self.models:
            model.check()
        groups = {name: self.configured_arms.get(name, ArmSettings()).group for name in self.arm_names}
        check_contrasts(groups, self.baseline, self.contrasts or [])
        return self
