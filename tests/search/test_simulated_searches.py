"""Accuracy and cost of whole searches on a simulated problem."""

from dataclasses import fields
from statistics import fmean

import pandas as pd
import pytest

from prmbook.analysis.search_results import find_underbudgeted_runs
from prmbook.search.context import SearchContext, StepDraw, get_step_texts
from prmbook.search.core import run_method
from prmbook.search.cost_model import CostModel, ModelCost, split_into_words
from prmbook.search.methods import ABLATION, METHODS
from prmbook.search.requests import run_searches
from simulation import CARDS, run_search, simulate_replies

BUDGET = 3200


def run_on_problems(name, budget, problem_count, handler=simulate_replies, cards=CARDS):
    """Run the method `name` on `problem_count` problems, and return their contexts and selected paths."""
    contexts = [SearchContext(f"problem {n}", budget, policy_count=2, cards=cards) for n in range(problem_count)]
    method = (METHODS | ABLATION)[name].search
    searches = {index: run_method(method, context) for index, context in enumerate(contexts)}
    paths = dict(run_searches(searches, handler))
    return contexts, [paths[index] for index in range(problem_count)]


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_guided_methods_find_the_correct_path_with_a_step_level_scorer(name):
    contexts, paths = run_on_problems(name, BUDGET, 200)
    accuracy = fmean(path[-1].text.endswith("is 1.") for path in paths)
    assert accuracy < 0.1 if name == "majority" else accuracy >= 0.85
    assert max(context.total_tokens for context in contexts) <= 1.15 * BUDGET
    for part in METHODS[name].counter_names:
        assert any(context.fired[part] for context in contexts), part


@pytest.mark.parametrize("budget", [30, 100, 300])
def test_method_stays_within_its_budget_or_is_reported_as_underbudgeted(budget):
    rows = []
    for name in METHODS:
        contexts, paths = run_on_problems(name, budget, 20)
        assert all(path[-1].finished for path in paths)
        assert all(context.total_tokens <= 1.15 * budget or context.is_truncated for context in contexts)
        for context in contexts:
            rows.append((name, budget, context.policy_tokens, context.grader_tokens, context.is_truncated))
    table = pd.DataFrame(rows, columns=["method", "budget", "policy_tokens", "grader_tokens", "cut_short"])
    underbudgeted = set(find_underbudgeted_runs(table).method)
    assert ("majority" in underbudgeted, "greedy" in underbudgeted) == (budget < 40, budget < 400)


def test_cost_is_uncached_tokens_times_model_size():
    cost_model = CostModel(lambda kind, _: ModelCost(kind, 3 if kind == "prm" else 1, split_into_words))
    context = SearchContext("a b c", 10**4, cost_model=cost_model)
    (first,) = run_search(context.sample([StepDraw(())]))
    assert context.policy_tokens == 3 + 10
    (second,) = run_search(context.sample([StepDraw(first)]))
    assert context.policy_tokens == 3 + 10 + 10
    run_search(context.sample([StepDraw(first), StepDraw(first, hint="x y")]))
    assert context.policy_tokens == 23 + (2 + 10 + 10), "a repeat is free, and a hint invalidates the cached steps"
    for _ in range(2):
        run_search(context.score_paths("prm", [first, second]))
        assert context.grader_tokens == 3 * (3 + 10 + 10)


def test_search_leaves_exhausted_subtrees_and_visits_each_leaf_once():
    (context,), _ = run_on_problems("le_mcts", 10**6, 1)
    assert context.trees[0].is_exhausted
    assert all(leaf.visits == 1 for leaf in context.trees[0].list_finished_leaves())


def test_results_and_costs_do_not_depend_on_concurrent_searches():
    def get_outcomes(names):
        contexts = {name: SearchContext("p", 500, policy_count=2, cards=CARDS) for name in names}
        searches = {name: run_method(METHODS[name].search, context) for name, context in contexts.items()}
        paths = dict(run_searches(searches, simulate_replies))
        return {name: (paths[name], context.policy_tokens, context.grader_tokens) for name, context in contexts.items()}

    assert get_outcomes(list(METHODS)[::-1]) == {name: get_outcomes([name])[name] for name in METHODS}


@pytest.mark.slow
@pytest.mark.parametrize("name", list(METHODS | ABLATION))
def test_declared_needs_match_the_requests_of_each_method(name):
    actual_needs = set()

    def get_outcomes(cards=CARDS, zero_log_probabilities=False):
        def handle_requests(requests):
            actual_needs.add(requests[0].kind)
            replies = simulate_replies(requests)
            if zero_log_probabilities and requests[0].kind == "sample":
                return [(text, tokens, 0, finished) for text, tokens, _, finished in replies]
            return replies

        contexts, paths = run_on_problems(name, 900, 8, handle_requests, cards)
        return [(get_step_texts(path), context.policy_tokens) for context, path in zip(contexts, paths, strict=True)]

    baseline = get_outcomes()
    actual_needs |= {"log-probabilities"} if get_outcomes(zero_log_probabilities=True) != baseline else set()
    actual_needs |= {"cards"} if get_outcomes([(0, ["one step"])]) != baseline else set()
    assert actual_needs - {"sample", "judge_answers"} == set((METHODS | ABLATION)[name].needs)


def test_search_context_cannot_hold_the_gold_answer():
    assert not {"answer", "gold"} & {field.name for field in fields(SearchContext)}
    with pytest.raises(AttributeError):
        SearchContext("p", 1).gold = "1"

    def assert_no_gold(requests):
        assert not any(request.gold for request in requests)
        return simulate_replies(requests)

    assert all(run_on_problems(name, 500, 1, assert_no_gold)[1][0][-1].finished for name in METHODS)
