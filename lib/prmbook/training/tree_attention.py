"""Attention over a prefix tree, with gradients."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from prmbook.engine.attention import FlashKernel, SequenceSpan, get_sliding_window
from prmbook.engine.prefix_tree import PrefixTree

QUERY_BLOCK = 128
IMPLEMENTATION = "training_tree"

# Takes queries [head, token, dim], keys and values [kv head, token, dim], and the scale of the scores.
type TreeKernel = Callable[[Tensor, Tensor, Tensor, float], Tensor]
type KernelFactory = Callable[[int | None], TreeKernel]  # takes a layer's sliding window


def build_tree_mask(tree: PrefixTree, size: int, dtype: torch.dtype, window: int | None) -> Tensor:
    """Return an additive mask under which a token attends to itself and its ancestors within `window`."""
    is_visible = torch.eye(size, dtype=torch.bool)
    for count, nodes in tree.spans:
        path, positions = torch.from_numpy(nodes), torch.arange(len(nodes))
        distances = positions[-count:, None] - positions
        is_visible[path[-count:, None], path] = (distances >= 0) & (distances < (window or len(path)))
    return torch.where(is_visible, 0, -torch.inf).to(dtype)


def _attend_in_blocks(mask: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Compute attention on a CPU. A token's ancestors precede it, so each block of queries skips all later keys."""
    grouped = (queries * scale).unflatten(0, (len(keys), -1))  # [kv head, group, token, dim]
    outputs, end = [], 0
    for block in grouped.split(QUERY_BLOCK, dim=2):
        start, end = end, end + block.shape[2]
        block_mask = mask[start:end, :end].repeat(block.shape[1], 1)
        scores = torch.baddbmm(block_mask, block.flatten(1, 2), keys[:, :end].mT)
        outputs.append((scores.softmax(-1) @ values[:, :end]).view(block.shape).permute(2, 0, 1, 3))
    return torch.cat(outputs).flatten(1, 2)


def _attend_masked(mask: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Compute attention on an accelerator without flash attention."""
    keys, values = (states.repeat_interleave(len(queries) // len(states), dim=0)[None] for states in (keys, values))
    return scaled_dot_product_attention(queries[None], keys, values, mask, scale=scale)[0].transpose(0, 1)


def _attend_fused(kernel: FlashKernel, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Use the inference kernel. A mask is quadratic in the micro-batch, which on a GPU has thousands of tokens."""
    # Under autocast, a norm may have upcast queries and keys.
    return kernel(queries.to(values.dtype), torch.stack([keys.to(values.dtype), values]), scale)


def prepare_kernels(
    tree: PrefixTree, size: int, device: torch.device, dtype: torch.dtype, is_fused: bool
) -> KernelFactory:
    """Return the kernel factory for a micro-batch of `size` padded tokens."""

    @cache
    def build_kernel(window: int | None) -> TreeKernel:
        if is_fused:
            spans = [SequenceSpan(int(path[-count]), count, path) for count, path in tree.spans]
            return partial(_attend_fused, FlashKernel(spans, device, window))
        mask = build_tree_mask(tree, size, dtype, window).to(device)
        return partial(_attend_in_blocks if device.type == "cpu" else _attend_masked, mask)

    return build_kernel


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    scaling: float,
    get_kernel: KernelFactory,
    **_: Any,
) -> tuple[Tensor, None]:
    kernel = get_kernel(get_sliding_window(module.config, module.layer_idx))
    return kernel(query[0], key[0], value[0], scaling)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
