"""The results of a search run, with one row per search."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from prmbook.analysis.formatting import format_list
from prmbook.analysis.options import CommonOptions, resolve_options
from prmbook.analysis.results import Results
from prmbook.errors import PrmbookError
from prmbook.records import Question, Row
from prmbook.search.methods import ABLATION, METHODS
from prmbook.storage import format_1, run_directory
from prmbook.utils import file_io

MAX_MEAN_OVERSHOOT = 0.15  # as a fraction of the budget
MAX_TRUNCATED_SHARE = 0.5  # of the problems


def find_underbudgeted_runs(rows: pd.DataFrame) -> pd.DataFrame:
    """Return each (method, budget) that exceeds its budget, or mostly has no finished path when the budget ends."""
    costs = rows.assign(tokens=rows.policy_tokens + rows.grader_tokens)
    runs = costs.groupby(["method", "budget"], sort=False, as_index=False)[["tokens", "cut_short"]].mean()
    return runs[(runs.tokens > (1 + MAX_MEAN_OVERSHOOT) * runs.budget) | (runs.cut_short > MAX_TRUNCATED_SHARE)]


class SearchResults(Results):
    kind = "search"
    options: CommonOptions

    def __init__(self, run: Path, overrides: Sequence[str] = ()) -> None:
        super().__init__(run)
        self.run = run
        self.questions: dict[str, Question] = {}
        self.parts: dict[str, list[str]] = {}  # the `fired` keys that distinguish each method
        path, rows = self._read_rows() if self.study else self._read_format_1_rows()
        self.rows = pd.DataFrame(rows)
        if "cut_short" in self.rows:  # format 1 did not enforce budgets
            self._drop_runs(find_underbudgeted_runs(self.rows))
        self.settings = file_io.read_json(path.with_suffix(".json"), {"seed": int})
        self.options = resolve_options(CommonOptions, self.study, overrides, name=run.name, seed=self.settings["seed"])

    def _drop_runs(self, runs: pd.DataFrame) -> None:
        columns = ["method", "budget"]
        self.rows = self.rows[~pd.MultiIndex.from_frame(self.rows[columns]).isin(runs.set_index(columns).index)]
        if self.rows.method.isin(ABLATION).all():
            raise PrmbookError(f"No method of {self.run} can run in its budgets. Add a larger one to `search.budgets`.")
        for budget, rows in runs.groupby("budget"):
            self.notes.append(
                f"A budget of {budget:,} is too small for {format_list(rows.method)}, so there is no row for that."
            )

    def _check_finished(self, missing_count: int) -> None:
        if missing_count:
            raise PrmbookError(f"{self.run} has {missing_count:,} unfinished searches. Resume it with `prmbook run`.")

    def _read_rows(self) -> tuple[Path, list[Row]]:
        search = run_directory.read_description(self.run)["search"]
        self.questions = {question.id: question for question in run_directory.read_questions(self.run)}
        path, self.parts = self.run / "search" / search["results"], search.get("parts", {})
        rows_by_key = {row["key"]: row for row in file_io.read_rows(path, run_directory.SEARCH_SHAPE)}
        keys = []
        for question in self.questions.values():
            for method, budget in search["runs"]:
                keys.append(run_directory.compute_search_key(method, budget, question, search["code"]))
        self._check_finished(len(set(keys) - rows_by_key.keys()))
        return path, [rows_by_key[key] for key in keys]

    def _read_format_1_rows(self) -> tuple[Path, list[Row]]:
        *earlier_paths, path = format_1.list_search_results(self.run)
        rows = file_io.read_rows(path, run_directory.SEARCH_SHAPE)
        runs, problems = {(row["method"], row["budget"]) for row in rows}, {row["id"] for row in rows}
        self._check_finished(len(runs) * len(problems) - len(rows) if rows else 1)
        self.notes.append(
            "This run is of format 1, which kept neither its study nor its problems. Its answers stand as they were "
            "checked then, its PRM's reward is the soft one, and its models are known only by their digests."
        )
        order = [*METHODS, *ABLATION]
        if earlier_paths:
            self.notes.append(
                f"The directory was run with {len(earlier_paths) + 1} sets of settings. This is the latest."
            )
        return path, sorted(rows, key=lambda row: (order.index(row["method"]), row["budget"], row["id"]))
