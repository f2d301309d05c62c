"""The optimizer, the loss, and the checkpoint from which an interrupted training resumes."""

from collections.abc import Sequence
from math import isnan
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from prmbook.engine.prefix_tree import PrefixTree
from prmbook.errors import PrmbookError
from prmbook.records import Row
from prmbook.training.batches import TokenizedExample, split_micro_batches
from prmbook.training.losses import compute_preference_loss, compute_soft_cross_entropy
from prmbook.training.trainable_model import TrainableModel
from prmbook.utils import file_io

WARMUP_UPDATES = 20
# The weight of a term that makes a verdict token the argmax of the vocabulary, as the PRMs' own scripts expect.
VERDICT_PENALTY_WEIGHT = 0.05


def get_learning_rate_factor(update: int, updates: int) -> float:
    """Return the schedule's factor: linear warm-up, a plateau, and linear decay to 0 over the second half."""
    return min((update + 1) / min(WARMUP_UPDATES, updates / 4), 1, 2 * (1 - update / updates))


class Trainer:
    def __init__(self, model: TrainableModel, total_updates: int) -> None:
        self.model, self.settings, self.total_updates = model, model.settings, total_updates
        self.weights = model.weights
        self.optimizer = torch.optim.AdamW(self.weights.values(), betas=(0.9, 0.98), weight_decay=0, fused=True)
        self.scaler = torch.amp.GradScaler(model.device.type, enabled=model.dtype == torch.float16)
        self.global_step = 0

    def _compute_outputs(self, hidden: Tensor) -> Tensor:
        """Return the input of the loss: each token's logits, each pair's gap, or each label's margin."""
        if self.settings.loss == "text":
            return self.model.compute_token_logits(hidden)
        margins = self.model.compute_margins(hidden)
        return margins[0::2] - margins[1::2] if self.settings.loss == "pairs" else margins

    def _compute_losses(self, outputs: Tensor, examples: Sequence[TokenizedExample]) -> Tensor:
        targets = torch.tensor([target for example in examples for target in example.targets], device=outputs.device)
        if self.settings.loss == "text":
            return cross_entropy(outputs, targets, reduction="none")
        if self.settings.loss == "pairs":
            return compute_preference_loss(outputs - targets, self.settings.beta or 1)
        return compute_soft_cross_entropy(outputs, targets.float())

    def _compute_verdict_penalty(self, hidden: Tensor) -> Tensor:
        contract = self.model.contract
        if not contract or contract.head:
            return hidden.new_zeros(())
        logits = self.model.compute_token_logits(hidden)
        return (logits.logsumexp(1) - logits[:, list(contract.verdict_ids)].logsumexp(1)).sum()

    def _backpropagate(self, tree: PrefixTree, examples: Sequence[TokenizedExample], term_count: int) -> float:
        hidden = self.model.compute_hidden_states(tree)
        loss = self._compute_losses(self._compute_outputs(hidden), examples).sum()
        self.scaler.scale(
            (loss + VERDICT_PENALTY_WEIGHT * self._compute_verdict_penalty(hidden)) / term_count
        ).backward()
        return loss.item() / term_count

    def compute_gradients(self, batch: Sequence[TokenizedExample]) -> float:
        """Backpropagate and return the mean loss of `batch`. The micro-batch size does not change the gradients."""
        term_count = sum(len(example.targets) for example in batch)
        self.optimizer.zero_grad()
        loss = 0.0
        for tree, examples in split_micro_batches(batch, self.model.pass_tokens):
            loss += self._backpropagate(tree, examples, term_count)
        if isnan(loss):
            setting = f"training.learning_rate={self.settings.learning_rate}"
            raise PrmbookError(f"The loss is NaN at update {self.global_step + 1}. Lower {setting}.")
        return loss

    def step(self) -> None:
        factor = get_learning_rate_factor(self.global_step, self.total_updates)
        self.optimizer.param_groups[0]["lr"] = self.settings.learning_rate * factor
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.global_step += 1

    @torch.no_grad()
    def set_reference_margins(self, pairs: Sequence[TokenizedExample]) -> None:
        """Set each pair's target to the current model's gap, which is DPO's reference."""
        for tree, examples in split_micro_batches(pairs, self.model.pass_tokens):
            gaps = self._compute_outputs(self.model.compute_hidden_states(tree)).tolist()
            for example, gap in zip(examples, gaps, strict=True):
                example.targets = [gap]

    @torch.no_grad()
    def evaluate(self, held_out: Sequence[TokenizedExample]) -> pd.DataFrame:
        """Return one row per loss term of `held_out`. `margin` is None under the loss `text`."""
        tables = []
        for tree, examples in split_micro_batches(held_out, self.model.pass_tokens):
            outputs = self._compute_outputs(self.model.compute_hidden_states(tree))
            table: Row = {"name": [name for example in examples for name in example.names]}
            table["target"] = [target for example in examples for target in example.targets]
            table["margin"] = outputs.tolist() if outputs.dim() == 1 else None
            tables.append(pd.DataFrame(table | {"loss": self._compute_losses(outputs, examples).tolist()}))
        return pd.concat(tables, ignore_index=True)

    def save_state(self, path: Path, curve: Sequence[Row]) -> None:
        state = {"done": self.global_step, "weights": self.weights, "curve": list(curve)}
        with file_io.open_atomic(path) as file:
            torch.save(state | {"optimiser": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}, file)

    @torch.no_grad()
    def load_state(self, path: Path) -> list[Row]:
        """Restore the weights and the optimizer from `path`, and return the stored learning curve."""
        try:
            state = torch.load(path, self.model.device, weights_only=True)
        except Exception as error:
            raise PrmbookError(f"{path} is damaged ({error!s:.80}). Delete it to train from the start.") from None
        for name, weight in self.weights.items():
            weight.copy_(state["weights"][name])
        self.optimizer.load_state_dict(state["optimiser"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.global_step = state["done"]
        return state["curve"]
