"""Attention kernels over a `KVCache`, for each device and for prefill and decode.

Each span of new tokens attends only to its own path, in position order. So no work is spent on other branches, and a
token's result does not depend on the rest of the batch.

A kernel is built once per forward pass and called once per layer, with queries [head, row, head_dim] and the layer's
cache [key or value, kv head, slot, head_dim]. It returns [row, head, head_dim], with zeros in rows outside all spans.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad, scaled_dot_product_attention
lazy from torch.nn.attention.varlen import varlen_attn

from prmbook.engine.devices import cpu_has_amx
from prmbook.engine.prefix_tree import Nodes

SIZE_MULTIPLE = 64  # sizes are multiples of this, so that matrix kernels are reused and have no ragged tail
QUERY_BLOCK = 128  # a long span is split into blocks, each of which skips the keys after it

AttentionKernel = Callable[[Tensor, Tensor, float], Tensor]


class SequenceSpan(NamedTuple):
    """The new tokens of one sequence: the last `count` slots of `path`, which are the batch's rows from `row` on."""

    row: int
    count: int  # type: ignore[assignment]
    path: Nodes


def pad_indices(values: Sequence[int] | Nodes, multiple: int = SIZE_MULTIPLE) -> Nodes:
    """Pad `values` to a multiple of `multiple` with its first value, which is known to be a valid index."""
    array = np.asarray(values, np.int64)
    return np.concatenate([array, np.repeat(array[:1], -len(array) % multiple)])


def to_device(arrays: Sequence[Any], device: torch.device) -> tuple[Tensor, ...]:
    """Return the integer `arrays` as tensors on `device`, with a single host-to-device copy."""
    concatenated = torch.from_numpy(np.concatenate(arrays, dtype=np.int64))
    return concatenated.to(device).split([len(array) for array in arrays])


def get_head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def get_kv_head_count(config: Any) -> int:
    return getattr(config, "num_key_value_heads", None) or config.num_attention_heads


def get_kv_width(config: Any) -> int:
    """Return the number of elements in one token's key and value, in one layer."""
    return 2 * get_kv_head_count(config) * get_head_dim(config)


def get_sliding_window(config: Any, layer_index: int | None = None) -> int | None:
    """Return how many tokens a sliding layer attends to; None if the model, or that layer, attends to all."""
    if not hasattr(type(config), "sliding_window"):  # transformers ignores the key in other models' configs
        return None
    layer_types = getattr(config, "layer_types", None)
    if layer_index is not None and layer_types and layer_types[layer_index] != "sliding_attention":
        return None
    return config.sliding_window or None


def supports_flash_attention(model: Any) -> bool:
    """Return whether flash attention runs: it needs 16 bits, an Ampere or later GPU, and a torch that includes it."""
    device = model.device
    if device.type != "cuda" or model.dtype == torch.float32 or get_head_dim(model.config) not in range(8, 257, 8):
        return False
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device)[0] >= 8


class FlashKernel:
    """The GPU kernel, which concatenates all paths for one call of flash attention."""

    def __init__(self, spans: Sequence[SequenceSpan], device: torch.device, window: int | None = None) -> None:
        self.window_size = (window - 1 if window else -1, 0)
        counts, lengths = [span.count for span in spans], [len(span.path) for span in spans]
        self.row_count, self.max_lengths = sum(counts), (max(counts), max(lengths))
        paths = np.concatenate([span.path for span in spans])
        self.paths, *starts = to_device([paths, np.cumsum([0, *counts]), np.cumsum([0, *lengths])], device)
        self.query_starts, self.key_starts = (offsets.int() for offsets in starts)

    def __call__(self, queries: Tensor, layer_cache: Tensor, scale: float) -> Tensor:
        keys, values = layer_cache.transpose(1, 2).index_select(1, self.paths)
        # With more keys than queries, flash attention aligns its causal mask to the end, where a span's tokens are.
        output: Any = varlen_attn(
            queries[:, : self.row_count].transpose(0, 1).contiguous(),
            keys,
            values,
            self.query_starts,
            self.key_starts,
            *self.max_lengths,
            scale=scale,
            window_size=self.window_size,
            enable_gqa=True,
        )
        return pad(output, (0, 0, 0, 0, 0, queries.shape[1] - self.row_count))


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, is_sliding: bool) -> Tensor:
    """Return attention for `queries` [kv head, group, token, dim] over `keys` and `values` [kv head, token, dim]."""
    if not queries.is_cpu or queries.dtype != torch.bfloat16 or cpu_has_amx():
        keys, values = (tensor[:, None].expand(-1, queries.shape[1], -1, -1) for tensor in (keys, values))
        return scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    # Without AMX, plain bf16 products are more than twice as fast as the fused kernel. Scores are taken
    # relative to the first key's before they are rounded, since some models add a large constant to all.
    flat_queries, masked = queries.flatten(1, 2), slice(None if is_sliding else -queries.shape[2] - SIZE_MULTIPLE, None)
    scores = torch.baddbmm(flat_queries @ keys[:, :1].mT * -scale, flat_queries, keys.mT, alpha=scale)
    scores.unflatten(1, queries.shape[1:3])[..., masked] += mask[:, masked]
    return (scores.softmax(-1) @ values).view(queries.shape)


class BlockedKernel:
    """The prefill kernel for any device. It computes one span at a time, so that its keys stay in the CPU cache."""

    def __init__(
        self, spans: Sequence[SequenceSpan], device: torch.device, dtype: torch.dtype, window: int | None = None
    ) -> None:
        self.is_sliding = window is not None
        self.paths = to_device([pad_indices(span.path) for span in spans], device) if spans else ()
        self.blocks: list[list[tuple[slice, slice, Tensor]]] = []  # per span: rows, keys and additive mask
        for span in spans:
            self.blocks.append([])
            for offset in range(0, span.count, QUERY_BLOCK):
                size, position = min(QUERY_BLOCK, span.count - offset), len(span.path) - span.count + offset
                start = max(position - window + 1, 0) // SIZE_MULTIPLE * SIZE_MULTIPLE if window else 0
                end = position + size + -(position + size) % SIZE_MULTIPLE
                mask = torch.full((size, end - start), -torch.inf, dtype=dtype, device=device)
                mask.triu_(position - start + 1)
                if window:
                    mask += torch.full_like(mask, -torch.inf).tril_(position - start - window)
                self.blocks[-1].append((slice(span.row + offset, span.row + offset + size), slice(start, end), mask))

    def __call__(self, queries: Tensor, layer_cache: Tensor, scale: float) -> Tensor:
        queries = queries.unflatten(0, (layer_cache.shape[1], -1))
        output = queries.new_zeros(queries.shape[2], *queries.shape[:2], queries.shape[3])
        for path, blocks in zip(self.paths, self.blocks, strict=True):
            path_cache = layer_cache.index_select(2, path).to(queries.dtype)
            for rows, columns, mask in blocks:
                keys, values = path_cache[:, :, columns]
                attended = _attend(queries[:, :, rows], keys, values, mask, scale, self.is_sliding)
                output[rows] = attended.permute(2, 0, 1, 3)
        return output.flatten(1, 2)


class SparseDecodeKernel:
    """The CPU decode kernel, for spans of one token. Sparse products read the KV cache in place, in fp32.

    Gathering the paths first would take longer than the attention does.
    """

    def __init__(self, spans: Sequence[SequenceSpan], head_count: int, kv_head_count: int, slot_count: int) -> None:
        head_offsets = np.arange(head_count) // (head_count // kv_head_count) * slot_count
        columns = [np.add.outer(head_offsets, span.path).ravel() for span in spans]
        lengths = np.repeat([len(span.path) for span in spans], head_count)
        self.columns = torch.from_numpy(np.concatenate(columns))
        self.starts = torch.from_numpy(np.cumsum([0, *lengths]))
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            self.pattern = torch.sparse_csr_tensor(
                self.starts,
                self.columns,
                torch.zeros(len(self.columns)),
                (len(lengths), kv_head_count * slot_count),
                check_invariants=False,
            )
        # The softmax needs the ragged scores as a padded matrix.
        self.padded_scores = torch.full((len(lengths), lengths.max()), -torch.inf)
        self.score_indices = torch.from_numpy(np.flatnonzero(np.arange(lengths.max()) < lengths[:, None]))

    def __call__(self, queries: Tensor, layer_cache: Tensor, scale: float) -> Tensor:
        head_count, row_count, head_dim = queries.shape
        flat_queries = queries.transpose(0, 1).reshape(-1, head_dim)[: len(self.padded_scores)].float()
        keys, values = layer_cache.flatten(1, 2)
        scores = torch.sparse.sampled_addmm(self.pattern, flat_queries, keys.T, beta=0, alpha=scale).values()
        self.padded_scores.view(-1).scatter_(0, self.score_indices, scores)
        weights = self.padded_scores.softmax(1).view(-1).index_select(0, self.score_indices)
        output = embedding_bag(self.columns, values, self.starts[:-1], mode="sum", per_sample_weights=weights)
        output = pad(output, (0, 0, 0, head_count * row_count - len(output)))
        return output.view(row_count, head_count, head_dim).to(queries.dtype)


class PaddedDecodeKernel:
    """The decode kernel for an accelerator without flash attention. It gathers the paths into one padded batch."""

    def __init__(self, spans: Sequence[SequenceSpan], device: torch.device) -> None:
        lengths = [len(span.path) for span in spans]
        padded_length = max(lengths) + -max(lengths) % SIZE_MULTIPLE
        paths = np.concatenate([pad_indices(span.path, padded_length) for span in spans])
        self.paths, ends = to_device([paths, lengths], device)
        self.mask = torch.arange(padded_length, device=device) < ends[:, None, None, None]

    def __call__(self, queries: Tensor, layer_cache: Tensor, scale: float) -> Tensor:
        count = len(self.mask)
        keys, values = layer_cache.index_select(2, self.paths).unflatten(2, (count, -1)).transpose(1, 2)
        grouped = queries[:, :count].unflatten(0, (layer_cache.shape[1], -1)).permute(2, 0, 1, 3)
        output = scaled_dot_product_attention(grouped, keys, values, self.mask, scale=scale)
        return pad(output.flatten(1, 2), (0, 0, 0, 0, 0, queries.shape[1] - count))
