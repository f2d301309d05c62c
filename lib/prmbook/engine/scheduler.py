"""Schedule scoring requests step by step, filling each prefill batch from many solutions."""

import sys
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple, Protocol

import torch

from prmbook.contract import Contract
from prmbook.engine.attention import SIZE_MULTIPLE
from prmbook.engine.batch_size import CACHED_BATCHES, GATHERED_BATCHES
from prmbook.engine.devices import is_out_of_memory
from prmbook.engine.prefix_tree import PrefixTree
from prmbook.errors import PrmbookError
from prmbook.records import Row, ScoreRequest, TokenizedPrompt
lazy from prmbook.engine.model_runner import ModelRunner


class ScoringModel(Protocol):
    """The part of a local grader that the scheduler uses."""

    base_model: Any  # a transformers base model
    contract: Contract
    head: torch.nn.Module
    batch_tokens: int
    computed_tokens: int

    @property
    def runner(self) -> ModelRunner: ...

    @property
    def max_tokens(self) -> int: ...

    def reset_prefix_cache(self) -> None: ...

    def find_length_error(self, problem: str, steps: Sequence[str]) -> str | None: ...

    def score(self, requests: Iterable[ScoreRequest]) -> Iterator[Row]: ...


class StepPrompts(NamedTuple):
    record: Row  # the step's output row, without its scores
    prompts: list[TokenizedPrompt]


def build_step_prompts(contract: Contract, request: ScoreRequest) -> Iterator[StepPrompts]:
    solution = request.solution
    for index in range(request.start, len(solution.steps)):
        references = request.references[index] if request.references else ()
        prompts = contract.build_prompts(solution.problem, solution.steps[: index + 1], references, request.labels)
        record = {"references": [step.id for step in references], "prompt_tokens": len(prompts[0].id_array)}
        yield StepPrompts(record, prompts)


def score_sequentially(contract: Contract, request: ScoreRequest, score: Callable[[TokenizedPrompt], Row]) -> Row:
    """Return the row of `request` without batching: `score` returns the named scores of one prompt."""
    steps = []
    for record, prompts in build_step_prompts(contract, request):
        for prompt in prompts:
            record |= score(prompt)
        steps.append(record)
        if contract.scoring.should_stop(record, request.stop_below):
            break
    return request.row(steps)


@dataclass
class _RequestState:
    request: ScoreRequest
    max_length: int  # tokens in its last step's prompts, without references
    untokenized_steps: Iterator[StepPrompts]
    tokenized_steps: deque[StepPrompts] = field(default_factory=deque)  # from the first step that is not executed
    scored_steps: list[Row] = field(default_factory=list)
    is_finished: bool = False

    def peek_step(self, offset: int = 0) -> StepPrompts | None:
        """Return the unexecuted step at index `offset`, tokenizing it if needed, or None if there is none."""
        self.tokenized_steps.extend(islice(self.untokenized_steps, max(offset + 1 - len(self.tokenized_steps), 0)))
        return self.tokenized_steps[offset] if offset < len(self.tokenized_steps) and not self.is_finished else None


@dataclass
class _Batch:
    """The steps of one forward pass. Scheduling a batch advances no request, so it can be discarded."""

    tree: PrefixTree
    steps: list[tuple[_RequestState, StepPrompts]] = field(default_factory=list)
    step_counts: Counter[int] = field(default_factory=Counter)  # by the `id` of a request's state
    gathered_tokens: int = 0  # the total length of its prompts
    is_full: bool = False

    def get_next_step(self, state: _RequestState) -> StepPrompts | None:
        return state.peek_step(self.step_counts[id(state)])


class Scheduler:
    """An iterable of one row per request, in the order in which the requests finish."""

    def __init__(self, grader: ScoringModel, requests: Iterable[ScoreRequest]) -> None:
        self.grader = grader
        # Sorting makes the solutions of one problem adjacent, so that they share its prefix.
        self._waiting = deque(sorted(requests, key=lambda request: (request.solution.problem, request.solution.steps)))
        self._running: list[_RequestState] = []
        self._next_request: _RequestState | None = None
        self._skipped_rows: list[Row] = []

    def __iter__(self) -> Iterator[Row]:
        self._next_request = self._pop_waiting()
        batch = self._create_batch()
        while self._fill(batch, self._select_requests(batch)).tree.tokens:
            try:
                outputs = self._execute(batch)
                # While an accelerator is still computing `batch`, schedule the steps that its scores cannot cancel.
                undecided = {id(state) for state, _ in batch.steps if state.request.stop_below}
                next_batch = self._create_batch()
                self._fill(next_batch, self._select_required(next_batch, undecided))
                self._process_outputs(batch, outputs)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self._reduce_batch_size()
                batch = self._create_batch()
                continue
            finished = [state for state in self._running if state.is_finished]
            self._running = [state for state in self._running if not state.is_finished]
            for state in finished:
                yield state.request.row(state.scored_steps)
            batch = next_batch if self.grader.runner.is_current(next_batch.tree) else self._create_batch()
        yield from self._skipped_rows

    def _pop_waiting(self) -> _RequestState | None:
        contract = self.grader.contract
        while self._waiting:
            request = self._waiting.popleft()
            problem, steps = request.solution.problem, request.solution.steps
            max_length = max(prompt.needed_length for prompt in contract.build_prompts(problem, steps))
            if max_length <= self.grader.max_tokens:
                return _RequestState(request, max_length, build_step_prompts(contract, request))
            self._skipped_rows.append(request.row([]) | {"skipped": self.grader.find_length_error(problem, steps)})
        return None

    def _admit_requests(self) -> Iterator[_RequestState]:
        """Move waiting requests to the running list and yield them, while they fit in the KV cache."""
        running_tokens = sum(state.max_length for state in self._running if state.peek_step())
        while state := self._next_request:
            if running_tokens and running_tokens + state.max_length > CACHED_BATCHES * self.grader.batch_tokens:
                return
            running_tokens += state.max_length
            self._running.append(state)
            self._next_request = self._pop_waiting()
            yield state

    def _select_required(self, batch: _Batch, undecided: Container[int] = ()) -> Iterator[_RequestState]:
        """Yield a request for each step that is certain to be needed. Skip those whose `id` is in `undecided`."""
        for state in chain(list(self._running), self._admit_requests()):
            while batch.get_next_step(state) and id(state) not in undecided:
                if state.request.stop_below and batch.step_counts[id(state)]:
                    break
                yield state

    def _select_requests(self, batch: _Batch) -> Iterator[_RequestState]:
        """Yield a request each time its next step should be added to `batch`."""
        yield from self._select_required(batch)
        # Steps after an early stop are wasted, so schedule them speculatively only if the batch is nearly empty.
        while len(batch.tree.tokens) < self.grader.batch_tokens // 8:
            unfinished = [state for state in self._running if batch.get_next_step(state)]
            if not unfinished:
                return
            yield from unfinished

    def _create_batch(self) -> _Batch:
        return _Batch(self.grader.runner.create_tree())

    def _fill(self, batch: _Batch, states: Iterator[_RequestState]) -> _Batch:
        """Add the next step of each of `states` to `batch` until it is full, and return it."""
        runner, batch_tokens, tree = self.grader.runner, self.grader.batch_tokens, batch.tree
        while not batch.is_full and (state := next(states, None)):
            step = batch.get_next_step(state)
            assert step
            lengths = [prompt.needed_length for prompt in step.prompts]
            if max(lengths) > self.grader.max_tokens:
                raise PrmbookError(
                    f"{state.request.solution.id}: a prompt with references has {max(lengths)} tokens, "
                    f"and the model's context length is {self.grader.max_tokens}."
                )
            # Chunked prefill: tokens before the step's first output that exceed the budget wait for the next batch.
            first_output = min(min(prompt.positions.values()) for prompt in step.prompts)
            prefix = step.prompts[0].id_array[:first_output]
            cached_count = len(tree.find_cached_prefix(TokenizedPrompt(prefix, {})))
            token_budget = batch_tokens - len(tree.tokens)
            if len(prefix) - cached_count > token_budget:
                tree.add([TokenizedPrompt(prefix[: cached_count + token_budget], {})])
                batch.is_full = True
                break
            tree.add(step.prompts)
            batch.steps.append((state, step))
            batch.step_counts[id(state)] += 1
            batch.gathered_tokens += sum(lengths)
            is_gather_full = runner.uses_flash_attention and batch.gathered_tokens >= GATHERED_BATCHES * batch_tokens
            batch.is_full = len(tree.tokens) >= batch_tokens or is_gather_full
        return batch

    def _execute(self, batch: _Batch) -> torch.Tensor:
        upcoming = []
        for state in (*self._running, self._next_request):
            if state and (step := state.peek_step()):
                upcoming.append(step.prompts[0].id_array)
        hidden, _ = self.grader.runner.prefill(batch.tree, upcoming)
        for state, _ in batch.steps:
            state.tokenized_steps.popleft()
        with torch.inference_mode():
            return self.grader.head(hidden)

    def _process_outputs(self, batch: _Batch, outputs: torch.Tensor) -> None:
        """Copy `outputs` to the host and record the scores."""
        outputs = outputs.cpu()
        if outputs.isnan().any():
            raise PrmbookError(
                f"The model returned NaN in the batch of {batch.steps[0][0].request.solution.id}. Its weights may be "
                f"damaged, or too large for {self.grader.base_model.dtype}."
            )
        self.grader.computed_tokens += len(batch.tree.tokens)
        scores, scoring = iter(outputs.tolist()), self.grader.contract.scoring
        for state, (record, prompts) in batch.steps:
            for prompt in prompts:
                record |= {name: next(scores) for name in prompt.positions}
            if state.is_finished:
                continue
            state.scored_steps.append(record)
            request = state.request
            is_last = request.start + len(state.scored_steps) == len(request.solution.steps)
            state.is_finished = is_last or (request.stop_below > 0 and scoring.should_stop(record, request.stop_below))

    def _reduce_batch_size(self) -> None:
        if (size := self.grader.batch_tokens) <= SIZE_MULTIPLE:
            raise PrmbookError(f"Out of memory with batch_tokens={size}. Use a lower precision or a larger device.")
        self.grader.batch_tokens = max(size // 2, SIZE_MULTIPLE)
        print(f"Out of memory: retrying with batch_tokens={self.grader.batch_tokens}.", file=sys.stderr)
        self.grader.reset_prefix_cache()
        # Preempt all requests. Fewer are admitted again, so the KV cache shrinks too.
        self._waiting.extendleft(state.request for state in (self._next_request, *reversed(self._running)) if state)
        self._running = []
        self._next_request = self._pop_waiting()
