"""Searches without tree statistics: independent samples, greedy search and beam search."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from itertools import cycle
from math import prod

from prmbook.search.context import (
    BudgetExhausted,
    ScoreSource,
    SearchContext,
    StepDraw,
    StepPath,
    get_step_texts,
    is_finished,
    list_prefixes,
)
from prmbook.search.core import Method
from prmbook.search.parts import WIDTH, choose_best, choose_by_vote

ScoredPaths = list[tuple[StepPath, float]]
Propose = Callable[[list[StepPath]], Awaitable[list[StepPath]]]


def build_sampling_method(graded: bool, weighted: bool = False) -> Method:
    """Return majority vote or, if `graded`, best-of-N or a `weighted` vote by the product of the PRM's step scores."""

    async def search(context: SearchContext) -> StepPath:
        paths: list[StepPath] = []
        scores = []
        with suppress(BudgetExhausted):
            while True:
                # Sample half of the affordable paths at once: large batches are fast, but an unfinished one is lost.
                affordable_count = len(paths) * (context.budget - context.total_tokens) / max(context.total_tokens, 1)
                sample_indices = range(len(paths), len(paths) + max(int(affordable_count / 2), 1))
                for path in await context.complete([StepDraw((), index) for index in sample_indices]):
                    scores.append(prod(await context.score("prm", list_prefixes(path))) if graded else 1.0)
                    paths.append(path)
        if not paths:
            return await context.finish(())
        context.fired["a choice among answers"] += len(set(await context.group_answers(paths))) > 1
        if graded and not weighted:
            return choose_best(context, paths, scores)
        return await choose_by_vote(context, paths, scores)

    return search


async def run_layered_search(context: SearchContext, propose: Propose, source: ScoreSource, top_k: int) -> ScoredPaths:
    """Keep the `top_k` proposals of each layer. Return the finished paths or, if there are none, the last layer."""
    frontier: ScoredPaths = [((), 0.0)]
    finished: ScoredPaths = []
    with suppress(BudgetExhausted):
        while frontier:
            path_by_text: dict[object, StepPath] = {}
            for path in await propose([path for path, _ in frontier]):
                # Deduplicate by text: a server can round the log-probabilities of equal steps differently.
                path_by_text.setdefault((get_step_texts(path), is_finished(path)), path)
            proposals = list(path_by_text.values())
            scores = await context.score_paths(source, proposals)
            beam = sorted(zip(proposals, scores, strict=True), key=lambda pair: -pair[1])[:top_k]
            context.fired["a choice among steps"] += len(proposals) > top_k
            context.fired["several paths kept"] += len(beam) > 1
            finished += [(path, score) for path, score in beam if is_finished(path)]
            frontier = [(path, score) for path, score in beam if not is_finished(path)]
    return finished or frontier


def build_proposer(context: SearchContext, sample_indices: Sequence[int]) -> Propose:
    """Return a function that samples one step for each of `sample_indices`, round-robin over the frontier."""
    return lambda paths: context.sample([StepDraw(path, index) for path, index in zip(cycle(paths), sample_indices)])


async def choose_best_scored(context: SearchContext, scored_paths: ScoredPaths) -> StepPath:
    candidates = [(path, score) for path, score in scored_paths if is_finished(path)] or scored_paths
    paths, scores = zip(*candidates, strict=True)
    return await context.finish(choose_best(context, paths, scores))


async def search_greedy(context: SearchContext, width: int = 8) -> StepPath:
    """Run prm@8: one descent that keeps the best of `width` steps, regardless of the remaining budget."""
    propose = build_proposer(context, range(width))
    return await choose_best_scored(context, await run_layered_search(context, propose, "prm", top_k=1))


async def _estimate_path_cost(context: SearchContext, source: ScoreSource) -> float:
    """Return the cost of sampling and scoring a path, from a pilot less its first step, which pays for the problem."""
    (first_step,) = await context.sample([StepDraw(())])
    await context.score_paths(source, [first_step])
    initial_cost = context.total_tokens
    (pilot,) = await context.complete([StepDraw(first_step)])
    await context.score_paths(source, [pilot])
    return (context.total_tokens - initial_cost) * len(pilot) / (len(pilot) - 1) if len(pilot) > 1 else initial_cost


def build_beam_search(source: ScoreSource = "prm", width: int = 2) -> Method:
    """Return a beam search with `width` samples per path. The beam size is what the budget allows, and at least 2."""

    async def search(context: SearchContext) -> StepPath:
        path_cost = await _estimate_path_cost(context, source)
        beam_size = max(int((context.budget - context.total_tokens) / (path_cost * width)), 2)
        propose = build_proposer(context, range(beam_size * width))
        return await choose_best_scored(context, await run_layered_search(context, propose, source, beam_size))

    return search


async def search_dvts(context: SearchContext) -> StepPath:
    """Run independent greedy searches until the budget ends, and return the best of their paths."""
    results: ScoredPaths = []
    while context.has_budget:
        propose = build_proposer(context, range(len(results) * WIDTH, (len(results) + 1) * WIDTH))
        results += await run_layered_search(context, propose, "prm", top_k=1)
    context.fired["a further subtree"] += max(sum(is_finished(path) for path, _ in results) - 1, 0)
    return await choose_best_scored(context, results)
