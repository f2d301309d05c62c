"""Score steps with a local transformers model, on the prefix tree."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from prmbook.backends.cost_estimates import estimate_scoring
from prmbook.backends.protocols import CostEstimate, ScoringBackend
from prmbook.contract import Contract
from prmbook.engine.batch_size import MIN_AUTO_BATCH_TOKENS, compute_slot_count, estimate_working_bytes
from prmbook.engine.checkpoint import Tensors
from prmbook.engine.devices import describe_model_device, get_free_bytes
from prmbook.engine.parity_check import SAMPLE_PROBLEM, check_prefix_tree
from prmbook.engine.pretrained import get_context_length
from prmbook.engine.scheduler import Scheduler
from prmbook.records import Row, ScoreRequest, Solution
lazy from prmbook.engine.model_runner import ModelRunner


@dataclass
class HFGrader(ScoringBackend):
    base_model: Any  # a transformers base model
    contract: Contract
    head: torch.nn.Module
    lm_head: Callable[[], Tensors] | None = None  # a loader, since only `compute_plain_logits` needs the full matrix
    logit_scale: float = 1.0  # between the output of `lm_head` and the logits
    weight_bytes: float = 0  # estimated from the checkpoint
    batch_tokens: int = MIN_AUTO_BATCH_TOKENS
    computed_tokens: int = 0

    @cached_property
    def runner(self) -> ModelRunner:
        """The model runner. It outlives a call of `score`, so a search's next round reuses this round's KV cache."""
        return ModelRunner(self.base_model, compute_slot_count(self.batch_tokens))

    def reset_prefix_cache(self) -> None:
        """Free the KV cache, which is invalid once the base model's weights change."""
        self.runner.reset(compute_slot_count(self.batch_tokens))

    @property
    def max_tokens(self) -> int:
        return get_context_length(self.base_model.config)

    @property
    def device(self) -> str:
        return describe_model_device(self.base_model)

    def find_length_error(self, problem: str, steps: Sequence[str]) -> str | None:
        length = max(prompt.needed_length for prompt in self.contract.build_prompts(problem, steps))
        if length > self.max_tokens:
            return f"too long: {length} tokens, and the model has {self.max_tokens} positions"
        return None

    def attach_head(self, head: torch.nn.Module) -> HFGrader:
        grader = replace(self, head=head.to(self.base_model.device), lm_head=None)
        grader.runner = self.runner  # shares the KV cache
        return grader

    def score(self, requests: Iterable[ScoreRequest]) -> Iterator[Row]:
        return iter(Scheduler(self, requests))

    def reserve_search_cache(self) -> None:
        self.runner.enlarge_cache()

    def check_fast_path(self) -> float:
        return check_prefix_tree(self.base_model, self.contract.tokenizer)

    def estimate_cost(self, requests: Sequence[ScoreRequest], pilot_seconds: float, sample_key: str) -> CostEstimate:
        return estimate_scoring(self, requests, pilot_seconds, sample_key)

    @torch.inference_mode()
    def compute_plain_logits(self, ids: list[int], lm_head: Tensors, positions: int | slice) -> torch.Tensor:
        """Return the logits at `positions`, from one plain forward pass over `ids`."""
        input_ids = torch.tensor([ids], device=self.base_model.device)
        hidden = self.base_model(input_ids, use_cache=False).last_hidden_state[0]
        return torch.nn.functional.linear(hidden[positions].to(lm_head["weight"]), **lm_head).mul_(self.logit_scale)

    def describe_diagnostics(self, solutions: Sequence[Solution]) -> Iterator[str]:
        yield f"The fast path is within {self.check_fast_path():.1e} of the plain loop."
        if self.lm_head:
            prompt = self.contract.build_prompts(SAMPLE_PROBLEM, ["We add: 7 + 5 = 12."])[0]
            logits = self.compute_plain_logits(prompt.needed_ids, self.lm_head(), min(prompt.positions.values()))
            mass = logits.float().softmax(0)[list(self.contract.verdict_ids)].sum().item()
            warning = "" if mass > 0.5 else " WARNING: it does not answer in this contract's tokens."
            yield f"The verdict tokens hold {mass:.1%} of the next token's probability.{warning}"
        if solutions:
            yield from self._describe_memory(solutions)

    def _describe_memory(self, solutions: Sequence[Solution]) -> Iterator[str]:
        lengths = [len(self.contract.build_prompts(solution.problem, solution.steps)[0].ids) for solution in solutions]
        too_long_count = sum(length > self.max_tokens for length in lengths)
        yield (
            f"Longest prompt without references: {max(lengths):,} of {self.max_tokens:,} tokens; "
            f"{too_long_count} too long."
        )
        working_bytes = estimate_working_bytes(self.base_model, self.batch_tokens, min(max(lengths), self.max_tokens))
        yield (
            f"Memory: about {self.weight_bytes / 1e9:.1f} GB of weights and {working_bytes / 1e9:.1f} GB for passes of "
            f"{self.batch_tokens:,} tokens; "
            f"{get_free_bytes(self.base_model.device) / 1e9:.1f} GB is free with the weights loaded."
        )
