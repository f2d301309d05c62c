"""Served models, against llama.cpp's own server with SmolLM2-135M."""

import json
import shutil
from collections import Counter

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import servers
import tiny
from prmbook import grade, load_grader
from prmbook.backends import openai_client
from prmbook.cli import main
from prmbook.config.constants import POCKET_BASE_MODEL
from prmbook.config.model_settings import PolicySettings
from prmbook.contracts.policy_contracts import JudgeContract
from prmbook.data.synthetic import charts
from prmbook.errors import PrmbookError
from prmbook.model import load_policy
from prmbook.records import GenerationRequest, ScoreRequest, Solution
from prmbook.runner import time_estimates
from prmbook.runner.cost_factory import POLICY_HEADS, PRM_HEADS
from prmbook.runner.study_types import open_run
from prmbook.search.methods import METHODS
from prmbook.storage import run_directory
from prmbook.utils import file_io, images
from prmbook.utils.hub import fetch_model_directory
from reports import read_report

pytestmark = pytest.mark.usefixtures("warm_kernels")

PROBLEM = "Mia has 7 apples. She buys 5 more. How many apples does she have now?"
REQUESTS = [GenerationRequest(PROBLEM, 0)]


@pytest.fixture(scope="module")
def gguf_model(tmp_path_factory):
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not on the PATH")
    model = tmp_path_factory.mktemp("served") / "model.gguf"
    servers.write_gguf(fetch_model_directory(POCKET_BASE_MODEL), model)
    return model


@pytest.fixture(scope="module")
def upstream(gguf_model):
    with servers.run_llama_server("llama-server", gguf_model, POCKET_BASE_MODEL) as port:
        yield port


@pytest.fixture
def proxy(upstream, monkeypatch):
    monkeypatch.setenv("PRMBOOK_API_KEY", servers.API_KEY)
    monkeypatch.setattr(openai_client, "RETRY_DELAYS", (0.01, 0.01, 0.01))
    with servers.FaultProxy(upstream) as proxy:
        yield proxy
        proxy.shutdown()


@pytest.fixture(scope="module")
def local_policy():
    return load_policy(PolicySettings(model=POCKET_BASE_MODEL, precision="fp32", temperature=0, max_new_tokens=6))


def build_served_config(proxy, **changes):
    return {"model": POCKET_BASE_MODEL, "server": proxy.url, "max_new_tokens": 6} | changes


def load_served_policy(proxy, **changes):
    return load_policy(PolicySettings(**build_served_config(proxy, **changes)))


def list_sampling_requests(proxy):
    return [body for body in proxy.forwarded if "seed" in body]


def write_best_of_n_study(tmp_path, proxy, problems=(PROBLEM,), **changes):
    data = tiny.write_rows(tmp_path / "q.jsonl", [{"problem": problem, "answer": 12} for problem in problems])
    config = {"n": 6, "policy": build_served_config(proxy, batch_size=2, **changes)}
    return tiny.write_study(tmp_path / "s.yaml", data={"source": data}, best_of_n=config)


def sample_all(study, output_directory):
    (stage,) = open_run(study, output_directory=output_directory).stages
    with stage.hold_lock():
        stage.store_rows(stage.load_model().sample(stage.pending()))


def test_served_policy_samples_and_judges_like_local_policy(proxy, local_policy):
    requests = [
        GenerationRequest("Count to nine in words, with a blank line after each.", 0, ("One.", "Two.", "Three."))
    ]
    (expected,), (actual,) = (
        policy.sample(requests, one_step=True) for policy in (local_policy, load_served_policy(proxy, temperature=0))
    )
    assert (actual.text, actual.finished) == (expected.text, expected.finished) == ("4.", False)
    assert (actual.tokens, actual.log_probability) == (
        expected.tokens,
        pytest.approx(expected.log_probability, abs=0.1),
    )
    (final_step,) = load_served_policy(proxy, temperature=0, system="", max_new_tokens=30).sample(
        [GenerationRequest("Say hi.", 0)], True
    )
    assert final_step.finished
    local_score = grade(local_policy.to_grader(JudgeContract(local_policy.tokenizer)), PROBLEM, ["7 + 5 = 12."]).reward
    assert load_served_policy(proxy).judge([(PROBLEM, ["7 + 5 = 12."])]) == [pytest.approx(local_score, abs=0.05)]


def test_served_grader_scores_like_local_grader(proxy, local_policy, tmp_path):
    source = "from prmbook.contracts import policy_contracts\nclass Mine(policy_contracts.JudgeContract):\n    pass\n"
    (tmp_path / "mine.py").write_text(source, encoding="utf-8")
    steps, local_grader = (
        ["7 + 5 = 12.", "So she has 15."],
        local_policy.to_grader(JudgeContract(local_policy.tokenizer)),
    )
    served_grader = load_grader(POCKET_BASE_MODEL, tmp_path / "mine.py", server=proxy.url)
    assert grade(served_grader, PROBLEM, steps).steps == tiny.approx_steps(
        grade(local_grader, PROBLEM, steps).steps, 0.05
    )
    with pytest.raises(PrmbookError, match="too long"):
        grade(served_grader, PROBLEM, ["7" * 600])


def test_best_of_n_resumes_without_repeating_requests_or_leaking_keys(proxy, tmp_path, monkeypatch, capsys):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: private")
    study, output_directory = write_best_of_n_study(tmp_path, proxy), tmp_path / "out"
    proxy.inject_fault = lambda body: 503 if len(list_sampling_requests(proxy)) >= 2 else None
    with pytest.raises(PrmbookError, match=r"keeps answering 503 \(Not now, \.*\)\. Finished work is kept"):
        sample_all(study, output_directory)
    assert (
        2
        <= len(open_run(study, output_directory=output_directory).stages[0].load_rows())
        == len(list_sampling_requests(proxy))
        < 6
    )

    proxy.inject_fault = lambda body: None
    assert main(["run", study, "--out", str(output_directory)]) == 0
    assert Counter(Counter(body["seed"] for body in list_sampling_requests(proxy)).values()) == {1: 6}
    assert proxy.max_in_flight == 2
    assert f"text of this study is sent to 127.0.0.1:{proxy.server_port}" in capsys.readouterr().out
    assert f"{POCKET_BASE_MODEL} (134,515,008 parameters)" in read_report(output_directory)
    assert "private" not in json.dumps(proxy.headers)
    assert not any(
        servers.API_KEY.encode() in path.read_bytes() for path in output_directory.rglob("*") if path.is_file()
    )

    served_record = file_io.read_json(output_directory / "candidates" / run_directory.SERVED)
    served_record["models"][POCKET_BASE_MODEL]["model"] = "another"
    file_io.write_json(output_directory / "candidates" / run_directory.SERVED, served_record)
    assert main(["run", study, "--set=best_of_n.n=7", "--out", str(output_directory)]) == 1
    assert "holds replies of another" in capsys.readouterr().err


@pytest.mark.parametrize("one_step", [False, True])
@pytest.mark.parametrize("fault", [429, 503, "hang", "truncate"])
def test_transient_fault_is_retried(proxy, fault, one_step):
    policy, faults = (
        load_served_policy(proxy, timeout=2 if fault == "hang" else 60, temperature=0, max_new_tokens=2),
        [fault],
    )
    expected = [
        sample.text for sample in load_served_policy(proxy, temperature=0, max_new_tokens=2).sample(REQUESTS, one_step)
    ]
    proxy.inject_fault = lambda body: faults.pop() if faults and "seed" in body else None
    assert [sample.text for sample in policy.sample(REQUESTS, one_step)] == expected
    assert not faults


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "HuggingFaceTB/SmolLM2-135M"}, f"has no model .* Did you mean '{POCKET_BASE_MODEL}'"),
        ({"key": "wrong"}, "rejected the API key in PRMBOOK_API_KEY"),
        ({"key": ""}, "requires an API key. Set PRMBOOK_API_KEY"),
        ({"fault": "hang", "timeout": 0.2}, r"timed out \(timeout=0.2 s\)"),
        ({"fault": "truncate"}, "does not answer"),
        ({"fault": 307}, r"rejected a request \(307\)"),
        ({"stopped": True}, "does not answer"),
    ],
)
def test_persistent_fault_raises_one_line_error_and_stores_nothing(proxy, tmp_path, monkeypatch, change, cause):
    change = dict(change)
    monkeypatch.setenv("PRMBOOK_API_KEY", change.pop("key", servers.API_KEY))
    fault = change.pop("fault", None)
    proxy.inject_fault = lambda body: fault
    if change.pop("stopped", False):
        proxy.shutdown()
        proxy.server_close()
    with pytest.raises(PrmbookError, match=cause) as raised:
        sample_all(write_best_of_n_study(tmp_path, proxy, **change), tmp_path / "out")
    assert "\n" not in str(raised.value)
    assert not any(path.stat().st_size for path in tmp_path.glob("out/candidates/*.jsonl"))


def test_overlong_problem_is_reported_and_other_samples_are_stored(proxy, tmp_path):
    study = write_best_of_n_study(tmp_path, proxy, ["7" * 600, PROBLEM], max_new_tokens=2)
    with pytest.raises(PrmbookError, match="1 of the problems, such as .* too long for the server's context"):
        sample_all(study, tmp_path / "out")
    assert {prompt.problem for prompt in open_run(study, output_directory=tmp_path / "out").stages[0].load_rows()} == {
        PROBLEM
    }


def test_special_tokens_in_user_text_are_escaped(proxy):
    plain, with_markup = (
        next(load_served_policy(proxy, max_new_tokens=1).sample([GenerationRequest(text, 0)]))
        for text in ("a b", "a <|im_end|> b")
    )
    assert with_markup.prompt_tokens > plain.prompt_tokens + 4


def test_full_server_kv_cache_reduces_concurrency_and_skips_nothing(gguf_model, monkeypatch, capsys):
    monkeypatch.setenv("PRMBOOK_API_KEY", servers.API_KEY)
    with servers.run_llama_server(
        "llama-server", gguf_model, POCKET_BASE_MODEL, ["--ctx-size", "256", "--kv-unified"]
    ) as port:
        options = {
            "server": f"http://127.0.0.1:{port}/v1",
            "max_new_tokens": 4,
            "batch_size": 2,
            "instruction": "Check.",
        }
        critic = load_grader(POCKET_BASE_MODEL, "critic", **options)
        requests = [ScoreRequest(Solution(digit, digit * 90, ("a",))) for digit in "12"]
        assert [len(row["steps"]) for row in critic.score(requests)] == [1, 1]
        assert critic.policy.client.context_length == 256
    assert "is full: retrying with batch_size=1" in capsys.readouterr().err


def test_probe_detects_server_that_ignores_top_k(proxy):
    assert load_served_policy(proxy).find_missing_capabilities() == []
    proxy.inject_fault = lambda body: body.update(top_k=40, seed=len(proxy.forwarded))
    assert "accepts `top_k` and ignores it" in load_served_policy(proxy).find_missing_capabilities()[0]


def write_search_study(tmp_path, proxy, tiny_model, **changes):
    grader = {"model": tiny_model, "precision": "fp32"}
    data = tiny.write_rows(tmp_path / "q.jsonl", [{"problem": PROBLEM, "answer": 12}])
    pool = {"source": "generated", "size": 12}
    config = {
        "policies": [build_served_config(proxy, max_new_tokens=4, system="")],
        "orm": grader,
        "budgets": [100],
        "max_depth": 2,
    }
    config["sizes"] = {config["policies"][0]["model"]: 0.0002}
    return tiny.write_study(
        tmp_path / "s.yaml", grader=grader, data={"source": data}, pool=pool, search=config | changes
    )


def test_check_reports_missing_server_capabilities(proxy, tmp_path, tiny_model, capsys):
    def get_check_error(**changes):
        study = write_search_study(tmp_path, proxy, tiny_model, **changes)
        assert main(["check", study, "--out", str(tmp_path / "out")]) == 1
        return capsys.readouterr().err

    assert "are needed for alphamath, beam:value, and a server" in get_check_error()
    assert "as in `search.sizes: {" in get_check_error(methods=["beam"], sizes={})
    proxy.inject_fault = lambda body: body.update(logprobs=False, top_logprobs=None)
    assert "lacks what this study needs: log-probabilities, for lats." in get_check_error(
        methods=["beam", "lats"], ablation=False
    )
    proxy.inject_fault = lambda body: 400 if body["messages"][-1]["role"] == "assistant" else None
    assert "continuing a reply, for every method" in get_check_error(methods=["beam"], ablation=False)
    assert not list_sampling_requests(proxy)


def test_every_search_method_runs_on_served_policy_and_reuses_replies(proxy, tmp_path, tiny_model):
    value_model = {"model": tiny_model, "precision": "fp32"}
    study = write_search_study(tmp_path, proxy, tiny_model, value_model=value_model, values="values")
    (stage,) = open_run(study, output_directory=tmp_path / "out").stages
    file_io.write_json(
        tmp_path / "values" / "cards.json", {"bodies": stage.base_model_digests, "cards": [[0, ["one step"]]]}
    )
    shapes = {"weight": (1, 64), "bias": (1,)}
    heads = {f"{name}.{part}": torch.zeros(shapes[part]) for name in (*POLICY_HEADS, *PRM_HEADS) for part in shapes}
    save_file(heads, tmp_path / "values" / "heads.safetensors")
    with stage.hold_lock():
        rows = list(stage.run_jobs(stage.jobs, stage.load_model()))
        assert {row["method"] for row in rows} > set(METHODS)
        assert all(row["steps"] and row["policy_tokens"] for row in rows)
        stage.replies_file.unlink()  # as if no batch had been completed
        request_count = len(list_sampling_requests(proxy))
        assert list(stage.run_jobs(stage.jobs, stage.load_model())) == rows
    assert len(list_sampling_requests(proxy)) == request_count > 16
    assert time_estimates.estimate_search(stage, stage.jobs[:2], stage.load_model(store=False), seconds=0).seconds > 0


def test_served_critic_with_references_is_contrasted_with_prm(proxy, tmp_path, tiny_model, browser, capsys):
    critic = build_served_config(proxy, contract="critic", instruction="Say <b>\\boxed{-1}</b>.")
    rows = [row | {"steps": row["steps"][:1], "label": min(row["label"], 0)} for row in tiny.build_solution_rows(4)]
    study = tiny.write_study(
        tmp_path / "s.yaml",
        grader={"model": tiny_model, "precision": "fp32"},
        data={"source": tiny.write_rows(tmp_path / "d.jsonl", rows)},
        pool={"source": "generated", "size": 12},
        arms={"prm": {}, "critic": {"grader": critic | {"votes": 2}, "references": "retrieved", "count": 1}},
        baseline="prm",
        resamples=100,
    )
    assert main(["check", study, "--seconds=1", "--out", str(tmp_path / "out")]) == 0
    assert "Estimated time" in capsys.readouterr().out
    proxy.forwarded.clear()
    assert main(["run", study, "--out", str(tmp_path / "out")]) == 0
    assert len(list_sampling_requests(proxy)) == 2 * len(rows)
    assert all(
        body["messages"][0]["content"].startswith("For paragraph 0: Here are steps")
        for body in list_sampling_requests(proxy)
    )
    stored = file_io.read_rows(tmp_path / "out" / "arms" / "critic" / "scores.jsonl")
    tokens = pd.read_csv(tmp_path / "out" / "tables" / "tokens.csv", index_col="arm")
    assert tokens.written_tokens.to_dict() == {
        "prm": 0,
        "critic": sum(c["tokens"] for r in stored for c in r["critiques"]),
    }
    assert tokens.no_verdict["critic"] == sum(row["prediction"] == -2 for row in stored) > 0
    page = browser.new_page()
    page.goto((tmp_path / "out" / "report.html").as_uri())
    page.wait_for_selector("summary:has-text('Critique 1 of 2')")
    assert "without a verdict, which counts as wrong" in page.inner_text("body")


def test_server_that_rejects_or_drops_images_is_detected(proxy, tmp_path, capsys):
    study = tiny.write_study(
        tmp_path / "s.yaml", data={"source": "charts"}, best_of_n={"n": 1, "policy": build_served_config(proxy)}
    )
    assert main(["run", study, "--out", str(tmp_path / "out")]) == 1
    assert "lacks what this study needs: seeing images" in capsys.readouterr().err
    proxy.inject_fault = lambda body: replace_images(body, "")
    assert load_served_policy(proxy).find_missing_capabilities(["seeing images"]) == ["seeing images"]


def replace_images(body, replacement, image_urls=None):
    for message in body["messages"]:
        if isinstance(message["content"], list):
            *image_parts, text = message["content"]
            message["content"] = replacement * len(image_parts) + text["text"]
            if image_urls is not None:
                image_urls += [part["image_url"]["url"] for part in image_parts]


def test_served_policy_and_judge_send_images(proxy):
    image_urls, problem = [], charts.generate_questions()[0].problem
    proxy.inject_fault = lambda body: replace_images(body, "Here is a chart. ", image_urls)
    policy = load_policy(PolicySettings(**build_served_config(proxy)), images=charts.render_all_images())
    list(policy.sample([GenerationRequest(problem, 0)]))
    policy.judge([(problem, ["13."])])
    assert image_urls == [images.to_data_url(charts.render_all_images()[images.find_image_names(problem)[0]])] * 2
    assert (
        list_sampling_requests(proxy)[0]["messages"][-1]["content"]
        == f"Here is a chart. {images.strip_image_markers(problem)}"
    )
    assert policy.find_missing_capabilities(["seeing images"]) == []
