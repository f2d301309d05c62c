"""Encode texts that share long passages, such as the prompts of one solution, without tokenizing a passage twice.

A text is split only between a lowercase ASCII letter and a space. A byte-level pre-tokenizer always ends a word there
and never looks back, so the ids of the segments, joined, equal those of the whole text.
"""

import json
import re
from array import array
from collections.abc import Callable, Iterator

import tokenizers

# The first word of a sentence or line. Boundaries depend on nearby text alone, so a passage splits alike in any prompt.
SEGMENT_END = re.compile(r"[.:\n]\s{0,4}[A-Za-z]{0,20}[a-z](?= )")
BLOCK_CHARACTERS = 1024  # segments are also cached in blocks of this size, so a long known prefix needs few lookups
MAX_CACHED_CHARACTERS = 2**22

# A lookbehind, an anchor or a word boundary in a pre-tokenizer's regex: each depends on the text before a segment.
LEFT_CONTEXT_SYNTAX = re.compile(r"\(\?<[=!]|\\[AbBG]|(?<![\[\\])\^(?![^\[]*\])")
PROBE_TEXT = "of the sum is a  b x \n y \n\nit 's in 12 so (z) as 'll or \t é to \u0301 and 中 end "


def supports_segment_cache(backend: tokenizers.Tokenizer) -> bool:
    """Return whether `backend` is known to encode the two sides of a letter-space boundary independently."""
    if backend.pre_tokenizer is None or not isinstance(backend.normalizer, tokenizers.normalizers.NFC | None):
        return False
    spec = json.loads(backend.pre_tokenizer.__getstate__())
    for stage in spec.get("pretokenizers", [spec]):
        is_anchored = LEFT_CONTEXT_SYNTAX.search(stage.get("pattern", {}).get("Regex", ""))
        if stage["type"] not in ("ByteLevel", "Digits", "Split") or stage.get("add_prefix_space") or is_anchored:
            return False
    for token in backend.get_added_tokens_decoder().values():
        if token.single_word or re.search("[a-z] ", token.content + " " * token.rstrip):
            return False
    word_ends = {end for _, (_, end) in backend.pre_tokenizer.pre_tokenize_str(PROBE_TEXT)}
    return all(boundary.end() in word_ends for boundary in re.finditer("[a-z](?= )", PROBE_TEXT))


def _split_text(text: str, min_length: int) -> Iterator[str]:
    start = 0
    while boundary := SEGMENT_END.search(text, start + min_length):
        yield text[start : boundary.end()]
        start = boundary.end()
    yield text[start:]


class SegmentCache:
    """A cache around `encode_whole`, cleared when full. The tokenizer must pass `supports_segment_cache`."""

    def __init__(self, encode_whole: Callable[[str], list[int]]) -> None:
        self._encode_whole = encode_whole
        self._ids_by_text: dict[str, array[int]] = {}
        self._character_count = 0

    def encode(self, text: str, min_length: int = BLOCK_CHARACTERS) -> array[int]:
        """Return the ids of `text`, from pieces of at least `min_length` characters. A new block is split again."""
        ids = array("q")
        for piece in _split_text(text, min_length):
            piece_ids = self._ids_by_text.get(piece)
            if piece_ids is None:
                piece_ids = self.encode(piece, 0) if min_length else array("q", self._encode_whole(piece))
                self._store(piece, piece_ids)
            ids += piece_ids
        return ids

    def _store(self, text: str, ids: array[int]) -> None:
        if self._character_count + len(text) > MAX_CACHED_CHARACTERS:
            self._ids_by_text, self._character_count = {}, 0
        self._ids_by_text[text] = ids
        self._character_count += len(text)
