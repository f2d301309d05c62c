"""F1 of every arm and group on shared resamples, including the variance from tuned thresholds and from seeds."""

import numpy as np
import pandas as pd
from scipy.stats import t as student_t

from prmbook.analysis.arm_results import ArmResults
from prmbook.analysis.stats import Floats, compute_interval, find_best_threshold, resample_f1, to_percent
from prmbook.errors import PrmbookError
from prmbook.records import compute_digest

Draws = dict[str, Floats]  # by subset, and for `mean`: the observed F1, then that of each resample
ArmRule = tuple[str, str]  # an arm or a group, and a rule


def _resample_tuned_f1(results: ArmResults, arm: str, rule: str, mask: pd.Series) -> Draws:
    """Return draws in which each resample tunes its own threshold, so that intervals include that variance."""
    options, subset = results.options, results.arm_set.get_tuning_subset(arm)
    hits = results.predictor.compute_hits_by_threshold(arm, rule).astype(bool)
    arms = [arm] * len(hits.columns)
    f1_by_threshold = resample_f1(results.solutions, hits, options.resamples, options.seed, arms)
    best_indices = find_best_threshold(f1_by_threshold[str(subset)])
    if not mask.all():
        f1_by_threshold = resample_f1(results.solutions[mask], hits[mask], options.resamples, options.seed, arms)
    return {name: f1[np.arange(len(f1)), best_indices] for name, f1 in f1_by_threshold.items()}


def _average_group_draws(members: list[Draws], group: str, seed: int) -> Draws:
    """Return the mean of `members`, with Student's t noise. Resampling a few seeds would understate the variance."""
    count, draws = len(members), {}
    rng = np.random.default_rng(int(compute_digest(seed, group), 16))
    noise = student_t.rvs(count - 1, size=len(members[0]["mean"]) - 1, random_state=rng) if count > 1 else 0
    for subset in members[0]:
        f1 = np.array([member[subset] for member in members])
        draws[subset] = f1.mean(axis=0)
        if count > 1:
            draws[subset][1:] += noise * f1[:, 0].std(ddof=1) / np.sqrt(count)
    return draws


def resample_arm_f1(results: ArmResults, mask: pd.Series | None = None) -> dict[ArmRule, Draws]:
    """Return F1 draws on the solutions in `mask`. If a subset has none, its F1 and the mean are NaN."""
    options, hits, arm_set = results.options, results.hits, results.arm_set
    mask = pd.Series(True, hits.index) if mask is None else mask
    undefined = np.full(options.resamples + 1, np.nan)
    f1_by_subset = {}
    if mask.any():
        arms = [arm for arm, _ in hits.columns]
        f1_by_subset = resample_f1(results.solutions[mask], hits[mask], options.resamples, options.seed, arms)
    draws = {}
    for column, (arm, rule) in enumerate(hits.columns):
        arm_draws = {subset: f1[:, column] for subset, f1 in f1_by_subset.items()}
        if arm_set.get_tuning_subset(arm) and mask.any():
            arm_draws = _resample_tuned_f1(results, arm, rule, mask)
        draws[arm, rule] = {subset: arm_draws.get(subset, undefined) for subset in results.solution_set.subsets}
        draws[arm, rule]["mean"] = np.mean(list(draws[arm, rule].values()), axis=0)
    for group, members in arm_set.groups.items():
        if not arm_set.get_rules(group):
            raise PrmbookError(f"The arms of group '{group}' share no decision rule. Put them in separate groups.")
        for rule in arm_set.get_rules(group):
            draws[group, rule] = _average_group_draws([draws[member, rule] for member in members], group, options.seed)
    return draws


def compute_mean_hits(results: ArmResults, name: str, rule: str) -> pd.Series:
    """Return whether the arm `name` is correct on each solution; for a group, the share of its arms that are."""
    return results.hits[[(member, rule) for member in results.arm_set.get_members(name)]].mean(axis="columns")


def build_f1_table(results: ArmResults, draws: dict[ArmRule, Draws]) -> pd.DataFrame:
    """Return one row per arm or group, rule and subset. The subset `mean` is the macro average."""
    solutions, tables = results.solutions, []
    for (name, rule), arm_draws in draws.items():
        hits, rows = compute_mean_hits(results, name, rule), []
        for subset in results.solution_set.subsets:
            in_subset = solutions.subset == subset
            hits_by_class = {
                "erroneous": hits[in_subset & (solutions.label >= 0)],
                "clean": hits[in_subset & (solutions.label == -1)],
            }
            accuracies = [float(to_percent(values.sum(), len(values))) for values in hits_by_class.values()]
            reasons = [f"{subset} has no {kind} solutions." for kind, values in hits_by_class.items() if values.empty]
            rows.append([subset, in_subset.sum(), *accuracies, " ".join(reasons)])
        table = pd.DataFrame(rows, columns=["subset", "n", "error_acc", "correct_acc", "undefined_because"])
        means = table[["error_acc", "correct_acc"]].mean(skipna=False)
        table.loc[len(table)] = ["mean", len(solutions), *means, " ".join(filter(None, table.undefined_because))]
        table[["f1", "low", "high"]] = [compute_interval(arm_draws[subset]) for subset in table.subset]
        threshold = results.predictor.thresholds.get((name, rule), np.nan)
        is_seen = table.subset.isin(results.arm_set.get_seen_subsets(name))
        tables.append(table.assign(arm=name, rule=rule, threshold=threshold, seen=is_seen))
    columns = ["arm", "rule", "subset", "n", "error_acc", "correct_acc", "f1", "undefined_because"]
    table = pd.concat(tables, ignore_index=True)[[*columns, "low", "high", "threshold", "seen"]]
    return table.assign(low=table.low.clip(lower=0), high=table.high.clip(upper=100))
