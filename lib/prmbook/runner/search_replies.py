"""A search study's stored replies: how they are recorded, and which of them are still valid."""

import types
from collections.abc import Generator, Sequence
from typing import Any

from prmbook.backends.deployments import get_deployment, get_policy_identity
from prmbook.data.answers import get_checker_identity
from prmbook.records import ContextLimitedScore, Row, compute_digest
from prmbook.runner.context_limits import ContextLimits
from prmbook.runner.cost_factory import ModelCostFactory, get_policy_heads
from prmbook.runner.run import Run
from prmbook.search import sandbox
from prmbook.search.requests import ExecutionResult, GeneratedStep, Request, SearchCoroutine

REPLIES_SCHEMA = {"requests": list, "replies": list, "checker": str}
REJECTED_STEP = ["", 1, 0.0, True]  # a `GeneratedStep` for a rejected prompt, in a row without `limited_indices`


def has_timeout(checks: Sequence[Row]) -> bool:
    """Return whether any row of a `Checker.judge` result timed out."""
    return any(check["status"] == "timed out" for check in checks)


@types.coroutine
def trace_requests(search: SearchCoroutine, requests: set[Request]) -> Generator[list[Request], Any, Any]:
    """Run `search`, and add each of its requests to `requests`."""
    replies = None
    while True:
        try:
            batch = search.send(replies)
        except StopIteration as finished:
            return finished.value
        requests.update(batch)
        replies = yield batch


class ReplyLog:
    """The replies that a timeout or context length determined, so that they and their results can be retried."""

    def __init__(self, run: Run) -> None:
        self.run, self._get_model_settings = run, ModelCostFactory(run).get_model_settings
        self._limits = ContextLimits()
        self._context_lengths: dict[Request, int | None] = {}
        self._timed_out: set[Request] = set()
        value_model = run.study.search and run.study.search.value_model
        self._value_model_digest = compute_digest(value_model and get_policy_identity(value_model))

    def _should_retry(self, kind: str, model_index: int, context_length: int | None) -> bool:
        return self._limits.should_retry(self._get_model_settings(kind, model_index), context_length)

    def _is_valid(self, request: Request, reply: Any, row: Row) -> bool:
        """Return whether the stored `reply` can be reused, apart from a recorded context length."""
        if request.kind == "judge_answers":
            return row["checker"] == get_checker_identity() and not has_timeout(reply)
        if request.kind == "run":
            return not sandbox.is_outdated_timeout(ExecutionResult(*reply))
        if row.get("value_model", self._value_model_digest) != self._value_model_digest:
            return request.kind not in ("retrieve", *get_policy_heads(self.run))
        if request.kind == "retrieve" or "limited_indices" in row:
            return True
        if not get_deployment(self._get_model_settings(request.kind, request.model)).is_remote:
            return True
        # Such a row does not say whether the server rejected the request, which gave an empty step or a score of 0.
        return reply != REJECTED_STEP if request.kind == "sample" else reply > 0

    def load_replies(self, rows: Sequence[Row]) -> dict[Request, Any]:
        """Return the replies in stored `rows` that need not be requested again."""
        replies = {}
        for row in rows:
            limited_indices = set(row.get("limited_indices", ()))
            for index, (fields, reply) in enumerate(zip(row["requests"], row["replies"], strict=True)):
                request = Request(*fields)._replace(steps=tuple(fields[2]))
                if not self._is_valid(request, reply, row):
                    continue
                if index not in limited_indices:
                    replies[request] = reply
                    self._context_lengths.pop(request, None)
                elif not self._should_retry(request.kind, request.model, row["context_length"]):
                    replies[request] = reply
                    self._context_lengths[request] = row["context_length"]
        return replies

    def build_row(self, requests: Sequence[Request], replies: Sequence[Any]) -> Row:
        """Return the row to store for a batch of one kind and model."""
        kind, limited_indices = requests[0].kind, list[int]()
        row: Row = {"requests": requests, "replies": replies, "checker": get_checker_identity()}
        row |= {"value_model": self._value_model_digest, "limited_indices": limited_indices}
        for index, (request, reply) in enumerate(zip(requests, replies, strict=True)):
            if kind == "judge_answers" and has_timeout(reply):
                self._timed_out.add(request)
            elif isinstance(reply, ContextLimitedScore) or (kind == "sample" and GeneratedStep(*reply).out_of_room):
                length = self._limits.get_length(self._get_model_settings(kind, request.model))
                row["context_length"] = self._context_lengths[request] = length
                limited_indices.append(index)
        return row

    def describe_limits(self, requests: set[Request]) -> Row:
        """Return the keys to add to the result of a search that made `requests`; none if no limit was reached."""
        context_limits = set()
        for request in requests & self._context_lengths.keys():
            context_limits.add((request.kind, request.model, self._context_lengths[request]))
        keys = {"context_limits": sorted(context_limits, key=str), "check_timed_out": bool(requests & self._timed_out)}
        return {name: value for name, value in keys.items() if value}

    def is_outdated(self, result: Row) -> bool:
        """Return whether the search of a stored `result` must be replayed."""
        if result.get("check_timed_out"):
            return True
        return any(self._should_retry(*limit) for limit in result.get("context_limits", ()))
