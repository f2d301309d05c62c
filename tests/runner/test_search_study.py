"""Search studies, from the command to the tables."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import prmbook
import tiny
from prmbook.cli import main
from prmbook.errors import PrmbookError
from prmbook.runner import search_methods
from prmbook.runner.run_validation import validate_run
from prmbook.runner.search_stage import SearchStage
from prmbook.runner.study_types import open_run
from prmbook.search.methods import METHODS
from reports import read_report

pytestmark = pytest.mark.usefixtures("warm_kernels")

METHOD_SOURCE = """
from prmbook.search import parts
from prmbook.search.core import Search

select = parts.descend(parts.uct(1))
search = Search(select, parts.next_steps(2), parts.scored_by("prm"), parts.backup_mean, parts.top_endings())
counted = ["backtracking"]
"""


def test_all_methods_run_on_pocket_models_and_replay_stored_replies(tmp_path):
    overrides = ["data.per_subset=1", "data.subsets=[familiar]", "search.budgets=[150, 700]", "search.max_depth=2"]
    assert main(["run", "demo-search", *(f"--set={override}" for override in overrides), "--out", str(tmp_path)]) == 0
    table = pd.read_csv(tmp_path / "tables" / "search.csv")
    assert " ".join(table) == "method budget accuracy low high policy_tokens grader_tokens"
    assert (
        set(METHODS) - {"greedy"}
        <= set(table.method)
        == set(pd.read_csv(tmp_path / "tables" / "search_parts.csv").method)
    )
    assert (table.policy_tokens + table.grader_tokens <= 1.15 * table.budget).all()
    assert "greedy" not in set(table.method[table.budget == 150])
    assert "A budget of 150 is too small for" in read_report(tmp_path)

    stage = SearchStage(open_run("demo-search", overrides, tmp_path))
    stored, models = stage.load_rows(), stage.load_model(store=False)
    assert {row["method"] for row in stored.values()} > set(METHODS)
    for row in stored.values():
        assert row["cut_short"] or row["steps"][0] in {node["text"] for node in row["tree"]}, row["method"]

    def handle_only_answer_checks(requests):
        assert requests[0].kind == "judge_answers"
        return models(requests)

    for row in stage.run_jobs(stage.jobs, handle_only_answer_checks):
        assert list(row["steps"]) == stored[row["key"]]["steps"]


def test_search_key_changes_only_with_code_in_result_sources(tmp_path, tiny_model, monkeypatch):
    package = shutil.copytree(Path(prmbook.__file__).parent, tmp_path / "copy", ignore=shutil.ignore_patterns("assets"))
    monkeypatch.setattr(prmbook, "__file__", str(package / "__init__.py"))
    monkeypatch.setattr(search_methods, "_hash_result_sources", search_methods._hash_result_sources.__wrapped__)
    study = write_search_study(tmp_path, tiny_model, methods=["beam"])
    keys = [open_run(study, output_directory=tmp_path / "out").stages[0].jobs[0].key]
    for name, line, changes_key in [
        ("cli.py", "EDITED = 1\n", False),
        ("runner/cost_factory.py", "EDITED = 1\n", True),
        ("runner/search_methods.py", "EDITED = 1\n", True),
        ("runner/search_values.py", "EDITED = 1\n", True),
        ("search/selectors.py", "EDITED = 1\n", True),
        ("utils/tokenizer.py", "EDITED = 1\n", True),
        ("report/figures.py", "EDITED = 1\n", False),
        ("search/core.py", "# a comment\n", False),
    ]:
        with (package / name).open("a", encoding="utf-8") as source:
            source.write(line)
        keys.append(open_run(study, output_directory=tmp_path / "out").stages[0].jobs[0].key)
        assert (keys[-1] != keys[-2]) == changes_key, name


def write_search_study(directory, model, **search):
    (directory / "mine.py").write_text(METHOD_SOURCE, "utf-8")
    grader = {"model": model, "precision": "fp32"}
    defaults = {"policies": [grader | {"max_new_tokens": 4, "system": ""}], "budgets": [2000], "max_depth": 2}
    data = tiny.write_rows(directory / "q.jsonl", [{"problem": "Mia has 7 apples.", "answer": 7}])
    return tiny.write_study(directory / "s.yaml", grader=grader, data={"source": data}, search=defaults | search)


def test_custom_method_and_prm_need_no_heads_pool_or_orm(tmp_path, tiny_model):
    study = write_search_study(tmp_path, tiny_model, methods=["beam", "mine.py"])
    assert main(["run", study, "--out", str(tmp_path / "out")]) == 0
    assert pd.read_csv(tmp_path / "out/tables/search.csv").method.tolist() == ["beam", "mine"]
    assert not open_run(study, output_directory=tmp_path / "out").stages[0].pending()
    (tmp_path / "mine.py").write_text(METHOD_SOURCE.replace('"prm"', '"orm"'), "utf-8")
    (stage,) = open_run(study, output_directory=tmp_path / "out").stages
    with pytest.raises(PrmbookError, match="asks for 'orm'. Add that to `needs`"):
        list(stage.run_jobs(stage.pending(), stage.load_model()))


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("lats", "needs `search.orm`, for lats"),
        ("forest_of_thought", "needs `pool`, for forest_of_thought"),
        ("rest_mcts", "such as `quality` for rest_mcts"),
        ("baem", "Did you mean 'beam'"),
        ("absent.py", "no such method file"),
    ],
)
def test_validation_names_method_with_missing_requirement(tmp_path, tiny_model, method, message):
    with pytest.raises(PrmbookError, match=message):
        validate_run(
            open_run(write_search_study(tmp_path, tiny_model, methods=[method]), output_directory=tmp_path / "out")
        )
