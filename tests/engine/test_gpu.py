"""The real kernels, on the device in PRMBOOK_TEST_DEVICE or else on any CUDA GPU. Needs no network."""

import os
from dataclasses import replace

import pytest
import torch
import transformers

import tiny
from prmbook.backends.unbatched_grader import UnbatchedGrader
from prmbook.benchmarks.peft_baseline import PaddedPeftTrainer
from prmbook.config.model_settings import PolicySettings
from prmbook.engine.parity_check import check_prefix_tree
from prmbook.model import load_grader, load_policy
from sampling_cases import REQUESTS, get_texts
from scoring_cases import SOLUTIONS, assert_rows_close, select_references
from training_cases import create_training_stage, run_updates

DEVICE = os.environ.get("PRMBOOK_TEST_DEVICE") or ("cuda" if torch.cuda.is_available() else "")
pytestmark = pytest.mark.skipif(not DEVICE, reason="there is no GPU")


@pytest.fixture(scope="module", params=[None, 40], ids=["full attention", "sliding window"])
def model(request, tmp_path_factory):
    """Seven query heads per KV head, with head_dim=128, as in Qwen2.5-7B."""
    shape = {"hidden_size": 1792, "num_attention_heads": 14, "intermediate_size": 2048, "initializer_range": 0.02}
    if request.param:
        shape |= {"model_class": transformers.MistralForCausalLM, "sliding_window": request.param}
    return tiny.save_checkpoint(tmp_path_factory.mktemp("wide"), **shape)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.03), ("nf4", 0.03)])
def test_scheduler_scores_equal_unbatched_scores(model, precision, tolerance):
    grader, solutions = load_grader(model, precision=precision, device=DEVICE), SOLUTIONS[::8]
    assert check_prefix_tree(grader.base_model, grader.contract.tokenizer) < 0.05
    for requests in (tiny.build_requests(solutions), tiny.build_requests(solutions[:1], select_references(solutions))):
        expected = list(UnbatchedGrader(grader).score(requests))
        for batch_tokens in (128, 2048):
            assert_rows_close(replace(grader, batch_tokens=batch_tokens).score(requests), expected, tolerance)


def test_ampere_gpu_uses_flash_attention(model):
    is_ampere = DEVICE.startswith("cuda") and torch.cuda.get_device_capability() >= (8, 0)
    assert load_grader(model, precision="bf16", device=DEVICE).runner.uses_flash_attention == (
        is_ampere and os.name != "nt"
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16", "nf4"])
def test_greedy_decode_equals_generate(model, precision):
    policy = load_policy(
        PolicySettings(model=model, precision=precision, device=DEVICE, max_new_tokens=8, temperature=0)
    )
    assert policy.check_fast_path() < 0.05
    texts = get_texts(policy.sample(REQUESTS))
    assert texts.keys() == set(REQUESTS)
    if precision == "fp32":  # in 16 bits rounding can flip a near tie
        policy.prefix_tree_error = "use `generate`"
        assert texts == get_texts(policy.sample(REQUESTS))


@pytest.mark.parametrize(("precision", "min_cosine"), [("fp32", 0.9999), ("bf16", 0.99)])
def test_gradients_equal_those_of_padded_peft(model, tmp_path, precision, min_cosine):
    trainer, batches = run_updates(
        create_training_stage(tmp_path, model, precision=precision, device=DEVICE, batch_size=12)
    )
    baseline = PaddedPeftTrainer(trainer.model, tmp_path / "peer")
    assert trainer.compute_gradients(batches[-1]) == pytest.approx(baseline.compute_gradients(batches[-1]), abs=0.03)
    for name, expected in baseline.model.named_parameters():
        if expected.requires_grad:
            actual = trainer.weights[name.removeprefix("base_model.model.").replace(".default.", ".")]
            assert torch.cosine_similarity(actual.grad.flatten(), expected.grad.flatten(), dim=0) > min_cosine, name


def test_loss_falls_with_nf4_weights_and_gradient_checkpointing(model, tmp_path, monkeypatch):
    monkeypatch.setattr("prmbook.training.trainable_model.GRADIENT_CHECKPOINTING_PARAMETERS", 0)
    trainer, batches = run_updates(
        create_training_stage(tmp_path, model, precision="nf4", device=DEVICE, batch_size=12), 1
    )
    before = trainer.compute_gradients(batches[1])
    trainer.step()
    assert trainer.compute_gradients(batches[1]) < before
