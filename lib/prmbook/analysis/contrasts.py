"""Paired contrasts in F1 between arms or groups."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from statsmodels.stats import contingency_tables

from prmbook.analysis.arm_results import ArmResults
from prmbook.analysis.estimates import ArmRule, Draws, compute_mean_hits
from prmbook.analysis.significance import (
    FAILED,
    add_verdicts,
    adjust_holm,
    clamp_p_value,
    compute_bootstrap_p,
    compute_detectable_effect,
    compute_f1_p_values,
)
from prmbook.analysis.stats import Floats, compute_gap_interval

COLUMNS = [
    *("first", "second", "rule", "sample", "subset", "delta", "low", "high", "gained", "lost", "p", "p_holm"),
    *("detectable", "verdict", "p_mcnemar", "p_mcnemar_holm", "differs_in", "confounded", "lead", "seen"),
]


class ContrastPair(NamedTuple):
    first: ArmRule
    second: ArmRule
    is_primary: bool  # whether both use their primary rule; the column `lead`

    @property
    def names(self) -> tuple[str, str]:
        return self.first[0], self.second[0]

    @property
    def rule(self) -> str:
        return " vs ".join(dict.fromkeys([self.first[1], self.second[1]]))

    def compute_delta(self, draws: dict[ArmRule, Draws], subset: str) -> Floats:
        return draws[self.second][subset] - draws[self.first][subset]


def expand_pairs_by_rule(results: ArmResults, pairs: Sequence[tuple[str, str]]) -> list[ContrastPair]:
    """Return each of `pairs` under its arms' primary rules, and then under each other rule that they share."""
    expanded = []
    for first, second in pairs:
        first_rules, second_rules = results.arm_set.get_rules(first), results.arm_set.get_rules(second)
        expanded.append(ContrastPair((first, first_rules[0]), (second, second_rules[0]), is_primary=True))
        for rule in first_rules:
            if rule in second_rules and (rule, rule) != (first_rules[0], second_rules[0]):
                expanded.append(ContrastPair((first, rule), (second, rule), is_primary=False))
    return expanded


def compute_mcnemar_p(gained: int, lost: int) -> float:
    """Return the exact p. It tests pooled accuracy and assumes independent solutions, so no verdict uses it."""
    return contingency_tables.mcnemar([[0, lost], [gained, 0]], exact=True).pvalue


def _compute_p_values(
    results: ArmResults, pairs: Sequence[ContrastPair], mask: pd.Series
) -> dict[ContrastPair, dict[str, float]]:
    """Return each pair's permutation p by subset. An arm is not tested on the subset that it was tuned on."""
    pairs_by_seen_subsets: dict[frozenset[str], list[ContrastPair]] = {}
    for pair in pairs:
        pairs_by_seen_subsets.setdefault(frozenset(results.arm_set.get_seen_subsets(*pair.names)), []).append(pair)
    p_values: dict[ContrastPair, dict[str, float]] = {pair: {} for pair in pairs}
    resamples, seed = results.options.resamples, results.options.seed
    for seen_subsets, batch in pairs_by_seen_subsets.items():
        is_tested = mask & ~results.solutions.subset.isin(seen_subsets)
        if not is_tested.any():
            continue
        firsts = np.column_stack([compute_mean_hits(results, *pair.first)[is_tested] for pair in batch])
        seconds = np.column_stack([compute_mean_hits(results, *pair.second)[is_tested] for pair in batch])
        p_by_subset = compute_f1_p_values(results.solutions[is_tested], firsts, seconds, resamples, seed)
        for subset, values in p_by_subset.items():
            for pair, p in zip(batch, values, strict=True):
                p_values[pair][subset] = p
    return p_values


def _build_pair_rows(
    results: ArmResults, pair: ContrastPair, draws: dict[ArmRule, Draws], mask: pd.Series, p_values: dict[str, float]
) -> list[dict]:
    arm_set, names = results.arm_set, pair.names
    has_group, seen_subsets = any(name in arm_set.groups for name in names), arm_set.get_seen_subsets(*names)
    all_changes = (compute_mean_hits(results, *pair.second) - compute_mean_hits(results, *pair.first))[mask].to_numpy()
    subsets, differences = results.solutions.subset[mask].to_numpy(), arm_set.find_differences(*names)
    pair_columns = {"first": names[0], "second": names[1], "rule": pair.rule, "lead": pair.is_primary}
    pair_columns |= {"differs_in": ", ".join(differences), "confounded": len(differences) > 1}
    rows = []
    for subset in (*results.solution_set.subsets, "mean"):
        delta = pair.compute_delta(draws, subset)
        changes = all_changes if subset == "mean" else all_changes[subsets == subset]
        gained, lost = int((changes > 0).sum()), int((changes < 0).sum())
        gap, low, high = compute_gap_interval(delta, changes, results.options.seed)
        p = np.nan if np.isnan(delta[0]) else clamp_p_value(p_values.get(subset, np.nan), delta)
        row = pair_columns | {"subset": subset, "seen": subset in seen_subsets, "gained": gained, "lost": lost}
        row |= {"delta": gap, "low": low, "high": high}
        # Swapping problems ignores the variance between a group's seeds.
        row["p"] = np.maximum(p, compute_bootstrap_p(delta)) if has_group else p
        row["p_mcnemar"] = np.nan if has_group else compute_mcnemar_p(gained, lost)
        row["standard_error"] = np.nan if np.isnan(low) else np.nanstd(delta[1:], ddof=1)
        rows.append(row)
    return rows


def build_contrast_table(
    results: ArmResults,
    pairs: Sequence[ContrastPair],
    draws: dict[ArmRule, Draws],
    mask: pd.Series | None = None,
    sample: str = "all",
) -> pd.DataFrame:
    """Return one row per pair and subset. `draws` must come from `resample_arm_f1` with the same `mask`."""
    if not pairs:
        return pd.DataFrame(columns=COLUMNS).astype({"lead": bool, "confounded": bool})
    mask = pd.Series(True, results.solutions.index) if mask is None else mask
    p_values, rows = _compute_p_values(results, pairs, mask), []
    for pair in pairs:
        rows += _build_pair_rows(results, pair, draws, mask, p_values[pair])
    table, failed_names = pd.DataFrame(rows).assign(sample=sample), results.predictor.failed_names
    # A family is the tests that are read together: the means under one rule, or all subsets under that rule.
    family = [table.rule.mask(table.lead, "the leading rule"), table.subset == "mean"]
    table = add_verdicts(table, family)
    table.loc[table["first"].isin(failed_names) | table.second.isin(failed_names), "verdict"] = FAILED
    table["p_mcnemar_holm"] = table.p_mcnemar.groupby(family).transform(adjust_holm)
    table["detectable"] = compute_detectable_effect(table.standard_error, table.p.groupby(family).transform("size"))
    return table[COLUMNS]


def select_main_contrasts(contrasts: pd.DataFrame, subset: str = "mean") -> pd.DataFrame:
    """Return the `contrasts` of `subset` under the primary rules, on all solutions."""
    return contrasts[contrasts.lead & (contrasts["sample"] == "all") & (contrasts.subset == subset)]


def get_oriented_contrast(contrasts: pd.DataFrame, first: str, second: str) -> pd.Series | None:
    """Return the row of `second` against `first`, reversed if `contrasts` has the opposite order."""
    for _, row in contrasts.iterrows():
        if (row["first"], row.second) == (first, second):
            return row
        if (row["first"], row.second) == (second, first):
            reversed_row = row.copy()
            reversed_row[["first", "second", "delta", "low", "high"]] = first, second, -row.delta, -row.high, -row.low
            reversed_row["verdict"] = {"higher": "lower", "lower": "higher"}.get(row.verdict, row.verdict)
            return reversed_row
    return None
