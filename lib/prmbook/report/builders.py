"""Build each kind of study's report: the notebooks that analyse it, and the context of its template."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
lazy from nbformat import NotebookNode

from prmbook.analysis.arm_results import ArmResults
from prmbook.analysis.candidate_results import CandidateResults
from prmbook.analysis.loading import load_results
from prmbook.analysis.predictor import NOT_RECORDED
from prmbook.analysis.results import Results
from prmbook.analysis.search_results import SearchResults
from prmbook.analysis.summaries import StudySummarizer
from prmbook.analysis.training_results import TrainingResults
from prmbook.records import Row
from prmbook.report.browser import build_candidate_data, build_search_data, build_solution_data
from prmbook.report.page import Page
from prmbook.report.provenance import describe_arms, describe_candidates, describe_searches, describe_training
from prmbook.report.renderer import render_page
from prmbook.utils import output_registry
from prmbook.utils.model_registry import CAVEAT


@dataclass
class Report:
    output_directory: Path
    notebook_names: list[str]
    template: str
    context: Row
    tables: dict[str, pd.DataFrame] | None = None  # saved in addition to the notebooks' tables

    def write(self, notebooks: Sequence[NotebookNode]) -> Path:
        for name, table in (self.tables or {}).items():
            Page(self.output_directory).save_table(table, name, latex=False)
        path = output_registry.register_output(self.output_directory, "report.html")
        return render_page(path, self.template, notebooks, **self.context)


def _build_header(results: Results) -> Row:
    return {"title": results.options.name, "caveat": CAVEAT if results.caveat else "", "notes": results.notes}


def _build_first_error_table(results: ArmResults) -> pd.DataFrame:
    table = results.predictions.melt(ignore_index=False, value_name="first_error").reset_index()
    table["first_error"] = table.first_error.astype("Int64").mask(table.first_error == NOT_RECORDED)
    return table.join(results.solutions[["subset", "label"]].astype({"label": "Int64"}), on="id")


def _has_several_graders(results: ArmResults) -> bool:
    """Return whether the arms use different models, or are imported without a model name."""
    arm_set = results.arm_set
    models = [arm_set.get_settings(arm_set.get_members(name)[0]).get("model") for name in arm_set.compared_names]
    return len(models) > 1 and len(arm_set.roles) < len(models) and (len(set(models)) > 1 or None in models)


def _describe_flag_counts(results: ArmResults) -> list[str]:
    summarizer = StudySummarizer(results)
    sentences = ["The solutions have no first-error labels, so ProcessBench's F1 and its contrasts do not apply."]
    sentences += summarizer.describe_missing_results()
    for arm in results.arms:
        if arm not in results.predictor.failed_names:
            count = (results.predictions[arm, results.arm_set.get_rules(arm)[0]] >= 0).sum()
            sentences.append(f"{summarizer.format_label(arm)} finds an error in {count:,} of {len(results.ids):,}.")
    return sentences


def _build_arms_report(sources: Sequence[Path], overrides: Sequence[str], output_directory: Path) -> Report:
    results = load_results(sources, overrides, expected=ArmResults)
    is_labelled = results.solution_set.is_labelled
    notebook_names = ["05_contrasts", "06_failure"] if is_labelled else []
    has_step_labels = any(solution.step_labels for solution in results.loaded.solutions.values())
    if has_step_labels or results.has_error_types:
        notebook_names.append("07_error_types")
    if is_labelled and _has_several_graders(results):
        notebook_names.insert(1, "08_leaderboard")
    shared, differing = describe_arms(results)
    context = _build_header(results) | {"results": results, "shared": shared, "differing": differing}
    context["data"] = build_solution_data(results)
    context["flag_summary"] = [] if is_labelled else _describe_flag_counts(results)
    tables = {"first_errors": _build_first_error_table(results)}
    return Report(output_directory, notebook_names, "study.html", context, tables)


def _build_best_of_n_report(sources: Sequence[Path], overrides: Sequence[str], output_directory: Path) -> Report:
    results = load_results(sources, overrides, expected=CandidateResults)
    data = build_candidate_data(results, results.build_table(store_checks=output_directory == results.run))
    context = {"shared": describe_candidates(results), "data": data}
    return Report(output_directory, ["10_best_of_n"], "best_of_n.html", _build_header(results) | context)


def _build_search_report(sources: Sequence[Path], overrides: Sequence[str], output_directory: Path) -> Report:
    results = load_results(sources, overrides, expected=SearchResults)
    context = {"shared": describe_searches(results), "data": build_search_data(results)}
    return Report(output_directory, ["13_search"], "search.html", _build_header(results) | context)


def _build_training_report(sources: Sequence[Path], overrides: Sequence[str], output_directory: Path) -> Report:
    results = load_results(sources, overrides, expected=TrainingResults)
    context = {"shared": describe_training(results), "has_test_data": "data" in results.study.model_fields_set}
    return Report(output_directory, ["17_learning_curves"], "training.html", _build_header(results) | context)


REPORTS: dict[str, Callable[[Sequence[Path], Sequence[str], Path], Report]] = {
    "arms": _build_arms_report,
    "best_of_n": _build_best_of_n_report,
    "search": _build_search_report,
    "training": _build_training_report,
}
