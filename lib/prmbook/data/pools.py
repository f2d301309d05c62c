"""Read labelled steps in each supported layout, as a pool of references or as training labels."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from prmbook.config.read_options import ReadOptions
from prmbook.contract import CURRENT_STEP_PREFIX, GOOD, QUESTION_PREFIX
from prmbook.data.image_cells import attach_images
from prmbook.data.row_reader import Record, clean_text, read_records
from prmbook.data.sources import DataFile
from prmbook.errors import PrmbookError, RowError
from prmbook.records import Example, PoolStep, compute_digest

MAX_MALFORMED_SHARE = 0.01
MAX_LEADING_MALFORMED_ROWS = 1000  # reading stops if this many rows are malformed before any valid row

LabelledSteps = Iterator[Example | None]  # None for a step that is labelled neither correct nor wrong
_VERDICTS = re.compile(r" Math reasoning: (<[+-]>), Consistency: (<[+-]>)(, Correctness: <[+-]>)?\s*$")


@dataclass
class MalformedRowCounter:
    """A count of a data set's unreadable rows. A few are skipped, and more than MAX_MALFORMED_SHARE are an error."""

    count: int = 0
    valid_count: int = 0
    first_error: str = ""

    def add(self, error: RowError) -> None:
        self.count += 1
        self.first_error = self.first_error or str(error)
        if self.count >= MAX_LEADING_MALFORMED_ROWS and not self.valid_count:
            self.check()

    def check(self) -> None:
        total = self.count + self.valid_count
        if self.count > MAX_MALFORMED_SHARE * total:
            summary = f"{self.count:,} of {total:,} rows are malformed, which is over {MAX_MALFORMED_SHARE:.0%}"
            raise PrmbookError(f"{summary}. The first is {self.first_error}")

    def describe(self, source: str) -> str:
        summary = f"{self.count:,} of the {source}'s {self.count + self.valid_count:,} rows are malformed and left out"
        return f"{summary}. The first is {self.first_error}"


def parse_pathfinder(record: Record) -> Example:
    """Parse a PathFinder-600K row. The labels are for the current step, and all earlier text forms one step."""
    turns = {"user": "", "assistant": ""}
    try:
        for message in record.get_list("labels"):
            turns[message["role"]] = clean_text(message["content"])
    except KeyError, TypeError, AttributeError, UnicodeError:
        record.fail("'labels' must be a list of messages, each with a role and its content.")
    verdicts = _VERDICTS.search(turns["assistant"])
    if not verdicts or QUESTION_PREFIX not in turns["user"] or CURRENT_STEP_PREFIX not in turns["assistant"]:
        record.fail("'labels' is not in PathFinder's format: the question, current step or verdicts are missing.")
    prefix, _, step = turns["assistant"][: verdicts.start()].rpartition(CURRENT_STEP_PREFIX)
    prefix = prefix.removesuffix("\n\n")
    steps = (prefix, step) if prefix else (step,)
    math, consistency = verdicts[1] == GOOD, verdicts[2] == GOOD
    return Example(turns["user"].partition(QUESTION_PREFIX)[2], steps, float(math and consistency), math, consistency)


def _read_trl(record: Record) -> LabelledSteps:
    """Yield the steps of a TRL stepwise row. A label between 0 and 1 is a soft label."""
    steps, labels = record.get_list("completions"), record.get_list("labels")
    if len(steps) != len(labels):
        record.fail("'completions' and 'labels' must be lists of the same length.")
    for count, label in enumerate(labels, start=1):
        is_soft = isinstance(label, float) and 0 < label < 1
        problem = record.get_text("prompt")
        yield Example(problem, tuple(steps[:count]), label if is_soft else record.parse_flag(label, "labels"))


def _build_rated_example(question: str, steps: Sequence[str], rating: int | None, by_labeller: bool) -> Example | None:
    """Convert a PRM800K rating of 1, 0 (neutral) or -1. A step that the labeller wrote is correct."""
    if rating in (1, -1):
        return Example(question, tuple(steps), rating == 1)
    return Example(question, tuple(steps)) if by_labeller and rating is None else None


def _read_prm800k_critic(record: Record) -> LabelledSteps:
    rating = None if record.get("rating") is None else record.get_integer("rating")
    if rating not in (None, -1, 0, 1):
        record.fail(f"'rating' must be 1, 0 or -1, not {rating}.")
    by_labeller = record.parse_flag(record.get("is_human_response") or False, "is_human_response")
    prefix = record.get_list("responses") if record.get("responses") else []
    steps = [*prefix, record.get("next_response") or ""]
    yield _build_rated_example(record.get_text("instruction"), steps, rating, by_labeller)


def _read_prm800k_raw(record: Record) -> LabelledSteps:
    question, prefix = record.get_nested("question")["problem"], list[str]()
    for step in record.get_nested("label")["steps"]:
        completions, human_step = step["completions"] or [], step["human_completion"]
        for completion in completions:
            yield _build_rated_example(question, [*prefix, completion["text"]], completion["rating"], by_labeller=False)
        if human_step:
            yield _build_rated_example(question, [*prefix, human_step["text"]], None, by_labeller=True)
        if (chosen := step.get("chosen_completion")) is not None:
            prefix.append(completions[chosen]["text"])
        elif human_step or completions:
            prefix.append((human_step or completions[0])["text"])


def _read_math_shepherd(record: Record) -> LabelledSteps:
    """Yield Math-Shepherd steps. `label` is `input` with each tag replaced by + or -, which locates each sign."""
    pieces, signs, end = record.get_text("input").split("ки")[:-1], record.get_text("label"), -1
    question, marker, _ = "".join(pieces[:1]).partition("Step 1:")
    steps = []
    for index, piece in enumerate(pieces):
        end += len(piece) + 1
        if not marker or signs[end : end + 1] not in ("+", "-"):
            yield None  # in some rows of the data set, the text and the signs are misaligned
            return
        steps.append(re.sub(r"^\s*Step \d+:", "", piece[len(question) :] if index == 0 else piece).strip())
        yield Example(question.strip(), tuple(steps), signs[end] == "+")


LAYOUTS: dict[tuple[str, ...], Callable[[Record], Iterable[Example | None]]] = {
    ("inputs", "labels"): lambda record: [parse_pathfinder(record)],
    ("prompt", "completions", "labels"): _read_trl,
    ("instruction", "next_response", "rating"): _read_prm800k_critic,
    ("question", "label"): _read_prm800k_raw,
    ("input", "label"): _read_math_shepherd,
}


def _read_row_examples(record: Record, allow_soft_labels: bool) -> list[Example | None]:
    layout = next((names for names in LAYOUTS if record.has(*names)), None)
    if layout is None:
        known_layouts = "; ".join(", ".join(names) for names in LAYOUTS)
        record.fail(f"its columns ({', '.join(record.values)}) match no pool layout. Known layouts: {known_layouts}.")
    examples: list[Example | None] = []
    clean_step = cache(clean_text)  # a row's examples share their prefixes
    prepare_problem = cache(lambda problem: attach_images(record, clean_text(problem)))
    try:
        for example in LAYOUTS[layout](record):
            if example is None or not example.steps[-1].strip():
                examples.append(None)
                continue
            if not allow_soft_labels and example.label not in (0, 1):
                record.fail(f"'labels' has {example.label}, and must be true or false. Soft labels need `loss: soft`.")
            steps = tuple(map(clean_step, example.steps))
            problem = prepare_problem(example.problem)
            examples.append(Example(problem, steps, float(example.label), example.math, example.consistency))
    except (KeyError, IndexError, TypeError, AttributeError, UnicodeError) as error:
        record.fail(f"'{', '.join(layout)}' do not match their layout ({error!r:.80}).")
    return examples


def read_labelled_steps(
    files: Iterable[DataFile], options: ReadOptions, malformed: MalformedRowCounter, allow_soft_labels: bool = False
) -> LabelledSteps:
    """Yield each step of `files` with its preceding steps, and count unreadable rows in `malformed`."""
    for file in files:
        for record in read_records(file.path, options, on_row_error=malformed.add):
            try:
                steps = _read_row_examples(record, allow_soft_labels)
            except RowError as error:
                malformed.add(error)
                continue
            malformed.valid_count += 1
            yield from steps
    malformed.check()


def read_pool(
    files: Iterable[DataFile], options: ReadOptions | None = None, malformed: MalformedRowCounter | None = None
) -> Iterator[PoolStep | None]:
    for step in read_labelled_steps(files, options or ReadOptions(), malformed or MalformedRowCounter()):
        yield step.to_pool_step() if step else None


def draw_pool(steps: Iterable[PoolStep | None], size: int, seed: int) -> tuple[list[PoolStep], dict[str, int]]:
    """Return a seeded sample of at most `size` distinct steps, and counts of the steps read and dropped."""
    counts: Counter[str] = Counter()
    distinct: dict[str, PoolStep] = {}
    conflicting = set()
    for step in steps:
        counts["steps read"] += 1
        if step is None:
            counts["neutral, unrated or blank"] += 1
            continue
        first = distinct.setdefault(step.id, step)
        if first is not step:
            counts["duplicates"] += 1
            if first.judgement != step.judgement:
                conflicting.add(step.id)
    drawn = sorted(distinct.keys() - conflicting, key=lambda key: compute_digest(seed, key))[:size]
    if not drawn:
        raise PrmbookError("The pool has no step that is labelled correct or wrong.")
    return [distinct[key] for key in drawn], {**counts, "judged both ways": len(conflicting), "drawn": len(drawn)}
