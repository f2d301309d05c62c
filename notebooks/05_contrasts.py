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
# # Contrasts between arms
#
# **Does a change make the grader better at finding the first wrong step?** An *arm* is one set-up of a grader, and a
# *contrast* is the change from one arm to another. Every arm grades the same solutions, so arms are compared solution
# by solution.

# %% tags=["parameters"]
study = ""  # a YAML file, a bundled name or a run directory; by default the run in `out`, or else demo
# Overrides of that study, such as ["data.per_subset=10"]:
overrides = []
out = ""
files = []  # runs or result files, instead of a study
exploring = True  # never modify a stored run; commands set this to False

# %%
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from prmbook.analysis.arm_results import ArmResults
from prmbook.analysis.config_diff import ROLES, has_references
from prmbook.analysis.contrasts import (
    build_contrast_table,
    expand_pairs_by_rule,
    get_oriented_contrast,
    select_main_contrasts,
)
from prmbook.analysis.estimates import build_f1_table, resample_arm_f1
from prmbook.analysis.formatting import (
    describe_gap,
    describe_ranking,
    format_contrasts,
    format_count,
    format_interval,
    format_list,
    format_p_value,
    format_subset,
)
from prmbook.analysis.loading import load_results
from prmbook.analysis.significance import (
    CONCLUSIVE,
    add_verdicts,
    clamp_p_value,
    compute_bootstrap_p,
    compute_f1_p_values,
)
from prmbook.analysis.simulation import compute_true_f1, simulate_study
from prmbook.analysis.stats import compute_gap_interval, compute_interval, compute_mean_f1, resample_f1
from prmbook.analysis.step_table import select_common_steps
from prmbook.analysis.token_usage import count_token_usage, describe_missing_verdicts
from prmbook.contract import PathFinder
from prmbook.report.arm_page import ArmsPage, format_headers
from prmbook.report.figures import plot_forest
from prmbook.report.page import display_list, display_table, display_text, skip_section
from prmbook.runner.analysis_inputs import resolve_analysis_inputs

# %% [markdown] tags=["lesson"]
# ## Six solutions, by hand
#
# A solution's *label* is its first wrong step, counted from 0, or -1 if it is clean. An arm's prediction is a hit only
# if it is exactly that: finding some later error is a miss. Here are three erroneous solutions and three clean ones,
# and the predictions of two arms.

# %%
label = pd.Series([0, 1, 2, -1, -1, -1])
predicted = pd.DataFrame({"lenient": [0, -1, -1, -1, -1, -1], "even": [0, 1, -1, -1, -1, 0]})
hits = predicted.eq(label, axis="index")
hits.assign(label=label)

# %% [markdown]
# Both arms hit four of six, so plain accuracy calls them equal. But the lenient one passes nearly everything, and a
# grader that never objects is useless. ProcessBench therefore takes one accuracy on the erroneous solutions and one on
# the clean ones. Its *F1* is their harmonic mean, which is near 0 if either is.


# %%
def compute_f1_by_hand(arm_hits):
    error_accuracy, clean_accuracy = arm_hits[label >= 0].mean(), arm_hits[label == -1].mean()
    return 100 * 2 * error_accuracy * clean_accuracy / (error_accuracy + clean_accuracy)


hits.apply(compute_f1_by_hand)

# %% [markdown]
# The lenient arm has 1/3 and 1, which gives 50. The even arm has 2/3 twice, which gives 66.7.
#
# Could that gap be chance? If the arms were alike, it would not matter which of them gave which verdict on a solution.
# So we may trade their verdicts on any of the six, in 64 ways, and each way is as likely as the one that we saw.

# %%
gaps = []
for is_swapped in product([False, True], repeat=6):
    first = hits.lenient.mask(list(is_swapped), hits.even)
    second = hits.even.mask(list(is_swapped), hits.lenient)
    gaps.append(compute_f1_by_hand(second) - compute_f1_by_hand(first))

# %% [markdown]
# The *p-value* of this paired test is the share of those gaps that are at least as far from 0 as the real one, which is
# the first.

# %%
p_by_hand = np.mean(np.abs(gaps) >= abs(gaps[0]) - 1e-9)
display_text(
    f"The gap is {gaps[0]:.1f}, and p = {p_by_hand:.2f}. The arms differ on only two solutions, which is far too few."
)

# %% [markdown]
# The rest of the chapter does the same on a real study. If it has not been run yet, the next cell runs it.

# %%
inputs = resolve_analysis_inputs(study, overrides, out, files, exploring)
results = load_results(inputs.sources, inputs.overrides, expected=ArmResults)
arm_set, solution_set, solutions = results.arm_set, results.solution_set, results.solutions
page = ArmsPage(inputs.export_directory, results)
format_label = page.summarizer.format_label

# %% [markdown]
# ## F1 by arm and subset
#
# F1 is the harmonic mean of the accuracies on erroneous and on clean solutions, and the mean is the plain average
# over subsets. Other problems would have given other figures. To see by how much, we draw problems again with
# replacement, thousands of times, within each subset. An interval holds the middle 95% of those *draws*.

# %%
draws = resample_arm_f1(results)
f1 = build_f1_table(results, draws)
page.save_table(f1, "f1")

# %%
primary_f1 = page.summarizer.select_primary_rows(f1)
subset_f1 = primary_f1[primary_f1.subset != "mean"].assign(name=lambda rows: rows.subset.map(format_subset))
plot_forest(page, subset_f1, "label", "f1", "F1, with 95% interval", panel="name", limits=(0, 100))
page.show_figure("f1_by_arm")


# %%
def format_f1_table(rows, with_rules=False):
    """Return arms by subset, with intervals. A dagger marks a subset that the arm was tuned on."""
    cells = {}
    for row in rows.itertuples():
        name = f"{format_label(row.arm)}, rule {row.rule}" if with_rules else format_label(row.arm)
        cell = format_interval(row.f1, row.low, row.high) + ("†" if row.seen else "")
        cells.setdefault(name, {})["Mean" if row.subset == "mean" else format_subset(row.subset)] = cell
    return pd.DataFrame(cells).T.rename_axis("F1 (95% interval)").reset_index()


# %%
footnote = "† marks the subset that an arm's threshold was tuned on, and so has seen." if f1.seen.any() else ""
page.save_table(format_f1_table(primary_f1), "paper_f1", comment=footnote.replace("†", "A dagger"))
display_table(format_f1_table(primary_f1))
display_text(footnote, f1.undefined_because.iloc[-1])
for (arm, rule), threshold in results.predictor.thresholds.items():
    if arm_set.get_tuning_subset(arm) and rule == arm_set.get_rules(arm)[0]:
        display_text(f"The tuned threshold of {arm} is {threshold:g}.")

# %% [markdown]
# ## Paired contrasts
#
# The change in F1 from one arm to another, on the same resamples. Its p comes from trading whole problems between the
# two arms, and Holm's method corrects it for the number of contrasts. A contrast is conclusive, and its dot filled,
# only if that p is below 0.05 and its interval excludes 0.

# %%
pairs = expand_pairs_by_rule(results, arm_set.pairs)
contrasts = build_contrast_table(results, pairs, draws)

# %% [markdown] tags=["lesson"]
# Two arms' intervals may overlap while their contrast is clear. A hard problem is hard for both, so that part of the
# noise cancels in the difference. Where a pool might hold the test's problems, each contrast also gets a twin without
# them, which a later section shows.

# %%
if solutions.contaminated.notna().all():
    mask = ~solutions.contaminated.astype(bool)
    uncontaminated = build_contrast_table(results, pairs, resample_arm_f1(results, mask), mask, sample="uncontaminated")
    contrasts = pd.concat([contrasts, uncontaminated], ignore_index=True)

# %% [markdown]
# *Gained* and *lost* count the solutions on which only the second, or only the first, is right. McNemar's test
# compares those two counts, so it is about plain accuracy and not F1. *Detectable* is the smallest true change that
# this sample would find four times in five.

# %%
page.save_table(contrasts, "contrasts")
main_contrasts = displayed = select_main_contrasts(contrasts)
if len(main_contrasts) > 24:  # too many for a page, so display only those of the first arm
    displayed = main_contrasts[main_contrasts["first"] == main_contrasts["first"].iloc[0]]

# %%
if pairs:
    pair_labels = displayed["first"].map(format_label) + " → " + displayed.second.map(format_label)
    axis_label = "change in mean F1, with 95% interval"
    plot_forest(page, displayed.assign(pair=pair_labels), "pair", "delta", axis_label, reference_line=0)
    page.show_figure("contrasts")
else:
    skip_section("There is no pair of finished arms.")

# %%
if pairs:
    page.save_table(format_contrasts(main_contrasts), "paper_contrasts")
    details = {"Gained": displayed.gained, "Lost": displayed.lost}
    details |= {"McNemar p": displayed.p_mcnemar.map(format_p_value), "Detectable": displayed.detectable}
    display_table(format_contrasts(displayed).join(pd.DataFrame(details).reset_index(drop=True)))
if len(displayed) < len(main_contrasts):
    display_text(f"These are {len(displayed)} of the {len(main_contrasts)} in tables/contrasts.csv.")

# %% [markdown]
# ## What each arm spent
#
# A PRM reads a prompt for each step that it scores. A critic reads one for each vote, and writes a reply. Prompts
# count whole here, though an engine computes a shared prefix once.

# %%
run_arms = [arm for arm in results.arms if not arm_set[arm].is_imported]
usage = pd.DataFrame([{"arm": arm} | count_token_usage(arm_set.get_rows(arm)) for arm in run_arms])
if run_arms:
    page.save_table(usage, "tokens")
    display_table(format_headers(page.label_arms(usage.loc[:, usage.any() | (usage.columns == "arm")])))
else:
    skip_section("That needs arms run by this book.")

# %% [markdown]
# ## Contrasts by subset
#
# Among many comparisons, some will look good by luck. So these are corrected as a family of their own. An asterisk
# marks a conclusive one.

# %%
if pairs and len(solution_set.subsets) > 1:
    table = pd.DataFrame({"From": displayed["first"].to_numpy(), "To": displayed.second.to_numpy()})
    for subset in solution_set.subsets:
        rows = displayed[["first", "second"]].merge(select_main_contrasts(contrasts, subset))
        marks = np.where(rows.verdict.isin(CONCLUSIVE), "*", np.where(rows.seen, "†", ""))
        intervals = [format_interval(row.delta, row.low, row.high, "+z.1f") for row in rows.itertuples()]
        table[format_subset(subset)] = np.char.add(intervals, marks)
    display_table(table)
else:
    skip_section("That needs two arms and two subsets.")

# %% [markdown]
# ## Other rules, and each seed
#
# A *rule* turns a step's scores into a verdict, and a grader with two stages has two. Rule `full` rejects a step if
# either stage does, and `typing` goes by the first alone, as PathFinder's own benchmark script does. The arms of a
# group are listed here one by one.

# %%
is_primary = f1.set_index(["arm", "rule"]).index.isin(primary_f1.set_index(["arm", "rule"]).index)
if is_primary.all():
    skip_section("Each arm has one rule, and none is in a group.")
else:
    display_table(format_f1_table(f1[~is_primary], with_rules=True))
    secondary = contrasts[~contrasts.lead & (contrasts["sample"] == "all") & (contrasts.subset == "mean")]
    for rule, rows in secondary.merge(displayed[["first", "second"]]).groupby("rule", sort=False):
        display_text(f"Under rule {rule}:")
        display_table(format_contrasts(rows))

# %% [markdown]
# ## Does a change matter more on harder subsets?
#
# The slope of the change in F1 over the subsets, from the easiest to the hardest. An arm near 0 or 100 has no room
# to move, so a gap shrinks there whatever the difficulty. No trend is claimed for such a pair.


# %%
def find_exclusion_reason(pair, order, margin=5):
    levels = np.array([draws[key][subset][0] for key, subset in product([pair.first, pair.second], order)])
    if levels.min() <= margin or levels.max() >= 100 - margin:
        return "an arm is at the floor or the ceiling"
    return "a threshold was tuned on one subset" if arm_set.get_seen_subsets(*pair.names) else ""


# %% [markdown] tags=["lesson"]
# The slope is that of least squares on the subsets' ranks. Fitting it to every draw gives its interval.


# %%
def fit_trend(pair, order):
    rank = np.arange(len(order)) - (len(order) - 1) / 2
    slopes = rank @ np.array([pair.compute_delta(draws, subset) for subset in order]) / (rank @ rank)
    exclusion_reason = find_exclusion_reason(pair, order)
    p = np.nan if exclusion_reason else compute_bootstrap_p(slopes)
    return *pair.names, pair.rule, *compute_interval(slopes), p, pair.is_primary, exclusion_reason


# %%
order = solution_set.difficulty_order or []
columns = ["first", "second", "rule", "slope", "low", "high", "p", "lead", "no_claim_because"]
trends = pd.DataFrame([fit_trend(pair, order) for pair in pairs if len(order) > 1], columns=columns)
trends = add_verdicts(trends, [trends.lead], value="slope")
displayed_trends = displayed[["first", "second", "rule"]].merge(trends)
tested_trends = displayed_trends.query("no_claim_because == ''")

# %%
if trends.empty:
    skip_section("That needs two arms, and subsets whose order of difficulty is known; data.subsets gives one.")
else:
    page.save_table(trends, "difficulty")
    if tested_trends.empty:
        scope = "every pair" if len(displayed_trends) == trends.lead.sum() else "every pair shown"
        skip_section(f"In {scope}, {' or '.join(displayed_trends.no_claim_because.unique())}.")

# %%
if len(tested_trends):
    display_text(f"In the order {', '.join(map(format_subset, order))}.")
    rows = tested_trends.rename(columns={"slope": "delta"}).replace({"verdict": {"higher": "rises", "lower": "falls"}})
    display_table(format_contrasts(rows, "F1 a subset"))

# %% [markdown]
# ## Contamination
#
# A solution is contaminated if the pool holds its problem, or a near copy. In a run of this book, the guard keeps
# those out of the references. Any contrasts are made again without such solutions.

# %%
is_recorded = solutions.contaminated.notna()
uses_references = any(has_references(arm_set.get_settings(arm)) for arm in results.arms)
if is_recorded.all():
    counts = solutions[["subset"]].assign(solutions=1, contaminated=solutions.contaminated.astype(int))
    if guard := results.loaded.guard:
        counts["verbatim matches barred"] = [guard[key]["verbatim"] for key in counts.index]
        counts["near copies barred"] = [guard[key]["near_copies"] for key in counts.index]
    page.show_table(counts.groupby("subset").sum().loc[solution_set.subsets].reset_index(), "contamination")
elif uses_references or is_recorded.any():
    skip_section("These results do not record for every solution whether it is contaminated.")
else:
    skip_section("These results have no pool of references.")

# %%
if is_recorded.all() and pairs:
    rows = contrasts[contrasts["sample"] == "uncontaminated"]
    display_text(f"On the {format_count(len(counts) - counts.contaminated.sum(), 'uncontaminated solution')}:")
    display_table(format_contrasts(displayed[["first", "second", "rule", "subset"]].merge(rows)))

# %% [markdown]
# ## Is the random arm a control?
#
# It is if its prompts are as long as the retrieved arm's while its references are less similar. Arms stop at
# different steps, so the comparison is on the steps that all of them scored.

# %%
has_random_arm = any(arm_set.get_settings(arm).get("references") == "random" for arm in results.arms)
if has_random_arm and "similarity" in results.steps:
    common_steps = select_common_steps(results.steps).assign(references=lambda rows: rows.references.str.len())
    columns = ["references", "prompt_tokens", "question_similarity", "similarity"]
    control = common_steps.groupby("arm", sort=False)[columns].mean()
    control["references dropped, all steps"] = results.steps.groupby("arm").dropped.sum().astype(int)
    control = control.rename(columns={"similarity": "step_similarity"}).reset_index()
    page.save_table(control, "control")
    display_table(format_headers(page.label_arms(control[control.references > 0])))
else:
    skip_section("That needs an arm with random references, run by this book.")

# %% [markdown]
# ## Bounds under the first stage alone
#
# A record that stops at a stage-2 flag does not say what stage 1 would have made of the later steps. Such a
# solution could still be right under rule `typing` if it is clean, or if its error comes after the flag. Counting
# all of these wrong, then all right, bounds each arm's F1, and so each change.


# %%
def compute_f1_bounds(arm):
    is_stopped = np.array([row["flagged_by"] == "correctness" for row in arm_set.get_rows(arm)])
    prediction, is_clean = results.predictions[arm, "recorded"], solutions.label == -1
    is_last_step = prediction == solutions.n_steps - 1
    certain_hits = (results.hits[arm, "recorded"] & ~is_stopped) | (is_stopped & is_clean & is_last_step)
    possible_hits = certain_hits | (is_stopped & (is_clean | (solutions.label > prediction)))
    return compute_mean_f1(solutions, pd.DataFrame({"low": certain_hits, "high": possible_hits}))


def has_flag_stages(arm):
    return all("flagged_by" in row and "prediction" in row for row in arm_set.get_rows(arm))


# %% [markdown] tags=["lesson"]
# A change is least when the second arm is at its lowest and the first at its highest, and the other way round.

# %%
bounds = pd.DataFrame(columns=["first", "second", "low", "high"])
if pairs and all(map(has_flag_stages, results.arms)):
    for first, second in arm_set.pairs:
        before = np.mean([compute_f1_bounds(arm) for arm in arm_set.get_members(first)], axis=0)
        after = np.mean([compute_f1_bounds(arm) for arm in arm_set.get_members(second)], axis=0)
        bounds.loc[len(bounds)] = first, second, *(after - before[::-1])
    page.show_table(bounds, "typing_bounds")
else:
    skip_section("That is for imported records which stop at a stage-2 flag, and say so in flagged_by.")

# %% [markdown]
# ## Can the intervals be trusted?
#
# A check on simulated studies whose truth is known. Each has four subsets of 60 solutions to 40 problems, and a
# problem's difficulty affects both arms and all of its solutions. The second arm is no better, or better by 8 points.


# %%
def run_trial(arms, truth, rng, seed):
    table, trial_hits = simulate_study(rng, arms, per_subset=60)
    delta = resample_f1(table, trial_hits, 400, seed)["mean"] @ [-1, 1]
    _, low, high = compute_gap_interval(delta, trial_hits @ [-1, 1], seed)
    (p,) = compute_f1_p_values(table, trial_hits[:, :1], trial_hits[:, 1:], 400, seed)["mean"]
    return low <= truth <= high, not low <= 0 <= high, clamp_p_value(p, delta) < 0.05


# %% [markdown]
# An honest 95% interval covers the truth in 95 studies of 100. Where there is no effect, an honest test finds one in
# at most 5. There are 250 studies a scenario, so such a rate has a standard error of about 1.4 points.

# %%
rng, rates = np.random.default_rng(results.options.seed), []
for scenario, arms in {"null": [(0.6, 0.6), (0.6, 0.6)], "real effect": [(0.6, 0.6), (0.68, 0.68)]}.items():
    truth = compute_true_f1(arms[1]) - compute_true_f1(arms[0])
    outcomes = [run_trial(arms, truth, rng, seed) for seed in range(250)]
    rates.append((scenario, truth, *100 * np.mean(outcomes, axis=0)))
columns = ["scenario", "true delta", "interval covers it, %", "interval excludes 0, %", "p < 0.05, %"]
page.show_table(pd.DataFrame(rates, columns=columns), "simulation")

# %% [markdown]
# ## Reading

# %% tags=["answer"]
names, subset_names = arm_set.compared_names, list(map(format_subset, solution_set.subsets))
task = f"find the first wrong step in {format_count(len(results.ids), 'solution')}"
if subset_names != ["all"]:
    task += f" from {format_list(subset_names) if len(subset_names) <= 6 else f'{len(subset_names):,} subsets'}"
models = set(results.model_names)
model = Path(models.pop() or "").name if len(models) == 1 else ""
if len(names) == 1:
    display_text(f"{model or names[0]} was asked to {task}.", *page.limitations)
else:
    noun = f"set-ups of {model}" if model else "set-ups" if len(arm_set.roles) == len(names) else "graders"
    display_text(f"{len(names)} {noun} were each asked to {task}.", *page.limitations)

# %% tags=["answer"]
means = primary_f1[(primary_f1.subset == "mean") & ~primary_f1.arm.isin(results.predictor.failed_names)]
metric = "mean F1 on the remaining solutions" if solution_set.skipped_ids else "mean F1"
summary = []
if means.f1.isna().any():
    summary.append(f"Mean F1 is undefined, so nothing can be ranked: {means.undefined_because.iloc[0]}")
elif len(means) == 1:
    subject = f"Its {metric}" if len(names) == 1 else f"For {means.arm.iloc[0]}, {metric}"
    summary.append(f"{subject}, with a 95% interval, is {format_interval(*means[['f1', 'low', 'high']].iloc[0])}.")
elif len(means):
    summary.append(describe_ranking(means.set_index("arm").f1, main_contrasts, metric, format_label))


# %% tags=["answer"]
def compute_f1_with_skipped(arm):
    """Return mean F1 including the solutions that are too long for some arm. Those that `arm` skipped are wrong."""
    rows = [arm_set[arm].rows[key] for key in [*results.ids, *solution_set.skipped_ids]]
    scored_rows = [row for row in rows if "skipped" not in row]
    predictions = results.predictor.predict_first_errors(arm, arm_set.get_rules(arm)[0], scored_rows)
    hit_ids = [row["id"] for row, step in zip(scored_rows, predictions, strict=True) if step == row["label"]]
    table = pd.DataFrame(rows, columns=["id", "subset", "label"])
    return compute_mean_f1(table, table[["id"]].isin(hit_ids))[0]


# %% tags=["answer"]
# Long solutions are not a random sample, so omitting them can change both F1 and the ranking.
if solution_set.skipped_ids:
    f1_with_skipped = {
        name: np.mean(list(map(compute_f1_with_skipped, arm_set.get_members(name)))) for name in means.arm
    }
    ranked = pd.Series(f1_with_skipped, dtype=float).dropna().sort_values(ascending=False, kind="stable")
    if values := [f"{value:.1f} for {name}" for name, value in ranked.items()]:
        summary.append("On all solutions, with each one that is too long for an arm counted wrong for it,")
        summary.append(f"mean F1 is {format_list(values)}.")
display_text(*summary)

# %% tags=["answer"]
ranked = means.dropna(subset="f1").sort_values("f1", ascending=False, kind="stable")
if len(ranked):
    plot_forest(page, ranked, "label", "f1", "mean F1, with 95% interval", limits=(0, 100))
    page.show_figure("answer")

# %% tags=["answer"]
RULE_DESCRIPTIONS = {
    "full": "A step counts as wrong if either of the grader's two stages rejects it.",
    "typing": "A step counts as wrong if the grader's first stage rejects it.",
}
sentences = ["F1, from 0 to 100, balances finding an error against passing a clean solution."]
rules = {arm_set.get_rules(name)[0] for name in names}
has_two_stages = all(list(arm_set[arm].scoring.scores) == list(PathFinder.scoring.scores) for arm in results.arms)
if len(rules) == 1 and has_two_stages:
    sentences.append(RULE_DESCRIPTIONS.get(rules.pop(), ""))
if seen_names := list(map(format_subset, sorted(arm_set.get_seen_subsets(*results.arms)))):
    sentences.append(f"A threshold was tuned on {format_list(seen_names)}, which can inflate F1 there.")
display_text(*sentences)

# %% tags=["answer"]
# The published study's research questions, each with its contrasts between the roles A to E.
QUESTIONS = {
    "Do retrieved references help (RQ1)?": {"AB": "Adding them"},
    "Is it their relevance, or the extra text (RQ2)?": {"AC": "Adding random ones", "CB": "Retrieving them instead"},
    "Which part of a reference matters (RQ3)?": {
        "AD": "The bare example",
        "DE": "Adding its judgement in words",
        "EB": "Writing that judgement in the grader's own tokens",
    },
}

# %% tags=["answer"]
findings, answered_pairs = [], set()
for question, subjects in QUESTIONS.items():
    arm_pairs = [[arm_set.roles.get(role, "") for role in roles] for roles in subjects]
    rows = [get_oriented_contrast(main_contrasts, *pair) for pair in arm_pairs]
    if all(row is not None for row in rows):
        gap_texts = [describe_gap(row, "mean F1") for row in rows]
        findings.append(" ".join([question, *map("{} {}.".format, subjects.values(), gap_texts, strict=True)]))
        answered_pairs |= set(map(frozenset, arm_pairs))


# %% tags=["answer"]
def describe_contrast(row):
    sentence = f"Going from {row.first} to {row.second} {describe_gap(row, 'mean F1')}."
    if row.confounded:
        differences = format_list(row.differs_in.split(", "))
        return f"{sentence} This is confounded: they differ in {differences}, and any could be the cause."
    return f"{sentence} They differ in {row.differs_in}." if row.differs_in else sentence


# %% tags=["answer"]
# If every pair is tested, the ranking summarizes them. Of more than eight, list only the conclusive ones.
is_requested = results.options.baseline or results.options.contrasts
if is_requested or (len(arm_set.roles) < len(ROLES) and len(main_contrasts) <= 3):
    remaining = [row for row in main_contrasts.itertuples() if frozenset((row.first, row.second)) not in answered_pairs]
    listed = [row for row in remaining if len(remaining) <= 8 or row.verdict in CONCLUSIVE]
    findings += map(describe_contrast, listed)
    if len(listed) < len(remaining):
        findings.append(f"Not conclusive: {format_count(len(remaining) - len(listed), 'contrast')}.")

# %% tags=["answer"]
for row in usage.to_dict("records"):
    findings += filter(None, [describe_missing_verdicts(row["arm"], row, "counts as wrong")])
for row in tested_trends.itertuples():
    if row.verdict in CONCLUSIVE and (row.first, row.second) == (arm_set.roles.get("A"), arm_set.roles.get("B")):
        direction, slope = "better" if row.slope > 0 else "worse", format_interval(row.slope, row.low, row.high, "+.1f")
        findings.append(f"Against none, references do {direction} on harder subsets, by {slope} points a subset.")

# %% tags=["answer"]
for row in bounds[:1].dropna().itertuples():
    sign = f"it is {'positive' if row.low > 0 else 'negative'} in this sample"
    if row.low <= 0 <= row.high:
        sign = "it is 0" if row.low == row.high else "its sign is unknown"
    findings.append(
        f"If only the grader's first stage counted, these records would bound the change from {row.first} to "
        f"{row.second} by {row.low:+.1f} and {row.high:+.1f}: {sign}."
    )
display_list(findings)
