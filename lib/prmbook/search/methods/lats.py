"""LATS (arXiv:2310.04406): a prompted judge evaluates steps, and a failed attempt becomes a hint for the next."""

from prmbook.contracts.search_prompts import format_reflection_prompt
from prmbook.search.context import SearchContext, StepPath, get_step_texts
from prmbook.search.core import Node, NodeValues, Search
from prmbook.search.parts import WIDTH, backup_mean, descend, next_steps, score_nodes, top_endings, uct


def combine_judge_and_agreement(judge: float, agreement: float, weight: float = 0.5) -> float:
    return weight * judge + (1 - weight) * agreement


async def search(context: SearchContext) -> StepPath:
    reflections: list[str] = []
    successes: list[Node] = []
    expand = next_steps(WIDTH, hint=lambda: " ".join(reflections[-1:]))

    async def roll_out(context: SearchContext, nodes: list[Node]) -> NodeValues:
        while True:
            unvisited = [node for node in nodes if not node.visits]
            for node, judge in zip(unvisited, await score_nodes(context, "judge", unvisited), strict=True):
                node.value, node.visits = combine_judge_and_agreement(judge, min(node.proposal_count / WIDTH, 1)), 1
            if (best := max(nodes, key=lambda node: node.value)).finished:
                break
            nodes = await expand(context, best)
        if is_success := (await context.score("orm", [best.path]))[0] >= 0.5:  # the paper uses the environment
            successes.append(best)
        else:
            reflections.append(await context.generate_reply(format_reflection_prompt(get_step_texts(best.path))))
            context.fired["reflection"] += 1
        return [(best, float(is_success))]

    async def choose(context: SearchContext, root: Node) -> StepPath:
        return successes[0].path if successes else await top_endings()(context, root)

    return await Search(descend(uct(1)), expand, roll_out, backup_mean, choose, stop=lambda _: bool(successes))(context)
