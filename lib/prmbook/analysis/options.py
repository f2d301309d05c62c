"""The settings that an analysis can change without a model: stored in a study, or passed to `analyse --set`."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from prmbook.config.arm_settings import DecisionSettings
from prmbook.config.base import Resamples, Section, Seed, validate_section
from prmbook.config.columns import RESULT_COLUMNS
from prmbook.config.data_settings import RowSettings
from prmbook.config.loader import apply_overrides
from prmbook.config.study_config import StudyConfig
from prmbook.records import Labels, Row

References = Literal["none", "retrieved", "random"]


class _Options(Section):
    @classmethod
    def suggest_key(cls, key: str) -> str:
        return f"An analysis accepts only: {', '.join(cls.model_fields)}. For other keys, use `prmbook run`."


class ArmOptions(_Options, DecisionSettings):
    group: str | None = None
    # A declaration of how an imported arm was made. For a run's arm, it must equal the stored settings.
    references: References | None = None
    labels: Labels | None = None


class DataOptions(_Options, RowSettings):
    allowed_columns = RESULT_COLUMNS

    subsets: list[str] | None = None
    files: Literal["arms", "subsets"] | None = None  # how to interpret a directory's files if they name no arm


class BestOfNOptions(_Options):
    recheck: bool = False


class TitleOptions(_Options):
    study_keys: ClassVar[Row] = {"name": True}  # the keys that default to a stored study's, as pydantic's `include`

    name: str = "Imported results"


class CommonOptions(TitleOptions):
    study_keys = TitleOptions.study_keys | {"seed": True, "resamples": True}

    seed: Seed = 0
    resamples: Resamples = 10_000


class CandidateOptions(CommonOptions):
    study_keys = CommonOptions.study_keys | {"best_of_n": {"recheck"}}

    best_of_n: BestOfNOptions = BestOfNOptions()


class ArmStudyOptions(CommonOptions, DecisionSettings):
    """Options for a study of arms. Thresholds, rules and groups hold only overrides; `ArmRows` has the stored ones."""

    study_keys = CommonOptions.study_keys | {"baseline": True, "contrasts": True, "data": {"subsets"}}

    arms: dict[str, ArmOptions] = {}
    baseline: str | None = None
    contrasts: list[tuple[str, str]] | None = None
    data: DataOptions = DataOptions()

    def is_threshold_requested(self, arm: str) -> bool:
        """Return whether a threshold decides for `arm`, if its file has both verdicts and scores."""
        arm_options = self.arms.get(arm, ArmOptions())
        if arm_options.threshold is not None or arm_options.rule:
            return arm_options.threshold is not None or arm_options.rule == "threshold"
        return self.threshold is not None or self.rule == "threshold"


def resolve_options[Resolved: TitleOptions](
    options_class: type[Resolved], study: StudyConfig | None, overrides: Sequence[str], **defaults: object
) -> Resolved:
    """Return validated options. `overrides` take precedence over `study`, and `study` over `defaults`."""
    stored_values = study.model_dump(include=options_class.study_keys) if study else {}
    return validate_section(options_class, apply_overrides(defaults | stored_values, overrides), "--set")
