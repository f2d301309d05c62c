# ---
# jupyter:
#   jupytext:
#     cell_metadata_filter: tags,-all
#     notebook_metadata_filter: kernelspec,jupytext,-jupytext.text_representation
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The shape of the failure
#
# **When an arm is wrong, how is it wrong?** A grader can lose F1 by growing strict, by growing lenient, or
# by losing its aim. These call for different remedies: a new threshold mends the first two, and nothing so cheap mends
# the third.

# %% tags=["parameters"]
study = ""  # a YAML file, a bundled name or a run directory; by default the run in `out`, or else demo
# Overrides of that study, such as ["data.per_subset=10"]:
overrides = []
out = ""
files = []  # runs or result files, instead of a study
exploring = True  # never modify a stored run; commands set this to False

# %%
import numpy as np
import pandas as pd

from prmbook.analysis.arm_results import ArmResults
from prmbook.analysis.formatting import describe_gap, format_contrasts, format_count, format_list
from prmbook.analysis.loading import load_results
from prmbook.analysis.predictor import NOT_RECORDED
from prmbook.analysis.significance import CONCLUSIVE, add_verdicts, compute_rate_contrasts
from prmbook.analysis.stats import (
    compute_interval,
    compute_mean_f1,
    compute_rate_interval,
    resample_mean,
    resample_rate,
)
from prmbook.analysis.step_table import select_common_steps
from prmbook.report.arm_page import ArmsPage, format_headers
from prmbook.report.figures import plot_band, plot_forest, plot_panels, plot_reference_line
from prmbook.report.page import display_list, display_table, display_text, skip_section
from prmbook.runner.analysis_inputs import resolve_analysis_inputs

# %% [markdown] tags=["lesson"]
# ## Four ways to be wrong, by hand
#
# Here are six solutions, each with its first wrong step and a grader's guess at it. As ever, -1 means clean.

# %%
toy = pd.DataFrame({"label": [-1, -1, 2, 2, 2, 2], "predicted": [-1, 1, -1, 2, 0, 3]})
toy.assign(outcome=["right", "false alarm", "miss", "exact", "early", "late"])

# %% [markdown]
# A *profile* gives each outcome as a share of the solutions on which it could happen. One of the two clean solutions is
# flagged, so false alarms are 50%. One of the four erroneous ones is passed, so misses are 25%. The three flags are
# exact, early and late, a third each, and lie (0 - 2 + 1) / 3 steps from the error on average.


# %%
def compute_profile(label, predicted):
    offset = (predicted - label)[(label >= 0) & (predicted >= 0)]
    outcomes = {"false_alarms": predicted[label == -1] >= 0, "misses": predicted[label >= 0] == -1}
    outcomes |= {"exact": offset == 0, "early": offset < 0, "late": offset > 0}
    return {name: 100 * mask.mean() for name, mask in outcomes.items()} | {"offset": offset.mean()}


pd.Series(compute_profile(toy.label, toy.predicted)).round(2)

# %% [markdown]
# Now for a real study. If it has not been run yet, the next cell runs it.

# %%
inputs = resolve_analysis_inputs(study, overrides, out, files, exploring)
results = load_results(inputs.sources, inputs.overrides, expected=ArmResults)
page, arm_set, solutions = ArmsPage(inputs.export_directory, results), results.arm_set, results.solutions
resamples, seed = min(results.options.resamples, 2000), results.options.seed
NO_SCORES = "That needs step scores, and these results hold only each solution's prediction."

# %% [markdown]
# ## The verdict profile
#
# In percent. *False alarms* are clean solutions flagged, and *misses* erroneous ones passed. Of the erroneous
# solutions that are flagged, the flag is *exact*, *early* or *late*; `offset` is its mean distance in steps.

# %%
rows = []
for (arm, rule), predicted in results.predictions.items():
    shares = compute_profile(solutions.label, predicted)
    if (predicted == NOT_RECORDED).any():  # the scores stop at the error, so only clean solutions are complete
        shares = dict.fromkeys(shares, np.nan) | {"false_alarms": shares["false_alarms"]}
    if arm in results.predictor.failed_names:
        shares = dict.fromkeys(shares, np.nan)
    rows.append({"arm": arm, "rule": rule} | shares)
profile = pd.DataFrame(rows)
page.save_table(profile, "profile")

# %%
primary = page.label_arms(profile.drop_duplicates("arm").drop(columns="rule")).dropna(axis="columns", how="all")
melted = format_headers(primary.drop(columns="offset", errors="ignore")).melt("arm", var_name="kind")
if len(melted):
    plot_forest(page, melted, "arm", "value", "%", "kind", limits=(0, 100))
    page.show_figure("profile")
display_table(format_headers(primary))

# %%
if truncated_arms := [arm for arm in results.arms if (results.predictions[arm] == NOT_RECORDED).any(axis=None)]:
    subject = "every arm" if len(truncated_arms) == len(results.arms) else format_list(truncated_arms)
    display_text(f"The scores of {subject} stop at the gold error, so a miss cannot be told from a late flag.")

# %% [markdown]
# ## False flags by stage
#
# Of the correct steps that every arm with step scores has, the share that each stage rejects, whatever the other stage
# said. A grader with one score has one stage. An arm with the baseline's stages is compared with it, under Holm's
# correction.

# %%
correct_steps, flagged = select_common_steps(results.steps).query("gold == 'none'"), {}
for arm, rows in correct_steps.groupby("arm", sort=False):
    stages = {"stage 1": rows.gate, "stage 2": rows.final} if rows.has_two_stages.all() else {"one stage": rows.final}
    for stage, scores in stages.items():
        flagged[arm, stage] = (scores < rows.threshold).to_numpy()
flagged, units = pd.DataFrame(flagged), correct_steps.drop_duplicates(["id", "step"])

# %% [markdown] tags=["lesson"]
# Steps of one problem are not independent: a grader that misreads the story rejects them all. So the intervals
# resample whole problems, and never single steps.


# %%
def compute_false_flag_rates(baseline):
    rates = resample_rate(units, flagged, resamples, seed)
    rows = [(*key, len(units), *compute_rate_interval(rates[:, n], flagged[key])) for n, key in enumerate(flagged)]
    compared = [(arm, stage) for arm, stage in flagged if arm != baseline and (baseline, stage) in flagged]
    pairs = [((baseline, stage), (arm, stage)) for arm, stage in compared]
    gaps = compute_rate_contrasts(units, flagged, rates, pairs, seed)
    flags = pd.DataFrame(rows, columns=["arm", "stage", "steps", "percent", "low", "high"])
    return flags, pd.DataFrame(compared, columns=["arm", "stage"]).join(add_verdicts(gaps))


# %%
baseline = arm_set.get_members(results.options.baseline or arm_set.roles.get("A") or results.arms[0])[0]
changes = pd.DataFrame(columns=["arm", "stage", "verdict"])
if len(flagged):
    flags, changes = compute_false_flag_rates(baseline)
    plot_forest(page, page.label_arms(flags), "arm", "percent", "correct steps flagged, %, with 95% interval", "stage")
    page.show_figure("stages")
else:
    skip_section(NO_SCORES if results.steps.empty else "No correct step was scored by every arm.")

# %%
if len(flagged):
    renamed = changes.rename(columns={"delta": "change", "low": "change_low", "high": "change_high"})
    page.save_table(flags.merge(renamed, how="left"), "false_flags")
    display_text(f"On {format_count(len(units), 'correct step')}.")
    for stage, rows in changes.assign(first=baseline, second=changes.arm).groupby("stage"):
        display_table(format_contrasts(rows, f"false flags, {stage}"))

# %% [markdown]
# ## The scores of correct steps and of first errors
#
# The share of steps at or below each score of the grader's last stage. The further apart the two curves, the better
# some threshold would part them. If both move left together, the grader has only grown stricter.


# %%
def plot_score_distributions(axes, rows):
    grid = np.linspace(0, 1, 101)
    correct, erroneous = np.sort(rows.final[rows.is_correct]), np.sort(rows.final[~rows.is_correct])
    axes.plot(grid, np.searchsorted(correct, grid, "right") / (len(correct) or np.nan))
    plot_reference_line(axes, grid, np.searchsorted(erroneous, grid, "right") / (len(erroneous) or np.nan))


# %%
gold_steps = results.steps.dropna(subset="gold").assign(is_correct=lambda table: table.gold == "none")
if len(gold_steps):
    x_label = "score (solid: correct steps; dashed: first errors)"
    plot_panels(page, page.label_arms(gold_steps), "arm", plot_score_distributions, x_label, "share at or below")
    page.show_figure("stage_2_scores")
else:
    skip_section(NO_SCORES)

# %% [markdown]
# ## F1 against the threshold
#
# A curve begins at the lowest threshold that its stored scores settle; `all_steps` gives all of it. A threshold picked
# from this curve is tuned on the test set: use `threshold: {tune_on: ...}`, whose intervals allow for that.

# %%
curves = []
for arm in filter(arm_set.has_scores, results.arms):
    hits = results.predictor.compute_hits_by_threshold(arm, arm_set.get_rules(arm)[0])
    hits = hits.iloc[:, ::5].dropna(axis="columns")
    curves.append(pd.DataFrame({"arm": arm, "threshold": hits.columns, "f1": compute_mean_f1(solutions, hits)}))

# %%
if curves and (sweep := pd.concat(curves, ignore_index=True)).f1.notna().any():
    page.save_table(sweep, "threshold")
    sweep = page.label_arms(sweep)
    plot_panels(page, sweep, "arm", lambda axes, rows: plot_band(axes, rows, "threshold", "f1"), "threshold", "mean F1")
    page.show_figure("threshold")
else:
    skip_section("Mean F1 is undefined." if curves else NO_SCORES)

# %% [markdown]
# ## Calibration
#
# A grader is calibrated if, of the steps that it scores 0.8, 80% are correct. So we sort each arm's steps into ten bins
# by their last-stage score, and take the share that is correct in each. The expected calibration error is the mean
# distance from the diagonal, weighted by steps. Each arm has the steps that it scored.


# %%
def plot_calibration(axes, rows):
    plot_reference_line(axes, [0, 1], [0, 1])
    plot_band(axes, rows.sort_values("score"), "score", "correct")


# %%
if len(gold_steps):
    bins = gold_steps.groupby(["arm", (gold_steps.final * 10).clip(upper=9).astype(int).rename("bin")], sort=False)
    curve = bins.agg(score=("final", "mean"), correct=("is_correct", "mean"), steps=("final", "size")).reset_index()
    plot_panels(page, page.label_arms(curve), "arm", plot_calibration, "mean score", "share correct")
    page.show_figure("calibration")
    distances = (curve.steps * (curve.score - curve.correct).abs()).groupby(curve.arm, sort=False).sum()
    errors = 100 * distances / curve.groupby("arm", sort=False).steps.sum()
    page.show_table(errors.rename("expected calibration error, %").reset_index(), "calibration")
else:
    skip_section(NO_SCORES)

# %% [markdown]
# ## Step accuracy against the references' similarity
#
# The change in accuracy on single steps against the arm without references, by quartile of the references' cosine
# to the step. If relevance helped, the curves would rise to the right.


# %%
def compute_quartile_changes(plain_arm):
    is_flagged = np.minimum(gold_steps.gate, gold_steps.final) < gold_steps.threshold
    steps = gold_steps.assign(hit=is_flagged != gold_steps.is_correct)
    plain_steps = steps.loc[steps.arm == plain_arm, ["id", "step", "hit"]]
    paired = steps.dropna(subset="similarity").merge(plain_steps, on=["id", "step"], suffixes=("", "_plain"))
    for arm, rows in paired.groupby("arm", sort=False):
        for _, quartile in rows.groupby(np.ceil(4 * rows.similarity.rank(pct=True))):
            change = 100 * resample_mean(quartile, quartile.hit.astype(int) - quartile.hit_plain, resamples, seed)
            yield arm, quartile.similarity.mean(), len(quartile), *compute_interval(change[:, 0])


# %%
can_compare = "similarity" in gold_steps and "A" in arm_set.roles
rows = compute_quartile_changes(arm_set.roles["A"]) if can_compare else []
quartiles = pd.DataFrame(rows, columns=["arm", "similarity", "steps", "change", "low", "high"])


# %%
def plot_quartiles(axes, rows):
    plot_reference_line(axes, [quartiles.similarity.min(), quartiles.similarity.max()], [0, 0])
    plot_band(axes, rows, "similarity", "change")


if len(quartiles):
    x_label = "cosine of the references to the step"
    plot_panels(page, page.label_arms(quartiles), "arm", plot_quartiles, x_label, "change in accuracy, points")
    page.show_figure("similarity")
    page.save_table(quartiles, "similarity")
else:
    skip_section("That needs an arm with references and one without, run by this book.")

# %% [markdown]
# ## Reading

# %%
alarms = profile.drop_duplicates("arm").false_alarms.dropna()
if alarms.nunique() > 1:
    alarm_range = f"{alarms.min():.1f}% to {alarms.max():.1f}%"
    display_text(f"False alarms on clean solutions run from {alarm_range}, depending on the arm.")
elif len(alarms):
    display_text(f"False alarms on clean solutions are {alarms.iloc[0]:.1f}%.")
findings = []
for row in changes[changes.verdict.isin(CONCLUSIVE)].itertuples():
    findings.append(f"Going from {baseline} to {row.arm} {describe_gap(row, f'false flags ({row.stage})')}.")
display_list(findings)
display_text("No change in false flags is conclusive." if len(changes) and not findings else "")
