"""Draw the sample of a data source that a study configures."""

from collections.abc import Sequence

from prmbook.config.study_config import StudyConfig
from prmbook.data.solutions import draw_sample
from prmbook.errors import PrmbookError, suggest_alternative
from prmbook.records import Question, Solution


def draw_study_sample[Sampled: (Solution, Question)](study: StudyConfig, source: Sequence[Sampled]) -> list[Sampled]:
    data, available = study.data, dict.fromkeys(item.subset for item in source)
    for subset in data.subsets or ():
        if subset not in available:
            raise PrmbookError(f"{data.source} has no subset '{subset}'. {suggest_alternative(subset, available)}")
    selected = [item for item in source if item.subset in (data.subsets or available)]
    return draw_sample(selected, data.per_subset, study.seed)
