from itertools import chain

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import tiny
from prmbook.backends import hf_policy
from prmbook.config.model_settings import PolicySettings
from prmbook.engine.capabilities import Capabilities
from prmbook.engine.sampler import compute_probs, sample_tokens
from prmbook.model import load_policy
from prmbook.records import GenerationRequest
from sampling_cases import PROBLEMS, REQUESTS, get_texts


def load_test_policy(model, **changes):
    return load_policy(
        PolicySettings(**{"model": model, "precision": "fp32", "max_new_tokens": 12, "system": ""} | changes)
    )


def sample_with_token_counts(policy, requests, one_step=False):
    """Return the outputs, and the number of tokens that each forward pass computed."""
    token_counts = []

    def record_count(module, args, kwargs):
        token_counts.append(len(kwargs["forward_context"].slots))

    with policy.model.model.register_forward_pre_hook(record_count, with_kwargs=True):
        return list(policy.sample(requests, one_step)), token_counts


@pytest.mark.slow
def test_samples_are_independent_of_batch_size_and_code_path(tiny_model, monkeypatch):
    def sample_texts(**changes):
        policy = load_test_policy(tiny_model, top_p=0.9, **changes)
        policy.eos_token_ids = set(range(0, 900, 9))  # so that sequences finish at different steps
        return get_texts(policy.sample(REQUESTS))

    expected = sample_texts()
    assert len(set(expected.values())) >= 8
    monkeypatch.setattr(hf_policy, "SLOTS_PER_SAMPLE", 4)  # the KV cache must grow, and reuse its slots
    assert sample_texts(batch_size=1) == sample_texts(batch_size=3) == expected
    monkeypatch.setattr("prmbook.model.check_model", lambda *_, **__: Capabilities("sample through `generate`"))
    assert sample_texts(batch_size=4) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_class", "changes"),
    [
        (transformers.Qwen2ForCausalLM, {}),
        (transformers.LlamaForCausalLM, {"tie_word_embeddings": True}),
        (transformers.Qwen3ForCausalLM, {"head_dim": 32}),
        (transformers.MistralForCausalLM, {"sliding_window": None}),
        (transformers.MistralForCausalLM, {"sliding_window": 8}),
        (transformers.Gemma2ForCausalLM, {"head_dim": 16}),
    ],
)
def test_greedy_sampling_equals_generate(tmp_path, model_class, changes):
    directory = tiny.save_checkpoint(tmp_path, model_class, eos_token_id=2, **changes)
    policy, model = load_test_policy(directory, temperature=0), model_class.from_pretrained(directory)
    for output in policy.sample(REQUESTS[4:6]):
        prompt = torch.tensor([policy.tokenizer.encode_prompt(output.prompt.problem)])
        greedy = model.generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :]
        assert output.text == policy.tokenizer.pretrained.decode(greedy).strip()


@given(st.integers(0, 99), st.sampled_from([0.3, 1.0, 2.0]), st.integers(1, 2500), st.floats(0.05, 0.99))
def test_top_k_and_top_p_equal_transformers_warpers(seed, temperature, top_k, top_p):
    logits = 2 * torch.randn(3, 2000, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    expected = transformers.TopPLogitsWarper(top_p)(
        None, transformers.TopKLogitsWarper(top_k)(None, logits / temperature)
    )
    actual = compute_probs(logits, temperature, top_k, top_p)
    assert torch.allclose(actual / actual.sum(1, keepdim=True), expected.softmax(1))


def test_sample_tokens_follows_weights_and_skips_zero_weights():
    uniforms = torch.arange(1000) / 1000
    tokens = sample_tokens(torch.tensor([[0, 1.0, 0, 3.0, 0]]), torch.zeros(1000, dtype=torch.long), uniforms)
    assert tokens.bincount(minlength=5).tolist() == [0, 251, 0, 749, 0]


def test_prompt_is_prefilled_once_and_batching_is_continuous(tiny_model):
    policy = load_test_policy(tiny_model, batch_size=4, max_new_tokens=60)
    policy.eos_token_ids = set(range(0, 900, 20))
    outputs, token_counts = sample_with_token_counts(
        policy, [GenerationRequest(PROBLEMS[1] * 5, index) for index in range(24)]
    )
    output_tokens = sum(output.tokens for output in outputs)
    assert sum(token_counts) <= len(policy.tokenizer.encode_prompt(PROBLEMS[1] * 5)) + output_tokens
    assert len(token_counts) <= 24 + output_tokens / 4 + max(output.tokens for output in outputs)


def test_search_round_reuses_kv_cache_of_previous_round(tiny_model):
    policy, steps = load_test_policy(tiny_model, max_new_tokens=1), ("We add: 7 + 5 = 12.",) * 6
    list(policy.sample([GenerationRequest(PROBLEMS[1], 0, steps[:-1])], one_step=True))
    (output,), (computed,) = sample_with_token_counts(policy, [GenerationRequest(PROBLEMS[1], 0, steps)], one_step=True)
    assert computed == len(policy.tokenizer.encode(f"{steps[-1]}\n\n"))
    policy.reset_prefix_cache()
    assert get_texts(policy.sample([output.prompt], one_step=True)) == get_texts([output])


def test_two_sample_calls_can_be_interleaved(tiny_model, monkeypatch):
    monkeypatch.setattr(hf_policy, "SLOTS_PER_SAMPLE", 4)
    policy = load_test_policy(tiny_model, batch_size=3)
    policy.eos_token_ids = set(range(0, 900, 9))
    interleaved = chain.from_iterable(zip(policy.sample(REQUESTS[:5]), policy.sample(REQUESTS[5:]), strict=True))
    assert get_texts(interleaved) == get_texts(policy.sample(REQUESTS))


def test_generation_stops_at_context_length(tmp_path):
    policy = load_test_policy(tiny.save_checkpoint(tmp_path, max_position_embeddings=30), max_new_tokens=99)
    overlong, short = policy.sample([GenerationRequest("Add.", 0), GenerationRequest("7" * 40, 0)])
    assert short.tokens + len(policy.tokenizer.encode_prompt("Add.")) == 30
    assert (short.out_of_room, short.finished) == (True, False)
    assert (overlong.text, overlong.out_of_room) == ("", True)


def test_sampling_retries_with_smaller_batch_after_out_of_memory(tiny_model, capsys):
    def raise_if_over_limit(_, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    policy = load_test_policy(tiny_model)
    expected = get_texts(policy.sample(REQUESTS))
    with policy.model.lm_head.register_forward_pre_hook(raise_if_over_limit):
        assert get_texts(policy.sample(REQUESTS)) == expected
    assert "Out of memory" in capsys.readouterr().err
