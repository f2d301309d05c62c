"""Detect that one problem contains another, as when a data set wraps each problem in an instruction."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prmbook.utils import images

# A token is a Latin word, a number or any other character, so white space and letter case do not matter.
_TOKEN = re.compile(r"[a-z]+|\d+(?:\.\d+)*|\S")
_OPERAND = re.compile(r"[a-z]|\d[\d.]*")
_OPERATORS = frozenset("+-*/^=<>×÷")
MIN_TOKENS = 5  # a shorter text never matches
MIN_DISTINCTIVE_TOKENS = 12  # a shorter text can be part of an unrelated problem, so its context is checked


class _NormalizedProblem(NamedTuple):
    text: str  # its tokens, with a space before and after each
    token_count: int
    image_names: list[str]


def _normalize_problem(problem: str) -> _NormalizedProblem:
    tokens = _TOKEN.findall(images.strip_image_markers(problem).casefold())
    return _NormalizedProblem(f" {' '.join(tokens)} ", len(tokens), images.find_image_names(problem))


def _hash_ngrams(problem: _NormalizedProblem) -> NDArray[np.int64]:
    """Return a hash for each sequence of `MIN_TOKENS` tokens."""
    tokens = problem.text.split()
    ngrams = zip(*(tokens[offset:] for offset in range(MIN_TOKENS)), strict=False)
    return np.fromiter(map(hash, ngrams), np.int64)


def _continues_expression(edge_token: str, adjacent_token: str) -> bool:
    return adjacent_token in _OPERATORS and _OPERAND.fullmatch(edge_token) is not None


def _contains_problem(outer: _NormalizedProblem, inner: _NormalizedProblem) -> bool:
    if outer.image_names and inner.image_names and outer.image_names != inner.image_names:
        return False
    before, match, after = outer.text.partition(inner.text)
    if not match or inner.token_count < MIN_TOKENS:
        return False
    if inner.token_count >= MIN_DISTINCTIVE_TOKENS or (outer.image_names and inner.image_names):
        return True
    if re.search(r"\d", before + after) and not re.search(r"\d", match):
        return False  # "What is the value of $x$?" after the numbers of another problem
    tokens = match.split()
    # "What is 7 + 5" is not the problem "What is 7 + 5 * 3".
    extends_left = _continues_expression(tokens[0], before.rpartition(" ")[2])
    extends_right = _continues_expression(tokens[-1], after.partition(" ")[0])
    return not extends_left and not extends_right


class ContainmentIndex:
    """An n-gram index of `problems`. A query is compared only with problems that share a rarest n-gram with it."""

    def __init__(self, problems: Iterable[str]) -> None:
        self._problems = [_normalize_problem(problem) for problem in problems]
        hashes_by_problem = [_hash_ngrams(problem) for problem in self._problems]
        hashes = np.concatenate([np.empty(0, np.int64), *hashes_by_problem])
        ngram_counts = np.array(list(map(len, hashes_by_problem)), np.intp)
        order = np.argsort(hashes)
        self._sorted_hashes = hashes[order]
        self._problem_indices = np.repeat(np.arange(len(ngram_counts)), ngram_counts)[order]

        _, inverse, frequencies = np.unique(hashes, return_inverse=True, return_counts=True)
        frequencies_by_problem = np.split(frequencies[inverse], ngram_counts.cumsum())
        self._indices_by_rarest_hash: dict[int, list[int]] = defaultdict(list)
        for index in np.flatnonzero(ngram_counts).tolist():
            rarest_hash = hashes_by_problem[index][frequencies_by_problem[index].argmin()]
            self._indices_by_rarest_hash[int(rarest_hash)].append(index)

    def find_matches(self, problem: str) -> list[int]:
        """Return the indices of the problems that contain `problem`, or that it contains."""
        query = _normalize_problem(problem)
        hashes = _hash_ngrams(query)
        if not len(hashes):
            return []
        starts, ends = self._sorted_hashes.searchsorted(hashes), self._sorted_hashes.searchsorted(hashes, "right")
        rarest = (ends - starts).argmin()
        matches = set()
        for index in set(self._problem_indices[starts[rarest] : ends[rarest]].tolist()):
            if _contains_problem(self._problems[index], query):
                matches.add(index)
        for ngram_hash in set(hashes.tolist()):
            for index in self._indices_by_rarest_hash.get(ngram_hash, ()):
                if _contains_problem(query, self._problems[index]):
                    matches.add(index)
        return sorted(matches)
