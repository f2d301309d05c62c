import numpy as np
import pytest

from prmbook.config.arm_settings import RetrievalSettings, SelectionSettings
from prmbook.config.model_settings import GraderSettings
from prmbook.data.synthetic import problems
from prmbook.model import load_contract
from prmbook.records import PoolStep, normalize_text
from prmbook.retriever import Bm25, Embedding, ReferenceIndex, embed_pool
from prmbook.runner.reference_stage import ReferenceSelector

SOLUTIONS = problems.generate_benchmark()[:24]
POOL = {step.id: step for step in problems.generate_pool()}


@pytest.fixture(scope="module")
def index():
    encoder, steps = RetrievalSettings().encoder, list(POOL.values())
    return ReferenceIndex(steps, Embedding(encoder, None, **embed_pool(steps, encoder, 128)))


@pytest.fixture(scope="module")
def contract():
    return load_contract(GraderSettings(model="pocket"))


@pytest.fixture(scope="module")
def select_references(index, contract):
    def select_rows(solutions=SOLUTIONS, limit=4096, ranker=None, **settings):
        ranked_index = ReferenceIndex(index.pool, index.embedding, ranker)
        selector = ReferenceSelector(ranked_index, SelectionSettings(**settings), contract, limit, seed=0)
        return list(selector.select_references(solutions))

    return select_rows


def list_references(rows, kind):
    return [reference for row in rows for step in row["steps"] for reference in step[kind]]


def list_pool_steps(references):
    return [POOL[reference["id"]] for reference in references]


@pytest.mark.slow
def test_retrieval_equals_brute_force_search(index, select_references):
    for solution, row in zip(SOLUTIONS, select_references(), strict=True):
        problem, *steps = index.embedding.encode_queries([solution.problem, *solution.steps])
        similarity = dict(zip(index.questions, index.embedding.question_vectors @ problem, strict=True))
        text = normalize_text(solution.problem)
        allowed = [
            question for question in similarity if similarity[question] < 0.95 and text not in normalize_text(question)
        ]
        nearest = sorted(allowed, key=similarity.get)[-8:]
        for vector, step in zip(steps, row["steps"], strict=True):
            scores = [
                step_vector @ vector
                for pool_step, step_vector in zip(index.pool, index.embedding.step_vectors, strict=True)
                if pool_step.question in nearest
            ]
            similarities = [reference["similarity"] for reference in step["retrieved"]]
            assert similarities == pytest.approx(sorted(scores)[:-3:-1], abs=2e-4)


def test_guard_excludes_injected_overlaps_from_retrieved_and_random_references(select_references):
    rows = select_references()
    assert [rows[row_index]["verbatim"] for row_index in (0, 1, 2, 20)] == [1, 1, 0, 0]
    assert rows[20]["near_copies"] or rows[21]["near_copies"]
    for kind in ("retrieved", "random"):
        assert max(reference["question_similarity"] for reference in list_references(rows, kind)) < 0.9501
    unguarded_rows = select_references(SOLUTIONS[:1], guard=1)
    for step in list_pool_steps(list_references(unguarded_rows, "retrieved")):
        assert normalize_text(step.question) != normalize_text(SOLUTIONS[0].problem)


def test_control_matches_labels_and_length_but_not_similarity(select_references, contract):
    rows = select_references()
    retrieved, random = list_references(rows, "retrieved"), list_references(rows, "random")
    pool_steps = [list_pool_steps(retrieved), list_pool_steps(random)]
    assert [step.judgement for step in pool_steps[0]] == [step.judgement for step in pool_steps[1]]
    lengths = [[len(contract.build_prompts("p", ["s"], [step])[0].ids) for step in steps] for steps in pool_steps]
    assert np.abs(np.subtract(*lengths)).mean() < 1
    similarity = [np.mean([reference["question_similarity"] for reference in kind]) for kind in (retrieved, random)]
    assert similarity[0] > similarity[1] + 0.2


def test_references_do_not_depend_on_other_solutions(select_references):
    rows_alone, rows_in_sample = select_references(SOLUTIONS[5:6]), select_references()[5:6]
    for kind in ("retrieved", "random"):
        expected = list_pool_steps(list_references(rows_in_sample, kind))
        assert list_pool_steps(list_references(rows_alone, kind)) == expected


@pytest.mark.parametrize(("only", "expected"), [("incorrect", False), ("correct", True)])
def test_only_setting_restricts_reference_labels(select_references, only, expected):
    references = list_references(select_references(only=only), "retrieved")
    assert {step.correct for step in list_pool_steps(references)} == {expected}


def test_question_level_uses_same_distinct_questions_for_every_step(select_references):
    for row in select_references(level="question", count=4):
        questions = [tuple(item.question for item in list_pool_steps(step["retrieved"])) for step in row["steps"]]
        assert len(set(questions)) == 1
        assert len(set(questions[0])) == 4


def test_references_over_token_limit_are_dropped_from_end_and_counted(select_references, contract):
    unlimited_rows, limited_rows = select_references(SOLUTIONS[:6]), select_references(SOLUTIONS[:6], limit=270)
    for solution, before, after in zip(SOLUTIONS, unlimited_rows, limited_rows, strict=False):
        for step_index, (full_step, step) in enumerate(zip(before["steps"], after["steps"], strict=True)):
            assert step["retrieved"] == full_step["retrieved"][: 2 - step["dropped"]]
            references = list_pool_steps(step["retrieved"])
            prompts = contract.build_prompts(solution.problem, solution.steps[: step_index + 1], references)
            assert len(prompts[0].ids) <= 270
    assert 1 in {step["dropped"] for row in limited_rows for step in row["steps"]}


@pytest.mark.slow
def test_bm25_selects_different_references_under_same_guard(index, select_references):
    dense_rows, bm25_rows = select_references(), select_references(ranker=Bm25(index.pool))
    for key in ("verbatim", "near_copies", "highest_similarity"):
        assert [row[key] for row in bm25_rows] == [row[key] for row in dense_rows]
    assert max(reference["question_similarity"] for reference in list_references(bm25_rows, "retrieved")) < 0.9501
    assert list_references(bm25_rows, "retrieved") != list_references(dense_rows, "retrieved")


def test_bm25_ranks_by_rare_words_and_single_digits():
    ranker = Bm25([PoolStep(text, text, True) for text in ("x is 7", "x is 8", "x is x")])
    digit_query, empty_query = ranker.encode_queries(["Is X 7?", "?"])
    assert ranker.score_steps(digit_query, np.arange(3)).argmax() == ranker.score_questions(digit_query).argmax() == 0
    assert not ranker.score_questions(empty_query).any()
