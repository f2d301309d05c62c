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
# # Error types
#
# **When the grader finds an error, does it name the right kind?** PathFinder's first stage asks two things of a step:
# whether its *math* is right, and whether it is *consistent* with the problem and the steps before it. Testing that
# needs data that judges steps by type: the generated problems, PathFinder-600K's test split, or PRMBench with its nine
# classes.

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
import seaborn as sns
from sklearn.metrics import f1_score

from prmbook.analysis.arm_results import ArmResults
from prmbook.analysis.formatting import format_count
from prmbook.analysis.loading import load_results
from prmbook.analysis.stats import compute_rate_interval, resample_rate
from prmbook.analysis.step_table import select_common_steps
from prmbook.report.arm_page import ArmsPage
from prmbook.report.figures import plot_forest, plot_panels
from prmbook.report.page import display_list, skip_section
from prmbook.runner.analysis_inputs import resolve_analysis_inputs

# %% [markdown] tags=["lesson"]
# ## Four steps, by hand
#
# Mia has 7 apples and buys 5. A step can add wrongly, or add correctly a number that the story never gave, or do both.
# Beside each step are its true type, and two scores that a grader might give it.

# %%
toy = pd.DataFrame({"step": ["7 + 5 = 12", "7 + 5 = 13", "7 + 6 = 13", "7 + 6 = 15"], "threshold": 0.5})
toy["gold"] = TYPES = ["none", "math", "consistency", "both"]
toy["math"], toy["consistency"] = [0.9, 0.1, 0.4, 0.2], [0.9, 0.8, 0.7, 0.3]
toy

# %% [markdown]
# A score below the threshold is a flag, and the flags together name a type. A *confusion table* counts each true type
# against each named one, so right answers lie on its diagonal. This grader catches all three errors, but takes the
# inconsistent step for bad arithmetic.


# %%
def add_verdict_column(steps):
    type_index = (steps.math < steps.threshold) + 2 * (steps.consistency < steps.threshold)
    return steps.assign(verdict=np.array(TYPES)[type_index])


def count_confusions(steps):
    return pd.crosstab(steps.gold, steps.verdict).reindex(index=TYPES, columns=TYPES, fill_value=0)


count_confusions(add_verdict_column(toy))

# %% [markdown]
# Now for a real study. If it has not been run yet, the next cell runs it.

# %%
inputs = resolve_analysis_inputs(study, overrides, out, files, exploring)
results = load_results(inputs.sources, inputs.overrides, expected=ArmResults)
page = ArmsPage(inputs.export_directory, results)

# %% [markdown]
# ## Gold type against the first stage's verdict
#
# On the steps of known type that every arm scored, so that no arm is judged on easier ones. Unless the study sets
# `all_steps`, that leaves out whatever follows any arm's flag.

# %%
typed_steps = select_common_steps(results.steps).reindex(columns=results.steps.columns.union(["math", "consistency"]))
typed_steps = add_verdict_column(typed_steps[typed_steps.gold.isin(TYPES)].dropna(subset="math"))


# %%
def plot_confusions(axes, rows):
    counts, tick_labels = rows.drop(columns="arm").set_index("gold"), ["none", "math", "cons.", "both"]
    shares = counts.div(counts.sum(axis="columns").clip(lower=1), axis="index")
    sns.heatmap(shares, annot=counts, fmt="d", cmap="Blues", vmin=0, vmax=1, cbar=False, ax=axes, annot_kws={"size": 9})
    axes.set_xticks(np.arange(4) + 0.5, tick_labels, rotation=0)
    axes.set_yticks(np.arange(4) + 0.5, tick_labels, rotation=0)


# %%
if (typed_steps.gold != "none").any():
    counts_by_arm = {arm: count_confusions(rows) for arm, rows in typed_steps.groupby("arm", sort=False)}
    counts = pd.concat(counts_by_arm, names=["arm", "gold"]).reset_index()
    axis_labels = "the grader's verdict", "gold type"
    plot_panels(page, page.label_arms(counts), "arm", plot_confusions, *axis_labels, xlabel="", ylabel="")
    page.show_figure("error_types")
    page.save_table(counts, "error_types")
else:
    skip_section("That needs PathFinder's first-stage scores, and errors of known type that every arm scored.")

# %% [markdown]
# An error is *caught* if the first stage flags it at all, and *typed right* if it names exactly its type.

# %%
rows = []
for arm, errors in typed_steps[typed_steps.gold != "none"].groupby("arm", sort=False):
    caught = errors[errors.verdict != "none"]
    hits = caught.gold == caught.verdict
    rates = resample_rate(caught, hits, min(results.options.resamples, 2000), results.options.seed)[:, 0]
    rows.append((arm, len(errors), len(caught), *compute_rate_interval(rates, hits)))
accuracy = pd.DataFrame(rows, columns=["arm", "errors", "caught", "typed_right", "low", "high"])

# %%
findings = []
for row in page.label_arms(accuracy).itertuples():
    sentence = f"{row.arm} catches {row.caught} of {format_count(row.errors, 'error')} at its first stage."
    if row.caught:
        interval = f"95% interval {row.low:.0f} to {row.high:.0f}"
        sentence += f" It names the right type for {row.typed_right:.0f}% of them ({interval})."
    findings.append(sentence)
if findings:
    page.show_table(accuracy, "typing_accuracy")
    display_list(findings if results.solution_set.is_labelled else [])

# %% [markdown]
# ## PRMScore
#
# PRMBench (Song et al., arXiv:2501.03124) judges every step. Its score is the mean of two ordinary F1 values,
# on valid and on faulty steps, with all steps pooled. The class `multi_solutions` has no faulty steps, and is
# scored by the first alone.


# %%
def compute_prm_score(is_valid, is_accepted, class_name):
    valid_f1 = 100 * f1_score(is_valid, is_accepted, pos_label=True, zero_division=np.nan)
    if class_name == "multi_solutions":
        return valid_f1, np.nan, valid_f1
    faulty_f1 = 100 * f1_score(is_valid, is_accepted, pos_label=False, zero_division=np.nan)
    return valid_f1, faulty_f1, (valid_f1 + faulty_f1) / 2


# %% [markdown] tags=["lesson"]
# A step is accepted if every score of the rule reaches the threshold; under rule `recorded`, if its file says so. We
# score all steps together, and then each class.

# %%
has_step_labels = any(solution.step_labels for solution in results.loaded.solutions.values())
steps, rows = results.steps.dropna(subset="gold"), []
for (arm, rule), threshold in results.predictor.thresholds.items() if has_step_labels else ():
    arm_steps, score_names = steps[steps.arm == arm], list(results.arm_set[arm].scoring.rules[rule])
    for class_name, class_steps in [("overall", arm_steps), *arm_steps.groupby("subset")]:
        is_valid, is_accepted = class_steps.gold == "none", (class_steps[score_names] >= threshold).all(axis="columns")
        rows.append((arm, rule, class_name, len(class_steps), *compute_prm_score(is_valid, is_accepted, class_name)))
scores = pd.DataFrame(rows, columns=["arm", "rule", "class", "steps", "f1", "negative_f1", "prmscore"])

# %%
primary = page.label_arms(scores.drop_duplicates(["arm", "class"]))
if len(scores):
    plot_forest(page, primary, "class", "prmscore", "PRMScore", panel="arm", limits=(0, 100))
    page.show_figure("prmscore")
    page.show_table(scores, "prmscore")
else:
    skip_section("That needs step scores or verdicts, on data that judges every step, such as PRMBench.")

# %%
for row in scores[scores["class"] == "overall"].drop_duplicates("arm").itertuples():
    label, threshold = page.summarizer.format_label(row.arm), results.arm_set.get_settings(row.arm).get("threshold")
    basis = "by its recorded verdicts" if threshold is None else f"at threshold {threshold}"
    score = "an undefined PRMScore" if np.isnan(row.prmscore) else f"a PRMScore of {row.prmscore:.1f}"
    findings.append(f"{label} has {score}, on {format_count(row.steps, 'step')}, {basis}.")

# %% [markdown]
# ## Reading
#
# A report leads with these findings if its solutions have no first errors to find, and so no F1.

# %% tags=["answer"]
display_list(findings if exploring or not results.solution_set.is_labelled else [])
