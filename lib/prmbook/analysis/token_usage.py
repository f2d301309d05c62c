"""Count an arm's tokens, and a critic's failed replies."""

from collections.abc import Iterable

from prmbook.records import Row
from prmbook.scoring import NO_ANSWER


def count_token_usage(rows: Iterable[Row]) -> Row:
    """Return the totals over one arm's `rows`. Prompts count in full, though an engine computes a prefix once."""
    usage = dict.fromkeys(("prompts", "prompt_tokens", "written_tokens", "no_index", "cut_off", "no_verdict"), 0)
    for row in rows:
        for prompt in row.get("critiques") or row["steps"]:
            usage["prompts"] += 1
            usage["prompt_tokens"] += prompt["prompt_tokens"]
        for critique in row.get("critiques", ()):
            usage["written_tokens"] += critique["tokens"]
            usage["cut_off"] += not critique["finished"]
            usage["no_index"] += critique["finished"] and critique["index"] == NO_ANSWER
        usage["no_verdict"] += row.get("prediction") == NO_ANSWER
    return usage


def describe_missing_verdicts(name: str, usage: Row, consequence: str) -> str:
    """Return a sentence on the failed replies of the critic `name`; empty if it had none."""
    if not usage["no_index"] and not usage["cut_off"]:
        return ""
    return (
        f"Of the {usage['prompts']:,} replies of {name}, {usage['no_index']:,} named no step and {usage['cut_off']:,} "
        f"were cut off. That left {usage['no_verdict']:,} without a verdict, which {consequence}."
    )
