"""Training examples for a pocket policy: solutions, hinted steps, verdicts, reflections and code."""

import re
from collections.abc import Callable, Iterator
from random import Random

from prmbook.contracts import search_prompts
from prmbook.data.synthetic import problems
from prmbook.data.synthetic.problems import EQUATION, ERROR_TYPES, Problem
from prmbook.records import Example


def _write_correct_steps(rng: Random, problem: Problem) -> tuple[str, ...]:
    steps = problems.write_solution(rng, problem, -1, None)
    assert steps
    return steps


def _format_advice(step: str) -> str:
    return f"Work out {EQUATION.findall(step)[0].partition(' =')[0]} with care."


def generate_solution_examples(rng: Random, problem: Problem) -> Iterator[Example]:
    yield Example(problem.text, _write_correct_steps(rng, problem))


def generate_hint_examples(rng: Random, problem: Problem) -> Iterator[Example]:
    """Yield a solution from some step on, with a hint that may or may not concern that step."""
    steps, index = _write_correct_steps(rng, problem), rng.randrange(len(problem.events))
    wrong, _ = problems.write_step(rng, problem, index, problem.compute_total(index), rng.choice(ERROR_TYPES))
    other = next(problems.generate_problems("pool", rng.choice(list(problems.LEVELS)), rng.getrandbits(32)))
    unrelated = rng.choice(_write_correct_steps(rng, other))
    same_equation = EQUATION.sub(EQUATION.findall(rng.choice(steps))[0], "We get 0 + 0 = 0.")
    hints = [search_prompts.format_insight(step) for step in (unrelated, rng.choice([unrelated, same_equation]))]
    hints += [rng.choice([f"{wrong} {search_prompts.RETHINK}", _format_advice(rng.choice(steps))])]
    yield Example(problem.text, steps, hint=rng.choice(hints), start=rng.choice([0, index]))


def generate_action_examples(rng: Random, problem: Problem) -> Iterator[Example]:
    """Yield one step for one of AStar's actions, each of which has a distinct opening sentence."""
    steps, index = _write_correct_steps(rng, problem), rng.randrange(len(problem.events))
    openings = {
        "analyse": f"The count is {problem.compute_total(index)}.",
        "divide": re.split(r"(?<=\.) ", problem.text)[index + 1],
        "reflect": f"{index} of {len(steps)} events are done.",
    }
    action = rng.choice(list(openings))
    prefix, is_last = (*steps[:index], f"{openings[action]} {steps[index]}"), index == len(steps) - 1
    yield Example(problem.text, prefix, hint=search_prompts.ACTIONS[action], start=index, finished=is_last)


def generate_judge_examples(rng: Random, problem: Problem) -> Iterator[Example]:
    """Yield a verdict for a wrong and a correct version of each step, with identical phrasing."""
    prefix = tuple[str, ...]()
    for index in range(len(problem.events)):
        value, phrasing_seed = problem.compute_total(index), rng.getrandbits(32)
        wrong, _ = problems.write_step(rng, problem, index, value, rng.choice(ERROR_TYPES), phrasing_seed)
        correct, _ = problems.write_step(rng, problem, index, value, None, phrasing_seed)
        yield Example(problem.text, ("No",), hint=search_prompts.format_judge_prompt([*prefix, wrong]))
        prefix += (correct,)
        yield Example(problem.text, ("Yes",), hint=search_prompts.format_judge_prompt(prefix))


def generate_reflection_examples(rng: Random, problem: Problem) -> Iterator[Example]:
    index = rng.randrange(len(problem.events))
    if failed := problems.write_solution(rng, problem, index, rng.choice(ERROR_TYPES)):
        advice = _format_advice(_write_correct_steps(rng, problem)[index])
        yield Example(problem.text, (advice,), hint=search_prompts.format_reflection_prompt(failed))


def generate_code_examples(rng: Random, problem: Problem) -> Iterator[Example]:
    """Yield a program that defines a variable per event from the last, so a step can fail on an undefined name."""
    steps, previous = [], str(problem.start)
    names = rng.sample(["count", "total", "amount", "stock", "have", "number", "rest"], len(problem.events))
    for index, ((symbol, operand), name) in enumerate(zip(problem.events, names, strict=True)):
        assignment = f"{name} = {previous} {'//' if symbol == '/' else symbol} {operand}"
        if index == len(problem.events) - 1:
            steps.append(f'{assignment}\nprint("The answer is", {name})')
        else:
            output = str(problem.compute_total(index + 1))
            steps.append(search_prompts.append_output(f"{assignment}\nprint({name})", output))
        previous = name
    yield Example(problem.text, tuple(steps), hint=search_prompts.IN_PYTHON)


MixtureWeights = dict[Callable[[Random, Problem], Iterator[Example]], int]
# `generate_judge_examples` yields about seven examples per problem, so most examples of this mixture are verdicts.
LESSON_WEIGHTS: MixtureWeights = {
    generate_solution_examples: 30,
    generate_hint_examples: 18,
    generate_action_examples: 12,
    generate_judge_examples: 28,
    generate_reflection_examples: 4,
    generate_code_examples: 8,
}
DEFAULT_WEIGHTS: MixtureWeights = {
    generate_solution_examples: 72,
    generate_hint_examples: 12,
    generate_action_examples: 5,
    generate_judge_examples: 2,
    generate_reflection_examples: 2,
    generate_code_examples: 7,
}


def generate_replies(seed: int, weights: MixtureWeights = DEFAULT_WEIGHTS) -> Iterator[Example]:
    """Yield examples from all four subsets endlessly, drawing each problem's generator by `weights`."""
    rng = Random(f"replies/{seed}")
    streams = [problems.generate_problems("train", subset, seed) for subset in problems.LEVELS]
    while True:
        (generate,) = rng.choices(list(weights), list(weights.values()))
        yield from generate(rng, next(rng.choice(streams)))
