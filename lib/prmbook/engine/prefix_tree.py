"""Merge token sequences into a prefix tree, so that each distinct prefix is computed once.

A node is one token after one prefix, and a path is the nodes of one sequence. Nodes are numbered: first the slots of
the `KVCache`, then the new tokens in batch order. An output is a position whose final hidden state a prompt requests.
"""

from array import array
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from prmbook.records import TokenizedPrompt

Nodes = NDArray[np.int64]


ID_BYTES = array("q").itemsize


def pack_ids(ids: Sequence[int]) -> bytes:
    """Return `ids` as a key of a `PrefixIndex`. Bytes compare many times faster than lists."""
    return array("q", ids).tobytes()


def get_common_prefix_length(first: bytes, second: bytes) -> int:
    """Return the number of leading ids that two results of `pack_ids` share."""
    length = min(len(first), len(second)) // ID_BYTES
    differs = np.frombuffer(first, np.int64, length) != np.frombuffer(second, np.int64, length)
    return int(differs.argmax()) if differs.any() else length


@dataclass
class PrefixIndex:
    """Packed token sequences with the node of each token, kept in sorted order."""

    entries: list[tuple[bytes, Nodes]] = field(default_factory=list)

    def add(self, key: bytes, nodes: Nodes) -> None:
        insort(self.entries, (key, nodes), key=itemgetter(0))

    def find_longest_prefix(self, key: bytes) -> Nodes:
        """Return the nodes of the longest stored prefix of `key`, which is on one of its two sorted neighbours."""
        index = bisect_left(self.entries, key, key=itemgetter(0))
        neighbours = self.entries[max(index - 1, 0) : index + 1]
        prefixes = [nodes[: get_common_prefix_length(other, key)] for other, nodes in neighbours]
        return max(prefixes, key=len, default=np.empty(0, np.int64))


class PrefixTree:
    """The new tokens of one forward pass."""

    def __init__(self, cached: PrefixIndex | None = None, slot_count: int = 0) -> None:
        self.cached, self.slot_count = cached or PrefixIndex(), slot_count
        self.paths = PrefixIndex()  # those that this pass adds
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.spans: list[tuple[int, Nodes]] = []  # (count, path): the last `count` nodes of `path` are new
        self.output_paths: list[Nodes] = []  # for each output, the path that ends at its node

    def find_cached_prefix(self, prompt: TokenizedPrompt) -> Nodes:
        """Return the leading nodes of `prompt` that are already in this tree or in the KV cache."""
        prefixes, key = [], prompt.needed_array.tobytes()
        for paths in (self.paths, self.cached):
            nodes = paths.find_longest_prefix(key)
            # A cached node has keys and values but no hidden state, so an output there is computed again.
            outputs = [i for i in prompt.positions.values() if i < len(nodes) and nodes[i] < self.slot_count]
            prefixes.append(nodes[: min(outputs, default=len(nodes))])
        return max(prefixes, key=len)

    def add(self, prompts: Sequence[TokenizedPrompt]) -> None:
        for prompt in prompts:
            ids, prefix = prompt.needed_array, self.find_cached_prefix(prompt)
            count = len(ids) - len(prefix)
            first_node = self.slot_count + len(self.tokens)
            path = np.concatenate([prefix, np.arange(first_node, first_node + count)])
            if count:
                self.tokens += ids[len(prefix) :]
                self.positions += range(len(prefix), len(ids))
                self.spans.append((count, path))
                self.paths.add(ids.tobytes(), path)
            self.output_paths += [path[: position + 1] for position in prompt.positions.values()]

    @property
    def output_rows(self) -> list[int]:
        """The row of each output among the new tokens."""
        return [int(path[-1]) - self.slot_count for path in self.output_paths]
