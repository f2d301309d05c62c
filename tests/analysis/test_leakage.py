"""A copy of a test problem, under any instruction, is excluded from training and from references."""

import json
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from prmbook import retriever
from prmbook.analysis.leakage import audit_choices, describe_leakage
from prmbook.cli import main
from prmbook.config.read_options import ReadOptions
from prmbook.contracts.search_prompts import format_insight
from prmbook.data import containment
from prmbook.data.containment import ContainmentIndex
from prmbook.data.row_reader import read_records
from prmbook.data.synthetic import injected_effect, problems
from prmbook.errors import PrmbookError
from prmbook.records import PoolStep, compute_digest, normalize_text
from prmbook.report.builders import Report
from prmbook.runner import pipeline, stage_runner
from prmbook.runner.annotation import draw_training_problems
from prmbook.runner.study_types import open_run
from prmbook.search.requests import Request
from prmbook.storage import run_directory
from prmbook.utils import file_io, images

PREFIX = (
    "Solve the following math problem step by step. The last line of your response should be of the form Answer: "
    "$Answer (without quotes) where $Answer is the answer to the problem.\n\n"
)
SUFFIX = "\nPlease reason step by step, and put your final answer within \\boxed{}."


def read_column(paths, column):
    return list(dict.fromkeys(record.get(column) for path in paths for record in read_records(path, ReadOptions())))


@pytest.fixture(scope="module")
def math500(real_data):
    return read_column([real_data / "math500/test.jsonl.gz"], "problem")


@pytest.fixture(scope="module")
def prm800k(real_data):
    return read_column([real_data / "prm800k/phase1_train.stepwise-critic.jsonl.gz"], "instruction")


@pytest.mark.parametrize(
    ("inner", "outer", "is_match"),
    [
        ("What is 7 + 5?", "Exercise 3: **WHAT is 7+5?**", True),
        ("Calculate the number of minutes in a week.", f"{PREFIX}Calculate the number of minutes in a week.", True),
        ("小明有7个苹果，又买了5个。", "请解答小明有7个苹果，又买了5个。", True),
        ("What is 7 + 5", "What is 7 + 52", False),
        ("What is 7 + 5", "What is 7 + 5 * 3?", False),
        ("2 + 3 = ?", "7 * 2 + 3 = ?", False),
        ("Find x.", "A square has side x. Find x.", False),
        ("What is the value of $x$?", "If $2x = 6$, what is the value of $x$?", False),
        ("", "What is 7 + 5?", False),
        (
            images.add_image_markers("What is the largest value?", ["a" * 16]),
            "Chart 1. What is the largest value?",
            False,
        ),
        (
            images.add_image_markers("How many figs are there?", ["a" * 16]),
            images.add_image_markers("How many figs are there?", ["b" * 16]),
            False,
        ),
        (
            images.add_image_markers("How many figs are there?", ["a" * 16]),
            images.add_image_markers("1. How many figs are there?", ["a" * 16]),
            True,
        ),
    ],
)
def test_containment_is_symmetric_and_ignores_generic_text(inner, outer, is_match):
    assert bool(ContainmentIndex([inner]).find_matches(outer)) == is_match
    assert bool(ContainmentIndex([outer]).find_matches(inner)) == is_match


@given(st.lists(st.text("ab", min_size=12, max_size=30).map(" ".join), max_size=8), st.text(), st.text())
def test_containment_index_equals_pairwise_comparison(texts, prefix, suffix):
    index = ContainmentIndex(texts)
    for text_index, text in enumerate(texts):
        assert index.find_matches(text) == [n for n, other in enumerate(texts) if text in other or other in text]
        assert text_index in index.find_matches(f"{prefix}\n{text}\n{suffix}")


def test_shared_instruction_keeps_comparison_count_linear(monkeypatch):
    texts = [f"{PREFIX}What is {number} + {number + 1}?{SUFFIX}" for number in range(500)]
    comparisons = []
    monkeypatch.setattr(containment, "_contains_problem", lambda *pair: comparisons.append(pair))
    index = ContainmentIndex(texts)
    for text in texts:
        index.find_matches(text)
    assert len(comparisons) == 2 * len(texts)


@pytest.mark.slow
def test_index_matches_every_wrapped_real_problem_and_no_unrelated_one(real_data, math500, prm800k):
    test_problems = [*read_column(sorted(real_data.glob("processbench/*")), "problem"), *math500]
    index = ContainmentIndex(test_problems)
    assert not any(map(index.find_matches, prm800k))
    assert all(
        text_index in index.find_matches(PREFIX + text + SUFFIX) for text_index, text in enumerate(test_problems)
    )


@pytest.mark.parametrize("source", [problems, injected_effect])
def test_only_injected_copies_match_in_generated_pool(source):
    test_problems = [solution.problem for solution in source.generate_benchmark()]
    index, normalized = ContainmentIndex(test_problems), [normalize_text(text) for text in test_problems]
    for question in {step.question for step in source.generate_pool()}:
        original = normalize_text(question.removeprefix("Exercise: "))
        assert index.find_matches(question) == [n for n, text in enumerate(normalized) if text == original]


def write_sources(directory, test_problems, others):
    solutions = [{"id": str(n), "problem": text, "steps": ["So."], "label": -1} for n, text in enumerate(test_problems)]
    steps = [{"prompt": text, "completions": [f"Step {n}."], "labels": [True]} for n, text in enumerate(others)]
    return [
        {"source": tiny.write_rows(directory / name, rows)}
        for name, rows in (("a.jsonl", solutions), ("b.jsonl", steps))
    ]


@pytest.fixture
def random_encoder(monkeypatch):
    """No two texts have a high cosine, so only containment can exclude one."""

    def encode_texts(texts, **_):
        return np.stack(
            [np.random.default_rng(int(compute_digest(text), 16)).standard_normal(64, "f4") for text in texts]
        )

    monkeypatch.setattr(
        retriever, "_load_encoder", lambda *_: SimpleNamespace(encode=encode_texts, max_seq_length=10**6)
    )


@pytest.mark.usefixtures("random_encoder")
@pytest.mark.parametrize("is_test_wrapped", [False, True])
def test_wrapped_copies_are_excluded_from_training_and_references(
    math500, prm800k, tiny_model, tmp_path, is_test_wrapped
):
    test_problems, unrelated = Random(0).sample(math500, 30), prm800k[:20]
    copies = [PREFIX + text for text in test_problems] + [text + SUFFIX for text in test_problems]
    if is_test_wrapped:
        test_problems, copies = copies[:15] + copies[45:], test_problems
    data, steps = write_sources(tmp_path, test_problems, copies + unrelated)
    study = tiny.write_study(tmp_path / "train.yaml", data=data, training={"model": tiny_model, "data": steps})
    training, held_out = open_run(study, output_directory=tmp_path / "train").stages[0].load_examples()
    assert {example.problem for example in training + held_out} == set(unrelated)

    arms = {"B": {"references": "retrieved"}, "C": {"references": "random"}}
    study = tiny.write_study(tmp_path / "arms.yaml", data=data, pool=steps, grader={"model": tiny_model}, arms=arms)
    references, *arm_stages = open_run(study, output_directory=tmp_path / "arms").stages
    assert all(choice["near_copies"] for choice in references.select_references().values())
    for stage in arm_stages:
        for request in stage.build_requests():
            (step_references,) = request.references
            assert len(step_references) == 2
            for step in step_references:
                assert step.question not in request.solution.problem and request.solution.problem not in step.question


def test_training_problems_exclude_wrapped_test_problems(tmp_path):
    run = open_run("demo-search", ["data.per_subset=1"], tmp_path / "out")
    texts = [PREFIX + question.problem for question in run.questions] + ["What is 7 + 5?"]
    source = tiny.write_rows(tmp_path / "practice.jsonl", [{"problem": text, "answer": 1} for text in texts])
    assert [question.problem for question in draw_training_problems(run, source, 1)] == texts[-1:]
    with pytest.raises(PrmbookError, match="has 1 problems that are not the study's"):
        draw_training_problems(run, source, 2)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_kernels")
def test_stored_run_keeps_references_and_reports_leakage(stored_runs, monkeypatch):
    demo, reports = stored_runs / "demo", []
    monkeypatch.setattr(stage_runner, "run_notebook", lambda *_, **__: pytest.fail("a finished run started a stage"))
    monkeypatch.setattr(pipeline, "run_notebook", lambda *_, **__: None)
    monkeypatch.setattr(Report, "write", lambda report, notebooks: reports.append(report))
    before = {path: path.read_bytes() for pattern in ("index/*.jsonl", "arms/*/*.json*") for path in demo.glob(pattern)}
    assert main(["run", str(demo)]) == 0
    assert {path: path.read_bytes() for path in before} == before
    assert "Leakage in demo: for 1 of its test items" in reports[0].context["notes"][-1]
    assert reports[0].context["results"].solutions.contaminated["familiar-20"]
    run = open_run(str(demo))
    stored = run.stages[0].select_references()
    audited = audit_choices(stored, run.solutions, run.index.pool_by_id)
    assert [key for key in stored if audited[key]["near_copies"] != stored[key]["near_copies"]] == ["familiar-20"]


def test_leakage_in_stored_training_or_search_is_reported(stored_runs):
    training, search = stored_runs / "training", stored_runs / "search"
    assert describe_leakage(training) == describe_leakage(search) == describe_leakage(stored_runs / "best-of-n") == []
    example = {"problem": PREFIX + run_directory.read_solutions(training)[0].problem, "held_out": False}
    file_io.append_rows(training / "training" / run_directory.EXAMPLES, [example])
    assert "the stored training examples include a copy" in describe_leakage(training)[0]

    (pool_file,), (replies_file,) = search.glob("index/pool-*.jsonl"), search.glob("search/replies-*")
    question = run_directory.read_questions(search)[0]
    file_io.append_rows(pool_file, [vars(PoolStep(PREFIX + question.problem, "Its own step.", True))])
    pool_metadata = json.loads(pool_file.with_suffix(".json").read_bytes())
    pool_metadata["counts"]["drawn"] += 1
    file_io.write_json(pool_file.with_suffix(".json"), pool_metadata)
    request = Request("retrieve", question.problem, ())
    file_io.append_rows(replies_file, [{"requests": [request], "replies": [[format_insight("Its own step.")]]}])
    assert f"for 1 of its test items, such as '{question.id}'" in describe_leakage(search)[0]
