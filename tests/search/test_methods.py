"""The formulas of each search method, on worked examples."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from prmbook.search import annotate, parts
from prmbook.search.context import Annotation, SearchContext, Step, StepDraw, get_step_texts
from prmbook.search.core import Node
from prmbook.search.methods import (
    METHODS,
    alphamath,
    astar,
    forest_of_thought,
    lats,
    le_mcts,
    mulberry,
    rest_mcts,
    rstar_math,
    ts_llm,
)
from prmbook.search.requests import Request, run_searches, submit_requests
from prmbook.training import losses
from simulation import run_search, simulate_replies


def make_node(parent=None, text="s", finished=False, **attributes):
    node = parent.get_or_add_child((*parent.path, Step(text, 1, 0, finished))) if parent else Node()
    vars(node).update(attributes)
    return node


def build_scripted_handler(**replies):
    """Return a request handler that gives the listed `replies` of each kind in order."""
    return lambda requests: [replies[request.kind].pop(0) for request in requests]


# For each first step, in sampling order: its score, and that of the final step after it.
TWO_STEP_SCORES = {"a": (0.9, 0.2), "b": (0.8, 0.5), "c": (0.1, 0.9), "d": (0.4, 0.9), "e": (0.3, 0.9), "f": (0.2, 0.9)}


@pytest.mark.parametrize(
    ("method", "budget", "expected_expansions", "expected_first_step"),
    [
        ("greedy", 29, "a", "a"),  # it commits to the best first step, whose continuation is poor
        ("greedy", 1000, "a", "a"),
        ("beam", 29, "ab", "b"),  # the two best first steps compete
        ("beam", 54, "abcdef", "b"),  # the beam grows with the budget, and a path scores as its worst step
        ("dvts", 29, "ad", "d"),  # the best of "abc" and the best of "def", although "b" beats "d"
    ],
)
def test_baselines_expand_and_choose_the_expected_steps(method, budget, expected_expansions, expected_first_step):
    expansions = set()

    def answer_request(request):
        if request.kind == "prm":
            return TWO_STEP_SCORES[request.steps[0]][len(request.steps) - 1]
        expansions.update(request.steps)
        return ("end", 1, 0, True) if request.steps else ("abcdef"[request.sample_index % 6], 1, 0, False)

    context = SearchContext("p", budget)
    path = run_search(METHODS[method].search(context), lambda requests: list(map(answer_request, requests)))
    assert get_step_texts(path) == (expected_first_step, "end")
    assert expansions == set(expected_expansions)
    assert context.total_tokens <= budget
    assert not context.is_truncated


def test_lats_blends_judge_and_agreement_and_reflects_after_a_failure():
    child = make_node(make_node(), value=lats.combine_judge_and_agreement(0.8, 2 / 5), visits=1)
    assert child.value == approx(0.6)
    parts.backup_mean(child, 1)
    assert (child.value, child.visits) == (approx(0.8), 2)
    hints = set()

    def reject_every_solution(requests):
        hints.update(request.hint for request in requests)
        return [0.0] * len(requests) if requests[0].kind == "orm" else simulate_replies(requests)

    run_search(lats.search(SearchContext("p", 900)), reject_every_solution)
    assert hints - {""}


@pytest.mark.parametrize(("is_annotating", "expected"), [(True, -0.2), (False, 0.2667)])
def test_alphamath_uses_the_terminal_reward_only_in_annotation(is_annotating, expected, monkeypatch):
    root = make_node(value=0.2, visits=2)
    make_node(root, finished=True)
    monkeypatch.setattr(annotate, "Node", lambda: root)
    context = SearchContext("p", 99)
    if is_annotating:
        search = annotate.estimate_alphamath_values(Annotation(context, "1"), 1)
    else:
        search = alphamath.search.grow(context, root, 1)
    handler = build_scripted_handler(value=[0.7], judge_answers=[[{"correct": False}]])
    assert run_search(search, handler).value == approx(expected, abs=1e-4)
    assert parts.puct(1.25)(make_node(make_node(visits=9), value=0.2, prior=0.5, visits=2)) == approx(0.825)


def test_ts_llm_puct_visit_probabilities_and_td_returns():
    node = make_node(make_node(visits=4), value=0.3, prior=0.25, visits=1)
    assert parts.puct(3, 19652)(node) == approx(1.0501, abs=1e-4)
    assert ts_llm.compute_visit_probabilities([3, 1]) == [0.75, 0.25]
    assert annotate.compute_td_returns([0.2, 0.4, 0.9], reward=1) == approx([0.97, 1, 1])


def test_le_mcts_backs_up_and_selects_the_best_child():
    parent = make_node(value=0.5, visits=1)
    best_child = make_node(parent, "a", value=0.9, visits=1)
    parts.optimistic(make_node(parent, "b"), 0.1)
    assert parent.value == approx(0.7)
    assert le_mcts.search.select(parent) is best_child


def test_rest_mcts_rollout_backup_and_quality_targets():
    parent = make_node()
    child, _ = make_node(parent, "a"), make_node(parent, "b", value=0.3, visits=3)
    handler = build_scripted_handler(quality=[0.4, 0.8, 0.5], sample=[("x", 1, 0, False)] * 2)
    parts.backup_visit_weighted(*run_search(rest_mcts.roll_out(SearchContext("p", 99), [child]), handler)[0])
    assert (child.value, child.visits, parent.value) == (approx(0.6), 1, approx(0.375))
    targets = dict(annotate.compute_quality_values(parent, [make_node(child, finished=True)], 0.5))
    assert [targets[node] for node in parent.children] == [0.75, 0.25]


def test_rstar_math_backup_weighted_vote_and_preference_pairs():
    unguided, guided = make_node(make_node()), make_node(make_node(), value=0.6, visits=1)
    for reward in (1, 1, -1):
        parts.backup_mean(unguided, reward)
        parts.backup_mean(guided, reward)
    assert (unguided.value, guided.value) == approx((0.3333, 0.4), abs=1e-4)
    assert losses.compute_preference_loss(torch.ones(1)).item() == approx(0.3133, abs=1e-4)
    root = make_node()
    for text, score in {"A": 0.9, "B": 0.2, "C": 0.2, "D": 0.2}.items():
        make_node(root, f"{text}. The answer is {1 if score > 0.5 else 2}.", finished=True, score=score)
    assert "is 1." in run_search(rstar_math.search.choose(SearchContext("p", 9), root))[-1].text
    annotation = Annotation(SearchContext("p", 10**6), "1")
    root = run_search(annotate.estimate_rstar_values(annotation, ppm_guided=False, rollouts=60))
    pairs = list(annotate.build_preference_pairs(root, annotate.find_solved_leaves(root)))
    assert pairs
    assert all(better.parent is worse.parent and better.path[-1].text.startswith("good") for better, worse in pairs)


@pytest.mark.parametrize(("retry_log_probability", "expected"), [(-0.3, "second"), (-1.1, "first")])
def test_forest_of_thought_counts_votes_and_keeps_the_more_probable_step(retry_log_probability, expected):
    assert forest_of_thought.find_leading_trees([7, 7, -1, 9]) == ([0, 1], 2)
    assert forest_of_thought.find_leading_trees([7, 9]) == ([0, 1], 1)
    handler = build_scripted_handler(sample=[("first", 1, -0.9, False), ("second", 1, retry_log_probability, False)])
    (path,) = run_search(forest_of_thought.sample_with_self_correction(SearchContext("p", 99), [StepDraw(())]), handler)
    assert get_step_texts(path) == (expected,)


def test_mulberry_truncates_at_an_error_and_updates_only_the_parent():
    assert mulberry.truncate_at_first_error([1, 0.5, -0.5, 1]) == [1, 0.5]
    parent = make_node(root := make_node(value=0.1, visits=1), value=0.5, visits=2)
    for text, rating in {"a": 1, "b": 0.5}.items():
        mulberry.search.backup(make_node(parent, text, value=rating), rating)
    assert (parent.value, parent.visits) == (0.625, 4)
    assert (root.value, root.visits) == (0.1, 1)
    assert mulberry.compute_ucb(parent.children[1]) == approx(0.9163, abs=1e-4)
    make_node(parent, "error", value=-1, score=0)
    assert mulberry.build_negative_sibling_hint(parent) == f"error {mulberry.RETHINK}"


def test_reflective_path_inserts_the_worst_failed_sibling():
    first = make_node(make_node(), "first", value=0.3)
    leaf = make_node(first, "correct", finished=True, value=1)
    assert annotate.build_reflective_path(leaf) is None
    make_node(first, "weak", value=-0.2)
    make_node(first, "error", value=-1)
    assert annotate.build_reflective_path(leaf) == ("first", f"error {mulberry.RETHINK}", "correct")


def test_astar_convergence_card_score_and_card_contents():
    assert astar.has_converged([4, 4, 4, 5], threshold=0.7)
    assert not astar.has_converged([4, 4, 4, 5], threshold=0.75)
    assert (annotate.score_card(0.8, 2), annotate.score_card(0.9, 5)) == approx((0.66, 0.605))
    complexity, actions = run_search(annotate.build_thought_card(SearchContext("1 and 2.5", 10**6)))
    assert complexity == 2
    assert set(actions) <= set(annotate.ACTIONS)


def test_thought_card_is_chosen_by_q_and_not_by_its_first_reward(monkeypatch):
    rewards = iter([0.9, 0.6, 0.1, 0.1, 0.0, 0.0, 0.0, 0.0])  # four actions, then the four after the best of them
    monkeypatch.setattr(parts, "compute_self_consistency", lambda groups: next(rewards))
    monkeypatch.setattr(astar, "has_converged", lambda groups: False)

    def handle_requests(requests):
        steps = [(f"{request.hint} {len(request.steps)}", 1, 0, len(request.steps) > 1) for request in requests]
        return steps if requests[0].kind == "sample" else simulate_replies(requests)

    _, actions = run_search(annotate.build_thought_card(SearchContext("p", 10**6), rollouts=2), handle_requests)
    assert actions == ["one step"]


def test_ar_mcts_monte_carlo_values_and_losses(monkeypatch):
    root = make_node(value=0.5, visits=1)
    monkeypatch.setattr(annotate, "Node", lambda: root)
    judgements = [[{"correct": is_correct} for is_correct in (True, True, True, False)]]
    handler = build_scripted_handler(retrieve=[["x"]], sample=[("s", 1, 0, True)] * 3, judge_answers=judgements)
    run_search(annotate.estimate_monte_carlo_values(Annotation(SearchContext("p", 99), "1"), iterations=1), handler)
    assert (root.children[0].value, root.value) == (0.75, 0.625)
    assert losses.compute_preference_loss(torch.tensor([2.0]), beta=0.3).item() == approx(0.4375, abs=1e-4)
    soft_loss = losses.compute_soft_cross_entropy(torch.tensor(0.8).logit(), torch.tensor(0.75))
    assert soft_loss.item() == approx(0.5697, abs=1e-4)


@given(st.lists(st.integers(0, 4), max_size=12), st.integers(1, 5))
def test_run_searches_keeps_batches_full_and_routes_each_reply_to_its_search(lengths, max_concurrency):
    batches = []

    async def search(index):
        return [(await submit_requests([Request("prm", str(index), (), turn)]))[0] for turn in range(lengths[index])]

    def handle_requests(requests):
        batches.append([int(request.problem) for request in requests])
        return [(int(request.problem), request.sample_index) for request in requests]

    searches = ((index, search(index)) for index in range(len(lengths)))
    results = dict(run_searches(searches, handle_requests, max_concurrency=max_concurrency))
    assert results == {index: [(index, turn) for turn in range(length)] for index, length in enumerate(lengths)}
    for batch_index, batch in enumerate(batches):
        assert len(batch) == min(max_concurrency, len(set().union(*batches[batch_index:])))
