"""The records that pass between stages: solutions, candidates, pool steps, and model requests and outputs."""

import hashlib
import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Row = dict[str, Any]
Labels = Literal["tokens", "words", "none", "flipped"]  # how a reference's judgement is shown


def compute_digest(*parts: object) -> str:
    """Return a short hash of `parts` that is the same on every machine. It is also the key of seeded shuffles."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def normalize_text(text: str) -> str:
    """Fold case and collapse whitespace. Two problems count as the same if their normalized texts are equal."""
    return " ".join(text.casefold().split())


@dataclass(frozen=True)
class Solution:
    id: str
    problem: str
    steps: tuple[str, ...]
    subset: str = "all"
    label: int | None = None  # the index of the first wrong step; -1 if there is none; None if unlabelled
    error_type: str | None = None  # of that step: math, consistency or both
    step_labels: tuple[str | None, ...] | None = None  # set if the data labels every step

    @property
    def gold(self) -> tuple[str | None, ...]:
        """Each step's gold label: `none`, an error type, `error` if untyped, or None if unknown."""
        if self.step_labels is not None:
            return self.step_labels
        labels: list[str | None] = []
        if self.label == -1:
            labels = ["none"] * len(self.steps)
        elif self.label is not None:
            labels = [*["none"] * self.label, self.error_type or "error"]
        return (*labels, *[None] * (len(self.steps) - len(labels)))


@dataclass(frozen=True)
class Candidate:
    """One candidate solution to a question, with any scores and flags that its file recorded."""

    steps: tuple[str, ...]
    step_scores: tuple[float, ...] | None = None
    reward: float | None = None
    correct: bool | None = None
    finished: bool = True

    @property
    def text(self) -> str:
        return "\n\n".join(self.steps)


@dataclass(frozen=True)
class Question:
    id: str
    problem: str
    answer: str | None
    subset: str
    candidates: tuple[Candidate, ...] = ()

    def to_solutions(self) -> list[Solution]:
        """Return the candidates as solutions. Each id has a digest of the steps, so scores cannot be mismatched."""
        solutions = []
        for index, candidate in enumerate(self.candidates):
            solution_id = f"{self.id}/{index}/{compute_digest(candidate.steps)[:8]}"
            solutions.append(Solution(solution_id, self.problem, candidate.steps, self.subset))
        return solutions


@dataclass(frozen=True)
class PoolStep:
    """A labelled step that can be shown as a reference. In a pool without error types, only `correct` is set."""

    question: str
    step: str
    correct: bool
    math: bool | None = None
    consistency: bool | None = None

    @property
    def judgement(self) -> tuple[bool, bool | None, bool | None]:
        return self.correct, self.math, self.consistency

    @property
    def id(self) -> str:
        return compute_digest(self.question, self.step)


@dataclass(frozen=True)
class Example:
    """A training example. A grader learns the label of the last step, and a policy learns to generate the steps."""

    problem: str
    steps: tuple[str, ...]
    label: float = 1.0  # 1 is right and 0 is wrong; a soft label lies between
    math: bool | None = None
    consistency: bool | None = None
    # For a policy only:
    hint: str = ""  # follows the problem in the prompt
    start: int = 0  # the steps before this one are context
    finished: bool = True  # whether the reply ends after these steps

    def to_pool_step(self) -> PoolStep:
        return PoolStep(self.problem, self.steps[-1], self.label == 1, self.math, self.consistency)


def append_hint(problem: str, hint: str) -> str:
    return f"{problem}\n\n{hint}" if hint else problem


@dataclass(init=False)
class TokenizedPrompt:
    """Token ids, and for each named score the position whose hidden state gives it."""

    id_array: array[int]  # copied and compared as memory, which keeps the prompts of a long solution cheap
    positions: dict[str, int]

    def __init__(self, ids: Sequence[int], positions: dict[str, int]) -> None:
        self.id_array, self.positions = array("q", ids), positions

    @property
    def ids(self) -> list[int]:
        return self.id_array.tolist()

    @property
    def needed_length(self) -> int:
        """The number of ids up to the last scored position. Later ones cannot affect a causal model."""
        return max(self.positions.values()) + 1 if self.positions else len(self.id_array)

    @property
    def needed_array(self) -> array[int]:
        return self.id_array[: self.needed_length]

    @property
    def needed_ids(self) -> list[int]:
        return self.needed_array.tolist()


@dataclass(frozen=True)
class ScoreRequest:
    """A request to a grader to score the steps of `solution`."""

    solution: Solution
    references: Sequence[Sequence[PoolStep]] | None = None  # for each step
    labels: Labels = "tokens"
    start: int = 0  # the steps before this one are context, and get no score
    stop_below: float = 0  # stop after a step that has one of `Scoring.gates` below this

    def row(self, steps: list[Row]) -> Row:
        """Return a row of `scores.jsonl` with the scored `steps`."""
        solution = self.solution
        metadata = {"id": solution.id, "subset": solution.subset, "label": solution.label}
        return metadata | {"n_steps": len(solution.steps), "steps": steps}


class GenerationRequest(NamedTuple):
    """A request to a policy to continue `steps`. The sampled text depends only on these fields and the seed."""

    problem: str
    sample_index: int  # distinguishes samples of the same prompt
    steps: tuple[str, ...] = ()  # the start of the reply

    @property
    def reply_prefix(self) -> str:
        return "".join(f"{step}\n\n" for step in self.steps)


class ContextLimitedScore(float):
    """A score that was affected by the grader's context length. A longer context may give a different one."""


def is_context_limited(row: Row) -> bool:
    """Return whether the context length affected a score `row`: it was skipped, or a critique was truncated."""
    return "skipped" in row or any(critique.get("out_of_room") for critique in row.get("critiques", ()))


@dataclass(frozen=True)
class CompletionOutput:
    prompt: GenerationRequest
    text: str
    tokens: int
    log_probability: float | None  # the mean over its tokens
    finished: bool  # whether the model ended its reply
    out_of_room: bool = False  # whether it reached the model's context length
    prompt_tokens: int | None = None

    @property
    def prompt_was_too_long(self) -> bool:
        return self.out_of_room and not self.tokens
