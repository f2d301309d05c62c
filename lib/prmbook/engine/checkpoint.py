"""Read a checkpoint's raw tensors, to estimate its memory before loading and to extract its head."""

from collections.abc import Sequence
from math import prod
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from prmbook.errors import PrmbookError
from prmbook.utils.hub import list_weight_files

Tensors = dict[str, torch.Tensor]
Layer = tuple[torch.Tensor, torch.Tensor | None]  # weight and bias
# NF4 stores half a byte per weight, and a float32 scale for every 64 weights.
BYTES_PER_WEIGHT = {"nf4": 0.5 + 4 / 64, "int8": 1.0, "bf16": 2.0, "fp32": 4.0}


def _read_shapes(path: Path) -> dict[str, Sequence[int]]:
    if path.suffix != ".safetensors":
        return {name: tensor.shape for name, tensor in torch.load(path, "meta", weights_only=True).items()}
    with safe_open(path, "numpy") as file:  # for torch it would map the file copy-on-write, which Windows commits
        return {name: file.get_slice(name).get_shape() for name in file.offset_keys()}


class Checkpoint:
    """The tensors of a checkpoint directory. Shapes come from the file headers, and no file stays open or mapped."""

    def __init__(self, directory: Path) -> None:
        self.shapes: dict[str, Sequence[int]] = {}
        self._files: dict[str, Path] = {}
        for path in list_weight_files(directory):
            try:
                shapes = _read_shapes(path)
            except (SafetensorError, RuntimeError) as error:
                raise PrmbookError(f"{path} is damaged or incomplete: {error}") from error
            self.shapes |= shapes
            self._files |= dict.fromkeys(shapes, path)

    def read_tensor(self, name: str) -> torch.Tensor:
        """Return the tensor `name`. Its file stays memory-mapped for as long as the tensor lives."""
        path = self._files[name]
        if path.suffix != ".safetensors":
            return torch.load(path, "cpu", mmap=True, weights_only=True)[name]
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    def map_linear(self, name: str) -> Tensors:
        """Return a layer's weight and any bias, memory-mapped; empty if the checkpoint has no such layer."""
        parts = [part for part in ("weight", "bias") if f"{name}.{part}" in self.shapes]
        return {part: self.read_tensor(f"{name}.{part}") for part in parts}

    def read_linear(self, name: str) -> Tensors:
        """Return `map_linear(name)` as float32 copies."""
        return {part: tensor.float().clone() for part, tensor in self.map_linear(name).items()}

    def estimate_bytes(self, precision: str, dtype: torch.dtype, with_head: bool = False) -> float:
        """Return the weights' size in memory, with `lm_head` only if `with_head`: a grader keeps two rows of it."""
        layer_weight_bytes, other_weight_bytes = BYTES_PER_WEIGHT[precision], dtype.itemsize
        total = 0.0
        for name, shape in self.shapes.items():
            if with_head or not name.startswith("lm_head."):
                total += prod(shape) * (layer_weight_bytes if ".layers." in f".{name}" else other_weight_bytes)
        return total


def build_linear(weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.nn.Linear:
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight.detach().float().clone(), requires_grad=False)
    if bias is not None:
        linear.bias = torch.nn.Parameter(bias.detach().float().clone(), requires_grad=False)
    return linear


class ScoreHead(torch.nn.Module):
    """A head that maps hidden states to P(good), in float32 at any precision of the base model."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(build_linear(weight, bias) for weight, bias in layers)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = self.layers[0](hidden.float())
        for layer in self.layers[1:]:
            logits = layer(logits.relu())
        return logits[:, 0].sigmoid() if logits.shape[1] == 1 else logits.softmax(-1)[:, 1]


def build_verdict_head(lm_head: Tensors, verdict_ids: Sequence[int], logit_scale: float) -> ScoreHead:
    """Return the head that gives P(good token) against P(bad token), from their two rows of `lm_head`."""
    good, bad = verdict_ids
    rows = {part: tensor[[bad, good]].float() * logit_scale for part, tensor in lm_head.items()}
    return ScoreHead([(rows["weight"], rows.get("bias"))])
