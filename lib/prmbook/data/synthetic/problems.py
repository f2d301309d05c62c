"""Word problems whose solutions have injected, typed errors.

A math error states a wrong result. A consistency error computes correctly with a number that comes from
neither the problem nor the previous step. Later steps continue from the wrong value.
"""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from random import Random

from prmbook.data.synthetic.templates import FAMILIAR, UNSEEN, TemplateSet
from prmbook.records import PoolStep, Question, Solution, compute_digest

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
EQUATION = re.compile(r"\d+ \S \d+ = -?\d+")
ERROR_TYPES = ("math", "consistency")
PARTITIONS = ("train", "train", "benchmark", "pool")
SOLUTIONS_PER_SUBSET = 200
POOL_PROBLEMS_PER_SUBSET = 100


@dataclass(frozen=True)
class Level:
    template_set: TemplateSet
    step_range: tuple[int, int]
    max_value: int  # the upper bound of correct values


# In order of distance from the training distribution, which is `familiar`.
LEVELS = {
    "familiar": Level(FAMILIAR, (2, 3), 20),
    "reworded": Level(UNSEEN, (2, 3), 20),
    "longer": Level(UNSEEN, (4, 5), 20),
    "larger": Level(UNSEEN, (4, 5), 100),
}


@dataclass(frozen=True)
class Problem:
    text: str
    start: int
    events: tuple[tuple[str, int], ...]  # (operator symbol, operand)
    template_set: TemplateSet
    slots: dict[str, str]

    def compute_total(self, event_count: int) -> int:
        total = self.start
        for symbol, operand in self.events[:event_count]:
            total = OPERATIONS[symbol](total, operand)
        return total

    @property
    def answer(self) -> int:
        return self.compute_total(len(self.events))


def fill_template(rng: Random, templates: str, slots: dict[str, str], **numbers: object) -> str:
    return rng.choice(templates.split("|")).format(**slots, **numbers)


def _draw_event(rng: Random, value: int, max_value: int) -> tuple[str, int]:
    while True:
        symbol = rng.choice("++--*/")
        operand = rng.randint(2, max_value // 3 if symbol in "+-" else 5)
        if 2 <= OPERATIONS[symbol](value, operand) <= max_value and (symbol != "/" or value % operand == 0):
            return symbol, operand


def draw_slots(rng: Random, template_set: TemplateSet) -> dict[str, str]:
    name, he = fill_template(rng, template_set.people, {}).split()
    him, his = ("her", "her") if he == "she" else ("him", "his")
    slots = {"name": name, "things": fill_template(rng, template_set.things, {}), "he": he, "him": him, "his": his}
    return slots | {"He": he.title(), "His": his.title()}


def draw_events(
    rng: Random, level: Level, slots: dict[str, str], value: int, event_count: int
) -> tuple[list[str], list[tuple[str, int]]]:
    """Draw operations on `value`, and return them as sentences and as (operator symbol, operand) pairs."""
    sentences, events = [], []
    for _ in range(event_count):
        symbol, operand = _draw_event(rng, value, level.max_value)
        value = OPERATIONS[symbol](value, operand)
        events.append((symbol, operand))
        sentences.append(fill_template(rng, level.template_set.events[symbol], slots, n=operand))
    return sentences, events


def _draw_problem(rng: Random, level: Level) -> Problem:
    template_set, slots = level.template_set, draw_slots(rng, level.template_set)
    start = rng.randint(3, level.max_value * 2 // 3)
    opening = fill_template(rng, template_set.openings, slots, n=start)
    sentences, events = draw_events(rng, level, slots, start, rng.randint(*level.step_range))
    text = " ".join([opening, *sentences, fill_template(rng, template_set.questions, slots)])
    return Problem(text, start, tuple(events), template_set, slots)


def generate_problems_at_level(partition: str, level: Level, seed_name: str) -> Iterator[Problem]:
    """Yield distinct problems endlessly. A digest of the text selects the partition, so partitions are disjoint."""
    rng, seen = Random(f"{partition}/{seed_name}"), set()
    while True:
        problem = _draw_problem(rng, level)
        bucket = int(compute_digest(problem.text), 16) % len(PARTITIONS)
        if PARTITIONS[bucket] == partition and problem.text not in seen:
            seen.add(problem.text)
            yield problem


def generate_problems(partition: str, subset: str = "familiar", seed: int = 0) -> Iterator[Problem]:
    return generate_problems_at_level(partition, LEVELS[subset], f"{subset}/{seed}")


def _draw_wrong_value(rng: Random, value: int, unit: int = 1, minimum: int = 1) -> int:
    neighbors = [value + direction * distance * unit for distance in (1, 2, 3, 4, 5, 10) for direction in (-1, 1)]
    return rng.choice([neighbor for neighbor in neighbors if neighbor >= minimum])


def write_step(
    rng: Random, problem: Problem, index: int, value: int, error: str | None = None, phrasing_seed: int = 0
) -> tuple[str, int]:
    """Return the text of step `index` and the total that it states, starting from the running total `value`."""
    symbol, operand = problem.events[index]
    if error == "consistency":
        if symbol == "/":
            value = _draw_wrong_value(rng, value, unit=operand)
        elif rng.random() < 0.5:
            value = _draw_wrong_value(rng, value, minimum=operand if symbol == "-" else 1)
        else:
            wrong_operands = (_draw_wrong_value(rng, operand, minimum=2) for _ in range(1000))
            operand = next(wrong for wrong in wrong_operands if symbol != "-" or wrong <= value)
    result = OPERATIONS[symbol](value, operand)
    if error == "math":
        result = _draw_wrong_value(rng, result)
    text_rng = Random(phrasing_seed)
    equation = f"{value} {symbol} {operand} = {result}"
    text = fill_template(text_rng, problem.template_set.steps[symbol], problem.slots, n=operand, sum=equation)
    if index == len(problem.events) - 1:
        text += " " + fill_template(text_rng, problem.template_set.endings, problem.slots, a=result)
    return text, result


def write_solution(
    rng: Random, problem: Problem, label: int, error: str | None, writer: Callable[..., tuple[str, int]] = write_step
) -> tuple[str, ...] | None:
    """Return steps with `error` at index `label`, or None if a later step would be fractional or negative."""
    steps, value = [], problem.start
    for index, (symbol, operand) in enumerate(problem.events):
        if (symbol == "/" and value % operand) or (symbol == "-" and value < operand):
            return None
        step_error = error if index == label else None
        text, value = writer(rng, problem, index, value, step_error, rng.getrandbits(32))
        steps.append(text)
    return tuple(steps)


def has_expected_equations(problem: Problem, steps: Sequence[str]) -> bool:
    """Return whether each of `steps`, in any wording, has the problem's next equation and no other."""
    value = problem.start
    for step, (symbol, operand) in zip(steps, problem.events, strict=False):
        result = OPERATIONS[symbol](value, operand)
        allowed = [(value, operand), (operand, value)][: 1 + (symbol in "+*")]
        if EQUATION.findall(step) not in ([f"{a} {symbol} {b} = {result}"] for a, b in allowed):
            return False
        value = result
    return len(steps) <= len(problem.events)


def _generate_solutions(partition: str, subset: str) -> Iterator[Solution]:
    """Yield solutions endlessly, alternating between erroneous and correct."""
    rng, count = Random(f"solutions/{partition}/{subset}"), 0
    for problem in generate_problems(partition, subset):
        error = None if count % 2 else ERROR_TYPES[count // 2 % 2]
        label = rng.randrange(len(problem.events)) if error else -1
        if steps := write_solution(rng, problem, label, error):
            yield Solution(f"{subset}-{count}", problem.text, steps, subset, label, error)
            count += 1


def _list_solutions(partition: str, per_subset: int) -> list[Solution]:
    return [solution for subset in LEVELS for solution in islice(_generate_solutions(partition, subset), per_subset)]


def generate_benchmark() -> list[Solution]:
    return _list_solutions("benchmark", SOLUTIONS_PER_SUBSET)


def generate_questions(partition: str = "benchmark") -> list[Question]:
    questions = []
    for subset in LEVELS:
        for index, problem in enumerate(islice(generate_problems(partition, subset), SOLUTIONS_PER_SUBSET)):
            questions.append(Question(f"{subset}-{index}", problem.text, str(problem.answer), subset))
    return questions


def get_problems_by_text(partition: str) -> dict[str, Problem]:
    """Return the Problem of each question from `generate_questions(partition)`, keyed by its text."""
    streams = [islice(generate_problems(partition, subset), SOLUTIONS_PER_SUBSET) for subset in LEVELS]
    return {problem.text: problem for stream in streams for problem in stream}


def list_labelled_steps(solutions: Sequence[Solution]) -> list[PoolStep]:
    """Return each solution's steps, up to and including its first error."""
    steps = []
    for solution in solutions:
        for index, step in enumerate(solution.steps):
            error = solution.error_type if index == solution.label else None
            steps.append(PoolStep(solution.problem, step, error is None, error != "math", error != "consistency"))
            if error:
                break
    return steps


def build_pool_with_overlaps(solutions: Sequence[Solution], benchmark: Sequence[Solution]) -> list[PoolStep]:
    """Return the labelled steps of `solutions`, and of every tenth pair of `benchmark` for the guard to detect."""
    overlaps = []
    for index, solution in enumerate(solution for position, solution in enumerate(benchmark) if position % 20 < 2):
        # Half differ only in whitespace. The rest have an extra word, to exercise the cosine similarity check.
        reworded = solution.problem.replace(". ", ".  ") if index % 4 < 2 else f"Exercise: {solution.problem}"
        overlaps.append(replace(solution, problem=reworded))
    return list_labelled_steps([*solutions, *overlaps])


def generate_pool() -> list[PoolStep]:
    return build_pool_with_overlaps(_list_solutions("pool", POOL_PROBLEMS_PER_SUBSET), generate_benchmark())
