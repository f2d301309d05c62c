"""Shared input files, each an example of a layout that is easy to misread."""

import pytest

from prmbook.analysis.estimates import build_f1_table, resample_arm_f1
from prmbook.analysis.loading import load_results
from prmbook.data.questions import read_questions
from prmbook.data.solutions import read_solutions
from prmbook.errors import PrmbookError
from prmbook.utils import images


@pytest.fixture
def case_path(real_data):
    return lambda name: str(next((real_data / "cases").glob(f"{name}.*")))


def test_recorded_result_cases_give_expected_metrics(case_path):
    for name, expected in {"study_predictions": 66.7, "numpy_scores": 100}.items():
        results = load_results([case_path(name)])
        assert build_f1_table(results, resample_arm_f1(results)).f1.iloc[0] == pytest.approx(expected, abs=0.05)
    assert load_results([case_path("idx_and_scores")]).hits.all(axis=None)


def test_solution_cases_are_parsed_or_rejected(case_path):
    for name in ("numpy_steps", "numbered_steps"):
        assert [len(solution.steps) for solution in read_solutions(case_path(name)).items] == [3, 2]
    assert "".join(read_solutions(case_path("latex_in_cell")).items[0].steps).count("\\") == 3
    assert "labels_from" in read_solutions(case_path("labels_from_one")).notes[0]
    with pytest.raises(PrmbookError, match="row 2: 'steps' looks like a list"):
        read_solutions(case_path("broken_list"))


def test_question_cases_are_parsed_or_rejected(case_path):
    for name in ("row_per_sample", "lm_eval_samples"):
        (question,) = read_questions(case_path(name)).items
        assert [f"{{{question.answer}}}" in candidate.text for candidate in question.candidates] == [True, False]
    assert read_questions(case_path("gold_in_list"), columns={"answer": "final_answer"}).items[0].answer.startswith("$")
    flagged = read_questions(case_path("flags_as_text")).items[0].candidates
    assert [(candidate.correct, candidate.step_scores) for candidate in flagged] == [(False, (0.1,)), (True, (0.9,))]
    assert read_questions(case_path("log_scores"), score_scale="logs").items
    blank = read_questions(case_path("blank_gold"))
    assert len(blank.items) == 1 and "line 2" in blank.notes[0]
    assert all("\n\n" in question.problem for question in read_questions(case_path("split_problem")).items)
    for name, cause in {
        "null_flag": "no correctness flag",
        "too_few_scores": "1 score for 4",
        "log_scores": "-0.11",
    }.items():
        with pytest.raises(PrmbookError, match=cause):
            read_questions(case_path(name))


def test_we_math_problems_include_images_and_choices(real_data):
    loaded = read_questions(str(real_data / "we-math"), columns={"id": "question number"})
    assert len(loaded.items) == 60
    first = loaded.items[0]
    (name,) = images.find_image_names(first.problem)
    assert loaded.images[name] == (real_data / "we-math/2steps/image/42-1.png").read_bytes()
    assert (first.answer, "E. No correct answer" in first.problem) == ("A", True)
