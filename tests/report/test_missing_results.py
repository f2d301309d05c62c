"""Reports in which a grader fails, a candidate is truncated or too long, or a search has no run."""

import pandas as pd
import pytest

import tiny
from prmbook.analysis.loading import load_results
from prmbook.backends.critic_grader import CriticGrader
from prmbook.backends.protocols import SamplingBackend
from prmbook.cli import main
from prmbook.contracts.critic_contract import CriticContract
from prmbook.records import CompletionOutput
from prmbook.report.browser import build_search_data
from prmbook.report.renderer import render_page
from prmbook.runner.study_types import open_run
from prmbook.utils import file_io
from reports import read_report

pytestmark = pytest.mark.usefixtures("warm_kernels", "stub_server")

CRITIC = {"model": "judge", "contract": "critic", "server": "http://127.0.0.1:8000/v1"}


class StubSampler(SamplingBackend):
    """`get_reply` maps a prompt's text to the reply, or to None if the prompt is too long."""

    def __init__(self, get_reply):
        self.get_reply = get_reply

    def sample(self, requests):
        for request in requests:
            text = self.get_reply(request.problem)
            yield CompletionOutput(request, text or "", 3 if text else 0, None, bool(text), not text, prompt_tokens=10)


def analyse_critics(directory, rows, reply_functions, **settings):
    data = {"source": tiny.write_rows(directory / "data.jsonl", rows)}
    graders = dict.fromkeys(reply_functions, CRITIC)
    study = tiny.write_study(directory / "s.yaml", graders=graders, data=data, resamples=100, **settings)
    for stage in open_run(study, output_directory=directory / "out").stages:
        if stage.arm:
            grader = CriticGrader(StubSampler(reply_functions[stage.arm]), CriticContract())
            with stage.hold_lock():
                stage.store_rows(grader.score(stage.build_requests()), "stub")
    assert main(["analyse", str(directory / "out")]) == 0
    return directory / "out"


def read_table(output_directory, name):
    return pd.read_csv(output_directory / "tables" / f"{name}.csv")


def open_report(browser, output_directory):
    page = browser.new_page()
    page.goto((output_directory / "report.html").as_uri())
    page.wait_for_selector("#shown > *")
    return page


def judge_correctly(prompt):
    return r"\boxed{0}" if "wrong step" in prompt else r"\boxed{-1}"


def test_best_of_n_reports_failed_graders_and_long_or_truncated_candidates(tmp_path, browser):
    rows = []
    for index in range(4):
        texts = [r"LONG wrong step \boxed{2}", r"Hence \boxed{1}"] if index else ["LONG wrong step", r"\boxed{1}"]
        reasons = ["stop" if index else "length", "stop"]
        rows.append({"problem": f"p{index}", "answer": 1, "completions": texts, "finish_reason": reasons})
    reply_functions = {
        "silent": lambda prompt: "No idea.",
        "partial": lambda prompt: "No idea." if "p1" in prompt else judge_correctly(prompt),
        "short": lambda prompt: None if "LONG" in prompt else r"\boxed{0}",  # reward 0 still outranks no score
    }
    output_directory = analyse_critics(tmp_path, rows, reply_functions, best_of_n={})

    accuracy = read_table(output_directory, "best_of_n").query("n == 2").set_index("method").accuracy
    methods = ["random", "prm_product:short", "prm_min:short", "weighted_vote:short"]
    assert accuracy[methods].tolist() == [50, 100, 100, 100]
    assert "prm_product" not in accuracy
    counts = read_table(output_directory, "candidates").iloc[0]
    assert counts[["problems", "unparsed", "cut off", "too long for a grader"]].tolist() == [4, 0, 1, 4]
    contrasts = read_table(output_directory, "selector_contrasts")
    assert set(contrasts.verdict[contrasts.second.str.endswith(":partial")]) == {"failed"}
    assert "Grader silent failed" in (output_directory / "tables/paper_best_of_n.tex").read_text(encoding="utf-8")

    page = open_report(browser, output_directory)
    headline = page.inner_text("#answer")
    assert "Grader silent failed: it named no step for any candidate." in headline
    assert "Grader partial failed to give a verdict on 2 of 8 candidates." in headline
    assert "Too long for grader short: 4 of 8 candidates" in headline
    assert "Truncated: 1 of 8 candidates" in headline
    assert [f"({name})" in headline for name in reply_functions] == [False, False, True]
    page.select_option("#grader", label="short")
    first, last = page.locator("#shown summary").all_inner_texts()
    assert first.endswith("0.00, the top")
    assert last.endswith("truncated · too long for grader short")


def test_critic_that_misses_one_verdict_in_twenty_is_ranked(tmp_path):
    rows = [{"problem": f"p{index}.", "answer": 1, "completions": ["wrong step", r"\boxed{1}"]} for index in range(10)]

    def get_reply(prompt):
        return "No idea." if "p1." in prompt and "wrong step" in prompt else judge_correctly(prompt)

    output_directory = analyse_critics(tmp_path, rows, {"critic": get_reply}, best_of_n={})
    contrasts = read_table(output_directory, "selector_contrasts").set_index(["first", "second"])
    assert contrasts.loc[("random", "prm_product"), ["delta", "verdict"]].tolist() == [50, "higher"]
    report = read_report(output_directory)
    assert "failed to give a verdict on 1 of 20 candidates. Its curves count those as rejected." in report


def test_arm_study_reports_failed_critic_and_long_solutions(tmp_path):
    rows = []
    for index in range(8):
        step = ("LONG " if index >= 4 else "") + ("fine" if index % 2 else "wrong step")
        rows.append({"id": index, "problem": f"p{index}", "steps": [step], "label": -(index % 2)})
    reply_functions = {
        "silent": lambda prompt: "No idea.",
        "short": lambda prompt: None if "LONG" in prompt else judge_correctly(prompt),
        "long": lambda prompt: r"\boxed{-1}" if "p0" in prompt else judge_correctly(prompt),
    }
    output_directory = analyse_critics(tmp_path, rows, reply_functions)
    headline = read_report(output_directory).partition('id="contents"')[0]
    assert "silent failed: it gave no verdict on any solution" in headline
    assert "4 of 8 solutions are too long (4 for short)" in headline
    assert "The highest mean F1 on the remaining solutions is 100.0, from short." in headline
    assert "mean F1 is 85.7 for long and 50.0 for short." in headline
    assert set(read_table(output_directory, "contrasts").query("first == 'silent'").verdict) == {"failed"}
    assert read_table(output_directory, "profile").false_alarms.isna().tolist() == [True, False, False]
    assert "4 of 8 solutions are too long" in (output_directory / "tables/paper_f1.tex").read_text(encoding="utf-8")


def test_search_browser_reports_missing_budget(tmp_path, browser):
    rows = []
    for method, budget in [("majority", 600), ("majority", 1200), ("beam", 1200)]:
        tokens = {"policy_tokens": budget - 100, "grader_tokens": 0}
        outcome = {"id": "q", "subset": "all", "steps": ["s"], "answer": "1", "correct": True}
        rows.append({"key": f"{method}{budget}", "method": method, "budget": budget} | tokens | outcome)
    file_io.write_rows(tmp_path / "search/results-0.jsonl", rows)
    file_io.write_json(tmp_path / "search/results-0.json", {"format": 1, "seed": 0})
    data = build_search_data(load_results(tmp_path))
    render_page(tmp_path / "report.html", "search.html", [], title="t", caveat="", notes=[], shared={}, data=data)

    page = open_report(browser, tmp_path)
    page.select_option("#method", label="beam")
    page.select_option("#budget", label="600")
    for outcome in ("all", "wrong", "right"):
        page.select_option("#outcome", label=outcome)
        assert page.inner_text("#shown") == "No run: beam has no run at a budget of 600 tokens."
        assert page.inner_text("#count") == "0 of 1 problems"
    page.select_option("#budget", label="1200")
    assert "With 1100 of 1200 tokens, beam answered 1" in page.inner_text("#shown")
    assert page.inner_text("#count") == "1 of 1 problems"
