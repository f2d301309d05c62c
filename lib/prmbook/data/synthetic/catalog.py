"""The generated data sources, keyed by their name in a study config."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prmbook.data.synthetic import charts, injected_effect, problems, replies
from prmbook.records import Example, PoolStep, Question, Solution


@dataclass(frozen=True)
class GeneratedSource:
    generate_pool: Callable[[str], list[PoolStep]]  # takes the partition: `benchmark` or `train`
    generate_solutions: Callable[[], list[Solution]] | None = None
    generate_step_labels: Callable[[int], Iterator[Example]] | None = None
    generate_questions: Callable[[str], list[Question]] | None = None
    generate_replies: Callable[[int], Iterator[Example]] | None = None
    render_images: Callable[[], dict[str, bytes]] = dict
    notes: tuple[str, ...] = ()


SOURCES = {
    "generated": GeneratedSource(
        lambda partition: problems.generate_pool(),
        problems.generate_benchmark,
        injected_effect.generate_plain_step_labels,
        problems.generate_questions,
        replies.generate_replies,
    ),
    "planted": GeneratedSource(
        injected_effect.generate_pool,
        injected_effect.generate_benchmark,
        injected_effect.generate_step_labels,
        notes=(injected_effect.EFFECT_NOTE,),
    ),
    "charts": GeneratedSource(
        charts.generate_pool, generate_questions=charts.generate_questions, render_images=charts.render_all_images
    ),
}


def get_partition(split: str | None) -> str:
    return "train" if split == "train" else "benchmark"
