"""Plots of search trees and prefix trees."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count, pairwise

import matplotlib.pyplot as plt

from prmbook.engine.prefix_tree import PrefixTree
from prmbook.records import Row
from prmbook.report.figures import CONCLUSIVE_COLOR, INCONCLUSIVE_COLOR, WIDTH


def _compute_layout(parents: Sequence[int]) -> list[tuple[int, float]]:
    """Return each node's (depth, y). Every leaf has a separate line, and a parent is at the mean y of its children."""
    children, positions, leaf_lines = defaultdict(list), {}, count(0, -1)
    for index, parent in enumerate(parents):
        children[parent].append(index)

    def lay_out_subtree(index: int, depth: int) -> float:
        heights = [lay_out_subtree(child, depth + 1) for child in children[index]] or [next(leaf_lines)]
        positions[index] = depth, sum(heights) / len(heights)
        return positions[index][1]

    lay_out_subtree(0, 0)
    return [positions[index] for index in range(len(parents))]


def _draw_tree(parents: Sequence[int], labels: Sequence[str], highlighted: Sequence[int]) -> None:
    """Draw a tree from left to right, with node 0 as the root and the `highlighted` nodes in colour."""
    positions = _compute_layout(parents)
    min_y, max_depth = min(y for _, y in positions), max(depth for depth, _ in positions)
    _, axes = plt.subplots(figsize=(WIDTH, 0.5 + 0.24 * (1 - min_y)))
    for index, (parent, label) in enumerate(zip(parents, labels, strict=True)):
        colour, width = (CONCLUSIVE_COLOR, 2) if index in highlighted else (INCONCLUSIVE_COLOR, 0.7)
        if parent >= 0:
            axes.plot(*zip(positions[parent], positions[index], strict=True), color=colour, linewidth=width)
        box = {"boxstyle": "round", "facecolor": "white", "edgecolor": colour, "linewidth": width}
        axes.text(*positions[index], label, ha="center", va="center", fontsize=7.5, bbox=box)
    axes.set(xlim=(-0.5, max_depth + 0.5), ylim=(min_y - 0.6, 0.6))
    axes.set_axis_off()
    plt.show()


def draw_prefix_tree(tree: PrefixTree, vocabulary: Sequence[str]) -> None:
    """Draw `tree`, and highlight its scored positions. `vocabulary` has the text of each token id."""
    parents = [-1] * len(tree.tokens)
    for _, path in tree.spans:
        for parent, child in pairwise(path):
            parents[child] = parent
    _draw_tree(parents, [vocabulary[token] for token in tree.tokens], tree.output_rows)


def _format_node(node: Row) -> str:
    if "visits" in node:
        return f"{node['value']:z.2f} ({node['visits']})"
    return "·" if node["score"] is None else f"{node['score']:.2f}"


def draw_search(tree: Sequence[Row], chosen: Sequence[str] = ()) -> None:
    """Draw each node's value and visits, or else its score, and highlight the path with the step texts `chosen`."""
    paths: list[list[str]] = [[]]
    for node in tree[1:]:
        paths.append([*paths[node["parent"]], node["text"]])
    highlighted = [index for index, path in enumerate(paths) if path == list(chosen[: len(path)])]
    _draw_tree([node["parent"] for node in tree], ["problem", *map(_format_node, tree[1:])], highlighted)
