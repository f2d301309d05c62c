"""A wrapper of a checkpoint's tokenizer that keeps untrusted text from being encoded as special tokens."""

import json
import re
import zlib
from array import array
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import tokenizers
from jinja2 import TemplateError

from prmbook.errors import PrmbookError
from prmbook.utils.images import strip_image_markers
from prmbook.utils.segment_cache import SegmentCache, supports_segment_cache

# Inserted into a special token, this prevents a match. A normalizer removes it before the text is tokenized.
# It is made of Unicode non-characters, which are reserved for such internal use.
ESCAPE_MARKER = "\ufdd0\ufde7\ufdd3\ufdec"

SEARCHED_TEXTS = 4096  # the number of texts whose search for special tokens is cached

# Chat templates that print today's date get this one, so that prompts and fingerprints are the same every day.
# It is the date that the Llama 3.1 and 3.2 templates use when they have no clock.
TEMPLATE_DATE = datetime(2024, 7, 26)
CLOCK_CALL = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")

# The start of a chat model's special token, or of a critic's paragraph tag.
SPECIAL_TOKEN_START = re.compile(
    r"<(?=[|｜][\w▁]+[|｜]>|/?(?:s|think|tool_call|(?:start|end)_of_turn|[be]os|paragraph_\d+)>)|\[(?=/?INST])"
)


class EscapedText(str):
    """A prompt whose untrusted parts are already escaped. It is not escaped again, so its template keeps its tokens."""


def escape_control_markup(text: str) -> str:
    """Insert a zero-width space into anything that looks like a special token. For models with no local tokenizer."""
    return text if isinstance(text, EscapedText) else SPECIAL_TOKEN_START.sub("\\g<0>\N{ZERO WIDTH SPACE}", text)


class Tokenizer:
    before_reply = ""  # the text that the model generates between the generation prompt and its first word

    def __init__(self, pretrained: Any, new_tokens: Mapping[str, str] | None = None) -> None:
        """Add any of `new_tokens` that the vocabulary lacks, for training. Each maps to a word of similar meaning."""
        self.pretrained = pretrained
        self.added_token_ids: dict[int, int] = {}  # the id of each added token, and that of its word
        for token, word in (new_tokens or {}).items():
            if token not in pretrained.get_vocab():
                pretrained.add_tokens([token])
                word_id = pretrained.encode(word, add_special_tokens=False)[-1]
                self.added_token_ids[pretrained.convert_tokens_to_ids(token)] = word_id
        self.backend = pretrained.backend_tokenizer
        # A saved tokenizer can carry its training run's truncation and padding.
        self.backend.no_truncation()
        self.backend.no_padding()
        self.bos: list[int] = [] if pretrained.bos_token_id is None else [pretrained.bos_token_id]
        special_tokens = [
            token.content
            for token in pretrained.added_tokens_decoder.values()
            if len(token.content) > 1 and (token.special or token.content[0] in "<[")
        ]
        escape_points = (f"(?<={re.escape(token[0])})(?={re.escape(token[1:])})" for token in special_tokens)
        self._escape_point = re.compile("|".join(escape_points) or "(?!)")
        special_token = re.compile("|".join(map(re.escape, special_tokens)) or "(?!)")
        self._find_special_token = lru_cache(SEARCHED_TEXTS)(special_token.search)  # each prompt repeats earlier steps
        self._segment_cache = SegmentCache(self._encode_whole) if supports_segment_cache(self.backend) else None

    def save(self, directory: Path) -> None:
        self.pretrained.save_pretrained(directory)
        self.backend.save(str(directory / "tokenizer.json"), pretty=False)  # halves the file size

    def escape_special_tokens(self, text: str) -> str:
        """Return `text` marked so that `encode` treats its special tokens as ordinary characters."""
        if isinstance(text, EscapedText) or not self._find_special_token(text):
            return text
        return self._escape_point.sub(ESCAPE_MARKER, text)

    def apply_chat_template(self, messages: Sequence[dict[str, str]], add_generation_prompt: bool = False) -> str:
        """Apply the chat template. If it has no system role, the system message opens the first user message."""
        if messages[0]["role"] == "system" and not self._supports_system_role:
            system, user, *rest = messages
            messages = [user | {"content": f"{system['content']}\n\n{user['content']}"}, *rest]
        try:
            return self._render_template(messages, add_generation_prompt)
        except TemplateError as error:
            raise PrmbookError(f"The chat template of {self.pretrained.name_or_path} failed: {error}") from None

    def _render_template(self, messages: Sequence[dict[str, str]], add_generation_prompt: bool) -> str:
        return self.pretrained.apply_chat_template(
            list(messages), chat_template=self._template, tokenize=False, add_generation_prompt=add_generation_prompt
        )

    @cached_property
    def _template(self) -> str:
        """The chat template, with each `strftime_now` call replaced by TEMPLATE_DATE."""
        if not self.pretrained.chat_template:
            raise PrmbookError(f"{self.pretrained.name_or_path} has no chat template. Use a chat model.")
        return CLOCK_CALL.sub(lambda call: repr(TEMPLATE_DATE.strftime(call[2])), self.pretrained.get_chat_template())

    @cached_property
    def _supports_system_role(self) -> bool:
        """Whether the template renders a system message. Gemma 2's raises an error, and some omit the message."""
        messages = [{"role": "system", "content": "system probe"}, {"role": "user", "content": "user probe"}]
        try:
            return "system probe" in self._render_template(messages, add_generation_prompt=True)
        except TemplateError:
            return False

    def encode_prompt(self, problem: str, system: str = "", reply_prefix: str = "") -> list[int]:
        """Encode a policy's prompt and the start of its reply. `system` is configuration, so it is not escaped."""
        turns = {"system": system, "user": self.escape_special_tokens(problem)}
        messages = [{"role": role, "content": text} for role, text in turns.items() if text]
        prompt = self.apply_chat_template(messages, add_generation_prompt=True)
        return self.encode(prompt + self.escape_special_tokens(reply_prefix))

    def encode(self, text: str) -> list[int]:
        return self.encode_array(text).tolist()

    def encode_array(self, text: str) -> array[int]:
        """Return the ids of `text`. If the tokenizer allows, those of passages that it has seen are reused."""
        return self._segment_cache.encode(text) if self._segment_cache else array("q", self._encode_whole(text))

    def _encode_whole(self, text: str) -> list[int]:
        backend = self._escaping_backend if ESCAPE_MARKER in text else self.backend
        return backend.encode(text, add_special_tokens=False).ids

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        """Return the token count of each of `texts`, using all cores."""
        return [len(encoding) for encoding in self._escaping_backend.encode_batch_fast(texts, add_special_tokens=False)]

    def single_ids(self, *tokens: str) -> list[int]:
        """Return the id of each of `tokens`. Raise if the tokenizer splits one, or gives two the same id."""
        encoded = [self.encode(token) for token in tokens]
        ids = [pieces[0] for pieces in encoded if len(pieces) == 1]
        if len(set(ids) - {self.pretrained.unk_token_id}) != len(tokens):
            details = ", ".join(f"{token} -> {pieces}" for token, pieces in zip(tokens, encoded, strict=True))
            model = self.pretrained.name_or_path
            raise PrmbookError(f"{model} does not fit the contract: expected distinct single ids, but got {details}.")
        return ids

    @cached_property
    def _escaping_backend(self) -> tokenizers.Tokenizer:
        spec = json.loads(self.backend.to_str())
        for token in spec["added_tokens"]:
            token["normalized"] = False  # match them while the escape markers are still in the text
        remove_markers = {"type": "Replace", "pattern": {"String": ESCAPE_MARKER}, "content": ""}
        normalizers = [spec["normalizer"]] if spec["normalizer"] else []
        spec["normalizer"] = {"type": "Sequence", "normalizers": [remove_markers, *normalizers]}
        return tokenizers.Tokenizer.from_str(json.dumps(spec))


class WordTokenizer(Tokenizer):
    """An approximate tokenizer of words, digits and symbols, for models with no local tokenizer."""

    TOKEN_PATTERN = re.compile(r" ?[^\W\d]+| ?\S|\s+")

    def __init__(self) -> None:
        self.bos, self._segment_cache = [], None

    def escape_special_tokens(self, text: str) -> str:
        return escape_control_markup(text)

    def encode_prompt(self, problem: str, system: str = "", reply_prefix: str = "") -> list[int]:
        return self.encode("\n\n".join([system, strip_image_markers(problem), reply_prefix]))

    def _encode_whole(self, text: str) -> list[int]:
        return [zlib.crc32(piece.encode()) for piece in self.TOKEN_PATTERN.findall(text)]

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return [len(self.TOKEN_PATTERN.findall(text)) for text in texts]
