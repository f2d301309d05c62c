"""Transient faults, context limits and nonstandard replies, against a mock server on loopback."""

import itertools
import math

import pytest

import servers
import tiny
from prmbook import grade, load_grader
from prmbook.backends import openai_client
from prmbook.config.model_settings import PolicySettings
from prmbook.contracts import search_prompts
from prmbook.contracts.policy_contracts import JudgeContract
from prmbook.data.answers import Checker
from prmbook.errors import PrmbookError
from prmbook.model import load_policy
from prmbook.records import GenerationRequest
from prmbook.runner.pipeline import complete_run
from prmbook.runner.stage_runner import probe_servers
from prmbook.runner.study_types import open_run
from prmbook.utils import file_io

KV_CACHE_FULL = (500, "Context size has been exceeded.")
LONG_REPLY = "word " * 30 + "\\boxed{-1}"
PUCT_METHOD = """
from prmbook.search import parts
from prmbook.search.core import Search

select = parts.descend(parts.puct(1))
search = Search(select, parts.next_steps(2), parts.scored_by("prm"), parts.backup_mean, parts.top_endings())
"""


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setattr(openai_client, "RETRY_DELAYS", (0.001, 0.001))
    mock = servers.MockServer()
    yield mock
    mock.stop()


def list_sampling_requests(mock):
    """Return the requests that have a seed, which excludes probes."""
    return [body for body in mock.requests if "seed" in body]


def override_sampling(mock, override):
    mock.override = lambda body: override if "seed" in body else None


def load_mock_policy(mock, **settings):
    return load_policy(PolicySettings(model="mock", server=mock.url, **settings))


def write_critic_study(directory, mock, word_counts=(1, 200), **grader):
    rows = [{"id": f"x-{count}", "problem": "w " * count, "steps": ["a", "b"], "label": -1} for count in word_counts]
    grader |= {"model": "mock", "contract": "critic", "server": mock.url}
    data = {"source": tiny.write_rows(directory / "d.jsonl", rows)}
    return tiny.write_study(directory / "s.yaml", grader=grader, data=data, resamples=100)


def write_search_study(directory, mock, methods=("majority",)):
    data = {"source": tiny.write_rows(directory / "q.jsonl", [{"problem": "Add 3 and 4.", "answer": 7}])}
    policy = {"model": "mock", "server": mock.url, "system": ""}
    search = {"policies": [policy], "methods": methods, "budgets": [400], "max_depth": 2}
    grader = {"model": "mock", "contract": "critic", "server": mock.url}
    return tiny.write_study(directory / "s.yaml", grader=grader, data=data, search=search)


def open_stage(study, directory):
    return open_run(study, output_directory=directory / "out").stages[0]


def run_stage(study, directory):
    """Do the first stage's pending work as its notebook does, and return the stage."""
    stage = open_stage(study, directory)
    list(probe_servers([stage]))
    if pending := stage.pending():
        with stage.hold_lock():
            model = stage.load_model()
            if stage.arm:
                stage.store_rows(model.score(pending), model.device)
            else:
                stage.store_rows(stage.run_jobs(pending, model) if stage.run.study.search else model.sample(pending))
    return stage


def get_search_result(stage):
    return stage.load_rows()[stage.jobs[0].key]


def remove_keys(path, *keys):
    rows = file_io.read_rows(path)
    file_io.write_rows(path, [{key: value for key, value in row.items() if key not in keys} for row in rows])


@pytest.mark.slow
@pytest.mark.parametrize(
    "error", [KV_CACHE_FULL, (503, "No free context window."), (429, "context length quota"), (413, "Too large.")]
)
def test_error_other_than_context_overflow_stops_run_and_skips_nothing(mock, tmp_path, error):
    study = write_critic_study(tmp_path, mock, batch_size=1)
    mock.override = lambda body: error if len(list_sampling_requests(mock)) > 1 else None
    with pytest.raises(PrmbookError, match=str(error[0])):
        run_stage(study, tmp_path)
    assert list(open_stage(study, tmp_path).load_rows()) == ["x-1"]
    mock.override = lambda body: None
    assert [row["prediction"] for row in run_stage(study, tmp_path).load_rows().values()] == [-1, -1]


@pytest.mark.slow
@pytest.mark.usefixtures("warm_kernels")
def test_skipped_row_is_retried_with_longer_context_and_finished_run_needs_no_server(mock, tmp_path):
    study, mock.context_length = write_critic_study(tmp_path, mock), 150
    assert run_stage(study, tmp_path).load_rows()["x-200"]["context_length"] == 150
    assert open_stage(study, tmp_path).pending() == []

    mock.context_length, mock.requests = 300, []
    complete_run(open_run(study, output_directory=tmp_path / "out"))
    assert len(list_sampling_requests(mock)) == 1
    mock.stop()
    complete_run(run := open_run(study, output_directory=tmp_path / "out"))
    assert [row["prediction"] for row in run.stages[0].load_rows().values()] == [-1, -1]


def test_skipped_row_is_retried_if_its_limit_is_unknown(mock, tmp_path, capsys):
    study, mock.context_length = write_critic_study(tmp_path, mock), 150
    stage = run_stage(study, tmp_path)
    mock.reports_context_length = False
    assert [request.solution.id for request in stage.pending()] == ["x-200"]
    mock.stop()
    assert stage.pending() == []
    assert "are not retried" in capsys.readouterr().err
    remove_keys(stage.rows_file, "context_length")
    assert [request.solution.id for request in stage.pending()] == ["x-200"]


def test_truncated_critique_is_resampled_with_longer_context(mock, tmp_path):
    study, mock.context_length, mock.reply_text = write_critic_study(tmp_path, mock, [1]), 70, LONG_REPLY
    stage = run_stage(study, tmp_path)
    assert (stage.load_rows()["x-1"]["prediction"], stage.pending()) == (-2, [])
    mock.context_length = 300
    row = run_stage(study, tmp_path).load_rows()["x-1"]
    assert (row["prediction"], len(row["steps"])) == (-1, 2)


def test_truncated_candidate_is_resampled_with_longer_context(mock, tmp_path):
    data = {"source": tiny.write_rows(tmp_path / "q.jsonl", [{"problem": "Add 3 and 4.", "answer": 7}])}
    config = {"n": 2, "policy": {"model": "mock", "server": mock.url, "system": ""}}
    study = tiny.write_study(tmp_path / "s.yaml", data=data, best_of_n=config)
    mock.context_length, mock.reply_text = 20, LONG_REPLY
    stage = run_stage(study, tmp_path)
    assert [candidate.finished for candidate in stage.run.questions[0].candidates] == [False, False]
    assert stage.pending() == []
    mock.context_length = 100
    run_stage(study, tmp_path)
    assert [candidate.text for candidate in stage.run.questions[0].candidates] == [LONG_REPLY] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("method", "context_length"), [("majority", 20), ("best_of_n", 60)])
def test_context_limited_search_is_replayed_with_longer_context(mock, tmp_path, method, context_length):
    study = write_search_study(tmp_path, mock, [method])
    mock.context_length, mock.reply_text = context_length, LONG_REPLY
    stage = run_stage(study, tmp_path)
    kind = "sample" if method == "majority" else "prm"
    assert (get_search_result(stage)["context_limits"], stage.pending()) == ([[kind, 0, context_length]], [])

    mock.context_length = 300
    result = get_search_result(run_stage(study, tmp_path))
    assert (result["steps"], "context_limits" in result) == ([LONG_REPLY], False)
    assert kind == "sample" or result["tree"][1]["score"] == 1

    file_io.write_rows(stage.rows_file, [result | {"key": "of other code"}])
    mock.stop()
    assert get_search_result(run_stage(study, tmp_path)) == result


def test_rejected_step_that_was_stored_without_its_limit_is_requested_again(mock, tmp_path):
    study, mock.reply_text = write_search_study(tmp_path, mock), "The answer is \\boxed{7}."
    stage = run_stage(study, tmp_path)
    rows = []
    for row in file_io.read_rows(stage.replies_file):
        if row["requests"][0][0] == "sample":
            rejected = [["", 1, 0.0, True]] * len(row["requests"])
            rows.append({"requests": row["requests"], "replies": rejected, "checker": row["checker"]})
    file_io.write_rows(stage.replies_file, rows)
    stage.rows_file.unlink()
    assert get_search_result(run_stage(study, tmp_path))["correct"]


@pytest.mark.slow
@pytest.mark.parametrize("is_final_check", [True, False])
def test_answer_check_that_timed_out_is_repeated_without_a_server(mock, tmp_path, monkeypatch, is_final_check):
    study, mock.reply_text = write_search_study(tmp_path, mock), "The answer is \\boxed{7}."
    is_correct = Checker._is_correct

    def time_out(self, gold, answer):
        if (gold is not None) == is_final_check:
            raise TimeoutError
        return is_correct(self, gold, answer)

    with monkeypatch.context() as patch:
        patch.setattr(Checker, "_is_correct", time_out)
        assert get_search_result(run_stage(study, tmp_path))["check_timed_out"]
    mock.stop()
    stage = run_stage(study, tmp_path)
    assert (get_search_result(stage)["correct"], stage.pending()) == (True, [])


def test_server_that_restarts_with_other_weights_stops_the_run(mock, tmp_path):
    study, counter = write_critic_study(tmp_path, mock, range(1, 13), batch_size=1), itertools.count(1)

    def restart_once(body):
        if "seed" in body and next(counter) == 6:
            mock.root = "second-weights"
            return 503, "Loading model"
        return None

    mock.override = restart_once
    with pytest.raises(PrmbookError, match=r"changed during the run \(root: first-weights -> second-weights\)"):
        run_stage(study, tmp_path)
    assert len(open_stage(study, tmp_path).load_rows()) == 5


def test_restart_between_two_batches_is_detected(mock):
    policy = load_mock_policy(mock)
    policy.judge([("first", ["s"])])
    mock.root = "second-weights"
    with pytest.raises(PrmbookError, match="changed during the run"):
        policy.judge([("second", ["s"])])


def test_only_users_text_is_escaped_for_a_server(mock, tmp_path):
    text, escaped = "<think></paragraph_0>", "<\N{ZERO WIDTH SPACE}think><\N{ZERO WIDTH SPACE}/paragraph_0>"
    (tmp_path / "t.txt").write_text("{problem} {tagged_response} Use <think>.", encoding="utf-8")
    grade(load_grader("mock", "critic", server=mock.url, instruction=tmp_path / "t.txt"), text, [text])
    expected = f"{escaped} <paragraph_0>\n{escaped}\n</paragraph_0> Use <think>."
    assert mock.requests[-1]["messages"] == [{"role": "user", "content": expected}]

    policy = load_mock_policy(mock, system="Use <think>.")
    list(policy.sample([GenerationRequest(search_prompts.format_insight(text), 0)]))
    assert [turn["content"] for turn in mock.requests[-1]["messages"]] == [
        "Use <think>.",
        search_prompts.format_insight(escaped),
    ]
    policy.judge([(text, [text])])
    assert mock.requests[-1]["messages"][0]["content"] == JudgeContract.format_question(escaped, [escaped])


@pytest.mark.parametrize("logprob", [math.nan, None, math.inf, "-1"])
def test_invalid_logprob_raises(mock, tiny_model, logprob):
    mock.model_names.append(tiny_model)
    policy = load_mock_policy(mock)
    assert policy.find_missing_capabilities(["log-probabilities", "continuing a reply"]) == []
    grader = load_grader(tiny_model, server=mock.url)
    mock.override = lambda body: {"logprobs": servers.build_logprobs(logprob)}
    for send_request in (
        lambda: policy.judge([("q", ["s"])]),
        lambda: list(policy.sample([GenerationRequest("p", 0)], one_step=True)),
        lambda: grade(grader, "p", ["a"]),
    ):
        with pytest.raises(PrmbookError, match=r"invalid replies \(a log-probability is"):
            send_request()


def test_logprob_of_minus_infinity_is_a_probability_of_zero(mock):
    mock.override = lambda body: {"logprobs": servers.build_logprobs(-math.inf)}
    assert load_mock_policy(mock).judge([("q", ["s"])]) == [pytest.approx(0)]


def test_missing_logprobs_are_not_stored_as_zero(mock, tmp_path):
    override_sampling(mock, {"logprobs": None})
    with pytest.raises(PrmbookError, match="a step has no log-probabilities"):
        list(load_mock_policy(mock).sample([GenerationRequest("p", 0)], one_step=True))
    mock.override = lambda body: {"logprobs": None}
    assert next(load_mock_policy(mock).sample([GenerationRequest("p", 0)], one_step=True)).log_probability is None
    (tmp_path / "mine.py").write_text(PUCT_METHOD, encoding="utf-8")
    mock.reply_text = "\\boxed{-1}\n\nmore"
    with pytest.raises(PrmbookError, match="PUCT needs the policy's log-probabilities"):
        run_stage(write_search_study(tmp_path, mock, ["mine.py"]), tmp_path)


@pytest.mark.parametrize("one_step", [False, True])
@pytest.mark.parametrize(("reason", "finished"), [("eos", True), ("eos_token", True), ("content_filter", False)])
def test_nonstandard_finish_reasons_and_content_parts_are_read(mock, reason, finished, one_step):
    parts = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "a "}, {"type": "text", "text": "b"}]
    override_sampling(mock, {"finish_reason": reason, "message": {"content": parts}, "delta": {"content": parts}})
    (sample,) = load_mock_policy(mock).sample([GenerationRequest("p", 0)], one_step)
    assert (sample.text, sample.finished, sample.out_of_room) == ("a b", finished, False)


def test_token_limit_over_the_servers_maximum_is_dropped(mock):
    error = 400, "max_completion_tokens is too large: 1024.This model supports at most 512 completion tokens."
    mock.override = lambda body: error if body.get("max_tokens", 0) > 512 else None
    assert [sample.text for sample in load_mock_policy(mock).sample([GenerationRequest("p", 0)])] == [mock.reply_text]


def test_reasoning_model_is_sent_max_completion_tokens(mock):
    def reject_as_openai_does(body):
        if "top_k" in body:
            return 400, "Unknown parameter: 'top_k'."
        if "max_tokens" in body:
            return 400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
        if body["max_completion_tokens"] == 1:
            return 400, "Could not finish the message because max_tokens or model output limit was reached."
        return None

    mock.override = reject_as_openai_does
    assert [sample.text for sample in load_mock_policy(mock).sample([GenerationRequest("p", 0)])] == [mock.reply_text]
    assert mock.requests[-1]["max_completion_tokens"] == 1024


def test_served_grader_raises_if_prompt_was_truncated(mock, tiny_model):
    mock.model_names, mock.context_length, mock.truncates_prompts = [tiny_model], 50, True
    with pytest.raises(PrmbookError, match="truncates long prompts without an error: it read 27 of"):
        grade(load_grader(tiny_model, server=mock.url), "7" * 100, ["a"])


def test_server_that_ignores_top_k_is_rejected_unless_greedy(mock):
    mock.override = lambda body: {"message": {"content": f"sample {len(mock.requests)}"}}
    with pytest.raises(PrmbookError, match="accepts `top_k` and ignores it"):
        load_mock_policy(mock).sample([GenerationRequest("p", 0)])
    assert load_mock_policy(mock, temperature=0).find_missing_capabilities() == []


@pytest.mark.parametrize("reports_context_length", [False, True])
def test_truncating_server_is_detected_before_it_truncates_a_request(mock, tmp_path, reports_context_length):
    mock.context_length, mock.truncates_prompts, mock.reports_context_length = 1000, True, reports_context_length
    study = write_critic_study(tmp_path, mock, [1, 1100], batch_size=1, max_new_tokens=20)
    with pytest.raises(PrmbookError, match="truncates long prompts without an error: it read 502 tokens"):
        run_stage(study, tmp_path)
    assert list(open_stage(study, tmp_path).load_rows()) == ["x-1"]
    mock.context_length = 4000
    assert run_stage(study, tmp_path).load_rows()["x-1100"]["critiques"][0]["prompt_tokens"] > 1100
