"""Derive each arm's thresholds and first-error predictions from its stored scores."""

from collections.abc import Sequence
from functools import cached_property
from typing import NoReturn

import numpy as np
import pandas as pd

from prmbook.analysis.arm_set import ArmSet
from prmbook.analysis.run_loader import ArmRows
from prmbook.analysis.solution_set import SolutionSet
from prmbook.analysis.stats import THRESHOLD_GRID, compute_f1, find_best_threshold
from prmbook.errors import PrmbookError, suggest_alternative
from prmbook.records import Row
from prmbook.scoring import NO_ANSWER, THRESHOLD

NOT_RECORDED = -3  # the scores accept the gold error and end there: wrong, but either a miss or a late flag


def _is_erroneous(row: Row) -> bool:
    return row["label"] is not None and row["label"] >= 0


def _count_required_steps(row: Row) -> int:
    """Return how many step scores determine, at any threshold, whether the prediction for `row` is correct."""
    return row["label"] + 1 if _is_erroneous(row) else row["n_steps"] or 0


def _raise_missing_scores(arm: ArmRows, row: Row, purpose: str) -> NoReturn:
    if arm.is_imported:
        raise PrmbookError(
            f"{row['location']}: the scores of '{row['id']}' end after {len(row['steps'])} steps, and {purpose} "
            f"needs {_count_required_steps(row)}."
        )
    raise PrmbookError(
        f"Arm {arm.name} stopped scoring '{row['id']}' at a flagged step, and {purpose} needs the steps after it. "
        f"Pass that setting to `prmbook run {arm.origin.parents[1]}`, which scores only the missing steps."
    )


class FirstErrorPredictor:
    def __init__(self, arm_set: ArmSet, solution_set: SolutionSet) -> None:
        self.arm_set, self.solution_set = arm_set, solution_set

    def compute_hits_by_threshold(self, arm: str, rule: str) -> pd.DataFrame:
        """Return whether each prediction is correct at each of `THRESHOLD_GRID`; NaN if scores are missing.

        It is correct if the erroneous step is below the threshold, and no earlier step is.
        """
        scoring, rows = self.arm_set[arm].scoring, self.arm_set.get_rows(arm)
        hits = np.empty((len(rows), len(THRESHOLD_GRID)))
        for index, row in enumerate(rows):
            scores, label = [scoring.get_lowest_score(step, rule) for step in row["steps"]], row["label"]
            is_prefix_accepted = min(scores[:label] if label >= 0 else scores, default=1) >= THRESHOLD_GRID
            if len(scores) < _count_required_steps(row):
                hits[index] = np.where(is_prefix_accepted, np.nan, 0)
            else:
                hits[index] = is_prefix_accepted & (label == -1 or scores[label] < THRESHOLD_GRID)
        return pd.DataFrame(hits, self.solution_set.table.index, THRESHOLD_GRID)

    def _tune_threshold(self, arm: str, rule: str, subset: str) -> float:
        solutions, subsets = self.solution_set.table, self.solution_set.subsets
        if subset not in subsets or not self.solution_set.is_labelled:
            suggestion = suggest_alternative(subset, subsets)
            raise PrmbookError(f"threshold.tune_on: no labelled subset '{subset}'. {suggestion}")
        hits = self.compute_hits_by_threshold(arm, rule)
        for key in hits.index[hits.isna().any(axis="columns")]:
            _raise_missing_scores(self.arm_set[arm], self.arm_set[arm].rows[key], "tuning")
        in_subset = solutions.subset == subset
        f1 = compute_f1(solutions.label[in_subset], hits[in_subset])
        if np.isnan(f1).any():
            raise PrmbookError(f"threshold.tune_on: subset '{subset}' needs both erroneous and clean solutions.")
        return float(THRESHOLD_GRID[find_best_threshold(f1)])

    @cached_property
    def thresholds(self) -> dict[tuple[str, str], float]:
        """The threshold of each (arm, rule) that has scores."""
        arm_set, thresholds = self.arm_set, {}
        for arm in filter(arm_set.has_scores, arm_set.names):
            subset, threshold = arm_set.get_tuning_subset(arm), arm_set.get_settings(arm).get("threshold", THRESHOLD)
            for rule in arm_set.get_rules(arm):
                thresholds[arm, rule] = self._tune_threshold(arm, rule, subset) if subset else threshold
        return thresholds

    def _is_truncated_at_label(self, arm: str) -> bool:
        """Return whether the scores of `arm` end at each gold error. Without step counts, only this reveals it."""
        return all(len(row["steps"]) == row["label"] + 1 for row in filter(_is_erroneous, self.arm_set.get_rows(arm)))

    def predict_first_errors(self, arm: str, rule: str, rows: Sequence[Row]) -> list[int]:
        if not self.arm_set.has_scores(arm):
            return [row["prediction"] for row in rows]
        threshold, ends_at_label = self.thresholds[arm, rule], self._is_truncated_at_label(arm)
        predictions = []
        for row in rows:
            first_error = self.arm_set[arm].scoring.find_first_error(row["steps"], rule, threshold)
            if first_error == -1 and len(row["steps"]) < _count_required_steps(row):
                _raise_missing_scores(self.arm_set[arm], row, f"a verdict at threshold {threshold:g}")
            if row["n_steps"] is None:
                is_truncated = ends_at_label and row["label"] >= 0
            else:
                is_truncated = len(row["steps"]) < row["n_steps"]
            predictions.append(NOT_RECORDED if first_error == -1 and is_truncated else first_error)
        return predictions

    @cached_property
    def table(self) -> pd.DataFrame:
        """The predicted first errors: one row per solution, and one column per (arm, rule)."""
        columns = {}
        for arm in self.arm_set.names:
            rows = self.arm_set.get_rows(arm)
            if len({"steps" in row for row in rows}) > 1:
                raise PrmbookError(f"{self.arm_set[arm].origin}: arm {arm} mixes predictions and step scores.")
            for rule in self.arm_set.get_rules(arm):
                columns[arm, rule] = self.predict_first_errors(arm, rule, rows)
        return pd.DataFrame(columns, index=self.solution_set.table.index).rename_axis(columns=["arm", "rule"])

    def count_missing_verdicts(self, arm: str) -> int:
        return sum(row.get("prediction") == NO_ANSWER for row in self.arm_set.get_rows(arm))

    @cached_property
    def failed_names(self) -> list[str]:
        """The critics that gave no verdict on any solution, and the groups that contain one."""
        arms = [arm for arm in self.arm_set.names if self.count_missing_verdicts(arm) == len(self.solution_set.ids)]
        return arms + [group for group, members in self.arm_set.groups.items() if set(members) & set(arms)]
