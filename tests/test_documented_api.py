"""Run the Python examples of the docs, and check the names, commands and parameters that the docs promise."""

import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import jupytext
import pandas as pd
import pytest

import tiny
from prmbook import cli, grade, paths
from prmbook.backends.protocols import ScoringBackend
from prmbook.config.loader import find_study
from prmbook.contract import Contract
from prmbook.contracts import read_last
from prmbook.records import ScoreRequest, Solution
from prmbook.runner.inputs import questions_of
from prmbook.runner.run import Kind, Run
from prmbook.runner.stages import Stage
from prmbook.runner.study_loader import load_study
from prmbook.search.methods.from_file import read_method

ROOT = Path(__file__).parents[1]
DOCS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC_NAMES = {
    "prmbook": "grade grade_many load_grader reward_function",
    "prmbook.backends.protocols": "SamplingBackend ScoringBackend",
    "prmbook.config.study_config": "StudyConfig",
    "prmbook.contract": "Contract.head Contract.reads Contract.scoring Contract.verdict_ids PathFinder",
    "prmbook.contracts": "read_last",
    "prmbook.contracts.registry": "CONTRACTS",
    "prmbook.data.answers": "Checker.judge",
    "prmbook.grading": "Graded.critiques Graded.first_error Graded.reward Graded.step_rewards",
    "prmbook.model": "load_policy",
    "prmbook.report.builders": "REPORTS",
    "prmbook.runner.stage_runner": "complete",
    "prmbook.runner.study_types": "KINDS",
    "prmbook.search.context": "Annotation BudgetExhausted SearchContext",
    "prmbook.search.core": "Search",
    "prmbook.search.parts": "descend next_steps optimistic puct scored_by top_endings",
    "prmbook.utils.tokenizer": "Tokenizer.encode Tokenizer.single_ids",
}
NOTEBOOK_PARAMETERS = {
    "04_run_arm": "study overrides out arm",
    "11_values": "study source n_problems",
    "16_speed": "vllm seed parts data pool questions model layers precision",
}


def list_code_blocks(language):
    text = "\n".join(path.read_text(encoding="utf-8") for path in DOCS)
    return re.findall(rf"^```(?:{language})\n(.*?)^```", text, flags=re.MULTILINE | re.DOTALL)


def find_example(fragment):
    (example,) = (block for block in list_code_blocks("py|python") if fragment in block)
    return example


def run_example(fragment, **namespace):
    exec(find_example(fragment), namespace)
    return namespace


@pytest.mark.parametrize("module", PUBLIC_NAMES)
def test_public_names_exist(module):
    for name in PUBLIC_NAMES[module].split():
        assert resolve_name(f"{module}:{name}") is not None


@pytest.mark.parametrize("name", NOTEBOOK_PARAMETERS)
def test_documented_notebook_parameters_exist(name):
    cells = jupytext.read(paths.NOTEBOOKS / f"{name}.py").cells
    (cell,) = (cell for cell in cells if "parameters" in cell.metadata.get("tags", ()))
    assert set(NOTEBOOK_PARAMETERS[name].split()) <= set(re.findall(r"^(\w+)(?::.*)? = ", cell.source, re.MULTILINE))


def test_documented_commands_parse_and_name_bundled_studies():
    lines = re.sub(r"\\?\n +", " ", "".join(list_code_blocks("sh")))
    commands = re.findall(r"^(?:prmbook|python run\.py) +((?:run|check|analyse|speed|lab|book|init)\b.*)", lines, re.M)
    assert len(commands) > 20
    for command in commands:
        arguments = cli._build_parser().parse_args(shlex.split(command, comments=True))
        study = getattr(arguments, "study", "demo")
        assert study.endswith(".yaml") or find_study(study).is_file()


@pytest.mark.slow
def test_readme_example_finds_the_wrong_step():
    assert run_example('load_grader("pocket")')["graded"].first_error == 1


def test_checker_example_prints_its_documented_output(tmp_path):
    example = find_example("with Checker()")
    (tmp_path / "example.py").write_text(example, encoding="utf-8")
    command = [sys.executable, "-X", "utf8", tmp_path / "example.py"]
    output = subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout
    assert output.split() == " ".join(re.findall(r"^# (.*)", example, re.MULTILINE)).split()


def test_grade_many_example_fills_a_reward_column(tiny_grader, monkeypatch):
    monkeypatch.setattr("prmbook.load_grader", lambda *_, **__: tiny_grader)
    table = pd.DataFrame(tiny.build_solution_rows(3))
    namespace = run_example("GRPOTrainer", table=table, policy=None, prompts=[], GRPOTrainer=lambda _, **kwargs: kwargs)
    expected = [grade(tiny_grader, row.problem, row.steps).reward for row in table.itertuples()]
    assert list(table.reward) == pytest.approx(expected, abs=1e-4)
    assert "completions" in inspect.signature(namespace["trainer"]["reward_funcs"]).parameters


def test_contract_examples_read_the_last_token(tiny_grader):
    tokenizer = tiny_grader.contract.tokenizer
    mine = run_example("class Mine(Contract)", Contract=Contract, read_last=read_last)["Mine"](tokenizer)
    assert mine.reads("p", ["a", "b"], "") == read_last(tokenizer.encode("p\na\nb"))
    blank_line = run_example("class BlankLine")["BlankLine"](tokenizer)
    expected_ids = tokenizer.bos + tokenizer.encode("p") + tokenizer.encode("a") + tokenizer.encode("\n\n")
    assert blank_line.reads("p", ["a"], "") == read_last(expected_ids)


def test_backend_example_scores_from_the_requested_step():
    namespace = run_example("my_probability", ScoringBackend=ScoringBackend, my_probability=lambda _, step: step / 10)
    (row,) = namespace["Mine"]().score([ScoreRequest(Solution("s", "p", ("a", "b", "c")), start=1)])
    assert (row["id"], row["steps"]) == ("s", [{"score": 0.1}, {"score": 0.2}])


def test_stage_example_lists_questions_without_a_row(tmp_path, tiny_model):
    kinds = run_example("class Annotate", Stage=Stage, Kind=Kind, KINDS={}, questions_of=questions_of)["KINDS"]
    rows = [{"id": name, "problem": f"Problem {name}", "answer": "1", "completions": ["1"]} for name in "ab"]
    data = {"source": tiny.write_rows(tmp_path / "questions.jsonl", rows)}
    study = load_study(
        tiny.write_study(
            tmp_path / "study.yaml", data=data, best_of_n={}, grader={"model": tiny_model, "precision": "fp32"}
        )
    )
    (stage,) = Run(study, kinds["annotation"], tmp_path / "out").stages
    stage.append(stage.rows_file, [{"id": "a"}])
    assert [question.id for question in stage.pending()] == ["b"]


def test_search_method_example_loads(tmp_path):
    (tmp_path / "mine.py").write_text(find_example("parts.descend"), encoding="utf-8")
    method = read_method(tmp_path / "mine.py")
    assert (method.needs, method.counter_names) == (("prm",), ("backtracking",))
