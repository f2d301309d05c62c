"""Model requests and replies, and the scheduler that runs many searches in shared batches."""

import types
from collections import defaultdict
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from math import inf
from typing import Any, NamedTuple

SearchCoroutine = Coroutine[Any, Any, Any]


class Request(NamedTuple):
    """A model request. Equal requests get equal replies, regardless of the method and the time."""

    kind: str  # sample, retrieve, run, judge_answers, or a ScoreSource
    problem: str
    steps: tuple[str, ...]
    sample_index: int = 0
    model: int = 0  # an index into `search.policies`
    hint: str = ""
    gold: str = ""  # never set by a test-time search


class GeneratedStep(NamedTuple):
    text: str
    tokens: int
    log_probability: float | None  # None if the server returns no log-probabilities
    finished: bool
    out_of_room: bool = False  # whether the policy's context length truncated it


class ExecutionResult(NamedTuple):
    output: str  # what a code step printed, or its error message
    failure: str = ""  # "error", or "unsupported import"


RequestHandler = Callable[[Sequence[Request]], Sequence[Any]]  # takes a batch of one kind and model


@types.coroutine
def submit_requests(requests: list[Request]) -> Generator[list[Request], list[Any], list[Any]]:
    return (yield requests) if requests else []


def _fetch_replies(requests: Iterable[Request], handler: RequestHandler, replies: dict[Request, Any]) -> None:
    batches = defaultdict(list)
    for request in sorted({request for request in requests if request not in replies}):
        batches[request.kind, request.model].append(request)
    # Sampling gains most from a full batch, so it is deferred while any other kind of request is pending.
    non_sampling_batches = [batch for (kind, _), batch in batches.items() if kind != "sample"]
    for batch in non_sampling_batches or batches.values():
        replies.update(zip(batch, handler(batch), strict=True))


def run_searches[Key](
    searches: Mapping[Key, SearchCoroutine] | Iterable[tuple[Key, SearchCoroutine]],
    handler: RequestHandler,
    replies: dict[Request, Any] | None = None,
    max_concurrency: float = inf,
) -> Iterator[tuple[Key, Any]]:
    """Run `searches` concurrently, and yield each key and result. `replies` caches the sorted batches of `handler`.

    A search starts whenever one ends, so that batches stay full until the last searches.
    """
    replies = {} if replies is None else replies
    unstarted = iter(searches.items() if isinstance(searches, Mapping) else searches)
    waiting: list[tuple[Key, SearchCoroutine, list[Request]]] = []
    while True:
        running, waiting = waiting, []
        for key, search, requests in chain(running, ((key, search, None) for key, search in unstarted)):
            try:
                while requests is None or all(request in replies for request in requests):
                    requests = search.send(None if requests is None else [replies[request] for request in requests])
                waiting.append((key, search, requests))
            except StopIteration as stop:
                yield key, stop.value
            if len(waiting) >= max_concurrency:
                break
        if not waiting:
            return
        _fetch_replies(chain.from_iterable(requests for _, _, requests in waiting), handler, replies)
