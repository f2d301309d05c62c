"""Tests on runs stored in format 2: those of `demo`, `demo-best-of-n`, `demo-search` and `demo-training`."""

import tarfile

import pandas as pd
import pytest

from prmbook.cli import main
from prmbook.data.answers import Checker
from prmbook.runner.search_models import SearchModels
from prmbook.runner.search_stage import SearchStage
from prmbook.runner.study_types import open_run

pytestmark = pytest.mark.usefixtures("warm_kernels")

MODEL_OUTPUTS = ("arms/*/scores.jsonl", "candidates/samples-*", "index/[!.]*", "adapter/*", "training/*.jsonl")


@pytest.fixture
def runs_directory(real_data, tmp_path):
    with tarfile.open(real_data / "format-2.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "format-2"


def read_model_outputs(run_directory):
    return {path: path.read_bytes() for pattern in MODEL_OUTPUTS for path in run_directory.glob(pattern)}


def read_tables(run_directory):
    return {path.stem: pd.read_csv(path) for path in run_directory.glob("tables/*.csv")}


def replay_searches(run_directory):
    """Finish the searches with a back end that has the answer check and no model."""
    stage = SearchStage(open_run(str(run_directory)))
    with Checker() as checker, stage.hold_lock():
        models = SearchModels(stage.run, checker, heads={})

        def check_answers(requests):
            assert requests[0].kind == "judge_answers"
            return models(requests)

        stage.store_rows(stage.run_jobs(stage.pending(), check_answers))


@pytest.mark.parametrize("name", ["demo", "best-of-n", "search", "training"])
def test_finished_run_resumes_without_model_and_reproduces_stored_tables(runs_directory, name):
    run_directory = runs_directory / name
    stored_tables, stored_outputs = read_tables(run_directory), read_model_outputs(run_directory)
    if name == "search":
        assert main(["analyse", str(run_directory)]) == 0
        replay_searches(run_directory)
    assert not any(stage.pending() for stage in open_run(str(run_directory)).stages)
    assert main(["run", str(run_directory)]) == 0
    assert read_model_outputs(run_directory) == stored_outputs
    tables = read_tables(run_directory)
    if name == "demo":
        # One more problem is in the pool after an instruction, so the contrasts without such problems change.
        assert [table_set.pop("contamination").contaminated.sum() for table_set in (stored_tables, tables)] == [5, 6]
        for table_set in (stored_tables, tables):
            table_set["contrasts"] = table_set["contrasts"].query("sample == 'all'")
    for table_name, stored_table in stored_tables.items():
        pd.testing.assert_frame_equal(tables[table_name][stored_table.columns], stored_table, obj=table_name)
