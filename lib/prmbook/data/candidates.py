"""Read a row's candidates, with their recorded scores and flags."""

import math
import re
from collections.abc import Sequence
from typing import Any

from prmbook.config.columns import FINISH_REASON, FLAGS, REWARD, STEP_SCORES, normalize_column
from prmbook.data import cells
from prmbook.data.row_reader import Record, clean_text, parse_number
from prmbook.data.scores import read_probabilities
from prmbook.data.steps import BLANK_LINES, STEP_LINE, split_text
from prmbook.records import Candidate

ColumnValue = tuple[str, Any]  # a column name, and one candidate's value in that column
# Finish reasons of the common APIs and servers, in lower case and without separators.
COMPLETE_REASONS = {"stop", "eos", "eostoken", "endturn", "stopsequence", "complete", "toolcalls", "tooluse"}
TRUNCATED_REASONS = {
    *("length", "maxtokens", "maxoutputtokens", "modellength", "limit"),
    *("abort", "error", "contentfilter", "safety", "recitation"),
}


def split_candidate_steps(text: str | Sequence[str], separator: str | None = None) -> tuple[str, ...]:
    """Return the non-blank steps of `text`. An empty candidate gets one empty step, so that it still counts."""
    pieces = split_text(text, separator) if isinstance(text, str) else text
    return tuple(clean_text(piece) for piece in pieces if piece.strip()) or ("",)


def read_candidate_texts(record: Record, column: str) -> tuple[list[Any], bool]:
    """Return the candidates in `column`, each a text or a list of steps, and whether the row is a single sample."""
    value = record.values[column]
    if isinstance(value, str) and cells.is_list_of_texts(value):
        value = record.parse_value(value, column)
    if isinstance(value, str):
        return [value], True
    if not isinstance(value, list) or not value:
        record.fail(f"'{column}' must be a candidate or a list of them, each a text or a list of steps.")
    if column == "steps" and isinstance(value[0], str):
        return [value], True
    return value, False


def _read_column_values(record: Record, names: Sequence[str], count: int, is_sample: bool) -> list[ColumnValue]:
    """Return a value per candidate from the first usable column of `names`, skipping remapped columns."""
    mapped = [name for name in names if record.options.columns.get(name)]
    remapped = set(map(normalize_column, record.options.mapped_sources))
    for name in mapped or [name for name in names if name not in remapped]:
        value = record.get(name)
        if value is None:
            continue
        if isinstance(value, str) and parse_number(value) is None and (cells.is_list(value) or "," in value):
            value = record.parse_value(value, name)
        if is_sample:
            return [(name, value)]
        if isinstance(value, list):
            if len(value) != count:
                record.fail(f"'{name}' has {len(value)} values for {count} candidates.")
            return [(name, item) for item in value]
        if count == 1 and (mapped or name in FINISH_REASON):
            return [(name, value)]
        record.count_note(f"The column '{name}' is not used: it has one value a problem, not one a candidate")
    return [("", None)] * count


def _check_score_count(record: Record, index: int, text: Any, steps: Sequence[str], count: int) -> None:
    """Raise unless `count` fits the steps, or another tool's split: at every blank line or every line."""
    if count == len(steps) or (isinstance(text, list) and count == len(text)):
        return
    if isinstance(text, str):
        text = clean_text(text)
        if count in (len(text.split("\n\n")), len(text.removesuffix("\n\n").split("\n\n"))):
            return
        if count == len(BLANK_LINES.split(text.strip())):
            return
        lines = text.split("\n")
        if count in (len(lines), sum(bool(line.strip()) for line in lines)):
            record.count_note("Some candidates have a recorded score for each line, not for each step")
            return
    record.fail(
        f"candidate {index} has {count} {'score' if count == 1 else 'scores'} for {len(steps)} steps. If steps have "
        f"another separator, set {record.options.format_setting('step_separator', 'SEPARATOR')}. If a score is for a "
        f"whole candidate, set {record.format_mapping('pred_score', 'scores')}."
    )


def _parse_step_scores(record: Record, index: int, column: str, value: Any) -> tuple[float, ...]:
    if parse_number(value) is not None:
        mapping = record.format_mapping("pred_score", column)
        record.fail(f"'{column}' has one number per candidate, not a list of step scores. To use it, set {mapping}.")
    return read_probabilities(record, record.parse_value(value, column), f"candidate {index}'s")


def _parse_reward(record: Record, index: int, column: str, value: Any) -> float | None:
    if value is None:
        return None
    reward = parse_number(value[0] if isinstance(value, list) and len(value) == 1 else value)
    if reward is None or reward == math.inf:
        record.fail(f"candidate {index}'s '{column}' must be one number, not {value!r:.40}.")
    return reward


def _parse_correctness(record: Record, column: str, value: Any) -> bool | None:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if value is None or value != value:
        return None
    hint = f" If it is a reward, set {record.format_mapping('pred_score', column)}; `{{{column}: null}}` ignores it."
    return record.parse_flag(value, column, hint)


def _is_finished(record: Record, column: str, value: Any) -> bool:
    """Return False if the finish reason `value` means that generation was truncated."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict):  # SGLang's format
        value = value.get("type")
    if value is None or value != value:
        return True
    reason = re.sub(r"[\s_-]", "", str(value).lower().removeprefix("finishreason."))
    if reason not in COMPLETE_REASONS and reason not in TRUNCATED_REASONS:
        record.count_note(f"Some values of '{column}' are not known finish reasons, and count as not truncated")
    return reason not in TRUNCATED_REASONS


def _parse_steps(record: Record, index: int, text: Any) -> tuple[str, ...]:
    """Return a candidate's steps, with no size limit: dropping long ones would change every selector's accuracy."""
    is_steps = isinstance(text, list) and all(isinstance(step, str) for step in text)
    if not is_steps and not isinstance(text, str):
        record.fail(f"candidate {index} must be a text or a list of steps, not {text!r:.40}.")
    steps = record.call_with_location(split_candidate_steps, text, record.options.step_separator)
    if isinstance(text, str) and len(steps) == 1 and len(STEP_LINE.findall(text)) > 1:
        setting = record.options.format_setting("step_separator", '"\\n"')
        record.count_note(
            f"Some candidates have 'Step' lines but no blank line, and are one step; {setting} splits them"
        )
    return steps


def read_candidates(record: Record, texts: list[Any], is_sample: bool) -> list[Candidate]:
    column_groups = (STEP_SCORES, REWARD, FLAGS, FINISH_REASON)
    columns = [_read_column_values(record, names, len(texts), is_sample) for names in column_groups]
    candidates = []
    for index, (text, scores, reward, flag, finish_reason) in enumerate(zip(texts, *columns, strict=True)):
        steps, step_scores = _parse_steps(record, index, text), None
        if scores[1] is not None:
            step_scores = _parse_step_scores(record, index, *scores)
            _check_score_count(record, index, text, steps, len(step_scores))
        is_correct, is_finished = _parse_correctness(record, *flag), _is_finished(record, *finish_reason)
        candidates.append(Candidate(steps, step_scores, _parse_reward(record, index, *reward), is_correct, is_finished))
    return candidates
