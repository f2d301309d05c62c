"""The analysis of recorded results, and its statistics."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from prmbook.analysis.estimates import build_f1_table, resample_arm_f1
from prmbook.analysis.loading import load_results
from prmbook.analysis.stats import compute_f1, compute_interval, resample_f1, resample_rate
from prmbook.cli import main
from reports import read_report

pytestmark = pytest.mark.usefixtures("warm_kernels")

MARKUP = "<img src=x onerror=document.title='run'></script>"
# Goyal and Quadri, "From Similar Examples to Error Types".
PUBLISHED_F1 = {
    "A": [70.0, 72.7, 69.8, 56.8, 67.3],
    "B": [55.1, 50.3, 49.0, 45.7, 50.0],
    "C": [54.1, 54.3, 34.5, 34.2, 44.3],
    "D": [65.7, 61.6, 63.7, 52.5, 60.9],
    "E": [69.0, 66.5, 63.7, 52.5, 62.9],
}
PUBLISHED_CONTRASTS = {  # delta, low, high, gained, lost, uncontaminated delta
    "AB": (-17.3, -25.2, -10.1, 8, 43, -18.8),
    "AC": (-23.0, -31.2, -15.4, 7, 54, -21.1),
    "CB": (5.8, -1.1, 12.8, 29, 17, 2.3),
    "AD": (-6.5, -12.8, -1.5, 5, 16, -5.7),
    "DB": (-10.8, -17.8, -4.7, 8, 32, -13.1),
    "AE": (-4.4, -10.0, 0.6, 4, 12, -1.7),
    "DE": (2.0, -2.2, 6.4, 9, 6, 4.0),
    "EB": (-12.9, -19.0, -7.7, 6, 33, -17.0),
}
PUBLISHED_ARMS = (
    "arms={A: {references: none}, B: {references: retrieved}, C: {references: random}, "
    "D: {references: retrieved, labels: none}, E: {references: retrieved, labels: words}}"
)


def analyse(output_directory, *arguments):
    """Run `prmbook analyse`, and return a function that reads one of its tables by name."""
    assert main(["analyse", *map(str, arguments), "--out", str(output_directory)]) == 0
    tables = output_directory / "tables"
    return lambda name: pd.read_csv(tables / f"{name}.csv", keep_default_na=False, na_values=[""])


def read_section(output_directory, section_id):
    report = read_report(output_directory)
    return report.partition(f'<section id="{section_id}">')[2].partition("</section>")[0]


def load_f1_table(*files, overrides=()):
    results = load_results(files, overrides)
    return build_f1_table(results, resample_arm_f1(results))


def test_analysis_reproduces_published_study(real_data, tmp_path):
    read_table = analyse(tmp_path, real_data / "recorded-study" / "predictions.csv", f"--set={PUBLISHED_ARMS}")
    for arm, rows in read_table("f1").groupby("arm"):
        assert rows.f1.tolist() == pytest.approx(PUBLISHED_F1[arm], abs=0.051)
    pooled = read_table("contrasts").query("subset == 'mean'").set_index(["first", "second", "sample"])
    for (first, second), (delta, low, high, gained, lost, clean_delta) in PUBLISHED_CONTRASTS.items():
        row = pooled.loc[first, second, "all"]
        assert (row.delta, pooled.delta[first, second, "uncontaminated"]) == pytest.approx(
            (delta, clean_delta), abs=0.051
        )
        assert (row.low, row.high) == pytest.approx((low, high), abs=1.5)
        assert (row.gained, row.lost) == (gained, lost)
    profile = read_table("profile").set_index("arm").loc[list("ADEBC")]
    assert profile.false_alarms.tolist() == pytest.approx([16.4, 26.0, 23.3, 34.2, 39.7], abs=0.051)
    assert profile.misses.tolist() == pytest.approx([10.2, 11.0, 13.4, 9.4, 7.9], abs=0.051)
    assert profile.exact.tolist() == pytest.approx([65.8, 62.8, 65.5, 46.1, 38.5], abs=0.051)
    assert profile.early.tolist() == pytest.approx([12.3, 15.9, 13.6, 38.3, 49.6], abs=0.051)
    assert profile.offset.tolist() == pytest.approx([0.32, 0.12, 0.24, -0.63, -1.03], abs=0.0051)
    assert read_table("typing_bounds").loc[0, ["low", "high"]].tolist() == pytest.approx([-19.6, 6.3], abs=0.051)
    report = read_report(tmp_path)
    assert "Adding them lowers mean F1 by 17.3 points" in report
    assert "Retrieving them instead makes no clear difference to mean F1 (+5.8 points" in report
    assert "B (retrieved references, judged in tokens)" in report


def test_undeclared_arms_named_a_to_e_are_ranked_without_roles(real_data, tmp_path, tmp_path_factory, browser):
    """A and B are RLHFlow's Deepseek and Mistral PRMs, C and D Qwen's PRM800K and Math-PRM-7B, and E is Skywork's."""
    directory, sources = tmp_path_factory.mktemp("arms"), (real_data / "processbench-prm-scores").glob("[LQS]*")
    for name, source in zip("ABCDE", sorted(sources), strict=True):
        shutil.copy(source, directory / f"{name}.jsonl.gz")
    read_table = analyse(tmp_path, directory, real_data / "processbench")
    assert read_table("leaderboard").grader.tolist() == list("DCEBA")
    assert len(read_table("paper_contrasts")) == 10
    latex_tables = [path.read_text(encoding="utf-8") for path in tmp_path.glob("tables/*.tex")]
    assert not any("references" in text for text in [read_section(tmp_path, "answer"), *latex_tables])
    assert "Goyal" not in read_section(tmp_path, "limits")

    qwen = read_table("f1").query("arm == 'D' and rule == 'threshold'")
    assert qwen.f1.tolist()[:4] == pytest.approx([83.7, 74.5, 66.6, 67.6], abs=0.051)
    f1_at_half = read_table("threshold").query("threshold == 0.5").f1.tolist()
    assert f1_at_half == pytest.approx(read_table("f1").query("subset == 'mean'").f1.tolist())
    assert read_table("profile").misses.isna().all()
    means = read_table("contrasts").query("subset == 'mean'").set_index(["first", "second"])
    row = means.loc["A", "E"]
    assert (row.verdict, row.p_holm < 0.01) == ("higher", True)
    assert means.loc["B", "E"].p_holm < 0.01
    report = read_report(tmp_path)
    assert "On Omni-MATH: The highest F1 is 67.6, from D. It leads C by 20.2." in report
    assert "(RQ1)" not in report
    assert report.count("These results have no pool of references.") == 1
    assert "<h2>Contamination" not in report

    page = browser.new_page()
    page.goto((tmp_path / "report.html").as_uri() + "#id=gsm8k-124&first=0&second=1")
    assert "its record ends there" in page.wait_for_selector("#shown:has(.step)").inner_text()


def test_prmscore_uses_recorded_verdicts(real_data, tmp_path):
    scores = analyse(tmp_path, real_data / "prmbench")("prmscore").set_index("class")
    assert scores.loc["overall", ["f1", "negative_f1", "prmscore"]].tolist() == pytest.approx(
        [85.1, 44.7, 64.9], abs=0.051
    )
    assert len(scores) == 10
    provenance = read_section(tmp_path, "provenance")
    assert "step_level_validity_labels" in provenance
    assert "threshold" not in provenance


def test_prmscore_with_threshold_uses_recorded_scores(real_data, tmp_path):
    scores = analyse(tmp_path, real_data / "prmbench", "--set=threshold=0.9")("prmscore").set_index("class")
    assert scores.prmscore["overall"] == pytest.approx(60.2, abs=0.051)
    assert "at threshold 0.9." in read_section(tmp_path, "answer")
    assert "step_level_validity_scores" in read_section(tmp_path, "provenance")


def test_injected_effect_note_counts_analysed_sample(stored_runs):
    (note,) = load_results(stored_runs / "demo").notes
    assert "30 of 36 errors are a wrong size" in note
    (note,) = load_results(stored_runs / "demo", ["data.subsets=[longer]"]).notes
    assert "24 solutions" in note
    assert " of 12 errors" in note


@pytest.fixture(scope="module")
def markup_report(tmp_path_factory):
    """The report of two arms on text that would run as a script, a formula or LaTeX if it were not escaped."""
    directory = tmp_path_factory.mktemp("markup")
    steps = [f"It costs $5 and $6, so \\(2*3*4\\) <extra> {MARKUP}", "$\\text{<script>}\\frac{1}{2}$"]
    data = [
        {"id": f"{MARKUP}{n}", "subset": "=1+$x^$", "problem": MARKUP, "steps": steps, "label": n % 2 - 1}
        for n in range(8)
    ]
    data.append(data[0] | {"id": "alone", "subset": "a_b & c"})
    scored = [
        {key: row[key] for key in ("id", "subset", "label")} | {"arm": arm, "step_scores": [first, 0.5]}
        for row in data
        for arm, first in ((MARKUP, 0.9 if row["label"] else 0.1), ("@b", 0.1))
    ]
    files = tiny.write_rows(directory / "data.jsonl", data), tiny.write_rows(directory / "scores.jsonl", scored)
    return directory / "out", analyse(directory / "out", *files)


def test_undefined_f1_has_reason_and_exports_escape_markup(markup_report):
    output_directory, read_table = markup_report
    f1 = read_table("f1")
    assert f1.f1.fillna(-1).tolist() == [100, -1, -1, 0, -1, -1]
    assert f1.undefined_because.iloc[-1] == "a_b & c has no erroneous solutions."
    assert {"'@b", "'=1+$x^$"} < {*f1.arm, *f1.subset}
    assert r"a\_b \& c" in (output_directory / "tables" / "f1.tex").read_text(encoding="utf-8")
    assert MARKUP not in (output_directory / "report.html").read_text(encoding="utf-8")


def test_simulation_table_has_nominal_coverage_and_false_positive_rate(markup_report):
    null, effect = markup_report[1]("simulation").to_numpy()[:, 2:]
    assert (null[0], effect[0]) == pytest.approx((95, 95), abs=2.5)
    assert (null[1], null[2]) == pytest.approx((5, 5), abs=2.5)
    assert effect[2] > 50


@pytest.mark.parametrize("width", [1280, 380])
def test_report_browser_works_offline(markup_report, browser, width):
    page = browser.new_context(viewport={"width": width, "height": 800}, offline=True).new_page()
    errors = []
    page.on("pageerror", errors.append)
    page.on(
        "request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or errors.append(request.url)
    )
    page.goto((markup_report[0] / "report.html").as_uri())
    page.wait_for_selector("#shown .step math")
    assert page.inner_text("#count") == "5 of 9 solutions"
    assert "It costs $5 and $6" in page.inner_text("#shown")
    assert f"<extra> {MARKUP}" in page.inner_text("#shown")
    page.uncheck("#disagree")
    page.click("#next")
    assert page.inner_text(".step.gold > b") == "Step 0: gold error"
    page.select_option("#outcome", label="first right, second wrong")
    assert page.inner_text("#count") == "5 of 9 solutions"
    assert page.locator("#shown .right, #shown .wrong").all_inner_texts() == [" ✓ right", " ✗ wrong"]
    selected_id, link = page.inner_text("#solution option:checked"), page.get_attribute("#link", "href")
    page.select_option("#first", "1")
    assert page.inner_text("#solution option:checked") == selected_id
    page.click("#next")
    page.goto((markup_report[0] / "report.html").as_uri() + link)
    page.wait_for_selector("#shown .right")
    assert page.inner_text("#solution option:checked") == selected_id
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert not page.locator(".code").first.is_visible()
    page.check("#show-code")
    assert page.locator(".code").first.is_visible()
    assert page.title() != "run"
    assert errors == []


@given(st.lists(st.tuples(st.sampled_from("xy"), st.booleans(), st.booleans()), min_size=1, max_size=30))
def test_first_bootstrap_row_equals_observed_f1(rows):
    subsets, is_clean, is_hit = zip(*rows, strict=True)
    solutions = pd.DataFrame(
        {"subset": subsets, "problem": np.arange(len(rows)) // 2, "label": -np.array(is_clean, int)}
    )
    hits = pd.DataFrame({("A", "full"): is_hit})
    draws = resample_f1(solutions, hits, 5)
    for subset, group in solutions.groupby("subset"):
        assert draws[subset][0, 0] == pytest.approx(compute_f1(group.label, hits.loc[group.index])[0], nan_ok=True)


def test_repeated_problems_do_not_narrow_interval():
    units = pd.DataFrame({"subset": "x", "problem": range(50), "hit": np.arange(50) % 3 == 0})
    samples = units, pd.concat([units] * 10)
    once, tenfold = (compute_interval(resample_rate(sample, sample.hit, 500)[:, 0]) for sample in samples)
    assert once == pytest.approx(tenfold)
    assert once[1] < 34 < once[2]


def test_analysis_never_imports_torch():
    code = "import sys, prmbook.runner.pipeline, prmbook.analysis.stats; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_loader_ignores_report_inside_source_directory(tmp_path):
    tiny.write_rows(tmp_path / "a.jsonl", [{"id": n, "label": -(n % 2), "prediction": -1} for n in range(4)])
    first = analyse(tmp_path / "report", tmp_path)("f1")
    assert load_f1_table(tmp_path).arm.tolist() == first.arm.tolist() == ["a", "a"]


def test_threshold_tuned_on_gsm8k_widens_other_intervals(real_data):
    scores = real_data / "processbench-prm-scores" / "Skywork-o1-Open-PRM-Qwen-2.5-7B.jsonl.gz"
    tuned = load_f1_table(scores, overrides=["threshold.tune_on=gsm8k"])
    assert tuned.f1.tolist()[:4] == pytest.approx([75.3, 50.6, 27.7, 22.4], abs=0.051)
    assert (set(tuned.threshold), tuned.subset[tuned.seen].tolist()) == ({0.38}, ["gsm8k"])
    fixed = load_f1_table(scores, overrides=["arms.Skywork-o1-Open-PRM-Qwen-2.5-7B.threshold=0.38"])
    assert fixed.f1.tolist() == tuned.f1.tolist()
    assert ((tuned.high - tuned.low) > (fixed.high - fixed.low))[1:].all(), "tuning widens the other intervals"


def test_group_interval_includes_variance_between_seeds(tmp_path):
    hit_counts = {"same1": 300, "same2": 300, "same3": 300, "apart1": 200, "apart2": 300, "apart3": 400}
    rows = []
    for arm, count in hit_counts.items():
        for n in range(1000):
            label = -(n % 2)
            rows.append({"id": n, "arm": arm, "label": label, "prediction": label if n // 2 < count else 5})
    groups = [f"arms.{arm}.group={arm[:-1]}" for arm in hit_counts]
    table = load_f1_table(tiny.write_rows(tmp_path / "a.jsonl", rows), overrides=groups).query("subset == 'mean'")
    same, apart = (table.set_index("arm").loc[group] for group in ("same", "apart"))
    assert (same.f1, apart.f1) == pytest.approx((60, 60))
    assert same.f1 - same.low == pytest.approx(1.96 * 100 * (0.6 * 0.4 / 1000) ** 0.5, rel=0.1)
    assert apart.f1 - apart.low == pytest.approx(4.303 * 20 / 3**0.5, rel=0.1)  # Student's t, for F1 40, 60 and 80
