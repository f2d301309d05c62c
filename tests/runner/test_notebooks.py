"""Every notebook, executed on small random models as in JupyterLab, and the book's export.

`-k 05` tests notebook 05 alone. Each test checks the values that the prose states for the worked example, and compares
what the notebook displays with a value that the test computes from the stored rows.
"""

import re
import shutil
from functools import cache
from html import unescape
from statistics import mean

import pandas as pd
import pytest
from safetensors.numpy import load_file

import tiny
from prmbook import grade, paths
from prmbook.cli import main
from prmbook.errors import PrmbookError
from prmbook.runner.analysis_inputs import resolve_analysis_inputs
from prmbook.runner.book_export import write_pages
from prmbook.runner.executor import execute_notebook
from prmbook.runner.run_validation import validate_run
from prmbook.runner.study_types import open_notebook_run, open_run
from prmbook.utils import file_io

pytestmark = pytest.mark.slow

NOTEBOOK_NAMES = sorted(path.stem for path in paths.NOTEBOOKS.glob("*.py"))
PROBLEM, STEPS = "Add 7 and 5.", ["7 + 5 = 12.", "The answer is 12."]
ROUND_PROBLEMS = [f"Mia has {n} apples. She gives away {n - 4}. How many does she have now?" for n in (5, 7, 9)]


def write_studies(root, model):
    """Write the small studies to `root`, and return each notebook's parameters by its number."""
    grader = {"model": model, "precision": "fp32"}
    policy = grader | {"max_new_tokens": 4, "system": ""}
    steps = [{"prompt": f"Pool {n}", "completions": ["1 + 1 = 2"], "labels": [n % 2 == 0]} for n in range(12)]
    pool = {"source": tiny.write_rows(root / "pool.jsonl", steps)}
    data = {"per_subset": 2, "subsets": ["familiar", "longer"]}
    arms = {"A": {}, "B": {"references": "retrieved"}}
    search = {"policies": [policy], "budgets": [400], "max_depth": 2, "methods": ["majority", "beam", "le_mcts"]}
    tiny.write_rows(root / "rounds.jsonl", [{"problem": problem, "answer": 4} for problem in ROUND_PROBLEMS])
    trained_policy = policy | {"model": str(root / "trained-policy"), "max_new_tokens": 16}
    round_search = {"policies": [trained_policy], "budgets": [2000], "max_depth": 3, "methods": ["alphamath"]}
    studies = {
        "arms": {"grader": grader, "data": data, "pool": pool, "arms": arms, "all_steps": True},
        "best-of-n": {"grader": grader, "data": data, "best_of_n": {"n": 2, "policy": policy}},
        "search": {"grader": grader, "data": data, "search": search},
        "training": {"data": data, "training": grader | {"data": {"source": "generated", "size": 48}, "held_out": 8}},
        "rounds": {"grader": grader, "data": {"per_subset": 1, "subsets": ["familiar"]}, "search": round_search},
    }
    for name, config in studies.items():
        tiny.write_study(root / "params" / f"{name}.yaml", resamples=100, **config)
    users = {"arms": (1, 2, 3, 4, 5, 7, 8, 15), "best-of-n": (9, 10), "search": (11, 12, 13), "training": (14, 17)}
    parameters = {number: {"study": f"params/{name}.yaml"} for name, numbers in users.items() for number in numbers}
    parameters[1] |= {"problem": PROBLEM, "solution": "\n\n".join(STEPS)}
    parameters[6] = {"out": "outputs/arms"}
    parameters[11] |= {"n_problems": 4}
    parameters[16] = {"model": model, "precision": "fp32", "per_subset": 1, "rounds": 1, "parts": ["scoring"]}
    parameters[18] = {"study": "params/rounds.yaml", "rounds": 1, "n_problems": 3, "source": "rounds.jsonl"}
    return parameters


def extract_text(notebook):
    """Return the notebook's outputs as one line of text, without HTML tags."""
    texts = []
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            html = re.sub(r"(?s)<style.*?</style>|<.*?>", " ", data.get("text/html", ""))
            texts.append(output.get("text") or unescape(html) or data.get("text/plain", ""))
    return " ".join(" ".join(texts).split())


def read_rows(root, pattern):
    (path,) = (root / "outputs").glob(pattern)
    return file_io.read_rows(path)


def is_flagged_at_first_stage(step):
    return min(step["math"], step["consistency"]) < 0.5


def compute_mean_f1(score_rows):
    """Return ProcessBench's F1 in percent, averaged over subsets. A step is wrong if any score is below 0.5."""
    frame = pd.DataFrame(score_rows)
    flags = [[is_flagged_at_first_stage(step) or step["correctness"] < 0.5 for step in steps] for steps in frame.steps]
    frame["is_hit"] = frame.label == [row.index(True) if any(row) else -1 for row in flags]
    accuracies = frame.groupby(["subset", frame.label == -1]).is_hit.mean().unstack()
    return 100 * (2 * accuracies.prod(axis=1) / accuracies.sum(axis=1)).fillna(0).mean()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("book")
    assert main(["init", str(directory)]) == 0
    return directory


@pytest.fixture(scope="module")
def parameters(root, tiny_model):
    return write_studies(root, tiny_model)


@pytest.fixture(scope="module")
def execute(root, parameters, warm_kernels):
    """A function that executes a notebook once, after what it depends on, and returns it."""

    @cache
    def execute_once(name):
        if name == "06_failure":  # it reads the run that 05 completes
            execute_once("05_contrasts")
        if name == "18_self_training":
            replies = [f"She has fewer.\n\nThe answer is {answer}." for answer in (4, 4, 4, 3)]
            tiny.train_policy(root / "trained-policy", ROUND_PROBLEMS, replies)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(root / "notebooks")
            notebook = execute_notebook(name, root / f"{name}.ipynb", **parameters[int(name[:2])])
        assert "Warning" not in extract_text(notebook)
        assert notebook.cells[-1].outputs
        return notebook

    return execute_once


def test_01_displays_scores_of_given_solution(execute, tiny_grader):
    text, graded = extract_text(execute("01_tour")), grade(tiny_grader, PROBLEM, STEPS)
    assert f"math {graded.steps[0]['math']:.2f}, consistency {graded.steps[0]['consistency']:.2f}" in text
    assert f"A: first error at step {graded.first_error};" in text


def test_02_reports_mean_similarity_of_stored_references(execute, root):
    text = extract_text(execute("02_pool_and_index"))
    assert "among 3. 0.96 Split a drive among 2. 0.80" in text
    steps = [step for row in read_rows(root, "arms/index/references-*.jsonl") for step in row["steps"]]
    similarity = mean(reference["similarity"] for step in steps for reference in step["retrieved"])
    assert f"The mean cosine of a retrieved step is {similarity:.2f}." in text
    assert f"0 of {len(steps)} steps have none" in text


def test_03_bars_copies_in_example_and_finds_none_in_unrelated_pool(execute):
    text = extract_text(execute("03_contamination"))
    assert re.search("0.99 True True True .* 0.93 False True True .* 0.88 False False False", text)
    assert "0 of 4 solutions are contaminated at a guard of 0.95." in text


def test_04_stores_graders_scores_and_counts_flagged_solutions(execute, root, tiny_grader):
    text, rows = extract_text(execute("04_run_arm")), read_rows(root, "arms/arms/A/scores.jsonl")
    solutions = open_run(str(root / "params/arms.yaml")).solutions
    expected = {
        row["id"]: tiny.approx_steps(row["steps"], 1e-5) for row in tiny_grader.score(tiny.build_requests(solutions))
    }
    assert {row["id"]: row["steps"] for row in rows} == expected
    assert f"Arm A scored {sum(len(solution.steps) for solution in solutions)} steps of 4 solutions" in text
    flagged_count = sum(any(map(is_flagged_at_first_stage, row["steps"])) for row in rows)
    assert f"Under rule typing, at a threshold of 0.5, it finds an error in {flagged_count}." in text


def test_05_reports_f1_and_prompt_tokens_of_stored_scores(execute, root):
    text = extract_text(execute("05_contrasts"))
    assert re.search(r"lenient 50\.0+ even 66\.6+7", text)
    assert "The gap is 16.7, and p = 1.00" in text
    rows = {arm: read_rows(root, f"arms/arms/{arm}/scores.jsonl") for arm in "AB"}
    assert f"The highest mean F1 is {max(map(compute_mean_f1, rows.values())):.1f}" in text
    token_counts = [step["prompt_tokens"] for row in rows["B"] for step in row["steps"]]
    assert f"B (retrieved references) {len(token_counts)} {sum(token_counts)}" in text


def test_06_reports_false_alarm_rate_of_stored_scores(execute, root):
    text = extract_text(execute("06_failure"))
    assert "misses 25.00 exact 33.33 early 33.33 late 33.33 offset -0.33" in text
    clean_rows = [row for row in read_rows(root, "arms/arms/A/scores.jsonl") if row["label"] == -1]
    rate = mean(
        any(is_flagged_at_first_stage(step) or step["correctness"] < 0.5 for step in row["steps"]) for row in clean_rows
    )
    assert f"False alarms on clean solutions are {rate:.1%}." in text


def test_07_counts_errors_that_first_stage_catches(execute, root):
    text = extract_text(execute("07_error_types"))
    for arm, label in (("A", "no references"), ("B", "retrieved references")):
        rows = [row for row in read_rows(root, f"arms/arms/{arm}/scores.jsonl") if row["label"] >= 0]
        caught_count = sum(is_flagged_at_first_stage(row["steps"][row["label"]]) for row in rows)
        assert f"{arm} ({label}) catches {caught_count} of {len(rows)} errors" in text


def test_08_applies_holm_correction_and_ranks_by_f1(execute, root):
    text = extract_text(execute("08_leaderboard"))
    assert "X against Z 0.03 X against Y 0.06 Y against Z 0.40" in text
    best_f1 = max(compute_mean_f1(read_rows(root, f"arms/arms/{arm}/scores.jsonl")) for arm in "AB")
    assert f"references) 1 {best_f1:.1f}" in text


def test_09_counts_distinct_and_truncated_samples(execute, root):
    text = extract_text(execute("09_candidates"))
    assert "0.2 0.05 1.0 0.89" in text
    samples = pd.DataFrame(read_rows(root, "best-of-n/candidates/samples-*.jsonl"))
    assert f"8 candidates for 4 problems; on average {samples.groupby('problem').text.nunique().mean():.1f} of" in text
    assert f"{(~samples.finished).sum()} are marked as truncated" in text


def test_10_aggregates_example_rewards_and_scores_every_candidate(execute, root):
    text = extract_text(execute("10_best_of_n"))
    assert re.search("verbose 1 0.894 .* missing step 1 0.911", text)
    assert len(read_rows(root, "best-of-n/arms/A/scores.jsonl")) == 8
    truncated_count = sum(not row["finished"] for row in read_rows(root, "best-of-n/candidates/samples-*.jsonl"))
    assert f"Truncated: {truncated_count} of 8 candidates" in text


def test_11_writes_heads_and_cards_that_search_accepts(execute, root):
    execute("11_values")
    directory = root / "outputs/search/values"
    weights = load_file(directory / "heads.safetensors")
    assert {weights[f"{name}.weight"].size for name in ("value", "td_value", "quality", "ppm", "ar_prm")} == {64}
    overrides = ["search.methods=[alphamath, rest_mcts]"]
    with pytest.raises(PrmbookError, match="has no heads and cards for this policy"):
        validate_run(open_run(str(root / "params/search.yaml"), overrides, root / "unused"))
    validate_run(
        open_run(str(root / "params/search.yaml"), [*overrides, f"search.values={directory}"], root / "unused")
    )


def test_12_prices_example_prefixes_and_totals_stored_tokens(execute, root):
    notebook = execute("12_run_search")
    example_outputs = [
        cell.outputs[0].data["text/plain"] for cell in notebook.cells if "get_prefix_hashes" in cell.source
    ]
    assert example_outputs == ["9", "1"]
    results = pd.DataFrame(read_rows(root, "search/search/results-*.jsonl"))
    policy_tokens, grader_tokens = results.policy_tokens.sum(), results.grader_tokens.sum()
    assert f"12 searches, charged {policy_tokens:,} tokens for writing and {grader_tokens:,}" in extract_text(notebook)


def test_13_reports_accuracy_and_tokens_of_each_method(execute, root):
    text = extract_text(execute("13_search"))
    assert "A 1.38 0.84 B 1.68 0.74" in text
    for method, results in pd.DataFrame(read_rows(root, "search/search/results-*.jsonl")).groupby("method"):
        accuracy, tokens = 100 * results.correct.mean(), (results.policy_tokens + results.grader_tokens).mean()
        assert re.search(rf"{method} {accuracy:.1f} \(.*?\) {tokens:.1f}", text)


def test_14_lowers_held_out_loss_and_saves_adapter(execute, root):
    text = extract_text(execute("14_training"))
    first, *_, last = read_rows(root, "training/training/curve.jsonl")
    assert last["held_out_loss"] < first["held_out_loss"]
    assert f"After {last['update']} updates the held-out loss is {last['held_out_loss']:.3f}." in text
    assert (root / "outputs/training/adapter/adapter_model.safetensors").exists()


def test_15_shows_that_only_pocket_follows_its_reference(execute):
    text = extract_text(execute("15_learning_from_references"))
    scores = re.search(r"pocket (\S+) (\S+) pocket-plain (\S+) (\S+)", text).groups()
    agreeing, contradicting, plain_agreeing, plain_contradicting = map(float, scores)
    assert agreeing - contradicting > max(0.8, plain_agreeing - plain_contradicting)
    assert "Going from A to B" in text


def test_16_displays_measurements_that_it_saves(execute, root):
    text = extract_text(execute("16_speed"))
    measurements = pd.read_csv(root / "outputs/speed/tables/speed.csv").set_index("measure").value
    displayed_rate = float(re.search(r"scoring, steps a second ([\d.]+)", text)[1])
    assert displayed_rate == pytest.approx(measurements["scoring, steps a second"], abs=0.06)
    assert min(measurements) > 0


def test_17_reports_stored_loss_curve(execute, root):
    text = extract_text(execute("17_learning_curves"))
    first, *_, last = read_rows(root, "training/training/curve.jsonl")
    assert f"went from {first['held_out_loss']:.3f} to {last['held_out_loss']:.3f}." in text


def test_18_evaluates_each_round_with_its_own_adapters(execute, root):
    execute("18_self_training")
    directory = root / "outputs/rounds/rounds"
    table = pd.read_csv(directory / "tables/rounds.csv")
    assert set(zip(table.method, table["round"], strict=True)) == {
        (method, round_index) for method in ("the policy alone", "alphamath") for round_index in (0, 1)
    }
    adapters = {str(path) for path in directory.glob("*/adapter")}
    latest = max(directory.glob("search-*.yaml"), key=lambda path: path.stat().st_size).read_text(encoding="utf-8")
    assert set(re.findall(r'"adapter": "(.*?)"', latest)) == adapters
    assert len(adapters) == 2


def test_position_baseline_is_compared_with_run_on_same_data(execute, root, tmp_path):
    execute("05_contrasts")
    execute("14_training")
    assert main(["analyse", str(root / "outputs/training")]) == 0
    sources = [str(root / "outputs" / name) for name in ("arms", "training/tables/position.csv")]
    assert main(["analyse", *sources, "--set=baseline=position", "--out", str(tmp_path)]) == 0
    means = pd.read_csv(tmp_path / "tables/f1.csv").query("subset == 'mean'")
    assert dict(zip(means.arm, means.n, strict=True)) == {"A": 4, "B": 4, "position": 4}


def test_notebook_paths_resolve_against_parent_directory_and_overrides_apply(execute, root, monkeypatch):
    execute("05_contrasts")
    monkeypatch.chdir(root / "notebooks")
    assert sorted(path.stem for path in (root / "notebooks").iterdir()) == NOTEBOOK_NAMES
    for path in ("outputs/arms", "../outputs/arms"):
        assert resolve_analysis_inputs("", [], path, [], exploring=True).sources == [root / "outputs" / "arms"]
    shutil.copy(root / "pool.jsonl", root / "other.jsonl")
    run = open_notebook_run("", ["data.per_subset=1", "pool.source=other.jsonl"], "outputs/arms", exploring=True)
    assert (run.study.data.per_subset, run.study.pool.source) == (1, str(root / "other.jsonl"))
    with pytest.raises(PrmbookError, match="is a list"):
        open_notebook_run("", "data.per_subset=1", "", exploring=True)


def test_error_in_notebook_is_one_line_and_names_notebook_parameters():
    error = PrmbookError("It is taken.\nUse another output directory, or --out. Or add `--set data.files=arms`.")
    (line,) = error._render_traceback_()
    assert line == 'It is taken. Use another `out`, or `out`. Or add `overrides = ["data.files=arms"]`.'


def test_exported_pages_have_links_findings_math_and_highlighting(execute, root, browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(write_pages(root / "book", {name: execute(name) for name in NOTEBOOK_NAMES}, {}).as_uri())
    front_page = page.inner_text("body")
    assert all(text in front_page for text in ("process reward model", "Searching step by step", "2 set-ups of"))
    links = page.eval_on_selector_all("a", "links => links.map((link) => link.getAttribute('href'))")
    assert set(links) == {f"{name}.html" for name in ("index", "glossary", *NOTEBOOK_NAMES)}
    page.click("a:text-is('glossary')")
    assert {"Arm", "Reference", "Guard", "Contract", "Stage", "Rule"} < set(page.locator("td strong").all_inner_texts())
    page.goto((root / "book" / "13_search.html").as_uri())
    assert page.locator(".prose .math.block").count() == page.locator(".prose .math.block math").count() >= 12
    assert page.locator(".code span[style*=color]").count() > 100
    page.goto((root / "book" / "09_candidates.html").as_uri())
    assert "0.89" in page.inner_text("pre:has-text('dtype')")
    assert not errors


@pytest.mark.usefixtures("warm_kernels", "parameters")
def test_book_command_executes_and_exports_copied_notebooks(root, tmp_path, monkeypatch, capsys):
    (tmp_path / "notebooks").mkdir()
    copies = [("09_candidates", "09_candidates", "best-of-n"), ("09_candidates", "19_mine", "best-of-n")]
    for source_name, name, study in [*copies, ("12_run_search", "12_run_search", "search")]:
        source = (root / f"notebooks/{source_name}.py").read_text(encoding="utf-8")
        source = source.replace('study = ""', f"study = {str(root / f'params/{study}.yaml')!r}")
        (tmp_path / f"notebooks/{name}.py").write_text(source, encoding="utf-8")
    monkeypatch.setattr(paths, "NOTEBOOKS", tmp_path / "notebooks")
    monkeypatch.chdir(tmp_path)
    assert main(["book"]) == 0
    book = tmp_path / "outputs/book"
    assert capsys.readouterr().out == f"Book: {book / 'index.html'}\n"
    pages = {path.stem: path.read_text(encoding="utf-8") for path in book.glob("*.html")}
    assert pages.keys() == {"index", "glossary", "09_candidates", "12_run_search", "19_mine"}
    assert "8 candidates for 4 problems" in pages["index"].partition("Your own")[2]
    assert "The run holds 24 searches" in pages["index"], "a brief run has 4 problems per subset"
    assert [name for name, html in pages.items() if "was run briefly" in html] == ["12_run_search"]
    assert (book / "brief/12_run_search/study.json").exists()
    assert not (tmp_path / "outputs/search").exists()
