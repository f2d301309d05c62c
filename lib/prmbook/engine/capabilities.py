"""Decide from a model's config what the engine can do with it, before its weights are downloaded.

These checks find the known causes. `parity_check` then compares the loaded model with a plain forward
pass, which finds the others.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import torch
import transformers

from prmbook.engine.checkpoint import build_linear
from prmbook.errors import PrmbookError

# Inspecting a model class costs seconds of imports. These are known to pass, and still get every other check.
PLAIN_DECODERS = ("llama", "mistral", "qwen2", "qwen3")
ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention"}
UNSUPPORTED_CONFIG_KEYS = {
    "attn_logit_softcapping": "its attention logits are soft-capped",
    "kv_lora_rank": "it uses latent attention",
}
MAX_UNQUANTIZED_SHARE = 0.05  # of the decoder's weights: allows for routers and short convolutions


@dataclass(frozen=True)
class Capabilities:
    """The engine's support for one architecture."""

    prefix_tree_error: str | None = None  # why the prefix tree cannot compute the model
    logit_scale: float = 1.0  # the model's logits are `logit_scale * lm_head(hidden)`
    unquantized_share: float = 0.0  # of the decoder's weights, outside the linear layers that NF4 and int8 replace


def has_length_dependent_rope(config: Any) -> bool:
    """Return whether the model uses LongRoPE, which picks its factors by the longest position in a forward pass."""
    return "'longrope'" in str(getattr(config.get_text_config(), "rope_parameters", None))


def _find_config_errors(config: Any) -> Iterator[str]:
    if config.get_text_config() is not config or config.is_encoder_decoder:
        yield "its text model is part of a multimodal or encoder-decoder model"
    if other_types := set(getattr(config, "layer_types", None) or ()) - ATTENTION_LAYER_TYPES:
        yield f"it has {min(other_types)} layers"
    if has_length_dependent_rope(config):
        yield "LongRoPE makes a token's state depend on the length of the forward pass"
    for key, error in UNSUPPORTED_CONFIG_KEYS.items():
        if getattr(config, key, None):
            yield error


def _find_structure_errors(model: Any) -> Iterator[str]:
    if any(isinstance(module, torch.nn.Conv1d) for module in model.modules()):
        yield "it has recurrent or convolutional layers"
    if any(name.endswith(".sinks") for name, _ in model.named_parameters()):
        yield "its attention has sinks"
    if not model._supports_attention_backend or not hasattr(model.base_model, "layers"):
        yield "its attention function cannot be replaced"


class _ConstantBaseModel:
    """A stub of a base model and its output: `last_hidden_state` is constant, and all other outputs are None."""

    def __init__(self, hidden: torch.Tensor) -> None:
        self.last_hidden_state = hidden

    def __call__(self, *_: object, **__: object) -> Self:
        return self

    def __getattr__(self, name: str) -> None:
        return None


def _measure_logit_scale(model: Any) -> float | None:
    """Return the factor between `lm_head`'s output and the logits, or None if they are not proportional.

    This replaces `model`'s base model and `lm_head`.
    """
    hidden_size = model.config.hidden_size
    hidden = torch.linspace(1, 100, 8 * hidden_size).view(1, 8, hidden_size)
    has_bias = getattr(getattr(model, "lm_head", None), "bias", None) is not None
    try:
        model.lm_head = build_linear(torch.full((2, hidden_size), 1 / hidden_size), torch.ones(2) if has_bias else None)
        vars(model)[model.base_model_prefix] = _ConstantBaseModel(hidden)
        ratios = model(input_ids=torch.zeros(1, 8, dtype=torch.long)).logits / model.lm_head(hidden)
    except Exception:  # other layers lie between the base model and the logits
        return None
    return ratios[0, 0, 0].item() if torch.allclose(ratios, ratios[0, 0, 0]) else None


def _measure_unquantized_share(model: Any) -> float:
    quantized_count = unquantized_count = 0
    for module in model.base_model.modules():
        weight_count = sum(weight.numel() for weight in module.parameters(recurse=False) if weight.dim() > 1)
        if type(module) is torch.nn.Linear:
            quantized_count += weight_count
        elif not isinstance(module, torch.nn.Embedding):
            unquantized_count += weight_count
    return unquantized_count / (quantized_count + unquantized_count)


def inspect_architecture(config: Any) -> Capabilities:
    """Return the capabilities of the model that `config` describes. No weight is allocated.

    Raises PrmbookError if transformers has no causal language model for it.
    """
    errors = list(_find_config_errors(config))
    if config.model_type in PLAIN_DECODERS:
        return Capabilities(next(iter(errors), None))
    try:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(deepcopy(config), trust_remote_code=False)
    except Exception:
        raise PrmbookError(
            f"{config.name_or_path}: transformers has no causal language model for this config "
            f"(model_type={config.model_type}). Use it through a `server`."
        ) from None
    errors += _find_structure_errors(model)
    unquantized_share = _measure_unquantized_share(model)
    logit_scale = None if errors else _measure_logit_scale(model)
    if logit_scale is None:
        errors.append("its logits are not proportional to the output of lm_head")
    return Capabilities(next(iter(errors), None), logit_scale or 1.0, unquantized_share)


def build_prefix_tree_error(config: Any, cause: str) -> PrmbookError:
    """Return the error for a model that is needed as a grader, a judge, under a value head or for training."""
    return PrmbookError(
        f"{config.name_or_path} (model_type={config.model_type}) cannot score, judge or be trained locally: "
        f"{cause}. It can be a policy or a critic, or run on a `server`."
    )


def check_capabilities(config: Any, precision: str, needs_prefix_tree: bool) -> Capabilities:
    """Return the model's capabilities. Raises PrmbookError if it cannot run at `precision`, or as needed."""
    capabilities = inspect_architecture(config)
    if needs_prefix_tree and capabilities.prefix_tree_error:
        raise build_prefix_tree_error(config, capabilities.prefix_tree_error)
    if precision in ("nf4", "int8") and capabilities.unquantized_share > MAX_UNQUANTIZED_SHARE:
        raise PrmbookError(
            f"{config.name_or_path} cannot be loaded with precision={precision}: {capabilities.unquantized_share:.0%} "
            "of its weights, such as those of experts, are outside the linear layers that are quantized. "
            "Set `precision: bf16`."
        )
    return capabilities
