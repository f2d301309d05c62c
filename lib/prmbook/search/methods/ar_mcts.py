"""AR-MCTS (arXiv:2412.14835): each branch is sampled with a different retrieved insight."""

from collections.abc import Sequence

from prmbook.search.baselines import ScoredPaths, choose_best_scored, run_layered_search
from prmbook.search.context import SearchContext, StepDraw, StepPath
from prmbook.search.parts import WIDTH


async def sample_with_insights(context: SearchContext, path: StepPath, indices: Sequence[int]) -> list[StepPath]:
    """Retrieve insights for `path`, and sample a next step for each sample index, with one insight as its hint."""
    insights = await context.retrieve(path) or [""]
    paths = await context.sample([StepDraw(path, index, hint=insights[index % len(insights)]) for index in indices])
    context.fired["a retrieved insight"] += len(paths) if any(insights) else 0
    return paths


async def search(context: SearchContext) -> StepPath:
    results: ScoredPaths = []

    async def propose(frontier: list[StepPath]) -> list[StepPath]:
        start = len(results) * WIDTH
        return await sample_with_insights(context, frontier[0], range(start, start + WIDTH))

    while context.has_budget:
        results += await run_layered_search(context, propose, "ar_prm", top_k=1)
    return await choose_best_scored(context, results)
