"""A client for OpenAI-compatible servers, with a concurrency limit, retries of transient errors and a reply cache."""

import os
import random
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from multiprocessing.pool import ThreadPool
from typing import Any

lazy import httpx2
lazy import openai

from prmbook.errors import ContextLengthError, PrmbookError, RequestRejectedError, suggest_alternative
from prmbook.records import Row, compute_digest
from prmbook.utils.file_io import diff_settings
lazy from prmbook.config.model_settings import ModelSettings

API_KEY_VARIABLE = "PRMBOOK_API_KEY"
RETRY_DELAYS = (0.5, 1, 2, 4, 8, 16, 32)  # seconds before each further attempt
MAX_RETRY_AFTER = 120  # seconds: the cap on a server's Retry-After header
TRANSIENT_CODES = (408, 409, 429)  # and any status from 500 up
# The client library would add keys and headers from its own environment variables.
ALLOWED_HEADERS = ("host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent")
# Only with a status in TOO_LONG_STATUSES does such a message prove that the request can never fit.
CONTEXT_EXCEEDED = re.compile(
    r"context (length|size|window)|maximum (model|allowed) length|(prompt|input) is too long"
    r"|max_(completion_)?tokens is too large",
    re.I,
)
TOO_LONG_STATUSES = (400, 413, 422)
# llama.cpp aborts all running requests with this when together they fill its shared KV cache.
KV_CACHE_FULL = re.compile("context size has been exceeded", re.I)
MAX_TOKENS_RENAMED = re.compile("use 'max_completion_tokens' instead", re.I)  # OpenAI's reasoning models
IMAGES_UNSUPPORTED = re.compile("image input is not supported")  # llama.cpp sends this with status 500

type Parser = Callable[[Any], Row]  # of a response, or of the chunks of a stream
type ReplyFilter = Callable[[Row], bool]


class StreamError(Exception):
    """A reply that is incomplete or has invalid values. The request is retried."""


def _get_api_key() -> str:
    return os.environ.get(API_KEY_VARIABLE, "").strip()


def _filter_headers(request: Any) -> None:
    for name in list(request.headers):
        if name not in ALLOWED_HEADERS:
            del request.headers[name]
    if key := _get_api_key():
        request.headers["authorization"] = f"Bearer {key}"


def _get_error_message(error: Exception) -> str:
    """Return the server's error message on one line, with the API key redacted."""
    body = getattr(error, "body", None)
    message = str(body.get("message") or body) if isinstance(body, dict) else str(body or error.__cause__ or error)
    if key := _get_api_key():
        message = message.replace(key, "...")
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", message).strip()[:300].rstrip(".")


def _get_status(error: Exception) -> int | None:
    """Return the HTTP status, or the `code` of an error event in a stream whose status was 200."""
    code = str(getattr(error, "status_code", None) or getattr(error, "code", None))
    return int(code) if code.isdecimal() else None


class ConcurrencyLimiter:
    """A limit on the requests in flight, which can be reduced while they run."""

    def __init__(self, limit: int) -> None:
        self.limit, self._active_count, self._condition = limit, 0, threading.Condition()

    @contextmanager
    def acquire_slot(self) -> Iterator[int]:
        """Block until fewer than `limit` requests are in flight, and yield the limit at that time."""
        with self._condition:
            self._condition.wait_for(lambda: self._active_count < self.limit)
            self._active_count += 1
            limit = self.limit
        try:
            yield limit
        finally:
            with self._condition:
                self._active_count -= 1
                self._condition.notify()

    def reduce_limit(self, limit: int) -> bool:
        """Lower the limit to `limit`, and return whether that changed it."""
        with self._condition:
            is_lower, self.limit = limit < self.limit, min(limit, self.limit)
        return is_lower


class OpenAIClient:
    def __init__(self, settings: ModelSettings) -> None:
        if not re.fullmatch(r"[!-~]*", _get_api_key()):
            raise PrmbookError(f"{API_KEY_VARIABLE} contains white space or a character that is not printable ASCII.")
        self.settings, self.host = settings, settings.host
        # A redirect would take the text to a host that the run has not named.
        http_client = openai.DefaultHttpxClient(follow_redirects=False, event_hooks={"request": [_filter_headers]})
        timeout = openai.Timeout(settings.timeout, connect=10)
        self._sdk_client = openai.OpenAI(
            base_url=settings.server, api_key="unused", max_retries=0, timeout=timeout, http_client=http_client
        )
        self.cached_replies: dict[str, Any] = {}
        self.append_reply: Callable[[Row], None] | None = None  # if set, new replies are cached and passed to it
        self._has_responded, self._lock, self._cancelled = False, threading.Lock(), threading.Event()
        self._limiter = ConcurrencyLimiter(settings.batch_size)
        self._max_tokens_name = "max_tokens"
        # The identity is verified again whenever these two counts differ.
        self._interruption_count = self._verified_interruption_count = 0
        self._identity_lock = threading.Lock()

    def _build_rejection_error(self, error: Any) -> PrmbookError:
        status, message, server = _get_status(error), _get_error_message(error), f"The server {self.host}"
        if status in (401, 403):
            if os.environ.get(API_KEY_VARIABLE):
                return PrmbookError(f"{server} rejected the API key in {API_KEY_VARIABLE}.")
            return PrmbookError(f"{server} requires an API key. Set {API_KEY_VARIABLE}.")
        if status in TOO_LONG_STATUSES and CONTEXT_EXCEEDED.search(message):
            return ContextLengthError(f"A prompt is too long for the server {self.host}: {message}.")
        advice = " Check `model`, and that `server` ends in /v1." if status == 404 else ""
        return RequestRejectedError(f"{server} rejected a request ({status}): {message}.{advice}")

    def _call_with_retries[Result](self, attempt: Callable[[], Result]) -> Result:
        timeout_count = 0
        for delay in (*RETRY_DELAYS, None):
            try:
                result = attempt()
                self._has_responded = True
                return result
            except openai.APITimeoutError, httpx2.TimeoutException:
                cause, timeout_count = f"timed out (timeout={self.settings.timeout:g} s)", timeout_count + 1
            except StreamError as error:
                cause = f"keeps sending invalid replies ({_get_error_message(error)})"
            except (openai.APIError, httpx2.TransportError) as error:
                status, message = _get_status(error), _get_error_message(error)
                is_transient = not status or status >= 500 or status in TRANSIENT_CODES or KV_CACHE_FULL.search(message)
                if not is_transient or IMAGES_UNSUPPORTED.search(message):
                    raise self._build_rejection_error(error) from None
                cause = f"keeps answering {status} ({message})" if status else f"does not answer ({message})"
                if not self._has_responded and isinstance(error.__cause__, httpx2.ConnectError):
                    break
                if delay and isinstance(error, openai.APIStatusError):
                    retry_after = error.response.headers.get("retry-after", "")
                    delay = max(delay, min(int(retry_after), MAX_RETRY_AFTER)) if retry_after.isdecimal() else delay
            except ValueError, LookupError, TypeError, AttributeError:
                raise RequestRejectedError(f"The server {self.host} does not answer in OpenAI's format.") from None
            self._interruption_count += 1
            if delay is None or timeout_count > 1 or self._cancelled.wait(delay * random.uniform(1, 1.25)):
                break
        raise PrmbookError(f"The server {self.host} {cause}. Finished work is kept; run the same command to resume.")

    def _post_once(self, path: str, body: Row, parse_response: Parser) -> Row:
        if not body.get("stream"):
            return parse_response(self._sdk_client.post(path, body=body, cast_to=object))
        body = body | {"stream_options": {"include_usage": True}}
        options: Any = {"stream": True, "stream_cls": openai.Stream[object]}
        with self._sdk_client.post(path, body=body, cast_to=object, **options) as chunks:
            return parse_response(chunks)

    def _post(self, path: str, body: Row, parse_response: Parser) -> Row:
        """Send the request again, without a delay, after an error that the client can correct."""
        while True:
            with self._limiter.acquire_slot() as concurrency:
                name = self._max_tokens_name
                renamed_body = {name if key == "max_tokens" else key: value for key, value in body.items()}
                try:
                    return self._post_once(path, renamed_body, parse_response)
                except openai.APIError as error:
                    if name == "max_tokens" and MAX_TOKENS_RENAMED.search(_get_error_message(error)):
                        self._max_tokens_name = "max_completion_tokens"
                    elif concurrency == 1 or not KV_CACHE_FULL.search(_get_error_message(error)):
                        raise
                    elif self._limiter.reduce_limit(limit := concurrency // 2):
                        message = f"The KV cache of {self.host} is full: retrying with batch_size={limit}."
                        print(message, file=sys.stderr)

    def send_request(self, path: str, payload: Row, parse_response: Parser, is_cacheable: ReplyFilter | None) -> Row:
        """Return the parsed reply to `payload`. Only one that passes `is_cacheable` is stored or reused."""
        payload = {"model": self.settings.model} | payload
        key = compute_digest(path, payload)
        if is_cacheable and key in self.cached_replies and is_cacheable(self.cached_replies[key]):
            return self.cached_replies[key]
        self.model_card  # noqa: B018 - the identity must be known before the first reply
        try:
            reply = self._call_with_retries(lambda: self._post(path, payload, parse_response))
        except ContextLengthError:
            self._verify_identity()
            raise
        self._verify_identity()
        if self.append_reply and is_cacheable and is_cacheable(reply):
            with self._lock:
                self.append_reply({"key": key, "reply": reply})
                self.cached_replies[key] = reply
        return reply

    def map_concurrently[Item, Result](self, func: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield `func(item)` in completion order. After a failure, only the calls in flight are completed."""
        failures: list[PrmbookError] = []
        cancelled = self._cancelled = threading.Event()
        self.model_card  # noqa: B018 - fetched once, and not by every thread
        self._interruption_count += 1  # the server may have restarted since the last batch

        def call_unless_cancelled(item: Item) -> list[Result]:
            try:
                return [] if cancelled.is_set() else [func(item)]
            except PrmbookError as error:
                failures.append(error)
                cancelled.set()
                return []

        try:
            with ThreadPool(self.settings.batch_size) as pool:  # daemons, so that Ctrl-C waits for no reply
                for results in pool.imap_unordered(call_unless_cancelled, items):
                    yield from results
        finally:
            cancelled.set()
            self._cancelled = threading.Event()
        if failures:
            raise failures[0]

    def _fetch_model_card(self) -> Row:
        """Return the fields of the model's entry in /models that describe its weights and its context length."""
        name = self.settings.model  # llama.cpp would answer to any name
        cards = self._call_with_retries(lambda: {card.id: card for card in self._sdk_client.models.list().data})
        if name not in cards:
            suggestion = suggest_alternative(name, list(cards)[:20])
            raise PrmbookError(f"The server {self.host} has no model '{name}'. {suggestion}")
        fields = cards[name].model_extra or {}
        # vLLM and SGLang give `root` and `max_model_len`; llama.cpp gives `meta`.
        return {key: fields.get(key) for key in ("root", "max_model_len")} | (fields.get("meta") or {})

    @cached_property
    def model_card(self) -> Row:
        return self._fetch_model_card()

    def _verify_identity(self) -> None:
        """Raise if the model card changed during an interruption. Called before a reply is used or stored."""
        with self._identity_lock:
            interruption_count = self._interruption_count
            if interruption_count == self._verified_interruption_count:
                return
            if changes := diff_settings(self.model_card, self._fetch_model_card()):
                raise PrmbookError(
                    f"The server {self.host} changed during the run ({'; '.join(changes)}). No reply since then is "
                    "stored. Serve the original weights, and run the same command."
                )
            self._verified_interruption_count = interruption_count

    @property
    def model_description(self) -> str:
        """The model's name, with the weights that the server reports under it."""
        name, root, parameters = self.settings.model, self.model_card["root"], self.model_card.get("n_params")
        if root not in (None, name):
            return f"{name} ({root})"
        return f"{name} ({parameters:,} parameters)" if isinstance(parameters, int) else name

    @property
    def context_length(self) -> int | None:
        """The maximum tokens in one request, or None if the server does not report it."""
        length = self.model_card["max_model_len"] or self.model_card.get("n_ctx")
        return length if isinstance(length, int) else None
