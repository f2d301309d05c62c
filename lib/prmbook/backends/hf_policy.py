"""Sample solutions from a transformers chat model."""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prmbook.backends.hf_grader import HFGrader
from prmbook.backends.protocols import SamplingBackend, score_last_steps
from prmbook.contract import Contract
from prmbook.contracts.policy_contracts import JudgeContract, ValueHeadContract
from prmbook.engine.adapters import get_adapted_linear
from prmbook.engine.batch_size import MIN_AUTO_BATCH_TOKENS
from prmbook.engine.capabilities import Capabilities, build_prefix_tree_error, has_length_dependent_rope
from prmbook.engine.checkpoint import build_verdict_head
from prmbook.engine.devices import describe_model_device, is_out_of_memory
from prmbook.engine.model_runner import ModelRunner
from prmbook.engine.parity_check import check_generate, check_prefix_tree, compute_inference_states
from prmbook.engine.prefix_tree import Nodes, pack_ids
from prmbook.engine.pretrained import get_context_length
from prmbook.engine.quantization import pack_for_sampling
from prmbook.engine.sampler import compute_probs, sample_tokens
from prmbook.errors import PrmbookError
from prmbook.records import CompletionOutput, ContextLimitedScore, GenerationRequest, TokenizedPrompt, compute_digest
from prmbook.utils.tokenizer import Tokenizer
lazy from prmbook.config.model_settings import PolicySettings

SLOTS_PER_SAMPLE = 128  # initial KV cache slots per sequence, which also hold a search's earlier rounds


@dataclass
class _Sequence:
    request: GenerationRequest
    prompt_ids: list[int]
    free_positions: int  # the context length less the prompt's length
    rng: np.random.Generator
    path: Nodes = field(default_factory=lambda: np.empty(0, np.int64))  # the slots of all but its last token
    output_ids: list[int] = field(default_factory=list)
    log_probability: float = 0.0
    is_finished: bool = False


class HFPolicy(SamplingBackend):
    def __init__(
        self, settings: PolicySettings, model: Any, tokenizer: Tokenizer, capabilities: Capabilities, seed: int = 0
    ) -> None:
        self.settings, self.seed, self.batch_size = settings, seed, settings.batch_size
        self.model, self.tokenizer = model, tokenizer
        eos_token_ids = np.atleast_1d(self.model.generation_config.eos_token_id).tolist()
        self.eos_token_ids = {*eos_token_ids, self.tokenizer.pretrained.eos_token_id}
        # A checkpoint's own settings, such as a repetition penalty, would change the logits in `generate`.
        self.model.generation_config = type(self.model.generation_config)(pad_token_id=0)
        self.logit_scale = capabilities.logit_scale
        self.prefix_tree_error: str | None = None  # why this model cannot use the prefix tree
        try:
            if capabilities.prefix_tree_error:
                raise build_prefix_tree_error(model.config, capabilities.prefix_tree_error)
            if model.device.type == "cpu":
                pack_for_sampling(model)
            self.check_fast_path()
        except PrmbookError as error:
            self.prefix_tree_error = str(error)
            check_generate(self.model, self.tokenizer)
            print(f"{settings.model} is sampled through `generate`, which shares no prompts.", file=sys.stderr)
            if has_length_dependent_rope(self.model.config):
                self.batch_size = 1  # in a batch, the longest prompt would change the others' logits

    @cached_property
    def runner(self) -> ModelRunner:
        return ModelRunner(self.model.base_model, SLOTS_PER_SAMPLE * self.batch_size, for_decode=True)

    @property
    def uses_prefix_tree(self) -> bool:
        return self.prefix_tree_error is None

    @property
    def device(self) -> str:
        return describe_model_device(self.model)

    def check_fast_path(self) -> float | None:
        base_model = self.model.base_model
        compute_states = partial(compute_inference_states, base_model, decode=True)
        return check_prefix_tree(base_model, self.tokenizer, compute_states) if self.uses_prefix_tree else None

    def reserve_search_cache(self) -> None:
        if self.uses_prefix_tree:
            self.runner.enlarge_cache()

    def escape_special_tokens(self, text: str) -> str:
        return self.tokenizer.escape_special_tokens(text)

    def embed_image(self, name: str) -> Tensor:
        return self.model.get_input_embeddings().encode_image(name)

    def reset_prefix_cache(self) -> None:
        self.runner.reset(SLOTS_PER_SAMPLE * self.batch_size)

    def to_grader(self, contract: Contract, head: torch.nn.Module | None = None) -> HFGrader:
        """Return a grader on this base model that scores with `head`, or else with the verdict tokens of `contract`."""
        if self.prefix_tree_error:
            raise PrmbookError(self.prefix_tree_error)
        if head is None:
            head = build_verdict_head(get_adapted_linear(self.model.lm_head), contract.verdict_ids, self.logit_scale)
        grader = HFGrader(self.model.base_model, contract, head.to(self.model.device))
        grader.runner = self.runner  # shares the KV cache, so generated tokens are not prefilled again
        return grader

    def attach_head(self, head: torch.nn.Module) -> HFGrader:
        return self.to_grader(ValueHeadContract.derive(instruction=self.settings.system_text)(self.tokenizer), head)

    @cached_property
    def _judge_grader(self) -> HFGrader:
        return self.to_grader(JudgeContract(self.tokenizer))

    def judge(self, paths: Sequence[tuple[str, Sequence[str]]]) -> list[float]:
        rows = score_last_steps(self._judge_grader, paths)
        return [row["steps"][0]["score"] if row["steps"] else ContextLimitedScore(0) for row in rows]

    def sample(self, requests: Sequence[GenerationRequest], one_step: bool = False) -> Iterator[CompletionOutput]:
        waiting, running = deque(requests), list[_Sequence]()
        while waiting or running:
            try:
                self._step(waiting, running, one_step)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self._reduce_batch_size(len(running))
                waiting.extendleft(sequence.request for sequence in reversed(running))
                running = []
            finished = [sequence for sequence in running if sequence.is_finished]
            running = [sequence for sequence in running if not sequence.is_finished]
            for sequence in finished:
                if one_step and len(sequence.path):  # a search's next round extends this prefix
                    computed_ids = sequence.prompt_ids + sequence.output_ids[:-1]
                    self.runner.kv_cache.cache_prefix(pack_ids(computed_ids), sequence.path)
            pass_count = self.runner.pass_count
            yield from map(self._build_output, finished)
            if self.runner.pass_count != pass_count:  # another call has used the KV cache: preempt and restart
                waiting.extendleft(sequence.request for sequence in reversed(running))
                running = []

    @torch.inference_mode()
    def _step(self, waiting: deque[GenerationRequest], running: list[_Sequence], one_step: bool) -> None:
        """Run one forward pass: a prefill of `waiting` requests once an eighth of the batch is free, else a decode."""
        if not self.uses_prefix_tree:
            running += [self._create_sequence(waiting.popleft()) for _ in range(min(self.batch_size, len(waiting)))]
            self._generate([sequence for sequence in running if not sequence.is_finished], one_step)
        elif waiting and self.batch_size - len(running) >= min(max(self.batch_size // 8, 1), len(waiting)):
            self._prefill(waiting, running, one_step)
        else:
            self._decode(running, one_step)

    def _prefill(self, waiting: deque[GenerationRequest], running: list[_Sequence], one_step: bool) -> None:
        in_use, tree, new_sequences = [sequence.path for sequence in running], self.runner.create_tree(), []
        while waiting and len(running) < self.batch_size and len(tree.tokens) < MIN_AUTO_BATCH_TOKENS:
            sequence = self._create_sequence(waiting.popleft())
            running.append(sequence)
            if not sequence.is_finished:
                tree.add([TokenizedPrompt(sequence.prompt_ids, {"next": len(sequence.prompt_ids) - 1})])
                new_sequences.append(sequence)
        if new_sequences:
            hidden, paths = self.runner.prefill(tree, in_use=in_use)
            for sequence, path in zip(new_sequences, paths, strict=True):
                sequence.path = path
            self._sample_tokens(new_sequences, self._compute_logits(hidden), range(len(new_sequences)), one_step)

    def _decode(self, running: list[_Sequence], one_step: bool) -> None:
        """Run one decode step. Sequences share a row of the batch until their tokens diverge."""
        row_by_key: dict[tuple[int, int], int] = {}
        rows, distinct = [], list[_Sequence]()
        for sequence in running:
            rows.append(row_by_key.setdefault((sequence.path[-1], sequence.output_ids[-1]), len(row_by_key)))
            if rows[-1] == len(distinct):
                distinct.append(sequence)
        last_tokens = [sequence.output_ids[-1] for sequence in distinct]
        hidden, paths = self.runner.decode([sequence.path for sequence in distinct], last_tokens)
        for sequence, row in zip(running, rows, strict=True):
            sequence.path = paths[row]
        self._sample_tokens(running, self._compute_logits(hidden), rows, one_step)

    def _compute_logits(self, hidden: Tensor) -> Tensor:
        logits = self.model.lm_head(hidden)
        return logits if self.logit_scale == 1 else logits * self.logit_scale

    def _generate(self, sequences: Sequence[_Sequence], one_step: bool) -> None:
        """Complete `sequences` with transformers' `generate`, using our sampler and stop conditions."""
        if not sequences:
            return
        device, prompts = self.model.device, [torch.tensor(sequence.prompt_ids) for sequence in sequences]
        ids = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left").to(device)

        def force_sampled_tokens(_: Tensor, logits: Tensor) -> Tensor:
            rows = [row for row, sequence in enumerate(sequences) if not sequence.is_finished]
            self._sample_tokens([sequences[row] for row in rows], logits, rows, one_step)
            tokens = torch.tensor([[sequence.output_ids[-1]] for sequence in sequences], device=device)
            return torch.zeros_like(logits).scatter_(1, tokens, 1.0)

        def get_finished_mask(*_: object, **__: object) -> Tensor:
            return torch.tensor([sequence.is_finished for sequence in sequences], device=device)

        self.model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=self.settings.max_new_tokens,
            logits_processor=[force_sampled_tokens],
            stopping_criteria=[get_finished_mask],
        )

    def _sample_tokens(self, sequences: list[_Sequence], logits: Tensor, rows: Sequence[int], one_step: bool) -> None:
        """Append a token to each of `sequences`, sampled from its row of `logits` with its own random generator."""
        logits, settings = logits.float(), self.settings
        row_indices = torch.tensor(rows, device=logits.device)
        uniforms = torch.tensor([sequence.rng.random() for sequence in sequences], device=logits.device)
        logprobs = logits.log_softmax(1)
        if logprobs[:, 0].isnan().any():
            raise PrmbookError(f"{settings.model} returned NaN. Its weights may be damaged, or overflow their dtype.")
        weights = compute_probs(logits, settings.temperature, settings.top_k, settings.top_p)
        ids = sample_tokens(weights, row_indices, uniforms)
        for sequence, token, logprob in zip(sequences, ids.tolist(), logprobs[row_indices, ids].tolist(), strict=True):
            sequence.output_ids.append(token)
            sequence.log_probability += logprob
            sequence.is_finished = self._should_stop(sequence, one_step)

    def _should_stop(self, sequence: _Sequence, one_step: bool) -> bool:
        max_new_tokens = min(sequence.free_positions, self.settings.max_new_tokens)
        if sequence.output_ids[-1] in self.eos_token_ids or len(sequence.output_ids) >= max_new_tokens:
            return True
        return one_step and "\n\n" in self.tokenizer.pretrained.decode(sequence.output_ids).lstrip()

    def _reduce_batch_size(self, failed_size: int) -> None:
        if failed_size == 1:
            raise PrmbookError("Out of memory with batch_size=1. Use a lower precision or a larger device.")
        self.batch_size = failed_size // 2
        print(f"Out of memory: retrying with batch_size={self.batch_size}.", file=sys.stderr)
        self.reset_prefix_cache()

    def _create_sequence(self, request: GenerationRequest) -> _Sequence:
        ids = self.tokenizer.encode_prompt(request.problem, self.settings.system_text, request.reply_prefix)
        free_positions = get_context_length(self.model.config) - len(ids)
        rng = np.random.default_rng(int(compute_digest(self.seed, *request), 16))
        return _Sequence(request, ids, free_positions, rng, is_finished=free_positions <= 0)

    def _build_output(self, sequence: _Sequence) -> CompletionOutput:
        text_ids = [token for token in sequence.output_ids if token not in self.eos_token_ids]
        return CompletionOutput(
            prompt=sequence.request,
            text=self.tokenizer.pretrained.decode(text_ids).strip(),
            tokens=len(sequence.output_ids),
            log_probability=sequence.log_probability / max(len(sequence.output_ids), 1),
            finished=len(text_ids) < len(sequence.output_ids),
            out_of_room=len(sequence.output_ids) >= sequence.free_positions,
            prompt_tokens=len(sequence.prompt_ids),
        )
