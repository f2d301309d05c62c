"""The table of every arm's scored steps."""

from collections.abc import Mapping, Sequence

import pandas as pd

from prmbook.analysis.arm_set import ArmSet
from prmbook.analysis.solution_set import SolutionSet
from prmbook.records import Row, Solution


def _get_gold_labels(row: Row, solution: Solution | None) -> Sequence[str | None]:
    if solution and (solution.step_labels or solution.label == row["label"]):
        return solution.gold
    if row["label"] is None:
        return []
    return ["none"] * len(row["steps"]) if row["label"] == -1 else ["none"] * row["label"] + ["error"]


def build_step_table(
    arm_set: ArmSet, solution_set: SolutionSet, thresholds: Mapping[tuple[str, str], float]
) -> pd.DataFrame:
    """Return one row per scored step of each arm. `gold` is as in `Solution.gold`.

    `gate` is the lowest score of stage 1, and `final` the score of the last stage. A single score is both.
    """
    rows = []
    for arm in filter(arm_set.has_scores, arm_set.names):
        scoring, threshold = arm_set[arm].scoring, thresholds[arm, arm_set.get_rules(arm)[0]]
        arm_columns = {"arm": arm, "threshold": threshold, "has_two_stages": len(scoring.scores) > len(scoring.gates)}
        for row in arm_set.get_rows(arm):
            gold = dict(enumerate(_get_gold_labels(row, solution_set.loaded.solutions.get(row["id"]))))
            for index, step in enumerate(row["steps"]):
                stages = {"gate": min(step[name] for name in scoring.gates), "final": step[scoring.scores[-1]]}
                rows.append(step | arm_columns | stages | {"id": row["id"], "step": index, "gold": gold.get(index)})
    columns = ["arm", "threshold", "has_two_stages", "gate", "final", "id", "step", "gold"]
    table = pd.DataFrame(rows) if rows else pd.DataFrame(columns=columns)
    return table.join(solution_set.table[["subset", "problem", "label"]], on="id")


def select_common_steps(steps: pd.DataFrame) -> pd.DataFrame:
    """Return the `steps` that every arm scored. Arms stop at different steps, so only these are comparable."""
    return steps[steps.groupby(["id", "step"]).arm.transform("size") == steps.arm.nunique()]
