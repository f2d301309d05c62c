"""The solutions that a study of arms is analysed on, and their subsets."""

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations, product

import pandas as pd

from prmbook.analysis.run_loader import ArmRows, LoadedResults
from prmbook.data.solutions import DIFFICULTY_ORDERS
from prmbook.errors import PrmbookError, suggest_alternative
from prmbook.records import Row, normalize_text


def _check_same_solutions(first: ArmRows, second: ArmRows) -> None:
    """Raise unless the rows of `first` and `second` can be paired by id."""
    prefix = f"Arms {first.name} and {second.name} cannot be compared. They differ in solutions"
    if unpaired_ids := sorted(first.rows.keys() ^ second.rows.keys()):
        raise PrmbookError(f"{prefix} ({len(unpaired_ids)} are in one arm only, such as '{unpaired_ids[0]}').")
    for key, column in product(first.rows, ("label", "subset", "n_steps", "problem")):
        first_value, second_value = first.rows[key].get(column), second.rows[key].get(column)
        if first_value is not None and second_value is not None and first_value != second_value:
            raise PrmbookError(f"{prefix} ('{key}' has {column} {first_value!s:.40} and {second_value!s:.40}).")


class SolutionSet:
    """The solutions of `requested_subsets`: `ids` are scored by every arm, and `skipped_ids` too long for some arm."""

    def __init__(self, loaded: LoadedResults, requested_subsets: Sequence[str] | None) -> None:
        self.loaded, self.requested_subsets = loaded, requested_subsets or ()
        for first, second in combinations(loaded.arms.values(), 2):
            _check_same_solutions(first, second)
        self.ids, self.skipped_ids = self._partition_ids()

    def _partition_ids(self) -> tuple[list[str], list[str]]:
        arms = list(self.loaded.arms.values())
        subsets = dict.fromkeys(row["subset"] for row in arms[0].rows.values())
        for subset in self.requested_subsets:
            if subset not in subsets:
                raise PrmbookError(f"data.subsets: no subset '{subset}'. {suggest_alternative(subset, subsets)}")
        ids = [key for key, row in arms[0].rows.items() if row["subset"] in (self.requested_subsets or subsets)]
        skipped_ids = {key for key in ids if any("skipped" in arm.rows[key] for arm in arms)}
        if len(skipped_ids) == len(ids):
            raise PrmbookError(f"Nothing to analyse: each of the {len(ids):,} solutions is too long for some arm.")
        return [key for key in ids if key not in skipped_ids], sorted(skipped_ids)

    @property
    def notes(self) -> list[str]:
        id_list = ", ".join(self.skipped_ids[:20]) + (" ..." if len(self.skipped_ids) > 20 else "")
        return [f"Left out as too long: {id_list}."] if self.skipped_ids else []

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row per solution. `problem` is the bootstrap's sampling unit; `contaminated` is NaN if unknown."""
        rows = []
        for key in self.ids:
            row: Row = {}
            for arm in self.loaded.arms.values():
                row = {column: value for column, value in arm.rows[key].items() if value is not None} | row
            if solution := self.loaded.solutions.get(key):
                row |= {"problem": solution.problem, "n_steps": len(solution.steps)}
            if guard := self.loaded.guard.get(key):
                row["contaminated"] = bool(guard["verbatim"] or guard["near_copies"])
            row["problem"] = normalize_text(row["problem"]) if "problem" in row else key
            rows.append(row)
        columns = ["id", "subset", "problem", "label", "n_steps", "contaminated"]
        return pd.DataFrame(rows, columns=columns).set_index("id")

    @property
    def is_labelled(self) -> bool:
        return bool(self.table.label.notna().all())

    @cached_property
    def difficulty_order(self) -> list[str] | None:
        """The subsets from easiest to hardest, or None if that order is unknown."""
        subsets = set(self.table.subset)
        for order in (self.requested_subsets, *DIFFICULTY_ORDERS):
            if subsets <= set(order):
                return [subset for subset in order if subset in subsets]
        return None

    @property
    def subsets(self) -> list[str]:
        return self.difficulty_order or list(self.table.subset.unique())
