"""Format a report's values and sentences. `describe_gap` words every gap, and claims no more than its verdict."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from prmbook.analysis.contrasts import get_oriented_contrast
from prmbook.analysis.significance import FAILED, TOLERANCE

MAX_LISTED_NAMES = 4  # a longer list is replaced by its length
SUBSET_NAMES = {"gsm8k": "GSM8K", "math": "MATH", "olympiadbench": "OlympiadBench", "omnimath": "Omni-MATH"}


def format_subset(subset: str) -> str:
    return SUBSET_NAMES.get(subset, subset)


def format_list(names: Iterable[object]) -> str:
    *head, last = map(str, names)
    return f"{', '.join(head)} and {last}" if head else last


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_interval(value: float, low: float, high: float, spec: str = "z.1f") -> str:
    """Return a text such as `67.3 (60.1 to 73.9)`, with each number in the format `spec`."""
    if np.isnan(value):
        return "undefined"
    return f"{value:{spec}}" if np.isnan(low) else f"{value:{spec}} ({low:{spec}} to {high:{spec}})"


def format_p_value(p: float) -> str:
    if np.isnan(p):
        return "not tested"
    return "< 0.001" if p < 0.001 else f"{p:.3f}"


def format_contrasts(contrasts: pd.DataFrame, metric: str = "F1") -> pd.DataFrame:
    rows = []
    for _, row in contrasts.iterrows():
        cells = {"From": row["first"], "To": row.second}
        cells[f"Change in {metric} (95% interval)"] = format_interval(row.delta, row.low, row.high, "+z.1f")
        cells |= {"Holm p": format_p_value(row.p_holm), "Verdict": row.verdict}
        if "differs_in" in row and contrasts.differs_in.any():
            cells["Differs in"] = row.differs_in + (" (confounded)" if row.confounded else "")
        rows.append(cells)
    return pd.DataFrame(rows)


def describe_gap(row: Any, metric: str) -> str:
    """Return the end of a sentence on how the second arm of the contrast `row` changes `metric`."""
    if row.verdict == FAILED:
        return "cannot be judged, since a grader failed"
    if row.verdict == "undefined":
        return f"cannot be judged, since {metric} is undefined"
    if np.isnan(row.low):
        return f"cannot be judged: the gap is {row.delta:+z.1f} points, on too few problems for an interval"
    interval = f"95% interval {row.low:+z.1f} to {row.high:+z.1f}"
    if row.verdict == "tie":
        return f"leaves {metric} the same on this sample ({interval})"
    if row.verdict == "inconclusive":
        reason = _explain_inconclusive(row)
        return f"makes no clear difference to {metric} ({row.delta:+z.1f} points, {interval}{reason})"
    return f"{'raises' if row.verdict == 'higher' else 'lowers'} {metric} by {abs(row.delta):.1f} points ({interval})"


def _explain_inconclusive(row: Any) -> str:
    """Return why `row` is inconclusive although its interval excludes 0; empty if the interval includes 0."""
    if row.low <= 0 <= row.high:
        return ""
    if np.isnan(row.p_holm):
        return "; not tested, as the threshold was tuned here"
    return f"; p = {row.p_holm:.2f} after allowing for the number of comparisons"


def _format_others(names: Sequence[str], total: int) -> str:
    if len(names) == total and total > 1:
        return "both others" if total == 2 else f"all {total} others"
    return format_list(names) if len(names) <= MAX_LISTED_NAMES else f"{len(names)} of the others"


def _describe_lead(leader: str, others: Sequence[str], contrasts: pd.DataFrame) -> list[str]:
    rows = {name: get_oriented_contrast(contrasts, name, leader) for name in others}
    untested = [name for name, row in rows.items() if row is None]
    conclusive = [name for name, row in rows.items() if row is not None and row.verdict == "higher"]
    inconclusive = [name for name in others if name not in (*untested, *conclusive)]
    sentences = []
    if conclusive:
        sentences.append(f"Its lead over {_format_others(conclusive, len(others))} is more than chance could give.")
    if inconclusive:
        sentences.append(f"Its lead over {_format_others(inconclusive, len(others))} could be chance.")
    if untested:
        sentences.append(f"The study's contrasts leave out its gap to {_format_others(untested, len(others))}.")
    return sentences


def describe_ranking(
    scores: pd.Series, contrasts: pd.DataFrame, metric: str, format_name: Callable[[str], str] = str
) -> str:
    """Return sentences on the best of `scores`, by name, and on whether `contrasts` make its lead conclusive."""
    ranked = scores.sort_values(ascending=False, kind="stable")
    leaders = list(ranked.index[ranked > ranked.iloc[0] - TOLERANCE])
    if len(leaders) > 1:
        subject = format_list(leaders) if len(leaders) <= MAX_LISTED_NAMES else f"{len(leaders)} of the {len(ranked)}"
        subject = f"all {len(ranked)}" if MAX_LISTED_NAMES < len(leaders) == len(ranked) else subject
        return f"The highest {metric} is {ranked.iloc[0]:.1f}, and {subject} tie there."
    leader, *others = ranked.index
    gap = ranked.iloc[0] - ranked.iloc[1]
    margin = f"{gap:.1f}" if gap >= 0.05 else "under 0.1"
    summary = f"The highest {metric} is {ranked.iloc[0]:.1f}, from {format_name(leader)}."
    return " ".join([summary, f"It leads {others[0]} by {margin}.", *_describe_lead(leader, others, contrasts)])
