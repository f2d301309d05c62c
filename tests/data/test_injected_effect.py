"""The generated problems of the demo, whose labels are known by construction."""

import re
from itertools import islice

import pytest
from sklearn.metrics import roc_auc_score

from prmbook.data.synthetic import injected_effect, problems, replies
from prmbook.records import compute_digest
from prmbook.runner.reference_stage import ReferenceStage
from prmbook.runner.study_loader import resolve_arm
from prmbook.runner.study_types import open_run

FACT = re.compile(r"(?:One|Each) (\w+) holds (\d+)")
SIZES = {unit.name: unit.size for unit in injected_effect.list_units("benchmark")}


def test_wrong_unit_size_is_first_error_and_only_pool_states_correct_size():
    wrong_size_count = 0
    for solution in injected_effect.generate_benchmark():
        if fact := FACT.match(solution.steps[0]):
            assert "holds" not in solution.problem.partition(".")[0]
            if int(fact[2]) != SIZES[fact[1]]:
                assert (solution.label, solution.error_type) == (0, "consistency")
                wrong_size_count += 1
    error_count = sum(solution.label >= 0 for solution in injected_effect.generate_benchmark())
    assert 0.6 < wrong_size_count / error_count < 0.73
    matches = [FACT.match(step.step) for step in injected_effect.generate_pool() if step.correct]
    assert {fact[1]: int(fact[2]) for fact in matches if fact} == SIZES


def test_note_reports_counts_of_drawn_sample(tmp_path):
    (note,) = open_run("demo", output_directory=tmp_path).inputs.notes
    assert "30 of 36 errors are a wrong size" in note


def test_step_result_does_not_predict_size_correctness():
    products = {True: [], False: []}
    for solution in injected_effect.generate_benchmark():
        if (fact := FACT.match(solution.steps[0])) and solution.error_type != "math":
            products[int(fact[2]) == SIZES[fact[1]]].append(int(re.search(r"= (\d+)", solution.steps[0])[1]))
    labels = [is_correct for is_correct, values in products.items() for _ in values]
    assert 0.4 < roc_auc_score(labels, products[True] + products[False]) < 0.6


def test_benchmark_units_are_absent_from_training_data():
    texts = [example.problem for example in injected_effect.generate_step_labels(0)]
    texts += [step.question for step in injected_effect.generate_pool("train")]
    assert not set(re.findall(r"\w+", " ".join(texts))) & {name + suffix for name in SIZES for suffix in ("", "s")}


@pytest.mark.slow
def test_retrieval_finds_unit_and_random_control_does_not(tmp_path):
    run = open_run("demo", output_directory=tmp_path)
    stage = ReferenceStage(run)
    choices, hits_by_arm = stage.select_references(), {"B": [], "C": []}
    for solution in run.solutions:
        for arm, hits in hits_by_arm.items() if (fact := FACT.match(solution.steps[0])) else ():
            references = stage.get_prompt_references(choices[solution.id], resolve_arm(run.study, arm))[0]
            hits.append(any(fact[1] in reference.step for reference in references))
    assert sum(hits_by_arm["B"]) / len(hits_by_arm["B"]) > 0.7
    assert sum(hits_by_arm["C"]) / len(hits_by_arm["C"]) < 0.1


def test_policy_examples_exclude_benchmark_problems():
    benchmark_problems = {question.problem for question in problems.generate_questions()}
    assert not benchmark_problems & {example.problem for example in islice(replies.generate_replies(0), 3000)}


def test_generated_questions_match_digest_that_stored_runs_rely_on():
    rows = [[question.id, question.problem, question.answer] for question in problems.generate_questions()]
    assert compute_digest(rows) == "ad1a6bf572d6ebb3"
