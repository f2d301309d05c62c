"""Quantized linear layers for a CPU, computed in blocks of weights that fit in its cache."""

from typing import Any

import torch
from scipy.linalg import hadamard
from torch import Tensor
lazy from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from prmbook.engine.devices import cpu_has_bf16
from prmbook.errors import PrmbookError

BLOCK_WEIGHTS = 2**23
ROTATION_SIZE = 64  # channels that one Hadamard rotation mixes


def _split_into_blocks(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(BLOCK_WEIGHTS // weight.shape[1] // 64, 1) * 64)


class BlockedLinear(torch.nn.Module):
    """A layer with bf16 weights for a CPU that computes in fp32. It upcasts one block at a time."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.out_features = linear.out_features
        self.bias = None if linear.bias is None else linear.bias.detach().bfloat16()
        self.blocks = [self.pack(block) for block in _split_into_blocks(linear.weight.detach())]

    def pack(self, weight: Tensor) -> Any:
        return weight.bfloat16()

    def unpack(self, block: Any) -> Tensor:
        return block

    def multiply(self, rows: Tensor) -> Tensor:
        output, start = rows.new_empty(len(rows), self.out_features), 0
        for block in self.blocks:
            weight = self.unpack(block).to(rows.dtype)
            output[:, start : start + len(weight)] = rows @ weight.T
            start += len(weight)
        return output

    def forward(self, inputs: Tensor) -> Tensor:
        output = self.multiply(inputs.flatten(0, -2))
        if self.bias is not None:
            output += self.bias
        return output.unflatten(0, inputs.shape[:-1])


class Nf4Linear(BlockedLinear):
    """bitsandbytes' NF4, by blocks. On a CPU, bitsandbytes' own layer needs gigabytes of scratch to quantize."""

    def pack(self, weight: Tensor) -> Any:
        return quantize_4bit(weight.bfloat16(), quant_type="nf4")

    def unpack(self, block: Any) -> Tensor:
        return dequantize_4bit(*block)


class Int8Linear(BlockedLinear):
    """8-bit weights and activations, each with one scale per row.

    Both are first rotated by a Hadamard matrix. That leaves their product as it is, and spreads the few
    huge channels that would otherwise take up the whole 8-bit range (Ashkboos et al., QuaRot).
    """

    rotation = torch.tensor(hadamard(ROTATION_SIZE) / ROTATION_SIZE**0.5, dtype=torch.bfloat16)

    def pack(self, weight: Tensor) -> Any:
        if weight.shape[1] % ROTATION_SIZE:
            raise PrmbookError(f"int8 needs a multiple of {ROTATION_SIZE}, not in_features={weight.shape[1]}. Use nf4.")
        return self._quantize_rows(weight.float())

    def _quantize_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        rotated = (rows.reshape(-1, ROTATION_SIZE) @ self.rotation.to(rows.dtype)).view(rows.shape)
        scale = (torch.maximum(rotated.amax(1, keepdim=True), -rotated.amin(1, keepdim=True)) / 126).clamp(min=1e-30)
        return rotated.div_(scale).round_().to(torch.int8), scale

    def multiply(self, rows: Tensor) -> Tensor:
        quantized, row_scale = self._quantize_rows(rows)
        output, start = rows.new_empty(len(rows), self.out_features), 0
        for weight, scale in self.blocks:
            block = output[:, start : start + len(weight)]
            block.copy_(torch._int_mm(quantized, weight.T)).mul_(scale.T.to(output))
            start += len(weight)
        return output.mul_(row_scale)


class UpcastingEmbedding(torch.nn.Module):
    """A 16-bit embedding table that upcasts only the requested rows. A 7B model's would take 2 GB in fp32."""

    def __init__(self, embedding: torch.nn.Embedding) -> None:
        super().__init__()
        self.weight = embedding.weight.detach()  # not a parameter, from which transformers would infer `model.dtype`

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight[ids].float()


class PackedLinear(torch.nn.Module):
    """A layer with weights prepacked in oneDNN's layout, which is up to twice as fast for a decode step's few rows."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 64)
        self.bias = linear.bias

    @property
    def weight(self) -> Tensor:
        return self.packed.to_dense()

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")


def replace_linear_layers(model: Any, layer_class: type[BlockedLinear | PackedLinear], dtype: torch.dtype) -> None:
    """Replace the decoder's linear layers with `layer_class`. Head, embeddings and LoRA weights are not quantized."""
    for path, parent in list(model.base_model.named_modules()):
        for name, child in parent.named_children():
            if type(child) is torch.nn.Linear and "lora_" not in path:
                setattr(parent, name, layer_class(child))
    embedding = model.get_input_embeddings()
    if type(embedding) is torch.nn.Embedding and embedding.weight.dtype.itemsize < dtype.itemsize:
        model.set_input_embeddings(UpcastingEmbedding(embedding))
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)


def pack_for_sampling(model: Any) -> None:
    """Prepack the linear layers of `model` if oneDNN can run them on this CPU. Quantized layers are unchanged."""
    is_x86 = torch.cpu.get_capabilities()["architecture"] == "x86_64"
    supports_dtype = model.dtype == torch.float32 or cpu_has_bf16()
    if not (is_x86 and supports_dtype and torch.backends.mkldnn.is_available()):
        return
    replace_linear_layers(model, PackedLinear, model.dtype)
    if type(model.lm_head) is torch.nn.Linear:
        model.lm_head = PackedLinear(model.lm_head)
