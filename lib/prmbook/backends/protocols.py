"""The interfaces of a loaded model. Arms, best-of-N and search use a model through these alone.

A back end subclasses one protocol. The default methods are those of a back end that lacks the optional feature.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

lazy import torch

from prmbook.config.model_settings import PolicySettings
from prmbook.contract import Contract
from prmbook.errors import PrmbookError
from prmbook.records import CompletionOutput, GenerationRequest, Row, ScoreRequest, Solution


@dataclass
class CostEstimate:
    seconds: float
    tokens: float
    max_tokens: float = 0  # if every step were scored
    is_upper_bound: bool = False


class ServerIdentity(NamedTuple):
    host: str
    model_name: str  # the name in requests
    description: str  # the weights that the server reports under that name


class Backend(Protocol):
    @property
    def device(self) -> str:
        """The device and dtype of the model, or its server, for a run's manifest."""

    def find_missing_capabilities(self, required: Iterable[str] = ()) -> list[str]:
        """Return the `required` capabilities, and those that its settings need, which the back end lacks."""
        return []

    def fetch_server_identity(self) -> ServerIdentity | None:
        """Return what the model's server reports, or None for a model in this process."""
        return None

    def use_reply_cache(self, replies: dict[str, Row], append_reply: Callable[[Row], None]) -> None:
        """Reuse a server's stored `replies`, by request digest, and pass each new one to `append_reply`."""
        return

    def reserve_search_cache(self) -> None:
        """Enlarge any KV cache for a search, which returns to many earlier prefixes."""
        return

    def check_fast_path(self) -> float | None:
        """Return the prefix tree's relative error against a plain forward pass, or None if it is not used."""
        return None

    def attach_head(self, head: torch.nn.Module) -> ScoringBackend:
        """Return a grader that applies `head` to this model's hidden states."""
        raise PrmbookError(f"A value head needs hidden states, and the model on {self.device} gives none.")


class ScoringBackend(Backend, Protocol):
    contract: Contract

    def score(self, requests: Iterable[ScoreRequest]) -> Iterator[Row]:
        """Yield `request.row` for each request, in any order. If it is too long: no steps, and a `skipped` reason."""

    def find_length_error(self, problem: str, steps: Sequence[str]) -> str | None:
        """Return why the solution exceeds the context; None if it fits, or if only scoring it can tell."""
        return None

    def estimate_cost(self, requests: Sequence[ScoreRequest], pilot_seconds: float, sample_key: str) -> CostEstimate:
        """Estimate the cost of `requests` from a pilot on a sample of them, which `sample_key` seeds."""
        raise PrmbookError(f"The grader on {self.device} cannot estimate its cost.")

    def describe_diagnostics(self, solutions: Sequence[Solution]) -> Iterator[str]:
        """Yield lines for `prmbook check` on the model's accuracy, and on its memory use for `solutions`."""
        return iter(())


class SamplingBackend(Backend, Protocol):
    settings: PolicySettings

    def sample(self, requests: Sequence[GenerationRequest], one_step: bool = False) -> Iterator[CompletionOutput]:
        """Yield each request's completion, or its next step if `one_step`, in any order, up to the context length."""

    def judge(self, paths: Sequence[tuple[str, Sequence[str]]]) -> list[float]:
        """Return P(Yes) against P(No) that the last step is correct, for each (problem, steps)."""
        raise PrmbookError(f"The policy on {self.device} cannot judge steps.")

    def escape_special_tokens(self, text: str) -> str:
        """Escape the special tokens of this model's own tokenizer in users' `text`."""
        return text

    def embed_image(self, name: str) -> torch.Tensor:
        """Return the embedding of each patch of the image `name`."""
        raise PrmbookError(f"The policy on {self.device} has no local vision encoder.")


def score_last_steps(grader: ScoringBackend, paths: Sequence[tuple[str, Sequence[str]]]) -> list[Row]:
    """Return a row with the last step of each (problem, steps), in order. One that is too long has no step."""
    requests = []
    for index, (problem, steps) in enumerate(paths):
        requests.append(ScoreRequest(Solution(str(index), problem, tuple(steps)), start=len(steps) - 1))
    rows = {row["id"]: row for row in grader.score(requests)}
    return [rows[request.solution.id] for request in requests]
