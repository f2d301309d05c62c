"""The stored form of each record. These keys are in files and digests, so they stay fixed if a field is renamed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prmbook.records import Candidate, CompletionOutput, Example, PoolStep, Question, Row, Solution
from prmbook.scoring import Scoring


@dataclass(frozen=True)
class Serializer[Record]:
    record_type: type[Record]
    field_by_key: Mapping[str, str]  # each stored key, in stored order, and the field that holds its value

    def dump(self, record: Record) -> Row:
        return {key: getattr(record, field) for key, field in self.field_by_key.items()}

    def load(self, row: Row) -> Record:
        """Build a record from `row`. A list becomes a tuple, and an absent key gives the field's default."""
        values: dict[str, Any] = {}
        for key, field in self.field_by_key.items():
            if key in row:
                values[field] = tuple(row[key]) if isinstance(row[key], list) else row[key]
        return self.record_type(**values)


def _map_to_same_names(keys: str) -> dict[str, str]:
    """Map each key to the field of its name. After renaming a field, add `| {"key": "field"}`."""
    return {key: key for key in keys.split()}


SOLUTION = Serializer(Solution, _map_to_same_names("id problem steps subset label error_type step_labels"))
CANDIDATE = Serializer(Candidate, _map_to_same_names("steps step_scores reward correct finished"))
POOL_STEP = Serializer(PoolStep, _map_to_same_names("question step correct math consistency"))
EXAMPLE = Serializer(Example, _map_to_same_names("problem steps label math consistency hint start finished"))
SCORING = Serializer(Scoring, _map_to_same_names("rules gates reward_score vetoes"))
QUESTION = Serializer(Question, _map_to_same_names("id problem answer subset candidates"))
COMPLETION = Serializer(
    CompletionOutput, _map_to_same_names("text tokens log_probability finished out_of_room prompt_tokens")
)


def dump_question(question: Question) -> Row:
    return QUESTION.dump(question) | {"candidates": [CANDIDATE.dump(candidate) for candidate in question.candidates]}


def load_question(row: Row) -> Question:
    return QUESTION.load(row | {"candidates": list(map(CANDIDATE.load, row["candidates"]))})


def dump_completion(completion: CompletionOutput) -> Row:
    """Return a line of a samples file."""
    return {"problem": completion.prompt.problem, "number": completion.prompt.sample_index} | COMPLETION.dump(
        completion
    )
