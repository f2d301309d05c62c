"""AStar (arXiv:2502.02339): thought cards from earlier searches give the sequence of actions."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle

from prmbook.contracts.search_prompts import ACTIONS_ON_IMAGES, DESCRIBE
from prmbook.search import parts
from prmbook.search.context import BudgetExhausted, SearchContext, StepDraw, StepPath, is_finished
from prmbook.utils.images import strip_image_markers


def estimate_complexity(problem: str) -> int:
    """Return the count of numbers in `problem`, as an estimate of its count of conditions."""
    return len(re.findall(r"\d+(?:\.\d+)?", strip_image_markers(problem)))


def has_converged(groups: Sequence[int], threshold: float = 0.95) -> bool:
    return parts.compute_self_consistency(groups) > threshold


async def _replay_actions(context: SearchContext, actions: Sequence[str], sample_index: int) -> StepPath:
    path: StepPath = ()
    for action in actions:
        if not is_finished(path):
            (path,) = await context.sample([StepDraw(path, sample_index, hint=ACTIONS_ON_IMAGES[action])])
            context.fired["a card's action"] += bool(ACTIONS_ON_IMAGES[action])
    return (await context.complete([StepDraw(path, sample_index)]))[0]


async def describe_problem_in_text(context: SearchContext) -> str:
    """Return the problem with the policy's description in place of its images, for a text-only ORM."""
    if not context.has_images:
        return context.problem
    description = await context.generate_reply(DESCRIBE, max_paragraphs=3)
    context.fired["a translation"] += 1
    return f"{description}\n\n{strip_image_markers(context.problem)}"


async def search(context: SearchContext, card_count: int = 5) -> StepPath:
    """Replay the nearest thought cards, then verify by self-consistency and the ORM together."""
    cards = sorted(context.cards, key=lambda card: abs(card[0] - estimate_complexity(context.problem)))[:card_count]
    paths: list[StepPath] = []
    weights = []
    with suppress(BudgetExhausted):
        text_problem = await describe_problem_in_text(context)
        for sample_index, (_, actions) in enumerate(cycle(cards)):
            path = await _replay_actions(context, actions, sample_index)
            weights += await context.score("orm", [path], problem=text_problem)
            paths.append(path)
            if len(paths) >= card_count and has_converged(await context.group_answers(paths)):
                break
    return await (parts.choose_by_vote(context, paths, weights) if paths else context.finish(()))
