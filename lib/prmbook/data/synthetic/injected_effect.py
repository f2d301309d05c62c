"""Problems with an injected retrieval effect: most depend on a fact that only the pool contains.

A problem counts in an invented unit and never states the unit's size. Solved problems in the pool state it.
A relevant reference therefore shows whether the first step uses the correct size, and a random one does not.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count, islice, product
from random import Random

from prmbook.data.synthetic import problems
from prmbook.data.synthetic.problems import Level, Problem
from prmbook.data.synthetic.templates import FAMILIAR, UNIT_OPENINGS, UNIT_QUESTIONS, UNIT_STEPS, UNSEEN
from prmbook.records import Example, PoolStep, Solution

EFFECT_NOTE = "An effect was planted in these problems."  # `update_sample_note` completes it for a sample
# `step_range` includes the step that converts the unit.
LEVELS = {
    "familiar": Level(FAMILIAR, (1, 1), 20),
    "reworded": Level(UNSEEN, (1, 1), 20),
    "longer": Level(UNSEEN, (2, 2), 20),
}
TRAINING_LEVEL = Level(FAMILIAR, (1, 2), 20)
UNIT_SIZES = range(2, 7)
STATED_SIZE = re.compile(r"(?:One|Each) (?P<unit>\w+) holds (?P<size>\d+)")  # the start of each of UNIT_STEPS
UNIT_COUNTS = (2, 3)  # units per problem; independent of the size, or a wrong size would be detectable
BENCHMARK_UNITS = 40
POOL_PROBLEMS_PER_UNIT = 4
PLAIN_POOL_PROBLEMS = 40
TRAINING_UNITS = 1000
PLAIN_SHARE = 0.25  # the share of problems with no unit
FACT_ERROR_SHARE = 2 / 3  # the share of errors that are a wrong size
POOL_ERROR_SHARE = 0.15  # the share of pool solutions with an error

# The probability of a wrong training example of each error type, per correct example.
UNIT_STEP_ERROR_RATES = {"fact": 0.4, "math": 0.12, "consistency": 0.08}
OTHER_STEP_ERROR_RATES = {"math": 0.35, "consistency": 0.35}


@dataclass(frozen=True)
class Unit:
    name: str
    size: int


@cache
def list_units(partition: str) -> list[Unit]:
    """Return the units of `partition`, `benchmark` or `train`. A unit's size is independent of its name."""
    onsets = ["bl", "br", "d", "dr", "fl", "g", "gl", "gr", "k", "kr", "m", "n", "pl", "sn", "t", "tr", "v", "z"]
    middles = ["b", "d", "f", "k", "l", "m", "mb", "n", "nd", "p", "r", "v", "z"]
    names = ["".join(parts) for parts in product(onsets, "aeiou", middles, ["et", "ock", "um", "ip", "ar", "on"])]
    rng = Random("units")
    units = [Unit(name, rng.choice(UNIT_SIZES)) for name in rng.sample(names, BENCHMARK_UNITS + TRAINING_UNITS)]
    return units[:BENCHMARK_UNITS] if partition == "benchmark" else units[BENCHMARK_UNITS:]


def _draw_unit_problem(rng: Random, level: Level, unit: Unit) -> Problem:
    """Return a problem whose first event multiplies by the size of `unit`, which its text does not state."""
    template_set, slots = level.template_set, problems.draw_slots(rng, level.template_set) | {"unit": unit.name}
    start = rng.choice(UNIT_COUNTS)
    opening = problems.fill_template(rng, UNIT_OPENINGS, slots, n=start)
    sentences, events = problems.draw_events(rng, level, slots, start * unit.size, rng.randint(*level.step_range) - 1)
    text = " ".join([opening, *sentences, problems.fill_template(rng, template_set.questions, slots)])
    return Problem(text, start, (("*", unit.size), *events), template_set, slots)


def _draw_pool_problem(rng: Random, unit: Unit) -> Problem:
    """Return a problem with no person and no events, so that a retriever can match only its `unit`."""
    slots, start = {"unit": unit.name}, rng.choice(UNIT_COUNTS)
    text = problems.fill_template(rng, UNIT_QUESTIONS, slots, n=start)
    return Problem(text, start, (("*", unit.size),), FAMILIAR, slots)


def write_step(
    rng: Random, problem: Problem, index: int, value: int, error: str | None = None, phrasing_seed: int = 0
) -> tuple[str, int]:
    """Extend `problems.write_step` with the error type `fact`, a wrong unit size."""
    if index or "unit" not in problem.slots:
        return problems.write_step(rng, problem, index, value, error, phrasing_seed)
    size = problem.events[0][1]
    if error == "fact":
        size = rng.choice([other for other in UNIT_SIZES if other != size])
    if error == "consistency":
        value = rng.choice([other for other in range(2, value + 4) if other != value])
    template_set = replace(problem.template_set, steps={"*": UNIT_STEPS})
    stated_problem = replace(problem, template_set=template_set, events=(("*", size), *problem.events[1:]))
    return problems.write_step(rng, stated_problem, 0, value, "math" if error == "math" else None, phrasing_seed)


def _draw_solution(rng: Random, problem: Problem, is_wrong: bool) -> Solution | None:
    """Return a solution, or None. A wrong fact is a consistency error: correct arithmetic on a wrong number."""
    error, label = None, -1
    if is_wrong:
        has_wrong_fact = "unit" in problem.slots and rng.random() < FACT_ERROR_SHARE / (1 - PLAIN_SHARE)
        error = "fact" if has_wrong_fact else rng.choice(problems.ERROR_TYPES)
        label = 0 if has_wrong_fact else rng.randrange(len(problem.events))
    steps = problems.write_solution(rng, problem, label, error, write_step)
    error_type = "consistency" if error == "fact" else error
    return Solution("", problem.text, steps, label=label, error_type=error_type) if steps else None


def _generate_solutions(subset: str) -> Iterator[Solution]:
    """Yield solutions to distinct problems endlessly, alternating between erroneous and correct."""
    rng, level, seen = Random(f"planted/{subset}"), LEVELS[subset], set[str]()
    plain = problems.generate_problems_at_level("benchmark", level, f"planted/{subset}")
    while True:
        unit = rng.choice(list_units("benchmark"))
        problem = next(plain) if rng.random() < PLAIN_SHARE else _draw_unit_problem(rng, level, unit)
        is_wrong = len(seen) % 2 == 0
        # Retry on the same problem, so that erroneous and correct solutions have the same problem distribution.
        solution = next(filter(None, (_draw_solution(rng, problem, is_wrong) for _ in count())))
        if problem.text not in seen:
            yield replace(solution, id=f"{subset}-{len(seen)}", subset=subset)
            seen.add(problem.text)


def generate_benchmark() -> list[Solution]:
    streams = [islice(_generate_solutions(subset), problems.SOLUTIONS_PER_SUBSET) for subset in LEVELS]
    return [solution for stream in streams for solution in stream]


def _has_wrong_size(solution: Solution) -> bool:
    match = STATED_SIZE.match(solution.steps[0])
    return match is not None and Unit(match["unit"], int(match["size"])) not in list_units("benchmark")


def update_sample_note(notes: Sequence[str], solutions: Sequence[Solution]) -> list[str]:
    """Return `notes`, with the note on the injected effect rewritten to give the counts of `solutions`."""
    if not any(note.startswith(EFFECT_NOTE) for note in notes):
        return list(notes)
    unit_count = sum(STATED_SIZE.match(solution.steps[0]) is not None for solution in solutions)
    error_count = sum(solution.label != -1 for solution in solutions)
    updated = (
        f"{EFFECT_NOTE} Of this sample's {len(solutions):,} solutions, {unit_count:,} count in an invented unit "
        f"whose size only the planted pool holds, and {sum(map(_has_wrong_size, solutions)):,} of {error_count:,} "
        "errors are a wrong size. A relevant reference reveals those by construction, if a grader has learnt to use "
        "it. Other errors need no reference. No tested unit occurs in the planted training data."
    )
    return list(dict.fromkeys(updated if note.startswith(EFFECT_NOTE) else note for note in notes))


def _solve_pool_problems(partition: str, per_unit: int) -> list[Solution]:
    """Return solutions to `per_unit` one-step problems for every unit, and to a few problems with no unit."""
    rng, solutions = Random(f"planted/pool/{partition}"), []
    pool_problems = [_draw_pool_problem(rng, unit) for unit in list_units(partition) for _ in range(per_unit)]
    pool_problems += islice(problems.generate_problems_at_level("pool", TRAINING_LEVEL, "planted"), PLAIN_POOL_PROBLEMS)
    for problem in pool_problems:
        if solution := _draw_solution(rng, problem, rng.random() < POOL_ERROR_SHARE):
            solutions.append(solution)
    return solutions


def generate_pool(partition: str = "benchmark") -> list[PoolStep]:
    if partition == "train":
        return problems.list_labelled_steps(_solve_pool_problems(partition, 2))
    solutions = _solve_pool_problems(partition, POOL_PROBLEMS_PER_UNIT)
    return problems.build_pool_with_overlaps(solutions, generate_benchmark())


def _generate_step_examples(rng: Random, problem: Problem) -> Iterator[Example]:
    """Yield correct and wrong versions of each step, which differ only in their numbers.

    A wrong fact is rarer than a correct one, so a grader with no relevant reference does best to accept it.
    """
    prefix, value = tuple[str, ...](), problem.start
    for index in range(len(problem.events)):
        rates = UNIT_STEP_ERROR_RATES if index == 0 and "unit" in problem.slots else OTHER_STEP_ERROR_RATES
        errors = [error for error, rate in rates.items() if rng.random() < rate]
        phrasing_seed = rng.getrandbits(32)
        for error in errors:
            wrong, _ = write_step(rng, problem, index, value, error, phrasing_seed)
            yield Example(problem.text, (*prefix, wrong), 0.0, error != "math", error == "math")
        correct, value = write_step(rng, problem, index, value, None, phrasing_seed)
        prefix += (correct,)
        yield Example(problem.text, prefix, 1.0, True, True)


def generate_step_labels(seed: int) -> Iterator[Example]:
    """Yield labelled steps. Each unit occurs in one problem, so memorizing sizes does not help."""
    rng = Random(f"planted/train/{seed}")
    plain = problems.generate_problems_at_level("train", TRAINING_LEVEL, f"planted/{seed}")
    for unit in rng.sample(list_units("train"), TRAINING_UNITS):
        yield from _generate_step_examples(rng, _draw_unit_problem(rng, TRAINING_LEVEL, unit))
        if rng.random() < PLAIN_SHARE:
            yield from _generate_step_examples(rng, next(plain))


def generate_plain_step_labels(seed: int) -> Iterator[Example]:
    """Yield labelled steps endlessly, for `familiar` problems with no unit."""
    rng = Random(f"plain/train/{seed}")
    for problem in problems.generate_problems("train", "familiar", seed):
        yield from _generate_step_examples(rng, problem)
