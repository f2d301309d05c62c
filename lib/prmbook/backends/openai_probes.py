"""Find out what a chat server supports, with short requests that are never cached."""

import math
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from PIL import Image

from prmbook.backends.openai_client import OpenAIClient
from prmbook.backends.openai_messages import build_content_parts, parse_chat_response, parse_step_stream
from prmbook.errors import PrmbookError, RequestRejectedError
from prmbook.records import Row
from prmbook.utils.images import to_data_url, to_png
from prmbook.utils.tokenizer import WordTokenizer

CHAT_PATH = "/chat/completions"
MAX_LOGPROBS = 20  # vLLM's default limit
# If omitted, these would come from the server's or the checkpoint's defaults, such as llama.cpp's top_k of 40.
NEUTRAL_OPTIONS = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
CONTINUE_OPTIONS = {"continue_final_message": True, "add_generation_prompt": False}
PROBE = [{"role": "user", "content": "Count to nine."}]
PROBE_PREFIX = "Seventeen"
PREFIX_PROBE = [*PROBE, {"role": "assistant", "content": PROBE_PREFIX}]
TOP_K_PROBE = [{"role": "user", "content": "Invent a strange sentence."}]
TOP_K_PROBE_COUNT = 4
OUTPUT_LIMIT_REACHED = "output limit was reached"  # OpenAI's error if reasoning uses all of max_completion_tokens


class ServerProbe:
    def __init__(self, client: OpenAIClient) -> None:
        self.client, self._lock = client, threading.Lock()
        self._verified_length: float = 0  # the server truncates no request of up to this many tokens

    def _send(self, messages: Sequence[Row], **options: Any) -> Row:
        parse_response = parse_step_stream if options.get("stream") else parse_chat_response
        payload = {"messages": messages, "max_tokens": 1} | options
        return self.client.send_request(CHAT_PATH, payload, parse_response, is_cacheable=None)

    def _try_send(self, messages: Sequence[Row], **options: Any) -> Row | None:
        try:
            return self._send(messages, **options)
        except RequestRejectedError:
            return None

    @cached_property
    def extra_options(self) -> Row:
        """NEUTRAL_OPTIONS, or {} for a strict server that accepts only OpenAI's options."""
        self.client.model_card  # noqa: B018 - a wrong model name is the clearer error
        if self._try_send(PROBE, **NEUTRAL_OPTIONS):
            return NEUTRAL_OPTIONS
        try:
            self._send(PROBE)
        except RequestRejectedError as error:
            if OUTPUT_LIMIT_REACHED not in str(error):
                raise
        return {}

    @cached_property
    def ignores_top_k(self) -> bool:
        """Whether top_k=1 fails to make sampling greedy. Ollama accepts the parameter and applies its own default."""
        options: Row = NEUTRAL_OPTIONS | {"top_k": 1, "temperature": 2.0, "top_p": 1.0, "max_tokens": 6}
        texts = set()
        for _ in range(TOP_K_PROBE_COUNT):  # tied logits can make two greedy replies differ
            reply = self._try_send(TOP_K_PROBE, **options)
            if not reply or reply["text"] in texts:
                return False
            texts.add(reply["text"])
        return True

    def check_no_truncation(self, text: str, max_new_tokens: int) -> None:
        """Raise if the server would truncate a request of this size instead of rejecting it, as Ollama does.

        The probe is a longer prompt with at least one token a word, so a lower `usage.prompt_tokens` proves truncation.
        """
        prompt_estimate = max(WordTokenizer().count_tokens([text])[0], len(text.encode()) // 3)
        required_length = 2 * prompt_estimate + max_new_tokens + 128  # with a margin for the chat template
        with self._lock:
            context_length = self.client.context_length
            if required_length <= max(self._verified_length, context_length or 0):
                return
            word_count = context_length + 1 if context_length else required_length * 5 // 4
            reply = self._try_send([{"role": "user", "content": f"{word_count}{' seven' * word_count}"}])
            if reply and reply["prompt_tokens"] < word_count:
                baseline = self._try_send(PROBE)
                if not baseline or baseline["prompt_tokens"] < reply["prompt_tokens"]:  # else `usage` is a constant
                    raise PrmbookError(
                        f"The server {self.client.host} truncates long prompts without an error: it read "
                        f"{reply['prompt_tokens']:,} tokens of {word_count:,} words. Give it a context length over "
                        f"{required_length * 5 // 4 + 128:,} tokens, or lower max_new_tokens={max_new_tokens}."
                    )
            self._verified_length = word_count if reply else math.inf

    @cached_property
    def supports_logprobs(self) -> bool:
        reply = self._try_send(PROBE, logprobs=True, top_logprobs=MAX_LOGPROBS)
        return bool(reply and reply["likeliest"])

    @cached_property
    def _continuation(self) -> Row | None:
        """The reply to PREFIX_PROBE if the server continues it, as shown by a prompt with no end-of-turn tokens."""
        baseline, closed = self._try_send(PROBE), self._try_send(PREFIX_PROBE)
        continued = self._try_send(PREFIX_PROBE, **CONTINUE_OPTIONS)
        if not baseline or not continued:
            return None
        is_shorter = closed and continued["prompt_tokens"] < closed["prompt_tokens"]
        return continued if is_shorter or 0 < continued["prompt_tokens"] - baseline["prompt_tokens"] <= 3 else None

    @property
    def echoes_prefix(self) -> bool:
        """Whether a continuation starts with the assistant's prefix, as llama.cpp's does unless it is streamed."""
        return bool(self._continuation and self._continuation["text"].startswith(PROBE_PREFIX))

    @cached_property
    def supports_continuation(self) -> bool:
        reply = self._continuation and self._try_send(PREFIX_PROBE, stream=True, **CONTINUE_OPTIONS)
        return bool(reply and PROBE_PREFIX not in reply["text"])

    @cached_property
    def supports_images(self) -> bool:
        """Whether an image adds prompt tokens. Some servers drop images without an error."""
        content = build_content_parts(PROBE[0]["content"], [to_data_url(to_png(Image.new("RGB", (64, 64), "red")))])
        baseline, reply = self._try_send(PROBE), self._try_send([{"role": "user", "content": content}])
        return bool(baseline and reply and reply["prompt_tokens"] > baseline["prompt_tokens"] + 2)
