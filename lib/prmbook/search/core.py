"""The tree node, and the MCTS loop with its six replaceable functions."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from prmbook.records import Row
from prmbook.search.context import BudgetExhausted, SearchContext, StepPath, is_finished

MAX_ITERATIONS = 10_000  # bounds a user's method whose requests cost nothing
MAX_SAMPLES = 9  # per node
LOW_SCORE_THRESHOLD = 0.5


@dataclass(eq=False)
class Node:
    path: StepPath = ()
    parent: Node | None = None
    children: list[Node] = field(default_factory=list)
    prior: float = 1.0
    visits: int = 0
    value: float = 0.0
    proposal_count: int = 1  # the parent's samples that gave this step
    sample_count: int = 0  # the next steps sampled from this node
    score: float | None = None  # of its whole path, from 0 to 1. Unlike `value`, no backup changes it.
    is_closed: bool = False  # whether it is finished and has been evaluated

    @property
    def finished(self) -> bool:
        return is_finished(self.path)

    @property
    def has_low_score(self) -> bool:
        return self.score is not None and self.score < LOW_SCORE_THRESHOLD

    @property
    def can_widen(self) -> bool:
        """Whether it can be expanded: once if its score is low, and otherwise up to MAX_SAMPLES samples."""
        return not self.finished and self.sample_count < (1 if self.has_low_score else MAX_SAMPLES)

    @property
    def is_exhausted(self) -> bool:
        """Whether no node in its subtree can be expanded or evaluated."""
        if self.finished:
            return self.is_closed
        return not self.can_widen and all(child.is_exhausted for child in self.children)

    @property
    def open_children(self) -> list[Node]:
        return [child for child in self.children if not child.is_exhausted]

    def get_or_add_child(self, path: StepPath) -> Node:
        """Count a sample, and return the child for `path`. Samples with the same text share a node."""
        self.sample_count += 1
        for child in self.children:
            if child.path[-1].text == path[-1].text:
                child.proposal_count += 1
                return child
        self.children.append(Node(path, self))
        return self.children[-1]

    def add_children(self, paths: Iterable[StepPath]) -> list[Node]:
        """Add each path as a child, and return the children that are new."""
        previous_count = len(self.children)
        for path in paths:
            self.get_or_add_child(path)
        return self.children[previous_count:]

    def get_lineage(self) -> list[Node]:
        """Return the node of each step of its path, in order. The root is excluded."""
        return [self, *self.iter_ancestors()][-2::-1]

    def iter_ancestors(self) -> Iterator[Node]:
        node = self.parent
        while node:
            yield node
            node = node.parent

    def iter_descendants(self) -> Iterator[Node]:
        for child in self.children:
            yield child
            yield from child.iter_descendants()

    def list_finished_leaves(self) -> list[Node]:
        return [node for node in self.iter_descendants() if node.finished]

    def to_rows(self) -> list[Row]:
        """Return its subtree as flat rows in depth-first order, for plots."""
        index_by_node = {node: index for index, node in enumerate([self, *self.iter_descendants()])}
        rows = []
        for node in index_by_node:
            parent = index_by_node[node.parent] if node.parent and node is not self else -1
            text = node.path[-1].text if node.path else ""
            rows.append({"parent": parent, "text": text, "visits": node.visits, "value": node.value})
        return rows


NodeValues = Sequence[tuple[Node, float]]
Select = Callable[[Node], Node]
Expand = Callable[[SearchContext, Node], Awaitable[list[Node]]]
Evaluate = Callable[[SearchContext, list[Node]], Awaitable[NodeValues]]
Backup = Callable[[Node, float], None]
Choose = Callable[[SearchContext, Node], Awaitable[StepPath]]
Method = Callable[[SearchContext], Awaitable[StepPath]]  # a test-time search, which has no gold answer


@dataclass(frozen=True)
class Search:
    select: Select
    expand: Expand
    evaluate: Evaluate
    backup: Backup
    choose: Choose
    stop: Callable[[Node], bool] = lambda root: False  # early stopping; the budget always applies

    async def grow(self, context: SearchContext, root: Node, iterations: int = MAX_ITERATIONS) -> Node:
        previous_leaf = root
        with suppress(BudgetExhausted):
            for _ in range(iterations):
                if root.is_exhausted or self.stop(root):
                    break
                leaf = self.select(root)
                context.fired["backtracking"] += previous_leaf not in (leaf, *leaf.iter_ancestors())
                previous_leaf = leaf
                nodes = [leaf] if leaf.finished else await self.expand(context, leaf)
                for node, value in await self.evaluate(context, nodes) if nodes else ():
                    self.backup(node, value)
                    node.is_closed = node.finished
        return root

    async def __call__(self, context: SearchContext) -> StepPath:
        context.trees.append(root := Node())
        return await context.finish(await self.choose(context, await self.grow(context, root)))


async def run_method(method: Method, context: SearchContext) -> StepPath:
    """Return the path that `method` selects, or an unguided sample if it raises BudgetExhausted."""
    try:
        return await context.finish(await method(context))
    except BudgetExhausted:
        return await context.finish(())
