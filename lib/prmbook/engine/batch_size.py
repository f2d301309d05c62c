"""Choose the number of tokens in a forward pass, and estimate the memory that it needs."""

from typing import Any

from prmbook.engine.attention import get_kv_width, supports_flash_attention
from prmbook.engine.devices import get_free_bytes
from prmbook.engine.quantization import BlockedLinear

MIN_AUTO_BATCH_TOKENS = 2048  # a 7B model at NF4 runs this on an 8 GB GPU
MAX_AUTO_BATCH_TOKENS = 16384
FREE_MEMORY_SHARE = 1 / 4  # a search loads several models before any of them has allocated its KV cache
CACHED_BATCHES = 4  # running requests may occupy the KV cache slots of this many batches
GATHERED_BATCHES = 32  # FlashKernel copies one layer's keys and values for every path, up to this many batches


def compute_slot_count(batch_tokens: int) -> int:
    """Return the initial size of a grader's KV cache: the running requests' slots, and those of one new batch."""
    return (CACHED_BATCHES + 1) * batch_tokens


def estimate_working_bytes(base_model: Any, batch_tokens: int, max_length: int = 0) -> float:
    """Return the size of the KV cache and of one batch's largest activations, for prompts of `max_length` tokens."""
    config = base_model.config
    slot_count = max(compute_slot_count(batch_tokens), 1.5 * max_length)
    gathered_tokens = GATHERED_BATCHES * batch_tokens if supports_flash_attention(base_model) else 0
    cache_elements = (slot_count * config.num_hidden_layers + gathered_tokens) * get_kv_width(config)
    intermediate_size = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    activations = batch_tokens * (3 * intermediate_size + 8 * config.hidden_size)
    return base_model.dtype.itemsize * (cache_elements + activations)


def choose_batch_tokens(base_model: Any) -> int:
    """Return the value of `batch_tokens: auto`: the largest power of two that fits, if a large pass is faster.

    It is faster on an accelerator, and wherever weights are unpacked once a pass. A CPU's plain layers gain nothing.
    """
    batch_tokens = MIN_AUTO_BATCH_TOKENS
    unpacks_weights = any(isinstance(module, BlockedLinear) for module in base_model.modules())
    if base_model.device.type == "cpu" and not unpacks_weights:
        return batch_tokens
    max_bytes = FREE_MEMORY_SHARE * get_free_bytes(base_model.device)
    while batch_tokens < MAX_AUTO_BATCH_TOKENS and estimate_working_bytes(base_model, 2 * batch_tokens) <= max_bytes:
        batch_tokens *= 2
    return batch_tokens
