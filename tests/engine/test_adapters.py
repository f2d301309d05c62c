"""Adapters as plain `peft` saves them."""

import pytest
import torch
import transformers

import tiny
from prmbook import grade, load_grader
from prmbook.engine.fake_quantization import round_to_nf4, round_to_nf4_cached
from prmbook.errors import PrmbookError
from prmbook.utils.hub import fetch_model_directory

PROBLEM, STEPS = "Mia has 7 apples.", ["She buys 5 more.", "We add: 7 + 5 = 12."]


def score_steps(model, **settings):
    return grade(load_grader(str(model), **{"precision": "fp32"} | settings), PROBLEM, STEPS).steps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("auto_class", "contract", "options"),
    [
        (transformers.AutoModelForCausalLM, "pathfinder", {"use_rslora": True, "rank_pattern": {"q_proj": 2}}),
        (transformers.AutoModelForCausalLM, "pathfinder", {"target_modules": ["v_proj", "lm_head", "embed_tokens"]}),
        (transformers.AutoModelForCausalLM, "pathfinder", {"modules_to_save": ["lm_head"], "use_dora": True}),
        (transformers.AutoModelForCausalLM, "pathfinder", {"init_lora_weights": "pissa"}),
        (transformers.AutoModelForCausalLM, "pathfinder", {"lora_bias": True, "target_modules": ["q_proj"]}),
        (
            transformers.AutoModelForTokenClassification,
            "trl",
            {"task_type": "TOKEN_CLS", "target_modules": ["up_proj"]},
        ),
    ],
)
def test_adapter_scores_equal_those_of_merged_model(tiny_model, tmp_path, auto_class, contract, options):
    tiny.save_adapter(
        tmp_path / "lora", auto_class.from_pretrained(tiny_model), **options
    ).merge_and_unload().save_pretrained(tmp_path / "merged")
    transformers.AutoTokenizer.from_pretrained(tiny_model).save_pretrained(tmp_path / "merged")
    merged = score_steps(tmp_path / "merged", contract=contract)
    assert score_steps(tiny_model, contract=contract, adapter=tmp_path / "lora") == tiny.approx_steps(merged, 1e-4)
    if contract == "pathfinder":
        assert score_steps(tiny_model) != tiny.approx_steps(merged, 1e-2)


@pytest.mark.filterwarnings("ignore:`lora_bias=True` was passed")
def test_lora_bias_is_applied_to_layers_without_a_bias(tiny_model, tmp_path):
    adapted = tiny.save_adapter(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tiny_model), lora_bias=True)
    grader = load_grader(tiny_model, precision="fp32", adapter=tmp_path)
    prompt = grader.contract.build_prompts(PROBLEM, STEPS)[0]
    logits = adapted(torch.tensor([prompt.ids])).logits[0, prompt.positions["math"], grader.contract.verdict_ids]
    assert grade(grader, PROBLEM, STEPS).steps[-1]["math"] == pytest.approx(logits.softmax(0)[0].item(), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "precision", "message"),
    [
        ({"init_lora_weights": "pissa"}, "nf4", "needs `precision` bf16 or fp32"),
        ({"init_lora_weights": "pissa_niter_4"}, "fp32", "init_lora_weights=pissa_niter_4"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "fp32", "sets `layer_replication`"),
        ({"alora_invocation_tokens": [5, 6], "task_type": "CAUSAL_LM"}, "nf4", "sets `alora_invocation_tokens`"),
    ],
)
def test_unsupported_adapter_is_rejected(tiny_model, tmp_path, options, precision, message):
    tiny.save_adapter(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tiny_model), **options)
    with pytest.raises(PrmbookError, match=message):
        score_steps(tiny_model, adapter=tmp_path, precision=precision)


def test_adapter_can_add_contract_tokens(tmp_path):
    base = tiny.save_checkpoint(tmp_path / "base", tokenizer=tiny.build_tokenizer(added_tokens=()))
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(base), tiny.build_tokenizer()
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = tiny.save_adapter(tmp_path / "lora", model, modules_to_save=["embed_tokens", "lm_head"])
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    for name in ("lora", "merged"):
        tokenizer.save_pretrained(tmp_path / name)
    assert score_steps(base, adapter=tmp_path / "lora") == tiny.approx_steps(score_steps(tmp_path / "merged"), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "int8", "nf4"])
def test_adapter_shifts_scores_similarly_at_each_precision(tiny_model, tmp_path, precision):
    tiny.save_adapter(tmp_path, transformers.AutoModel.from_pretrained(tiny_model))

    def compute_score_shift(**settings):
        adapted, unadapted = score_steps(tiny_model, adapter=tmp_path, **settings), score_steps(tiny_model, **settings)
        names = ("math", "consistency", "correctness")
        return torch.tensor([a[name] - b[name] for a, b in zip(adapted, unadapted, strict=True) for name in names])

    assert torch.cosine_similarity(compute_score_shift(precision=precision), compute_score_shift(), dim=0) > 0.8


def test_adapter_stacks_on_pocket_adapter(pocket_grader, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(
        fetch_model_directory("HuggingFaceTB/SmolLM2-135M-Instruct")
    )
    tiny.save_adapter(tmp_path, base, weight_std=0, target_modules=["q_proj"])
    expected = grade(pocket_grader, PROBLEM, STEPS).steps
    assert score_steps("pocket", precision="nf4", adapter=tmp_path) == tiny.approx_steps(expected, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("config_changes", [{"hidden_size": 32}, {"num_hidden_layers": 3}, {"num_hidden_layers": 1}])
def test_adapter_of_different_base_model_is_rejected(tiny_model, tmp_path, config_changes):
    base = tiny.save_checkpoint(tmp_path / "other", **config_changes)
    tiny.save_adapter(
        tmp_path / "lora", transformers.AutoModelForCausalLM.from_pretrained(base), target_modules=["q_proj"]
    )
    with pytest.raises(PrmbookError, match="does not fit this model"):
        score_steps(tiny_model, adapter=tmp_path / "lora")


def test_nf4_cache_equals_fresh_rounding_and_is_rebuilt_if_corrupt(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("prmbook.utils.disk_cache.user_cache_path", lambda _: tmp_path)

    def compute_rounded_weights(round_weights, *arguments):
        model = transformers.AutoModel.from_pretrained(tiny_model, dtype=torch.bfloat16)
        round_weights(model, *arguments)
        return model.state_dict()

    fresh = compute_rounded_weights(round_to_nf4)
    torch.testing.assert_close(compute_rounded_weights(round_to_nf4_cached, "tiny"), fresh, rtol=0, atol=0)
    (cache_file,) = tmp_path.glob("nf4/*")
    cache_file.write_bytes(cache_file.read_bytes()[:-10])
    torch.testing.assert_close(compute_rounded_weights(round_to_nf4_cached, "tiny"), fresh, rtol=0, atol=0)
    monkeypatch.setattr("prmbook.engine.fake_quantization.quantize_4bit", None)
    torch.testing.assert_close(compute_rounded_weights(round_to_nf4_cached, "tiny"), fresh, rtol=0, atol=0)
