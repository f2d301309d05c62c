"""The accelerator code paths, tested on a CPU. `test_gpu.py` runs the real kernels."""

from collections import Counter
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch
import transformers
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from prmbook.backends.unbatched_grader import UnbatchedGrader
from prmbook.engine import attention
from prmbook.engine.parity_check import HALF_TOLERANCE, check_prefix_tree, compute_inference_states
from prmbook.engine.scheduler import Scheduler
from prmbook.errors import PrmbookError
from prmbook.model import load_grader
from scoring_cases import SOLUTIONS, assert_rows_close, select_references


def check_kernel(grader, decode):
    compute_states = partial(compute_inference_states, grader.base_model, decode=decode)
    return check_prefix_tree(grader.base_model, grader.contract.tokenizer, compute_states)


def mock_flash_attention(monkeypatch, causal=causal_lower_right):
    """Replace `varlen_attn` with its documented behaviour, computed one sequence at a time."""

    def varlen_attn(query, key, value, query_starts, key_starts, max_query_length, max_key_length, **options):
        left, right = options["window_size"]
        assert (right, options["enable_gqa"]) == (0, True)
        assert query_starts.dtype == key_starts.dtype == torch.int32
        assert (query_starts[-1], key_starts[-1]) == (len(query), len(key))
        assert (query_starts.diff().max(), key_starts.diff().max()) == (max_query_length, max_key_length)
        outputs = []
        for rows, path in zip(pairwise(query_starts), pairwise(key_starts), strict=True):
            q, k, v = (x[slice(*bounds)].transpose(0, 1) for x, bounds in ((query, rows), (key, path), (value, path)))
            mask = causal(q.shape[1], k.shape[1])._materialize()
            if left != -1:
                mask = mask.triu(k.shape[1] - q.shape[1] - left)
            attended = attention.scaled_dot_product_attention(q, k, v, mask, scale=options["scale"], enable_gqa=True)
            outputs.append(attended.transpose(0, 1))
        return torch.cat(outputs)

    monkeypatch.setattr(attention, "varlen_attn", varlen_attn)
    monkeypatch.setattr(attention, "supports_flash_attention", lambda base_model: True)


@pytest.mark.parametrize("batch_tokens", [64, 2048])
def test_flash_kernel_scores_equal_unbatched_scores(tiny_grader, monkeypatch, batch_tokens):
    mock_flash_attention(monkeypatch)
    solutions = SOLUTIONS[::3]
    for requests in (
        tiny.build_requests(solutions),
        tiny.build_requests(solutions, select_references(solutions), all_steps=False),
    ):
        assert_rows_close(
            replace(tiny_grader, batch_tokens=batch_tokens).score(requests),
            UnbatchedGrader(tiny_grader).score(requests),
        )
    assert check_kernel(tiny_grader, decode=True) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("uses_flash_attention", [False, True])
@pytest.mark.parametrize("window", [1, 40, 130])
def test_sliding_window_scores_equal_unbatched_scores(tmp_path, monkeypatch, window, uses_flash_attention):
    if uses_flash_attention:
        mock_flash_attention(monkeypatch)
    grader = load_grader(
        tiny.save_checkpoint(tmp_path, transformers.MistralForCausalLM, sliding_window=window), None, "fp32"
    )
    requests = tiny.build_requests(SOLUTIONS[:2], select_references(SOLUTIONS))
    assert_rows_close(replace(grader, batch_tokens=320).score(requests), UnbatchedGrader(grader).score(requests))


def test_padded_decode_kernel_equals_plain_forward_pass(tiny_grader, monkeypatch):
    monkeypatch.setattr(attention, "SparseDecodeKernel", lambda spans, *_: attention.PaddedDecodeKernel(spans, "cpu"))
    assert check_kernel(tiny_grader, decode=True) < 1e-5


def test_parity_check_detects_misaligned_causal_mask_at_16_bit_tolerance(pocket_grader, monkeypatch):
    mock_flash_attention(monkeypatch, causal_upper_left)
    monkeypatch.setattr("prmbook.engine.parity_check.FP32_TOLERANCE", HALF_TOLERANCE)
    with pytest.raises(PrmbookError, match="disagrees with a plain forward pass"):
        check_kernel(pocket_grader, decode=False)
    with pytest.raises(PrmbookError, match="disagrees with a plain forward pass"):
        check_kernel(pocket_grader, decode=True)


def test_parity_check_accepts_bf16_rounding(tiny_grader):
    bf16_grader = replace(tiny_grader, base_model=deepcopy(tiny_grader.base_model).bfloat16())
    assert 0 < check_kernel(bf16_grader, decode=False) < 0.05
    assert 0 < check_kernel(bf16_grader, decode=True) < 0.05


def test_prefill_makes_one_attention_call_per_layer_and_two_copies(tiny_grader, monkeypatch):
    """Uses the meta device, which has no values, so that any device-to-host synchronization would fail."""
    counts = Counter()

    class OperationCounter(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            is_from_host = any(
                isinstance(argument, torch.Tensor) and argument.is_cpu and argument.dim() for argument in args
            )
            counts["copies"] += is_from_host and isinstance(result, torch.Tensor) and result.is_meta
            counts["attention"] += "attn" in str(operation) or "attention" in str(operation)
            return result

    monkeypatch.setattr(attention, "supports_flash_attention", lambda base_model: True)
    grader = replace(tiny_grader, base_model=deepcopy(tiny_grader.base_model).to("meta"), head=torch.nn.Identity())
    scheduler = Scheduler(grader, tiny.build_requests(SOLUTIONS))
    scheduler._next_request = scheduler._pop_waiting()
    batch = scheduler._create_batch()
    scheduler._fill(batch, scheduler._select_requests(batch))
    with OperationCounter():
        scheduler._execute(batch)
    assert len(batch.tree.spans) > 20
    assert counts == {"attention": grader.base_model.config.num_hidden_layers, "copies": 2}


def test_next_batch_is_tokenized_before_scores_are_copied_to_the_host(tiny_grader, monkeypatch):
    """An accelerator computes a batch between the head's return and that copy, so tokenizing there costs no time."""
    requests = tiny.build_requests(SOLUTIONS)
    expected = list(UnbatchedGrader(tiny_grader).score(requests))
    build_prompts, prompt_count, overlapped_counts = tiny_grader.contract.build_prompts, 0, []

    def count_prompts(*args):
        nonlocal prompt_count
        prompt_count += 1
        return build_prompts(*args)

    class DeviceScores:
        """Scores that can be read only by a copy to the host."""

        def __init__(self, hidden):
            self.scores, self.count_at_launch = tiny_grader.head(hidden), prompt_count

        def cpu(self):
            overlapped_counts.append(prompt_count - self.count_at_launch)
            return self.scores

    monkeypatch.setattr(tiny_grader.contract, "build_prompts", count_prompts)
    assert_rows_close(replace(tiny_grader, batch_tokens=512, head=DeviceScores).score(requests), expected)
    assert len(overlapped_counts) > 3
    assert all(overlapped_counts[:-2])  # the last batch has no successor, and may need no new prompt itself
