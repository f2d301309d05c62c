"""Run prefill and decode passes of a transformers model over a prefix tree, reusing the KV cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from prmbook.engine import attention
from prmbook.engine.attention import AttentionKernel, SequenceSpan, pad_indices, to_device
from prmbook.engine.devices import get_total_bytes
from prmbook.engine.kv_cache import KVCache
from prmbook.engine.prefix_tree import Nodes, PrefixTree, pack_ids

DECODE_ROW_MULTIPLE = 4  # a decode step's row count is a multiple of this, so that its matrix kernels are reused
SEARCH_MEMORY_SHARE, MAX_SEARCH_SLOTS = 1 / 12, 2**16  # limits on the KV cache of each model in a search


@dataclass
class _ForwardContext:
    kv_cache: KVCache
    slots: Tensor  # of the new tokens
    get_kernel: Callable[[int], AttentionKernel]  # by layer index


def _compute_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, scaling: float, **kwargs: Any
) -> tuple[Tensor, None]:
    if kwargs.get("softcap") is not None or kwargs.get("s_aux") is not None:
        raise NotImplementedError("attention with `softcap` or `s_aux`")
    context: _ForwardContext = kwargs["forward_context"]
    states = torch.cat([key, value])[:, :, : len(context.slots)]
    layer_cache = context.kv_cache.write(module.layer_idx, context.slots, states)
    return context.get_kernel(module.layer_idx)(query[0], layer_cache, scaling)[None], None


AttentionInterface.register("prefix_tree", _compute_attention)


@contextmanager
def _restrict_to_rows(rows: Tensor, module: Any) -> Iterator[None]:
    """Make `module` compute only `rows`, and return zeros for the other rows."""

    def forward(hidden: Tensor) -> Tensor:
        output = type(module).forward(module, hidden[:, rows])
        return output.new_zeros(*hidden.shape[:2], output.shape[2]).index_copy_(1, rows, output)

    module.forward = forward
    try:
        yield
    finally:
        del module.forward


class ModelRunner:
    """A base model with its KV cache. `decode` needs `for_decode=True`, which on a CPU keeps the cache in fp32."""

    def __init__(self, base_model: Any, slot_count: int, for_decode: bool = False) -> None:
        self.base_model, self.pass_count = base_model, 0
        self.uses_flash_attention = attention.supports_flash_attention(base_model)
        self.uses_sparse_decode = for_decode and base_model.device.type == "cpu"
        self.kv_cache = KVCache(slot_count, torch.float32 if self.uses_sparse_decode else base_model.dtype)

    def reset(self, slot_count: int) -> None:
        """Free the KV cache, for every grader and policy that shares this runner."""
        self.kv_cache = KVCache(slot_count, self.kv_cache.dtype)
        self.pass_count += 1

    def enlarge_cache(self) -> None:
        """Enlarge the KV cache for a search, which revisits many prefixes. A CPU commits memory only as it fills."""
        config, total_bytes = self.base_model.config, get_total_bytes(self.base_model.device)
        slot_bytes = config.num_hidden_layers * attention.get_kv_width(config) * self.kv_cache.dtype.itemsize
        slot_count = min(int(SEARCH_MEMORY_SHARE * total_bytes / slot_bytes), MAX_SEARCH_SLOTS)
        self.kv_cache = KVCache(max(slot_count, self.kv_cache.size), self.kv_cache.dtype)

    def create_tree(self) -> PrefixTree:
        return PrefixTree(self.kv_cache.prefixes, self.kv_cache.size)

    def is_current(self, tree: PrefixTree) -> bool:
        """Return False if an eviction since `tree` was created may have freed the slots that it extends."""
        return tree.cached is self.kv_cache.prefixes

    @torch.inference_mode()
    def prefill(
        self, tree: PrefixTree, upcoming: Iterable[Sequence[int]] = (), in_use: Iterable[Nodes] = ()
    ) -> tuple[Tensor, list[Nodes]]:
        """Return the final hidden state at each output of `tree`, and the slots of the path to each.

        Neither the slots `in_use` nor the cached prefixes of the `upcoming` sequences are evicted.
        """
        reused_slots = (path[path < tree.slot_count] for _, path in tree.spans)
        new_slots = self.kv_cache.allocate_slots(len(tree.tokens), chain(reused_slots, in_use), map(pack_ids, upcoming))
        slot_by_node = np.concatenate([np.arange(tree.slot_count), new_slots])

        def build_span(count: int, path: Nodes) -> SequenceSpan:
            return SequenceSpan(int(path[-count]) - tree.slot_count, count, slot_by_node[path])

        spans = [build_span(count, path) for count, path in tree.spans]
        output_spans = [build_span(1, path) for path in tree.output_paths]
        device, dtype = self.base_model.device, self.base_model.dtype
        max_length, last_layer = max(len(span.path) for span in spans), self.base_model.config.num_hidden_layers - 1

        @cache
        def build_kernel(window: int | None, outputs_only: bool) -> AttentionKernel:
            if self.uses_flash_attention:
                return attention.FlashKernel(spans, device, window)
            return attention.BlockedKernel(output_spans if outputs_only else spans, device, dtype, window)

        def get_kernel(layer_index: int) -> AttentionKernel:
            outputs_only = layer_index == last_layer and not self.uses_flash_attention  # other rows are never used
            return build_kernel(self._get_window(layer_index, max_length), outputs_only)

        arrays = [
            pad_indices(tree.tokens),
            pad_indices(tree.positions),
            new_slots,
            pad_indices(tree.output_rows or [0]),
        ]
        tokens, positions, slots, output_rows = to_device(arrays, device)
        with ExitStack() as stack:
            for name, module in self.base_model.layers[-1].named_modules():
                if name.endswith(("q_proj", "o_proj", "mlp")):
                    stack.enter_context(_restrict_to_rows(output_rows, module))
            hidden = self._forward(tokens, positions, _ForwardContext(self.kv_cache, slots, get_kernel))
        for key, path in tree.paths.entries:
            self.kv_cache.cache_prefix(key, slot_by_node[path])
        return hidden[output_rows[: len(output_spans)]], [span.path for span in output_spans]

    @torch.inference_mode()
    def decode(self, paths: Sequence[Nodes], tokens: Sequence[int]) -> tuple[Tensor, list[Nodes]]:
        """Append one of `tokens` to each of `paths`. Return their final hidden states, and the extended paths."""
        new_slots = self.kv_cache.allocate_slots(len(paths), paths)
        spans = [SequenceSpan(row, 1, np.append(path, new_slots[row])) for row, path in enumerate(paths)]
        config, device = self.base_model.config, self.base_model.device
        max_length = max(len(span.path) for span in spans)

        @cache
        def build_kernel(window: int | None) -> AttentionKernel:
            visible = [span._replace(path=span.path[-window:]) for span in spans] if window else spans
            if self.uses_flash_attention:
                return attention.FlashKernel(visible, device)
            if self.uses_sparse_decode:
                head_count, kv_head_count = config.num_attention_heads, attention.get_kv_head_count(config)
                return attention.SparseDecodeKernel(visible, head_count, kv_head_count, self.kv_cache.size)
            return attention.PaddedDecodeKernel(visible, device)

        def get_kernel(layer_index: int) -> AttentionKernel:
            return build_kernel(self._get_window(layer_index, max_length))

        arrays = [pad_indices(values, DECODE_ROW_MULTIPLE) for values in (tokens, [len(path) for path in paths])]
        ids, positions, slots = to_device([*arrays, new_slots], device)
        hidden = self._forward(ids, positions, _ForwardContext(self.kv_cache, slots, get_kernel))
        return hidden[: len(paths)], [span.path for span in spans]

    def _get_window(self, layer_index: int, sequence_length: int) -> int | None:
        """Return the layer's sliding window, or None if it sees all of a sequence of `sequence_length` tokens."""
        window = attention.get_sliding_window(self.base_model.config, layer_index)
        return window if window and window < sequence_length else None

    def _forward(self, ids: Tensor, positions: Tensor, context: _ForwardContext) -> Tensor:
        self.pass_count += 1
        config = self.base_model.config
        original, config._attn_implementation = config._attn_implementation, "prefix_tree"
        try:
            output = self.base_model(ids[None], position_ids=positions[None], use_cache=False, forward_context=context)
        finally:
            config._attn_implementation = original
        return output.last_hidden_state[0]
