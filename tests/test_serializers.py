import json
from dataclasses import fields

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prmbook import serializers
from prmbook.records import Candidate, CompletionOutput, Example, GenerationRequest, PoolStep, Question, Solution
from prmbook.scoring import Scoring

# These keys, in this order, are in stored files and digests. Changing them needs a new storage format.
STORED_KEYS = {
    "SOLUTION": ["id", "problem", "steps", "subset", "label", "error_type", "step_labels"],
    "CANDIDATE": ["steps", "step_scores", "reward", "correct", "finished"],
    "POOL_STEP": ["question", "step", "correct", "math", "consistency"],
    "EXAMPLE": ["problem", "steps", "label", "math", "consistency", "hint", "start", "finished"],
    "SCORING": ["rules", "gates", "reward_score", "vetoes"],
    "QUESTION": ["id", "problem", "answer", "subset", "candidates"],
    "COMPLETION": ["text", "tokens", "log_probability", "finished", "out_of_room", "prompt_tokens"],
}


def build_tuples(elements):
    return st.lists(elements, max_size=3).map(tuple)


TEXT, PROBABILITY, FLAG = st.text(max_size=8), st.floats(0, 1), st.none() | st.booleans()
TEXTS, OPTIONAL_TEXT = build_tuples(TEXT), st.none() | TEXT
STEP_LABELS, STEP_SCORES = st.none() | build_tuples(OPTIONAL_TEXT), st.none() | build_tuples(PROBABILITY)
RECORDS = {
    "SOLUTION": st.builds(Solution, TEXT, TEXT, TEXTS, TEXT, st.none() | st.integers(-1), OPTIONAL_TEXT, STEP_LABELS),
    "CANDIDATE": st.builds(Candidate, TEXTS, STEP_SCORES, st.none() | PROBABILITY, FLAG, st.booleans()),
    "POOL_STEP": st.builds(PoolStep, TEXT, TEXT, st.booleans(), FLAG, FLAG),
    "EXAMPLE": st.builds(Example, TEXT, TEXTS, PROBABILITY, FLAG, FLAG, TEXT, st.integers(0), st.booleans()),
    "SCORING": st.builds(Scoring, st.dictionaries(TEXT, TEXTS.map(list), max_size=2), TEXTS, TEXT, TEXTS),
}


def test_every_serializer_has_pinned_keys():
    names = {name for name, value in vars(serializers).items() if isinstance(value, serializers.Serializer)}
    assert names == STORED_KEYS.keys()


@pytest.mark.parametrize("name", STORED_KEYS)
def test_stored_keys_are_unchanged(name):
    assert list(getattr(serializers, name).field_by_key) == STORED_KEYS[name]


@pytest.mark.parametrize("name", STORED_KEYS)
def test_serializer_covers_every_field(name):
    serializer = getattr(serializers, name)
    # `dump_completion` stores the prompt as `problem` and `number`.
    separate_fields = ["prompt"] if name == "COMPLETION" else []
    field_names = [field.name for field in fields(serializer.record_type)]
    assert sorted([*serializer.field_by_key.values(), *separate_fields]) == sorted(field_names)


@pytest.mark.parametrize("name", RECORDS)
@given(data=st.data())
def test_record_round_trips_through_json(name, data):
    serializer, record = getattr(serializers, name), data.draw(RECORDS[name])
    assert serializer.load(json.loads(json.dumps(serializer.dump(record)))) == record


@given(st.builds(Question, TEXT, TEXT, OPTIONAL_TEXT, TEXT, build_tuples(RECORDS["CANDIDATE"])))
def test_question_round_trips_through_json_with_its_candidates(question):
    assert serializers.load_question(json.loads(json.dumps(serializers.dump_question(question)))) == question


def test_load_uses_defaults_for_absent_keys_and_ignores_unknown_keys():
    row = {"id": "a", "problem": "p", "steps": ["s"], "unknown": 1}
    assert serializers.SOLUTION.load(row) == Solution("a", "p", ("s",))


def test_dump_completion_stores_problem_and_sample_index():
    completion = CompletionOutput(GenerationRequest("p", 3), "reply", 2, -0.5, True, prompt_tokens=7)
    assert json.dumps(serializers.dump_completion(completion)) == (
        '{"problem": "p", "number": 3, "text": "reply", "tokens": 2, "log_probability": -0.5, "finished": true, '
        '"out_of_room": false, "prompt_tokens": 7}'
    )
