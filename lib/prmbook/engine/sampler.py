"""Sample tokens from logits. The caller supplies the random numbers, so that no sample depends on its batch."""

import torch
from torch import Tensor

INITIAL_TOP_K = 64  # most top-p sets end within this many tokens, and sorting a whole vocabulary is slow


def _compute_top_p_threshold(probabilities: Tensor, top_p: float) -> Tensor:
    """Return, for each row, the lowest probability in the smallest set of tokens whose mass reaches `top_p`."""
    target_mass = top_p * probabilities.sum(1, keepdim=True)
    thresholds = torch.empty_like(target_mass)
    rows, count = torch.arange(len(target_mass), device=target_mass.device), INITIAL_TOP_K
    while len(rows):
        top_probs = probabilities[rows].topk(min(count, probabilities.shape[1])).values
        cutoff = torch.searchsorted(top_probs.cumsum(1), target_mass[rows])
        thresholds[rows] = top_probs.gather(1, cutoff.clamp(max=top_probs.shape[1] - 1))
        rows, count = rows[cutoff[:, 0] == count], 16 * count
    return thresholds


def compute_probs(logits: Tensor, temperature: float, top_k: int | None, top_p: float | None) -> Tensor:
    """Return unnormalized probabilities. `temperature`, `top_k` and `top_p` apply in this order, as in vLLM."""
    if temperature == 0:
        return torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1.0)
    weights = (logits / temperature).softmax(1)
    if top_k and top_k < weights.shape[1]:
        weights.masked_fill_(weights < weights.topk(top_k).values[:, -1:], 0)
    if top_p and top_p < 1:
        weights.masked_fill_(weights < _compute_top_p_threshold(weights, top_p), 0)
    return weights


def sample_tokens(weights: Tensor, rows: Tensor, uniforms: Tensor) -> Tensor:
    """Return a token for each of the `rows` of `weights`, by inverse CDF of its number in `uniforms`, in [0, 1)."""
    cumulative = weights.cumsum(1)
    if not torch.equal(rows, torch.arange(len(cumulative), device=rows.device)):
        cumulative = cumulative[rows]
    # Never exactly 0, which would pick a first token of zero weight.
    targets = uniforms[:, None].clamp(min=1e-12) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, targets)[:, 0]
