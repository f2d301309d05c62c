"""The reference grader that the scheduler is tested and timed against: one plain forward pass per prompt."""

from collections.abc import Iterable, Iterator

import torch

from prmbook.backends.hf_grader import HFGrader
from prmbook.engine.scheduler import score_sequentially
from prmbook.records import Row, ScoreRequest, TokenizedPrompt


class UnbatchedGrader:
    """A wrapper of an `HFGrader` whose contract scores with `lm_head`."""

    def __init__(self, grader: HFGrader) -> None:
        assert grader.lm_head is not None, "grader.lm_head is required"
        self.grader, model = grader, grader.base_model
        self.lm_head = {part: tensor.to(model.device, model.dtype) for part, tensor in grader.lm_head().items()}

    def compute_logits(self, ids: list[int]) -> torch.Tensor:
        return self.grader.compute_plain_logits(ids, self.lm_head, slice(None))

    def _score_prompt(self, prompt: TokenizedPrompt) -> dict[str, float]:
        logits = self.compute_logits(prompt.ids)
        verdicts = logits[:, list(self.grader.contract.verdict_ids)].float().softmax(1)
        return {name: verdicts[position, 0].item() for name, position in prompt.positions.items()}

    def score(self, requests: Iterable[ScoreRequest]) -> Iterator[Row]:
        return (score_sequentially(self.grader.contract, request, self._score_prompt) for request in requests)
