"""Each architecture in the docs' table, in each role: equal to a plain forward pass, or rejected in one line."""

import json
import re
from pathlib import Path

import httpx2
import pytest
import torch
from huggingface_hub.errors import GatedRepoError

import architectures
import tiny
from prmbook import grade, load_grader
from prmbook.cli import main
from prmbook.config.model_settings import PolicySettings
from prmbook.engine import capabilities
from prmbook.errors import PrmbookError
from prmbook.model import load_policy
from prmbook.records import ScoreRequest, Solution
from prmbook.utils import hub

LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
# By the name in the docs' table: the model type, and changes to its config.
CHECKPOINTS = {
    "Llama": ("llama", {}),
    "Mistral": ("mistral", {}),
    "Qwen2": ("qwen2", {}),
    "Qwen3": ("qwen3", {}),
    "Qwen3-MoE": ("qwen3_moe", {}),
    "GLM-4.5": ("glm4_moe", {}),
    "Gemma 3 1B": ("gemma3_text", {}),
    "Granite 3": ("granite", {"logits_scaling": 4.0, "embedding_multiplier": 12.0}),
    "Command R7B": ("cohere2", {"logit_scale": 0.25}),
    "Olmo 3": ("olmo3", {}),
    "Phi-2": ("phi", {}),
    "Phi-4": ("phi3", {}),
    "SmolLM3": ("smollm3", {}),
    "Phi-4-mini": ("phi3", {"original_max_position_embeddings": 128, "rope_parameters": LONG_ROPE}),
    "Gemma 2": ("gemma2", {}),
    "gpt-oss": ("gpt_oss", {}),
    "DeepSeek-V3": ("deepseek_v3", {}),
    "Llama 4": ("llama4_text", {}),
    "Qwen3-Next": ("qwen3_next", {}),
    "Qwen3.5": ("qwen3_5_text", {}),
    "Falcon-H1": ("falcon_h1", {}),
    "LFM2": ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}),
    "Gemma 3 4B": ("gemma3", {"text_config": "gemma3_text", "vision_config": VISION}),
    "Gemma 4": ("gemma4", {"text_config": "gemma4_text"}),
    "Mistral 3": ("mistral3", {"text_config": "mistral", "vision_config": VISION}),
}


def read_documented_roles():
    """Return whether each role is supported, by architecture, from the table in docs/graders.md."""
    page = (Path(__file__).parents[2] / "docs" / "graders.md").read_text(encoding="utf-8")
    supported = {}
    for names, tree_roles, policy in re.findall(
        r"^\| (.+?) \| (yes|refused) \| (yes|`generate`|refused) \|", page, re.M
    ):
        for name in names.split(", "):
            supported[name] = dict.fromkeys(architectures.ROLES, tree_roles == "yes") | {"policy": policy != "refused"}
    return supported


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.build_tokenizer()


def write_checkpoint(directory, tokenizer, name):
    model_type, changes = CHECKPOINTS[name]
    return architectures.write_checkpoint(directory / "model", tokenizer, model_type, **changes)


def test_docs_list_the_tested_architectures():
    assert read_documented_roles().keys() == CHECKPOINTS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_each_role_equals_plain_forward_pass_or_is_rejected(tmp_path, tokenizer, name):
    path = write_checkpoint(tmp_path, tokenizer, name)
    for role, is_supported in read_documented_roles()[name].items():
        if is_supported:
            assert architectures.ROLES[role](path, tmp_path) < 1e-4, role
        else:
            with pytest.raises(PrmbookError, match=rf"\A{re.escape(path)}.*model_type=.*\Z"):
                architectures.ROLES[role](path, tmp_path)


@pytest.mark.parametrize("name", ["Qwen3-Next", "LFM2", "gpt-oss"])
@pytest.mark.parametrize("role", ["grader", "judge", "training"])
def test_parity_check_rejects_what_config_check_misses(tmp_path, tokenizer, monkeypatch, name, role):
    monkeypatch.setattr(capabilities, "inspect_architecture", lambda config: capabilities.Capabilities())
    with pytest.raises(PrmbookError, match="the prefix tree (disagrees with a plain forward pass|failed on a probe)"):
        architectures.ROLES[role](write_checkpoint(tmp_path, tokenizer, name), tmp_path)


def test_policy_with_incorrect_padded_batch_is_rejected(tmp_path, tokenizer):
    path = architectures.write_checkpoint(tmp_path, tokenizer, "roberta", is_decoder=False)
    with pytest.raises(PrmbookError, match="`generate` disagrees with a plain forward pass"):
        architectures.measure_policy_error(path, tmp_path)


def test_sliding_window_does_not_limit_context_length(tmp_path, tokenizer):
    grader = load_grader(write_checkpoint(tmp_path, tokenizer, "Gemma 3 1B"), precision="fp32")
    assert grader.max_tokens == 2048
    (step,) = grade(grader, "Add.", ["1 + 1 = 2. " * 40]).steps
    assert step["prompt_tokens"] > 10 * grader.base_model.config.sliding_window


@pytest.fixture
def hub_without_weights(tmp_path, monkeypatch):
    """Serve `tmp_path / "model"` as any hub id, and fail if its weights are requested."""

    def download(source, allow_patterns, **_):
        assert not any(pattern.endswith((".safetensors", ".bin")) for pattern in allow_patterns)
        return tmp_path / "model"

    monkeypatch.setattr(hub, "snapshot_download", download)
    yield f"owner/{tmp_path.name}"
    hub.fetch_tokenizer_directory.cache_clear()


@pytest.mark.parametrize(
    ("name", "section", "message"),
    [
        ("Qwen3-Next", "grader", "it has linear_attention layers"),
        ("gpt-oss", "training", "its attention has sinks"),
        ("Qwen3-MoE", "grader", "cannot be loaded with precision=nf4"),
        ("Qwen3-MoE", "best_of_n", "cannot be loaded with precision=nf4"),
        ("Gemma 2", "search", "its attention logits are soft-capped"),
    ],
)
def test_check_rejects_architecture_before_downloading_weights(
    tmp_path, tokenizer, tiny_model, hub_without_weights, capsys, name, section, message
):
    write_checkpoint(tmp_path, tokenizer, name)
    model = {"model": hub_without_weights}
    sections = {
        "grader": {"grader": model},
        "training": {"training": model | {"data": {"source": "generated"}}},
        "best_of_n": {"best_of_n": {"n": 2, "policy": model}},
        "search": {
            "grader": {"model": tiny_model},
            "search": {"policies": [model], "budgets": [9], "methods": ["mulberry"]},
        },
    }
    study = tiny.write_study(tmp_path / "study.yaml", **sections[section])
    assert main(["check", study, "--out", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err


def test_quantized_checkpoint_is_rejected_before_downloading_weights(tmp_path, tokenizer, hub_without_weights):
    config_path = Path(write_checkpoint(tmp_path, tokenizer, "Qwen2")) / "config.json"
    config = json.loads(config_path.read_bytes()) | {"quantization_config": {"quant_method": "awq"}}
    config_path.write_text(json.dumps(config), encoding="utf-8")
    for load in (load_grader, lambda model: load_policy(PolicySettings(model=model))):
        with pytest.raises(PrmbookError, match="is already quantized"):
            load(hub_without_weights)


def test_gated_repository_error_mentions_hf_token(monkeypatch):
    def download(source, **_):
        response = httpx2.Response(403, request=httpx2.Request("GET", "http://127.0.0.1/"))
        raise GatedRepoError("Cannot access gated repo", response=response)

    monkeypatch.setattr(hub, "snapshot_download", download)
    with pytest.raises(PrmbookError, match="'owner/gated' is gated.*HF_TOKEN"):
        load_grader("owner/gated")


def test_out_of_memory_frees_the_kv_cache_of_every_head(tiny_model):
    grader = load_grader(tiny_model, precision="fp32")
    other_head, failures = grader.attach_head(grader.head), [torch.OutOfMemoryError()]
    requests = [ScoreRequest(Solution("a", "Add.", ("1 + 1 = 2.",)))]
    list(other_head.score(requests))
    old_cache = other_head.runner.kv_cache

    def fail_once(*_):
        if failures:
            raise failures.pop()

    with grader.base_model.layers[0].register_forward_pre_hook(fail_once):
        list(grader.score(requests))
    assert other_head.runner.kv_cache is grader.runner.kv_cache is not old_cache
