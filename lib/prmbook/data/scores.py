"""Convert recorded step scores to probabilities."""

import math
from typing import Any

from prmbook.data.row_reader import Record, parse_number


def _to_probability(number: float, scale: str) -> float:
    if scale == "logits":
        return math.exp(min(number, 0)) / (1 + math.exp(-abs(number)))  # the sigmoid, in a form that cannot overflow
    if scale == "logs":
        return math.exp(min(number, 1))  # above 1 if `number` is not a log probability
    return number


def read_probabilities(record: Record, values: Any, owner: str) -> tuple[float, ...]:
    if not isinstance(values, list) or not values:
        record.fail(f"{owner} step scores must be a list of one or more numbers, not {values!r:.60}.")
    scale, probabilities = record.options.score_scale, []
    for value in values:
        number = float(value) if isinstance(value, bool) else parse_number(value)
        if number is None:
            record.fail(f"{owner} step scores must be numbers, not {value!r:.40}.")
        probability = _to_probability(number, scale)
        if not 0 <= probability <= 1:
            expected = "probabilities from 0 to 1" if scale == "probabilities" else "logs, which are at most 0"
            record.fail(
                f"{owner} step scores must be {expected}, but one is {number:g}. If they are logs of probabilities, "
                f"set {record.options.format_setting('score_scale', 'logs')}; if logits, `logits`."
            )
        probabilities.append(probability)
    return tuple(probabilities)
