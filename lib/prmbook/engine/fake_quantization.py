"""Round weights to NF4 values but store them in 16 bits, so that an adapter trained on NF4 can be merged."""

from importlib.metadata import version
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
lazy from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from prmbook.records import compute_digest
from prmbook.utils import disk_cache


def _get_linear_weights(model: Any) -> dict[str, torch.Tensor]:
    modules = model.base_model.named_modules()
    return {name: module.weight for name, module in modules if type(module) is torch.nn.Linear}


def round_to_nf4(model: Any) -> None:
    for weight in _get_linear_weights(model).values():
        weight.data = dequantize_4bit(*quantize_4bit(weight.data, quant_type="nf4"))


def round_to_nf4_cached(model: Any, model_digest: str) -> None:
    """Apply `round_to_nf4` through the disk cache, since rounding dominates a small model's load time on a CPU."""
    key = compute_digest(model_digest, str(model.dtype), model.device.type, version("bitsandbytes"))
    weights = _get_linear_weights(model)
    try:
        rounded = load_file(disk_cache.get_cache_path("nf4", key))
    except OSError, SafetensorError:
        round_to_nf4(model)
        disk_cache.write_cache("nf4", key, save({name: weight.data for name, weight in weights.items()}))
        return
    for name, weight in weights.items():
        weight.data = rounded[name].to(weight.device, copy=True)  # the file may be deleted or replaced
