"""Token prices of a search study, against hand-computed counts.

The checkpoints' tokenizer has one token per byte. A policy's prompt is `<|im_start|>user\\n{problem}<|im_end|>\\n`,
followed by each step and its blank line.
"""

import socket

import pytest

import tiny
from prmbook.benchmarks.checkpoints import train_tokenizer
from prmbook.errors import PrmbookError
from prmbook.runner.study_types import open_run
from prmbook.search.context import BudgetExhausted, Step, StepDraw
from simulation import run_search

PROBLEM = "1 + 1"
VOCABULARY_SIZE = 256 + 3  # bytes and control tokens
PROMPT_TOKENS = 5 + 2  # the problem, then <|im_end|> and a newline
STEP_TOKENS = 2 + 2  # "ab" and a blank line
# Math-Shepherd's prompt is "1 + 1 Step 1: ab ки\nStep 2: ab ки", where " ки" has 5 bytes.
PRM_PROBLEM_TOKENS, PRM_STEP_TOKENS = 5, 9 + 2 + 5

LAYER_PARAMETERS = (64 + 32 + 32) * (64 + 1) + 64 * 64 + 3 * 64 * 128 + 2 * 64  # q, k and v; o; MLP; norms
SMALL_PARAMETERS = 2 * VOCABULARY_SIZE * 64 + 64 + LAYER_PARAMETERS
LARGE_PARAMETERS = SMALL_PARAMETERS + 2 * LAYER_PARAMETERS
SIZE_RATIO = LARGE_PARAMETERS / SMALL_PARAMETERS


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The settings of a checkpoint with one layer, and of one with three."""
    tokenizer, settings = train_tokenizer([], VOCABULARY_SIZE, ()), {}
    for name, layer_count in {"small": 1, "large": 3}.items():
        directory = tmp_path_factory.mktemp(name)
        tiny.save_checkpoint(directory, tokenizer=tokenizer, num_hidden_layers=layer_count)
        settings[name] = {"model": str(directory), "precision": "fp32"}
    return settings


@pytest.fixture
def server_url():
    """The URL of a socket of this test, to which pricing must not connect."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        with pytest.raises(BlockingIOError):
            listener.accept()


def create_context(directory, policies, prm, budget=10**6, **search):
    search |= {"policies": [{"system": ""} | policy for policy in policies], "budgets": [budget], "methods": ["beam"]}
    data = {"source": tiny.write_rows(directory / "questions.jsonl", [{"problem": PROBLEM, "answer": 2}])}
    grader = prm | {"contract": "math-shepherd"}
    study = tiny.write_study(directory / "study.yaml", grader=grader, data=data, search=search)
    return open_run(study, [], directory / "out").stages[0].create_context(PROBLEM, budget)


def handle_requests(requests):
    return [("ab", STEP_TOKENS, 0, False) if request.kind == "sample" else 0.5 for request in requests]


def measure_cost(context, coroutine):
    """Run `coroutine`, and return what it added to (policy_tokens, grader_tokens)."""
    policy_tokens, grader_tokens = context.policy_tokens, context.grader_tokens
    run_search(coroutine, handle_requests)
    return pytest.approx((context.policy_tokens - policy_tokens, context.grader_tokens - grader_tokens))


def build_path(*texts):
    return tuple(map(Step, texts))


def test_policy_pays_for_a_prefix_once(models, tmp_path):
    context = create_context(tmp_path, [models["small"]], models["large"])
    assert measure_cost(context, context.sample([StepDraw(())])) == (PROMPT_TOKENS + STEP_TOKENS, 0)
    assert measure_cost(context, context.sample([StepDraw(())])) == (0, 0)
    assert measure_cost(context, context.sample([StepDraw((), 1), StepDraw((), 2)])) == (2 * STEP_TOKENS, 0)
    assert measure_cost(context, context.sample([StepDraw(build_path("ab"))])) == (STEP_TOKENS, 0)


def test_hint_makes_the_policy_pay_for_the_tokens_after_the_problem_again(models, tmp_path):
    context = create_context(tmp_path, [models["small"]], models["large"])
    run_search(context.sample([StepDraw(())]), handle_requests)
    prefill_tokens = len("\n\nxyz") + 2 + STEP_TOKENS
    draw = StepDraw(build_path("ab"), hint="xyz")
    assert measure_cost(context, context.sample([draw])) == (prefill_tokens + STEP_TOKENS, 0)


def test_fixed_instruction_is_free(models, tmp_path):
    context = create_context(tmp_path, [models["small"] | {"system": "Reason step by step."}], models["large"])
    assert measure_cost(context, context.sample([StepDraw(())])) == (PROMPT_TOKENS + STEP_TOKENS, 0)


@pytest.mark.parametrize("system", ["", "Reason step by step."])
def test_value_head_on_the_policy_pays_only_for_text_that_the_policy_did_not_generate(models, tmp_path, system):
    context = create_context(tmp_path, [models["small"] | {"system": system}], models["large"])
    run_search(context.sample([StepDraw(())]), handle_requests)
    assert measure_cost(context, context.score("value", [build_path("ab")])) == (0, 0)
    assert measure_cost(context, context.score("td_value", [build_path("ab", "xyz")])) == (0, 3)


def test_separate_value_model_pays_for_the_policys_text(models, tmp_path):
    value_model = models["large"] | {"system": ""}
    context = create_context(tmp_path, [models["small"]], models["large"], value_model=value_model)
    run_search(context.sample([StepDraw(())]), handle_requests)
    assert measure_cost(context, context.score("value", [build_path("ab")])) == (0, SIZE_RATIO * (PROMPT_TOKENS + 2))


@pytest.mark.parametrize(
    ("policy", "prm", "size"), [("small", "large", SIZE_RATIO), ("large", "small", 1 / SIZE_RATIO)]
)
def test_prm_pays_for_a_prefix_once_at_its_relative_size(models, tmp_path, policy, prm, size):
    context = create_context(tmp_path, [models[policy]], models[prm])
    one_step, two_steps = build_path("ab"), build_path("ab", "ab")
    assert measure_cost(context, context.score("prm", [one_step])) == (0, size * (PRM_PROBLEM_TOKENS + PRM_STEP_TOKENS))
    assert measure_cost(context, context.score_paths("prm", [two_steps])) == (0, size * PRM_STEP_TOKENS)
    assert measure_cost(context, context.score("ppm", [two_steps])) == (0, 0), "a head shares the PRM's prefixes"


def test_second_policy_pays_for_its_own_prefill_at_its_relative_size(models, tmp_path):
    context = create_context(tmp_path, [models["small"], models["large"]], models["large"])
    run_search(context.sample([StepDraw(())]), handle_requests)
    draw = StepDraw(build_path("ab"), policy_index=1)
    assert measure_cost(context, context.sample([draw])) == (SIZE_RATIO * (PROMPT_TOKENS + 2 * STEP_TOKENS), 0)


def test_request_above_the_budget_is_refused_and_not_charged(models, tmp_path):
    context = create_context(tmp_path, [models["small"]], models["large"], budget=PRM_PROBLEM_TOKENS + PRM_STEP_TOKENS)
    with pytest.raises(BudgetExhausted):
        run_search(context.score("prm", [build_path("ab")]), handle_requests)
    assert (context.total_tokens, context.has_budget) == (0, False)


def test_served_models_are_priced_in_words_by_search_sizes(models, tmp_path, server_url):
    policies = [{"model": name, "server": server_url} for name in ("first", "second")]
    context = create_context(tmp_path, policies, models["large"], sizes={"first": 2, "second": 7})
    sample_tokens = len(["1", " +", " 1", "\n\n"]) + STEP_TOKENS
    assert measure_cost(context, context.sample([StepDraw(())])) == (sample_tokens, 0)
    assert measure_cost(context, context.sample([StepDraw((), policy_index=1)])) == (7 / 2 * sample_tokens, 0)
    prm_cost = LARGE_PARAMETERS / 2e9 * (PRM_PROBLEM_TOKENS + PRM_STEP_TOKENS)
    assert measure_cost(context, context.score("prm", [build_path("ab")])) == (0, prm_cost)


def test_served_model_without_a_size_raises(models, tmp_path, server_url):
    context = create_context(tmp_path, [{"model": "first", "server": server_url}], models["large"])
    with pytest.raises(PrmbookError, match=r"search\.sizes.*first"):
        run_search(context.score("prm", [build_path("ab")]), handle_requests)
