"""The KV cache. Each distinct prefix token has one slot, however many sequences share it."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from prmbook.engine.prefix_tree import ID_BYTES, Nodes, PrefixIndex


class KVCache:
    """A cache of `size` slots that evicts the oldest prefixes when full, and grows only if the slots in use need it."""

    def __init__(self, size: int, dtype: torch.dtype) -> None:
        self.size, self.initial_size, self.dtype = size, size, dtype
        self.prefixes = PrefixIndex()
        self._prefixes_by_age: list[tuple[bytes, Nodes]] = []
        self._free_slots = np.arange(self.size)
        self._layers: dict[int, Tensor] = {}

    def cache_prefix(self, key: bytes, slots: Nodes) -> None:
        """Register `slots` as the prefix `key`. Call this after writing them, so an interrupted pass caches nothing."""
        self.prefixes.add(key, slots)
        self._prefixes_by_age.append((key, slots))

    def allocate_slots(self, count: int, in_use: Iterable[Nodes], upcoming: Iterable[bytes] = ()) -> Nodes:
        """Return `count` free slots, without evicting those `in_use` or the cached prefixes of `upcoming` sequences."""
        if len(self._free_slots) < count:
            self._evict_prefixes(count, in_use, upcoming)
        allocated, self._free_slots = self._free_slots[:count], self._free_slots[count:]
        return allocated

    def _evict_prefixes(self, count: int, in_use: Iterable[Nodes], upcoming: Iterable[bytes]) -> None:
        is_retained = np.zeros(self.size, bool)
        for slots in in_use:
            is_retained[slots] = True
        upcoming_prefixes = []
        for key in upcoming:
            slots = self.prefixes.find_longest_prefix(key)
            is_retained[slots] = True
            upcoming_prefixes.append((key[: len(slots) * ID_BYTES], slots))
        retained_count, recent_prefixes = int(is_retained.sum()), []
        for key, slots in reversed(self._prefixes_by_age):
            new_count = int((~is_retained[slots]).sum())
            if not new_count or retained_count + new_count + count <= 0.75 * self.initial_size:
                is_retained[slots] = True
                retained_count += new_count
                recent_prefixes.append((key, slots))
        self.prefixes, self._prefixes_by_age = PrefixIndex(), []
        distinct = {slots.tobytes(): (key, slots) for key, slots in [*recent_prefixes[::-1], *upcoming_prefixes]}
        for key, slots in distinct.values():
            self.cache_prefix(key, slots)
        if retained_count + count > self.size:
            self.size = (retained_count + count) * 3 // 2
        self._free_slots = np.setdiff1d(np.arange(self.size), np.flatnonzero(is_retained), assume_unique=True)

    def write(self, layer_index: int, slots: Tensor, states: Tensor) -> Tensor:
        """Store `states` in `slots`, and return the layer's cache. Both are [key or value, kv head, token, dim]."""
        layer_cache = self._layers.get(layer_index)
        if layer_cache is None or layer_cache.shape[2] < self.size:
            larger = states.new_empty(2, states.shape[1], self.size, states.shape[3], dtype=self.dtype)
            if layer_cache is not None:
                larger[:, :, : layer_cache.shape[2]] = layer_cache
            layer_cache = self._layers[layer_index] = larger
        return layer_cache.index_copy_(2, slots, states.to(self.dtype))
