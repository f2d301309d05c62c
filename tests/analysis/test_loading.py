"""`load_results` on every kind of run."""

import pytest

import tiny
from prmbook.analysis.arm_results import ArmResults
from prmbook.analysis.candidate_results import CandidateResults
from prmbook.analysis.loading import load_results
from prmbook.analysis.search_results import SearchResults
from prmbook.analysis.training_results import TrainingResults
from prmbook.errors import PrmbookError

CLASS_BY_RUN = {"demo": ArmResults, "best-of-n": CandidateResults, "search": SearchResults, "training": TrainingResults}


@pytest.mark.parametrize(("name", "results_class"), CLASS_BY_RUN.items())
def test_loader_selects_class_by_run_kind(stored_runs, name, results_class):
    run = stored_runs / name
    for sources in (run, str(run), [run]):
        results = load_results(sources)
        assert type(results) is results_class
    assert results.options.name == results.study.name
    assert results.caveat.startswith("pocket")
    assert load_results(run, ["name=renamed"], expected=results_class).options.name == "renamed"


@pytest.mark.parametrize(("name", "actual_class"), CLASS_BY_RUN.items())
def test_run_of_unexpected_kind_raises(stored_runs, name, actual_class):
    for expected in set(CLASS_BY_RUN.values()) - {actual_class}:
        with pytest.raises(PrmbookError, match=f"{name} is a run of kind '{actual_class.kind}'.*'{expected.kind}'"):
            load_results(stored_runs / name, expected=expected)


def test_only_arms_load_from_several_sources_or_from_files(stored_runs, tmp_path):
    with pytest.raises(PrmbookError, match="search is a run of kind 'search'"):
        load_results([stored_runs / "demo", stored_runs / "search"])
    file = tiny.write_rows(tmp_path / "a.jsonl", [{"id": 0, "label": -1, "prediction": -1}])
    assert load_results(file).hits.all(axis=None)
    for sources in (file, [stored_runs / "search"] * 2):
        with pytest.raises(PrmbookError, match="Expected one run of kind 'search'"):
            load_results(sources, expected=SearchResults)
