"""The usual way to train, as a baseline: peft's model, with a padded row for each prompt."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.utils.rnn import pad_sequence

from prmbook.records import TokenizedPrompt
from prmbook.training.batches import TokenizedExample
from prmbook.training.trainable_model import TrainableModel
from prmbook.training.trainer import VERDICT_PENALTY_WEIGHT
from prmbook.utils.model_registry import locate_base_model

MAX_BATCH_ROWS, MAX_BATCH_TOKENS = 8, 2048  # eight long rows would not fit in a laptop's memory


class PaddedPeftTrainer:
    """A trainer that starts from the weights of `source`. It sorts rows by length, and computes only needed logits."""

    def __init__(self, source: TrainableModel, directory: Path) -> None:
        assert source.contract
        directory.mkdir()
        source.save(directory)
        self.verdict_ids, self.device, self.dtype = list(source.contract.verdict_ids), source.device, source.dtype
        base_directory = locate_base_model(source.settings).directory
        base_model: Any = transformers.AutoModelForCausalLM.from_pretrained(base_directory, dtype=self.dtype)
        self.model = peft.PeftModel.from_pretrained(base_model.to(self.device), directory, is_trainable=True)
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(weights, fused=True)

    def _compute_logits(self, prompts: Sequence[TokenizedPrompt]) -> torch.Tensor:
        rows = [torch.tensor(prompt.needed_ids, device=self.device) for prompt in prompts]
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            # The padding follows each prompt, so causal attention needs no mask.
            hidden = self.model.get_base_model().model(pad_sequence(rows, batch_first=True), use_cache=False)[0]
            output_states = [hidden[row, list(prompt.positions.values())] for row, prompt in enumerate(prompts)]
            return self.model.get_base_model().lm_head(torch.cat(output_states)).float()

    def compute_gradients(self, batch: Sequence[TokenizedExample]) -> float:
        rows = []
        for example in batch:
            targets = iter(example.targets)
            rows += [(prompt, [next(targets) for _ in prompt.positions]) for prompt in example.prompts]
        rows.sort(key=lambda row: row[0].needed_length)
        target_count, mean_loss = sum(len(example.targets) for example in batch), 0.0
        self.optimizer.zero_grad()
        while rows:
            count = min(max(MAX_BATCH_TOKENS // rows[-1][0].needed_length, 1), MAX_BATCH_ROWS)
            prompts, labels = zip(*rows[-count:], strict=True)
            del rows[-count:]
            logits = self._compute_logits(prompts)
            verdicts = logits[:, self.verdict_ids]
            flat_labels = torch.tensor([label for row_labels in labels for label in row_labels], device=self.device)
            loss = binary_cross_entropy_with_logits(verdicts[:, 0] - verdicts[:, 1], flat_labels, reduction="sum")
            non_verdict_loss = (logits.logsumexp(1) - verdicts.logsumexp(1)).sum()
            ((loss + VERDICT_PENALTY_WEIGHT * non_verdict_loss) / target_count).backward()
            mean_loss += loss.item() / target_count
        return mean_loss

    def step(self) -> None:
        self.optimizer.step()
