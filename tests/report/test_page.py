"""The report page: figures with unusual arm names, LaTeX tables, and maths rendering."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest

import tiny
from prmbook.cli import main
from prmbook.data.solutions import draw_sample, load_solutions
from prmbook.runner.book_export import write_pages

pytestmark = pytest.mark.usefixtures("warm_kernels")

UNUSUAL_NAMES = [
    "_underscore",
    "过程奖励模型-7B",
    "[a] 50% & $b$ é ð*",
    "Llama3.1-8B-PRM-" + "very-long-" * 7,
    "x" * 130,
]


@pytest.fixture(scope="module", params=[2, 20])
def report(request, tmp_path_factory):
    directory, rng, rows = tmp_path_factory.mktemp("page"), np.random.default_rng(0), []
    for arm in [*UNUSUAL_NAMES, *(f"Skywork-o1-Open-PRM-Qwen-2.5-{n}B" for n in range(15))][: request.param]:
        for index in range(60):
            subset, label = ["gsm8k", "数学", "_s"][index % 3], index % 2 - 1
            scores = rng.beta(1 + 2 * -label, 1, 2).tolist()
            rows.append({"id": index, "subset": subset, "arm": arm, "label": label, "step_scores": scores})
    scores = tiny.write_rows(directory / "scores.jsonl", rows)
    assert main(["analyse", scores, "--set", "resamples=200", "--out", str(directory / "out")]) == 0
    return directory / "out"


def test_figures_render_without_warnings(report):
    for path in report.glob("notebooks/*"):
        for cell in json.loads(path.read_bytes())["cells"]:
            assert [output for output in cell.get("outputs", ()) if output.get("name") == "stderr"] == []
    assert {"answer", "f1_by_arm", "contrasts", "calibration"} < {path.stem for path in report.glob("figures/*")}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and booktabs")
def test_latex_tables_compile_with_only_booktabs(report, tmp_path):
    tables = sorted(report.glob("tables/*.tex"))
    assert {"paper_f1", "paper_contrasts"} < {path.stem for path in tables}
    tabulars = "\n\n".join(path.read_text(encoding="utf-8") for path in tables)
    document = f"\\documentclass{{article}}\\usepackage{{booktabs}}\\begin{{document}}\n{tabulars}\n\\end{{document}}"
    (tmp_path / "paper.tex").write_text(document, encoding="utf-8")
    process = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True, input=b"")
    assert process.returncode == 0, process.stdout[-600:]


def test_overflowing_tables_are_marked_on_a_phone_viewport(report, browser):
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.goto((report / "report.html").as_uri())
    page.wait_for_selector(".table.is-cut")
    unmarked = "[...document.querySelectorAll('.table:not(.is-cut)')].filter(t => t.scrollWidth > t.clientWidth + 4)"
    assert page.evaluate(f"{unmarked}.length") == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.fixture
def render_maths(browser, tmp_path):
    """A function that renders texts, and returns for each its plain text, with ▯ for a formula, and its HTML."""
    page = browser.new_page()
    page.goto(write_pages(tmp_path, {}, {}).as_uri())
    return lambda texts: page.evaluate(
        """(texts) => texts.map((text) => {
            const element = document.createElement("div");
            renderMaths(element, text);
            return [[...element.childNodes].map((node) => node.nodeValue ?? "▯").join(""), element.innerHTML];
        })""",
        texts,
    )


def test_formulas_are_rendered_and_prices_stay_text(render_maths):
    prices = ["$5 and $6", "$5 + $6 = $11", "from $ 5 to $ 6", "5$ or 6$", "$20, or x/$4", "\\$5 and \\$6", "$5-$6"]
    maths = {
        "So $ x $ and $y$.": "So ▯ and ▯.",
        "$ 2 + x $ costs $5.": "▯ costs $5.",
        "It is \\boxed{\\frac{1}{2}}.": "It is ▯.",
        "a\n\\begin{align*}\nx &= 1 \\\\\ny &= 2\n\\end{align*}\nb": "a\n▯\nb",
        "\\boxed{$7} or \\boxed{66%} or \\(\\frac{$10}{5}\\)": "▯ or ▯ or ▯",
        "$5$ and \\(6\\), not \\unknown": "▯ and ▯, not \\unknown",
    }
    assert [prose for prose, _ in render_maths([*prices, *maths])] == [*prices, *maths.values()]
    ((_, html),) = render_maths(["$\\mathbb{R} \\mathbb{E} \\overline{AB}$"])
    assert all(part in html for part in ("ℝ", "𝔼", 'class="overline"'))


def test_real_solutions_render_without_raw_latex(render_maths, real_data):
    solutions = draw_sample(load_solutions(str(real_data / "processbench")), 250)
    unrendered_ids = set()
    for solution in solutions:
        if any(re.search(r"\\[a-zA-Z]{2}", prose) for prose, _ in render_maths(list(solution.steps))):
            unrendered_ids.add(solution.id)
    assert len(unrendered_ids) <= 0.01 * len(solutions), sorted(unrendered_ids)
