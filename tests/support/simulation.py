"""Simulated models for a four-step problem. A step is correct with probability 0.55; an error gives a wrong answer."""

import re
from random import Random

from prmbook.records import compute_digest
from prmbook.search.requests import run_searches

DEPTH, CARDS = 4, [(0, ["analyse", "one step"])]


def _sample_step(request):
    rng = Random(compute_digest(request[:6]))
    text = f"{'good' if rng.random() < 0.55 else 'bad'} {rng.randrange(3)} and eight more words to make up ten"
    if is_last := len(request.steps) == DEPTH - 1:
        is_correct = all(step.startswith("good") for step in (*request.steps, text))
        text += f". The answer is {1 if is_correct else rng.choice([2, 3])}."
    return text, 10, -rng.random(), is_last


def _score_path(request):
    """Return a nearly perfect score: of the last step only, except for the path-level sources `orm` and `quality`."""
    step_labels = [step.startswith("good") for step in request.steps]
    true_score = step_labels[-1]
    if request.kind == "orm":
        true_score = all(step_labels)
    elif request.kind == "quality":
        true_score = all(step_labels) * len(step_labels) / DEPTH
    return 0.02 + 0.9 * true_score + 0.06 * Random(compute_digest(request)).random()


def _simulate_reply(request):
    if request.kind == "judge_answers":
        answers = ["".join(re.findall(r"The answer is (\d)", text)[-1:]) for text in request.steps]
        return [{"group": int(answer or -1), "correct": answer == request.gold} for answer in answers]
    if request.kind == "retrieve":
        return ["one", "two", "three"]
    return _sample_step(request) if request.kind == "sample" else _score_path(request)


def simulate_replies(requests):
    return [_simulate_reply(request) for request in requests]


def run_search(coroutine, handler=simulate_replies):
    """Run one search `coroutine` against `handler`, and return its result."""
    return next(run_searches({0: coroutine}, handler))[1]
