"""Check a problem's candidates against the gold answer, and group the candidates with equivalent answers."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Self

from prmbook.data.answers.comparison import is_equal, is_same_vote
from prmbook.data.answers.extraction import extract_answer
from prmbook.data.answers.notation import ParsedAnswer, parse_answer
from prmbook.data.answers.worker import VerifierProcess
from prmbook.records import Row, compute_digest
from prmbook.utils.hashes import hash_source_code

TIMEOUT_SECONDS = 5  # of CPU time
MAX_PAIR_TIMEOUTS = 2  # per answer; after that it is grouped without math-verify


@cache
def get_checker_identity() -> str:
    """Return a digest of this package and math-verify's version. A stored check with another digest is stale."""
    sources = hash_source_code(sorted(Path(__file__).parent.glob("*.py")))
    return compute_digest(sources, version("math-verify"), version("latex2sympy2_extended"))


def _parse_gold(gold: str | float | None) -> ParsedAnswer | None:
    if gold is None or (isinstance(gold, float) and math.isnan(gold)) or not str(gold).strip():
        return None
    text = str(gold).strip()
    if "\\boxed" in text or "####" in text:
        text = extract_answer(text) or text
    return parse_answer(text)


def _is_positive_integer(answer: ParsedAnswer) -> bool:
    return answer.spelling == answer.value and answer.value.isdigit() and not answer.value.startswith("0")


class Checker:
    """An answer checker. `timeout` is the CPU time limit of one comparison, in seconds."""

    def __init__(self, timeout: float = TIMEOUT_SECONDS) -> None:
        self._worker = VerifierProcess(timeout)
        self._timed_out: dict[str, bool] = {}
        self._pair_timeouts: Counter[str] = Counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()

    def _check_evaluation_time(self, value: str) -> None:
        """Raise TimeoutError if `value` alone is too slow, so that it costs one timeout and not one per pair."""
        if value not in self._timed_out:
            try:
                self._worker.is_equivalent("1", value)
                self._timed_out[value] = False
            except TimeoutError:
                self._timed_out[value] = True
        if self._timed_out[value]:
            raise TimeoutError(f"Evaluating {value} exceeded timeout={self._worker.cpu_seconds} s of CPU time.")

    def _verify(self, gold: str, answer: str) -> bool:
        self._check_evaluation_time(gold)
        self._check_evaluation_time(answer)
        return self._worker.is_equivalent(gold, answer)

    def _verify_for_group(self, first: str, second: str) -> bool:
        """Return False for a pair that times out, so that both answers keep their verdicts."""
        if max(self._pair_timeouts[first], self._pair_timeouts[second]) >= MAX_PAIR_TIMEOUTS:
            return False
        try:
            return self._verify(first, second)
        except TimeoutError:
            if not (self._timed_out.get(first) or self._timed_out.get(second)):
                self._pair_timeouts.update([first, second])
            return False

    def _is_correct(self, gold: ParsedAnswer | None, answer: ParsedAnswer) -> bool | None:
        if gold is not None:
            return is_equal(gold, answer, self._verify)
        if answer.number is None and not (answer.words or answer.choice):
            self._check_evaluation_time(answer.value)
        return None

    def _belongs_to_group(self, answer: ParsedAnswer, group: list[ParsedAnswer]) -> bool:
        first, *others = group
        if not is_same_vote(first, answer, self._verify_for_group):
            return False
        # The others equal `first`, so math-verify is skipped. The rules still apply: 5 joins 5 cm or 5 m, not both.
        return all(is_same_vote(other, answer, lambda *_: True) for other in others)

    def _assign_groups(self, answers: list[str]) -> dict[str, int]:
        groups: list[list[ParsedAnswer]] = []
        non_integer_indices: list[int] = []
        group_indices = {}
        self._pair_timeouts.clear()
        for answer in answers:
            parsed = parse_answer(answer)
            is_integer = _is_positive_integer(parsed)
            indices = non_integer_indices if is_integer else range(len(groups))  # distinct integers always differ
            index = next((index for index in indices if self._belongs_to_group(parsed, groups[index])), len(groups))
            if index == len(groups):
                groups.append([])
                if not is_integer:
                    non_integer_indices.append(index)
            groups[index].append(parsed)
            group_indices[answer] = index
        return group_indices

    def judge(self, gold: str | float | None, texts: Sequence[str]) -> list[Row]:
        """Return a row per text: `answer`, `status`, `group` of equivalent answers (-1 for none) and `correct`."""
        parsed_gold = _parse_gold(gold)
        answers = [extract_answer(text) for text in texts]
        unparsed: Row = {"status": "unparsed", "group": -1, "correct": None if parsed_gold is None else False}
        rows: dict[str | None, Row] = {None: unparsed}
        verdicts = {}
        for answer in sorted(filter(None, set(answers))):  # sorted: equivalence is not quite transitive
            try:
                verdicts[answer] = self._is_correct(parsed_gold, parse_answer(answer))
            except TimeoutError:
                rows[answer] = unparsed | {"status": "timed out"}
        for answer, group in self._assign_groups(list(verdicts)).items():
            rows[answer] = {"status": "parsed", "group": group, "correct": verdicts[answer]}
        return [{"answer": answer} | rows[answer] for answer in answers]
