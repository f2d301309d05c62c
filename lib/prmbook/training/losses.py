"""Unreduced losses, with one term per label or pair. A margin is the logit of `good`."""

from torch import Tensor


def compute_soft_cross_entropy(margin: Tensor, target: Tensor) -> Tensor:
    """Return -[y ln p + (1 - y) ln(1 - p)], where p = sigmoid(margin). The target y may lie between 0 and 1."""
    return margin.logaddexp(margin.new_zeros(())) - target * margin


def compute_preference_loss(gap: Tensor, beta: float = 1) -> Tensor:
    """Return -ln sigmoid(beta x gap), where `gap` is the better step's margin minus the worse one's.

    This is the Bradley-Terry loss. With `gap` relative to the reference model's, it is step DPO.
    """
    return (-beta * gap).logaddexp(gap.new_zeros(()))
