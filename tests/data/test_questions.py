import math

import pandas as pd
import pytest

import tiny
from prmbook.data.questions import load_questions, read_questions
from prmbook.errors import PrmbookError
from prmbook.records import Candidate, Question
from prmbook.runner.study_types import open_run


@pytest.mark.slow
def test_load_questions_reads_all_recorded_layouts(real_data):
    files = [*(real_data / "best-of-n").iterdir(), *(real_data / "beam-search").iterdir()]
    assert {len(question.candidates) for file in files for question in load_questions(str(file))} == {4, 8, 16}
    assert load_questions(str(real_data / "gsm8k"))[0].answer == "18"
    assert len(load_questions(str(real_data / "math500"))) == 500


def test_score_count_must_match_candidate_count(tmp_path):
    row = {"problem": "p", "answer": 1, "completions": ["a", "b"], "scores": [[0.5]]}
    with pytest.raises(PrmbookError, match="line 1: 'scores' has 1 values for 2 candidates"):
        load_questions(tiny.write_rows(tmp_path / "a.jsonl", [row]))


@pytest.fixture
def reader(tmp_path):
    return lambda *rows, **settings: read_questions(tiny.write_rows(tmp_path / "a.jsonl", rows), **settings)


ROW = {"problem": "p", "answer": "7", "completions": ["a\n\nb", "c"]}


def test_csv_and_json_give_equal_candidates(reader, tmp_path):
    row = ROW | {"scores": [[0.5, 0.25], [1]], "score": [True, False], "pred_score": [[2.5], [-1]], "answer": ["7"]}
    pd.DataFrame([row]).to_csv(tmp_path / "a.csv")
    candidates = Candidate(("a", "b"), (0.5, 0.25), 2.5, True), Candidate(("c",), (1,), -1, False)
    assert load_questions(str(tmp_path / "a.csv")) == reader(row).items == [Question("1", "p", "7", "all", candidates)]


@pytest.mark.parametrize(
    ("ids", "expected"), [("xyxy", ["x", "y"]), ("abcd", ["a", "b"]), ("0011", ["1", "2"])], ids=str
)
def test_sample_rows_merge_under_any_id_scheme(reader, ids, expected):
    rows = []
    for index, row_id in enumerate(ids):
        problem = "pq"[index % 2]
        rows.append(
            {"id": row_id, "prompt": problem + " " * index, "gt": problem, "answer": index, "output": f"text {index}"}
        )
    questions = reader(*rows).items
    assert [(question.id, question.answer) for question in questions] == list(zip(expected, "pq", strict=True))
    assert [candidate.text for candidate in questions[1].candidates] == ["text 1", "text 3"]
    assert not reader(rows[0], has_policy=True).items[0].candidates


def test_samples_with_different_gold_answers_are_rejected(reader):
    with pytest.raises(PrmbookError, match="line 2: its gold answer is '1', but the same problem has '0' in line 1"):
        reader(*[{"problem": "p", "answer": number, "response": "r"} for number in range(2)])


def test_lm_eval_log_is_deduplicated_across_filters(reader):
    row = {"doc_id": 3, "doc": {"Question": "p"}, "target": "so #### 7", "resps": [["a", "b"]]}
    expected = Question("3", "p", "7", "all", (Candidate(("a",)), Candidate(("b",))))
    assert reader(row | {"filter": "strict"}, row | {"filter": "flexible"}).items == [expected]
    assert reader(row | {"doc": {"ask": {"en": "p"}}}, columns={"problem": "doc.ask.en"}).items == [expected]
    with pytest.raises(PrmbookError, match="compares likelihoods"):
        reader(row | {"resps": [[["-1.5", "False"]], [["-0.5", "True"]]]})


@pytest.mark.parametrize(
    ("change", "cause", "settings"),
    [
        ({"answer": ["1", "2"]}, "lists 2 answers.*answer.0", {"columns": {"answer": "answer.0"}}),
        ({"image": "a.png"}, "there is no file .*a.png", {"columns": {"image": None}}),
        ({"scores": [[-1, -2], [0]]}, "one is -1.*score_scale: logs", {"score_scale": "logs"}),
        ({"scores": [[900, -900], [0]]}, "one is 900.*logits", {"score_scale": "logits"}),
        ({"scores": [[0.5], [0.5]]}, "1 score for 2 steps", {"columns": {"pred_score": "scores"}}),
        ({"scores": [[0.5, 0.5], [0.5, 0.5]]}, "2 scores for 1 steps", {"columns": {"scores": None}}),
        ({"scores": [0.5, 0.5]}, "one number per candidate", {"columns": {"pred_score": "scores"}}),
        ({"score": [0.7, 0.2]}, "must be true or false", {"columns": {"pred_score": "score"}}),
        ({"pred_score": "(2.5)"}, "write a minus sign", {"columns": {"pred_score": None}}),
        ({"choices": ["x", "y"], "answer": 1}, "is not a choice", {"columns": {"choices": None}}),
    ],
)
def test_ambiguous_row_is_rejected_until_setting_resolves_it(reader, change, cause, settings):
    with pytest.raises(PrmbookError, match=f"line 1: .*{cause}"):
        reader(ROW | change)
    assert len(reader(ROW | change, **settings).items[0].candidates) == 2


def test_score_scale_converts_logs_and_logits_to_probabilities(reader):
    row = ROW | {"scores": [[math.log(0.25), -math.inf], [0]]}
    for scale, expected in {"logs": (0.25, 0), "logits": (0.2, 0)}.items():
        assert reader(row, score_scale=scale).items[0].candidates[0].step_scores == pytest.approx(expected)


def test_score_count_may_include_blank_line_inside_math(reader):
    (candidate,) = reader(ROW | {"completions": ["$$a\n\nb$$"], "scores": [[0.5, 0.25]]}).items[0].candidates
    assert candidate == Candidate(("$$a\n\nb$$",), (0.5, 0.25))


def test_empty_flag_is_none_and_empty_gold_answer_drops_problem(reader):
    loaded = reader(ROW | {"answer": " "}, ROW | {"score": [True, None]})
    (question,) = loaded.items
    assert (question.id, [candidate.correct for candidate in question.candidates]) == ("2", [True, None])
    assert "Problems with no gold answer are left out (1 in all; the first is a.jsonl, line 1)." in loaded.notes


def test_problem_columns_are_joined(reader):
    row = {"context": "Story.", "question": "Which?", "choices": ["x", "y"], "hint": "Think.", "answer": "B"}
    loaded = reader(row)
    assert (loaded.items[0].problem, len(loaded.notes)) == ("Story.\n\nWhich?\n\nA. x\nB. y", 2)
    columns = {"problem": ["question", "hint"], "context": None, "choices": None}
    assert reader(row, columns=columns).items[0].problem == "Which?\n\nThink."


@pytest.mark.parametrize("text", ["x" * 1_000_001, "x\n\n" * 2_001], ids=["characters", "steps"])
def test_solution_size_limits_do_not_apply_to_candidates(tmp_path, text):
    rows = [ROW | {"completions": [text, "c"], "score": [True, False]}, ROW | {"problem": "q"}]
    data = {"source": tiny.write_rows(tmp_path / "a.jsonl", rows)}
    inputs = open_run(
        tiny.write_study(tmp_path / "s.yaml", data=data, best_of_n={"n": 2}), output_directory=tmp_path / "out"
    ).inputs
    assert [len(question.candidates) for question in inputs.questions] == [2, 2]
    assert inputs.questions[0].candidates[0].text == text.strip()


@pytest.mark.parametrize(
    ("column", "reasons"),
    [
        ("finish_reason", ["stop", "length"]),
        ("finish_reasons", "['eos_token', 'content_filter']"),
        ("finishReason", ["STOP", "MAX_TOKENS"]),
        ("stop_reason", ["end_turn", "max_tokens"]),
        ("finish_reason", [None, {"type": "length", "length": 8}]),
    ],
)
def test_finish_reasons_mark_truncated_candidates(reader, column, reasons):
    loaded = reader(ROW | {column: reasons})
    assert ([candidate.finished for candidate in loaded.items[0].candidates], loaded.notes) == ([True, False], [])


def test_finish_reason_column_can_be_mapped_for_sample_rows(reader):
    rows = [{"problem": "p", "answer": 1, "response": "r", "why": reason} for reason in ("length", "stop", "other")]
    loaded = reader(*rows, columns={"finish_reason": "why"})
    assert [candidate.finished for candidate in loaded.items[0].candidates] == [False, True, True]
    assert "not known finish reasons" in loaded.notes[0]


def test_all_truncated_recorded_candidates_are_marked(real_data):
    questions = load_questions(str(real_data / "recorded-candidates"))
    finished = [candidate.finished for question in questions for candidate in question.candidates]
    assert (finished.count(False), len(finished)) == (1208, 3200)
