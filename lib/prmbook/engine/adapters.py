"""Apply a PEFT adapter to a loaded model."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
lazy import peft
lazy from peft.tuners.tuners_utils import BaseTunerLayer

from prmbook.engine.checkpoint import Tensors, build_linear
from prmbook.errors import PrmbookError

PEFT_PREFIX = "base_model.model."  # of every tensor name that PEFT saves
TOKEN_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"  # the embedding rows of `trainable_token_indices`

# Values of LoRA's `init_lora_weights`. The second group also subtracts from the base weights, which PEFT repeats on
# loading. Any other value changes them by random draws or calibration data, which an adapter does not store.
PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
REPEATABLE_INITIALIZATIONS = ("pissa", "olora")
UNSUPPORTED_KEYS = ("layer_replication", "alora_invocation_tokens")


def _add_submodule(root: torch.nn.Module, name: str, layer: torch.nn.Module) -> None:
    *parents, child_name = name.split(".")
    for parent in parents:
        if not hasattr(root, parent):
            root.add_module(parent, torch.nn.Module())
        root = root.get_submodule(parent)
    root.add_module(child_name, layer)


class PeftAdapter:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        try:
            self.config = peft.PeftConfig.from_pretrained(str(directory))
            state_dict = peft.load_peft_weights(str(directory), device="cpu")
        except Exception as error:
            raise PrmbookError(f"{directory} cannot be read as a PEFT adapter: {error}") from None
        if self.config.is_prompt_learning:
            raise PrmbookError(f"{directory} is a prompt-learning adapter. Use an adapter that changes weights.")
        for key in UNSUPPORTED_KEYS:
            if getattr(self.config, key, None):
                raise PrmbookError(f"The adapter {directory} sets `{key}`, which is not supported.")
        initialization = getattr(self.config, "init_lora_weights", True)
        if initialization not in (*PLAIN_INITIALIZATIONS, *REPEATABLE_INITIALIZATIONS):
            raise PrmbookError(
                f"The adapter {directory} has init_lora_weights={initialization}, so it needs base weights that it "
                "lacks. Save it with PEFT's `path_initial_model_for_weight_conversion`, or merge it into its model."
            )
        is_lora = self.config.peft_type == "LORA"
        self.is_plain_lora = is_lora and not self.config.use_dora and initialization in PLAIN_INITIALIZATIONS
        self.weights: Tensors = {}
        for name, tensor in state_dict.items():
            if ".modules_to_save." in name or ".original_module." in name:
                continue  # duplicates that PEFT saves of a resized embedding
            name = name.removeprefix(PEFT_PREFIX)
            was_trained_without_head = name.startswith(("layers.", "embed_tokens.", "norm."))
            self.weights[f"model.{name}" if was_trained_without_head else name] = tensor
        self.token_rows = self._pop_token_rows()

    def _pop_token_rows(self) -> dict[str, tuple[list[int], torch.Tensor]]:
        """Remove and return the trained embedding rows, to write in place: PEFT copies the table in every pass."""
        indices, token_rows = getattr(self.config, "trainable_token_indices", None), {}
        for name in [name for name in self.weights if name.endswith(TOKEN_ROWS_SUFFIX)]:
            table = name.removesuffix(TOKEN_ROWS_SUFFIX)
            ids = indices
            if isinstance(indices, dict):
                ids = next(indices[layer] for layer in indices if table.endswith(layer) or layer.endswith(table))
            token_rows[table] = (list(ids or ()), self.weights.pop(name))
        if token_rows:
            self.config.trainable_token_indices = None
        return token_rows

    @torch.no_grad()
    def _write_token_rows(self, model: Any) -> None:
        for name, (ids, rows) in self.token_rows.items():
            if max(ids) >= len(model.get_input_embeddings().weight):
                model.resize_token_embeddings(max(ids) + 1, mean_resizing=False)
            table = model.get_output_embeddings() if name == "lm_head" else model.get_input_embeddings()
            if table is not None:
                table.weight[ids] = rows.to(table.weight)

    def _load_into(self, full_model: torch.nn.Module, weights: Tensors) -> None:
        try:
            load_result = peft.set_peft_model_state_dict(full_model, weights)
        except (RuntimeError, ValueError, KeyError) as error:
            raise self._build_mismatch_error(error) from None
        if unmatched := load_result.unexpected_keys + [name for name in load_result.missing_keys if "lora_" in name]:
            raise PrmbookError(f"The adapter {self.directory} does not fit this model and contract: {unmatched[0]}.")

    def _build_mismatch_error(self, error: Exception) -> PrmbookError:
        cause = " ".join(str(error).split())[:300]
        return PrmbookError(f"The adapter {self.directory} does not fit this model: {cause}")

    def load_lora_weights(self, full_model: torch.nn.Module, head_names: Sequence[str]) -> None:
        """Load the LoRA weights into `full_model` for training. The adapter may also hold the heads in `head_names`."""
        lora_weights = {
            name: tensor for name, tensor in self.weights.items() if name.rpartition(".")[0] not in head_names
        }
        if not self.is_plain_lora or not all(".layers." in name and ".lora_" in name for name in lora_weights):
            raise PrmbookError(
                f"{self.directory} is more than plain LoRA on the decoder layers, so training cannot continue. "
                "Merge it into its model, and set that as `training.model`."
            )
        self._load_into(full_model, lora_weights)

    def read_linear(self, name: str) -> Tensors:
        """Return the weight and any bias of the head `name`, or {} unless the adapter stores it in full."""
        return {part: self.weights[f"{name}.{part}"] for part in ("weight", "bias") if f"{name}.{part}" in self.weights}

    def _get_vocab_size(self) -> int | None:
        for name in ("model.embed_tokens.weight", "model.embed_tokens.base_layer.weight"):
            if name in self.weights:
                return len(self.weights[name])
        return None

    def apply(self, model: Any, heads: Mapping[str, Tensors], merge: bool) -> dict[str, Tensors]:
        """Adapt `model` in place, and return the adapted `heads`.

        Quantized layers need `fold_in=False`, as in training: rounding the merged weights would erase the update.
        """
        if not merge and not self.is_plain_lora:
            raise PrmbookError(f"{self.directory} is not plain LoRA, so it needs `precision` bf16 or fp32.")
        if vocab_size := self._get_vocab_size():
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        self._write_token_rows(model)
        full_model = model
        if model.base_model is model:  # a base model: restore its heads under their checkpoint names
            full_model = torch.nn.Module()
            full_model.add_module("model", model)
            for name, layer in heads.items():
                _add_submodule(full_model, name, build_linear(**layer).to(model.device))
        try:
            with warnings.catch_warnings(action="ignore"):  # about merging tied embeddings, which is not done
                peft.inject_adapter_in_model(self.config, full_model)
                self._load_into(full_model, dict(self.weights))
            if merge and not getattr(self.config, "lora_bias", False):  # a layer may have no bias to merge that into
                _merge_adapter_layers(model.base_model.layers)
                del full_model.peft_config  # so that a second adapter starts from a plain model
            return {name: get_adapted_linear(full_model.get_submodule(name)) for name in heads}
        except (RuntimeError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise self._build_mismatch_error(error) from None


def _merge_adapter_layers(layers: torch.nn.Module) -> None:
    for parent in list(layers.modules()):
        for name, child in parent.named_children():
            if isinstance(child, BaseTunerLayer):
                child.merge()
                setattr(parent, name, child.get_base_layer())


def get_adapted_linear(layer: Any) -> Tensors:
    """Return the weight and any bias of the head `layer`, with any adapter merged in."""
    if hasattr(layer, "base_layer") and not layer.merged:
        layer.base_layer.weight = torch.nn.Parameter(layer.weight.clone())  # it may be tied to the embeddings
        layer.merge()
    return {"weight": layer.weight} if layer.bias is None else {"weight": layer.weight, "bias": layer.bias}
