"""Forest-of-Thought (arXiv:2412.09078): several trees, with early stopping when they agree."""

from collections import Counter
from collections.abc import Sequence

from prmbook.search.baselines import ScoredPaths, choose_best_scored, run_layered_search
from prmbook.search.context import SearchContext, StepDraw, StepPath, is_finished
from prmbook.search.core import LOW_SCORE_THRESHOLD

BRANCHES = 2  # narrow trees, so that a budget covers enough of them for a consensus
RETRY_OFFSET = 1000  # added to the sample index of a resampled step
CONFIDENCE_THRESHOLD = -0.5  # a mean log-probability


async def sample_with_self_correction(context: SearchContext, draws: list[StepDraw]) -> list[StepPath]:
    """Sample `draws`. Resample each step below CONFIDENCE_THRESHOLD once, and keep the more probable of the two."""
    paths = await context.sample(draws)
    indices = [index for index, path in enumerate(paths) if path[-1].log_probability < CONFIDENCE_THRESHOLD]
    retries = [draws[index]._replace(sample_index=draws[index].sample_index + RETRY_OFFSET) for index in indices]
    for index, retry in zip(indices, await context.sample(retries), strict=True):
        if retry[-1].log_probability > paths[index][-1].log_probability:
            paths[index] = retry
            context.fired["self-correction"] += 1
    return paths


def find_leading_trees(groups: Sequence[int]) -> tuple[list[int], int]:
    """Return the indices of the trees whose answer has the most votes, and that count. Group -1 has no vote."""
    votes = Counter(group for group in groups if group >= 0)
    max_votes = max(votes.values(), default=0)
    return [index for index, group in enumerate(groups) if votes[group] == max_votes], max_votes


async def grow_tree(context: SearchContext, tree_index: int) -> ScoredPaths:
    """Run one greedy search. Each tree after the first gets a different retrieved step as its hint."""
    hint = "".join((await context.retrieve(()))[tree_index - 1 : tree_index]) if tree_index else ""

    async def propose(frontier: list[StepPath]) -> list[StepPath]:
        draws = [StepDraw(frontier[0], tree_index * BRANCHES + k, hint=hint) for k in range(BRANCHES)]
        return await sample_with_self_correction(context, draws)

    return await run_layered_search(context, propose, "judge", top_k=1)


async def search(context: SearchContext, consensus: int = 3) -> StepPath:
    """Grow trees until `consensus` of them agree. A tree whose path has a low judge score has no vote."""
    results: ScoredPaths = []
    leading: ScoredPaths = []
    while context.has_budget:
        results += await grow_tree(context, len(results))
        active = [(path, score) for path, score in results if is_finished(path) and score >= LOW_SCORE_THRESHOLD]
        indices, votes = find_leading_trees(await context.group_answers([path for path, _ in active]) if active else [])
        leading = [active[index] for index in indices]
        if votes >= consensus:
            context.fired["consensus"] += 1
            break
    return await choose_best_scored(context, leading or results)  # the judge, as the paper's expert, breaks ties
