"""OpenAI's wire format: build message content, and parse responses into replies, whose keys are stored on disk."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

from prmbook.backends.openai_client import StreamError
from prmbook.records import Row

STOP_REASONS = ("stop", "tool_calls", "eos", "eos_token")  # the last two are Together's and older TGI's


def build_content_parts(text: str, image_urls: Iterable[str]) -> list[Row]:
    return [*({"type": "image_url", "image_url": {"url": url}} for url in image_urls), {"type": "text", "text": text}]


def _get_token_entries(choice: Row) -> list[Row]:
    return (choice.get("logprobs") or {}).get("content") or []


def _is_valid_logprob(value: object) -> bool:
    """Return False for NaN, which llama.cpp sends as null. Rounding can make a valid value slightly positive."""
    return isinstance(value, int | float) and value < 1e-3


def are_valid_logprobs(top_logprobs: Row) -> bool:
    return bool(top_logprobs) and all(map(_is_valid_logprob, top_logprobs.values()))


def _parse_logprob(value: Any) -> float:
    """Return `value`, with minus infinity as -9999, which JSON can hold. Raise StreamError if it is invalid."""
    if not _is_valid_logprob(value):
        raise StreamError(f"a log-probability is {value!r}")
    return max(value, -9999.0)


def _parse_content(message: Row) -> str:
    """Return the text of `message`, whose `content` is a string, null or a list of typed parts."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content if part["type"] == "text")


def _parse_finish_reason(reason: str | None) -> Row:
    if reason == "content_filter":
        return {"finished": False, "filtered": True}
    if reason not in (*STOP_REASONS, "length"):
        raise StreamError(f"finish_reason is {reason!r}")
    return {"finished": reason in STOP_REASONS}


def parse_chat_response(response: Row) -> Row:
    choice, usage = response["choices"][0], response["usage"]
    entries = _get_token_entries(choice)
    top_logprobs = entries[0]["top_logprobs"] if entries else []
    return _parse_finish_reason(choice["finish_reason"]) | {
        "text": _parse_content(choice["message"]),
        "tokens": int(usage["completion_tokens"]),
        "prompt_tokens": int(usage["prompt_tokens"]),
        "likeliest": {entry["token"]: _parse_logprob(entry["logprob"]) for entry in top_logprobs},
    }


def parse_step_stream(chunks: Iterable[Row], needs_logprobs: bool = False) -> Row:
    """Return the reply in `chunks` up to its first blank line, and read no further.

    With the `stop` parameter instead, `finish_reason` would not tell the end of a step from the end of the reply.
    """
    text, token_text, delta_count, logprobs, reason, usage = "", "", 0, [], None, Row()
    for chunk in chunks:
        usage = chunk.get("usage") or usage
        for choice in chunk["choices"]:
            delta, reason = _parse_content(choice["delta"]), choice.get("finish_reason") or reason
            text, delta_count = text + delta, delta_count + bool(delta)
            for entry in _get_token_entries(choice):
                if "\n\n" not in token_text.lstrip():  # a chunk may hold tokens of the next step
                    token_text += entry["token"]
                    logprobs.append(_parse_logprob(entry["logprob"]))
        if "\n\n" in text.lstrip():
            break
    step, separator, _ = text.lstrip().partition("\n\n")
    if needs_logprobs and text and not logprobs:
        raise StreamError("a step has no log-probabilities")
    reply = {"text": step, "finished": False, "tokens": len(logprobs) or delta_count}
    reply["log_probability"] = fmean(logprobs or [0]) if needs_logprobs else None
    if not separator:
        reply |= _parse_finish_reason(reason)
        if reason == "length":
            reply |= {"truncated": True, "tokens": int(usage.get("completion_tokens") or len(logprobs) or delta_count)}
    return reply


def parse_next_logprobs(response: Row) -> Row:
    """Return a completion's top log-probabilities: by token id from vLLM and llama.cpp, by text from other servers."""
    choice = response["choices"][0]
    if entries := _get_token_entries(choice):
        return {f"token_id:{entry['id']}": _parse_logprob(entry["logprob"]) for entry in entries[0]["top_logprobs"]}
    top_logprobs = ((choice.get("logprobs") or {}).get("top_logprobs") or [{}])[0] or {}
    return {token: _parse_logprob(logprob) for token, logprob in top_logprobs.items()}
