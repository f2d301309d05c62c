"""Compare the prefix tree, or `generate`, with a plain forward pass, on the loaded model and its device.

This finds an architecture that the config does not reveal, and a faulty attention kernel. Hidden states are compared,
not scores: a confident grader's probabilities would hide an error.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from prmbook.engine.attention import get_sliding_window
from prmbook.engine.capabilities import build_prefix_tree_error
from prmbook.engine.devices import is_out_of_memory
from prmbook.engine.prefix_tree import PrefixTree
from prmbook.errors import PrmbookError
from prmbook.records import TokenizedPrompt
from prmbook.utils.tokenizer import Tokenizer
lazy from prmbook.engine.model_runner import ModelRunner

SAMPLE_PROBLEM = "Mia has 7 apples. She buys 5 more. She gives away 3. How many apples does she have now?"
# Two sequences of PROBE_LENGTH tokens share their first BRANCH_INDEX. A sliding window is set to PROBE_WINDOW.
PROBE_LENGTH, BRANCH_INDEX, PROBE_WINDOW = 16, 6, 8
PROBE_POSITIONS = (BRANCH_INDEX, PROBE_LENGTH - 2, PROBE_LENGTH - 1)
# The largest relative error allowed in fp32 and in 16 bits. On the pocket grader, bf16 gives about 0.03, int8 0.08,
# and a causal mask aligned to the wrong end 1.
FP32_TOLERANCE, HALF_TOLERANCE = 0.002, 0.3

# Returns the hidden states at PROBE_POSITIONS of each sequence, as [sequence, position, hidden_size].
type ComputeStates = Callable[[list[list[int]]], Tensor]


def build_probe(tokenizer: Tokenizer) -> list[list[int]]:
    """Return two token sequences of equal length with a common prefix."""
    ids = tokenizer.bos + tokenizer.encode(SAMPLE_PROBLEM)
    return [ids[:PROBE_LENGTH], ids[:BRANCH_INDEX] + ids[BRANCH_INDEX - PROBE_LENGTH :]]


def add_probe(tree: PrefixTree, sequences: list[list[int]], positions: tuple[int, ...] = PROBE_POSITIONS) -> PrefixTree:
    """Add an output at each of `positions` in each sequence, and return `tree`."""
    tree.add([TokenizedPrompt(ids, {str(position): position for position in positions}) for ids in sequences])
    return tree


def compute_inference_states(base_model: Any, sequences: list[list[int]], decode: bool = False) -> Tensor:
    """Run the branches in one pass, then their last tokens from the KV cache: by the decode kernel if `decode`."""
    runner = ModelRunner(base_model, 4 * PROBE_LENGTH, for_decode=decode)
    first_states, paths = runner.prefill(add_probe(runner.create_tree(), sequences, PROBE_POSITIONS[:2]))
    if decode:
        last_states, _ = runner.decode(paths[1::2], [ids[-1] for ids in sequences])
    else:
        last_states, _ = runner.prefill(add_probe(runner.create_tree(), sequences, PROBE_POSITIONS[2:]))
    return torch.cat([first_states.unflatten(0, (len(sequences), 2)), last_states[:, None]], dim=1)


@contextmanager
def _shorten_sliding_window(config: Any) -> Iterator[None]:
    """Make any sliding window shorter than the probe, so that the probe tests which layers use it."""
    window = get_sliding_window(config)
    if window:
        config.sliding_window = min(window, PROBE_WINDOW)
    try:
        yield
    finally:
        if window:
            config.sliding_window = window


def _check_error(compute_pair: Callable[[], tuple[Tensor, Tensor]], model: Any) -> float:
    """Return the largest relative error between two sets of vectors. Raises ValueError with the cause of a failure."""
    try:
        with torch.no_grad():
            actual, expected = (vectors.float() for vectors in compute_pair())
    except Exception as exception:
        if is_out_of_memory(exception):
            raise
        message = " ".join(str(exception).split())
        raise ValueError(f"failed on a probe ({type(exception).__name__}: {message:.200})") from exception
    error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
    tolerance = FP32_TOLERANCE if model.dtype == torch.float32 else HALF_TOLERANCE
    if not error <= tolerance:
        raise ValueError(
            f"disagrees with a plain forward pass by {error:.1%} on {model.device} in {model.dtype}, where rounding "
            f"explains at most {tolerance:.1%}"
        )
    return error


def check_prefix_tree(base_model: Any, tokenizer: Tokenizer, compute_states: ComputeStates | None = None) -> float:
    """Return the relative error of `compute_states` on the probe; by default, that of the prefill kernel.

    Raises PrmbookError if the model fails on the probe, or if the error is more than rounding explains.
    """
    sequences, compute_states = build_probe(tokenizer), compute_states or partial(compute_inference_states, base_model)

    def compute_pair() -> tuple[Tensor, Tensor]:
        with _shorten_sliding_window(base_model.config):
            plain_output = base_model(torch.tensor(sequences, device=base_model.device), use_cache=False)
            return compute_states(sequences), plain_output.last_hidden_state[:, PROBE_POSITIONS]

    try:
        return _check_error(compute_pair, base_model)
    except ValueError as error:
        raise build_prefix_tree_error(base_model.config, f"the prefix tree {error}") from error


def check_generate(model: Any, tokenizer: Tokenizer) -> float:
    """Return the relative error of the logits that `generate` gives for a left-padded prompt, or raise PrmbookError."""

    def compute_pair() -> tuple[Tensor, Tensor]:
        ids = torch.tensor(build_probe(tokenizer), device=model.device)
        attention_mask = torch.ones_like(ids)
        attention_mask[0, :BRANCH_INDEX] = 0
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(ids, attention_mask=attention_mask, **options)
        count = len(output.logits)
        plain_logits = model(output.sequences[:1, BRANCH_INDEX:-1], use_cache=False).logits
        return torch.stack(output.logits)[:, 0], plain_logits[0, -count:]

    try:
        return _check_error(compute_pair, model)
    except ValueError as error:
        raise PrmbookError(
            f"{model.config.name_or_path} (model_type={model.config.model_type}) cannot be sampled locally: "
            f"`generate` {error}. Use it through a `server`."
        ) from error
