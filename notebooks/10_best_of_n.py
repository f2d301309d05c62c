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
# # Best-of-N
#
# **Do process rewards pick better answers than outcome rewards?** After Lightman et al., "Let's Verify Step
# by Step" (arXiv:2305.20050): sample N solutions, let a grader choose one, and count right final answers. An *outcome*
# reward model (ORM) gives a whole solution one score. A *process* reward model (PRM) scores each step.

# %% tags=["parameters"]
study = ""  # a YAML file, a bundled name or a run directory; by default the run in `out`, or else demo-best-of-n
# Overrides of that study, such as ["data.per_subset=10"]:
overrides = []
out = ""
files = []  # a run, to analyse without resuming it
exploring = True  # never modify a stored run; commands set this to False
step_noise = 0.5  # in the simulation: the standard deviation of the process grader's noise on a step
outcome_noise = 0.5  # the same for the outcome grader, on a whole solution

# %%
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.special import expit

from prmbook.analysis.candidate_results import CandidateResults
from prmbook.analysis.formatting import describe_gap, describe_ranking, format_contrasts, format_count, format_interval
from prmbook.analysis.loading import load_results
from prmbook.analysis.significance import FAILED, add_verdicts, compute_rate_contrasts
from prmbook.analysis.stats import compute_interval, compute_rate_interval, resample_mean, resample_rate
from prmbook.config.section_settings import ORM
from prmbook.report.figures import plot_band, plot_forest, plot_lines, plot_panels, plot_reference_line
from prmbook.report.page import Page, display_list, display_table, display_text, skip_section
from prmbook.runner.analysis_inputs import resolve_analysis_inputs
from prmbook.search.selectors import (
    aggregate_rewards,
    compute_subset_probabilities,
    describe_selector,
    select_by_score,
    select_by_vote,
)

# %% [markdown] tags=["lesson"]
# ## Five candidates, by hand
#
# Here are five solutions to one problem, with the probability that a PRM might give each of their steps.

# %%
step_scores = {
    "clean": [0.99, 0.98, 0.99, 0.99],
    "verbose": [0.99, 0.98, 0.99, 0.99, 0.95, 0.99],
    "arithmetic error": [0.98, 0.02, 0.05, 0.10],
    "missing step": [0.99, 0.92],
    "lucky guess": [0.05, 0.05, 0.95],
}

# %% [markdown]
# Only the arithmetic error ends in a wrong answer, so even a perfect ORM ties the other four. To compare solutions by a
# PRM, we must first make one score of their steps' scores. The usual ways are the product, which is the chance that
# every step is right, and the minimum.

# %%
toy = pd.DataFrame({"ORM": [1, 1, 0, 1, 1]}, index=list(step_scores))
toy["PRM, product"] = [np.prod(steps) for steps in step_scores.values()]
toy["PRM, minimum"] = [min(steps) for steps in step_scores.values()]
toy.round(3)

# %% [markdown]
# Both expose the lucky guess. The product also favours short solutions, since every step costs a little: the one that
# skips a step beats the verbose one that is sound.
#
# With N = 2, we would have drawn only two of the five. The best is picked whenever it is drawn, which is in 4 of the 10
# pairs. The second best is picked in 3, and the worst never. Such chances can be counted exactly for any N.

# %%
pd.Series(select_by_score(toy["PRM, product"], n=2), index=toy.index)

# %% [markdown] tags=["lesson"]
# ## A simulation
#
# Why might a PRM choose better, when only the final answer counts? We make up 2,000 problems with 16 candidates each,
# of 2 to 6 steps. Each step has a hidden truth. A solution is right if all of its steps are, or now and then by luck.

# %%
rng, shape = np.random.default_rng(0), (2000, 16, 6)  # problems, candidates, steps
step_mask = np.arange(shape[2]) < rng.integers(2, shape[2] + 1, shape[:2])[..., None]
is_step_correct = rng.random(shape) < rng.uniform(0.6, 0.95, (shape[0], 1, 1))
is_answer_correct = (is_step_correct | ~step_mask).all(axis=2) | (rng.random(shape[:2]) < 0.05)

# %% [markdown]
# The process grader sees each step's truth through noise, and the outcome grader sees the final answer's through noise.
# Both are judged by the hidden truth, which neither defines.

# %%
step_predictions = expit(4 * (is_step_correct + step_noise * rng.standard_normal(shape) - 0.5))
simulated = {
    "random": rng.random(shape[:2]),
    "outcome grader": is_answer_correct + outcome_noise * rng.standard_normal(shape[:2]),
    "process grader, product": np.where(step_mask, step_predictions, 1).prod(axis=2),
    "oracle": is_answer_correct,
}

# %% [markdown]
# Neither kind wins by nature. Change `step_noise` and `outcome_noise`, and the order changes: a PRM helps where a step
# is easier to judge than a whole solution.

# %%
simulated_accuracy = pd.DataFrame(index=range(1, 17))
for name, scores in simulated.items():
    for n in simulated_accuracy.index:
        best_indices = scores[:, :n].argmax(axis=1)
        simulated_accuracy.loc[n, name] = 100 * is_answer_correct[np.arange(shape[0]), best_indices].mean()
plot_lines(simulated_accuracy, "N", "simulated accuracy, %")

# %% [markdown]
# Now for a real study. If it has not been run yet, the next cell runs it.

# %%
inputs = resolve_analysis_inputs(study, overrides, out, files, exploring, default_study="demo-best-of-n")
results = load_results(inputs.sources, inputs.overrides, expected=CandidateResults)
table, resamples, seed = results.build_table(), results.options.resamples, results.options.seed
page, problem_count = Page(inputs.export_directory, results.caveat), table.problem.nunique()

# %%
MAX_MISSING_VERDICT_SHARE = 0.1  # with more, a critic's accuracy reflects its failures rather than its verdicts
failed_graders = set(results.unusable_graders)  # their selectors are not ranked
for name in results.arms:
    if results.count_missing_verdicts(name) / len(table) > MAX_MISSING_VERDICT_SHARE:
        failed_graders.add(name)
total = format_count(len(table), "candidate")


# %%
def describe_grader_failures(name):
    too_long_count, missing_count = results.count_too_long(name), results.count_missing_verdicts(name)
    if name in results.unusable_graders:
        cause = "named no step for any candidate" if missing_count else "scored no candidate: all are too long"
        yield f"Grader {name} failed: it {cause}. It has no selectors here."
        return
    if missing_count:
        ending = ", and its selectors are not ranked" if name in failed_graders else ""
        yield (
            f"Grader {name} failed to give a verdict on {missing_count:,} of {total}. "
            f"Its curves count those as rejected{ending}."
        )
    if too_long_count:
        yield f"Too long for grader {name}: {too_long_count:,} of {total}, which it ranks last."


# %%
limitations = [sentence for name in results.arms for sentence in describe_grader_failures(name)]
if truncated_count := (~table.finished).sum():
    unanswered_count = (table.status == "truncated").sum()
    limitations.append(f"Truncated: {truncated_count:,} of {total}, {unanswered_count:,} of them with no answer.")
if timeout_count := (table.status == "timed out").sum():
    limitations.append(f"The answer check timed out on {timeout_count:,} of {total}.")
page.limitations = limitations

# %% [markdown]
# ## The candidates
#
# A candidate is right if its final answer equals the gold one. One whose answer is missing, does not parse or is too
# hard to compare is wrong, and has no vote. Where a file has its own correctness flags they are used, unless the
# study sets `best_of_n.recheck`. A candidate is *cut off* if its generation was truncated; a recorded one, only if its
# file gives a finish reason. *Unparsed* counts the other candidates that have no answer.

# %%
counts = {"problems": problem_count, "candidates": len(table), "right, %": 100 * table.correct.mean()}
counts |= {"unparsed": (table.status == "unparsed").sum(), "timed out": timeout_count, "cut off": truncated_count}
counts["problems left out as too long"] = len(results.questions) - problem_count
counts["too long for a grader"] = sum(not all(rewards.values()) for rewards in table.rewards)
page.show_table(pd.DataFrame([counts]), "candidates")
if len(comparable := table.dropna(subset=["flag", "checked"])):
    match_count = (comparable.flag == comparable.checked).sum()
    display_text(f"Our check agrees with the file's flags on {match_count:,} of {len(comparable):,} candidates.")

# %% [markdown]
# ## Answers that the check rejected
#
# A sample, beside what was extracted from each. If a right answer is among them, its form is one that the check
# misses, and the accuracies are too low. `tables/rejected_answers.csv` has every distinct one.

# %%
rejected = table[table.checked.eq(False)].drop_duplicates(["problem", "answer"])
if len(rejected):
    gold = rejected.problem.map({question.id: question.answer for question in results.questions})
    endings = ["…" + " ".join(" ".join(steps).split())[-70:] for steps in rejected.steps]
    rejected = rejected.assign(gold=gold, extracted=rejected.answer.fillna(""), ending=endings)
    rejected = rejected[["problem", "gold", "extracted", "status", "ending"]]
    page.save_table(rejected, "rejected_answers", latex=False)
    display_table(rejected.sample(frac=1, random_state=seed).groupby("status").head(10).sort_values("status"))
else:
    skip_section("The check rejected no answer, or had no gold answers.")

# %% [markdown]
# ## Accuracy against N
#
# A *selector* gives each candidate its chance of being chosen from a random N of them, and never sees which are right;
# only the oracle does. Ties share the chance, so file order cannot matter. PathFinder's step reward is its makers':
# -1 on a first-stage flag, which a product takes as 0, and else P(correctness). Its *soft* product is our variant,
# which multiplies all three probabilities of every step. A candidate that is too long for a grader ranks below every
# one that it scored, and has no weight in its vote.

# %%
step_graders = [name for name in table.rewards[0] if name != ORM]
suffixes = {name: "" if name == step_graders[0] else f":{name}" for name in step_graders}
rankings, votes, grader_by_method = {}, {"majority": None}, {"orm": ORM}
if ORM in table.rewards[0] and ORM not in results.unusable_graders:
    rankings["orm"] = [aggregate_rewards(rewards[ORM])["last"] for rewards in table.rewards]

# %% [markdown] tags=["lesson"]
# There are two kinds of selector. A *ranking* takes the candidate with the best score, and each PRM gives one ranking
# for each way of joining its steps. A *vote* takes the commonest final answer, and may weigh each ballot by a score.

# %%
for name, suffix in suffixes.items():
    if name in results.unusable_graders:
        continue
    scores = pd.DataFrame(aggregate_rewards(rewards[name]) for rewards in table.rewards)
    if name in table.soft_rewards[0]:
        scores["soft_product"] = [aggregate_rewards(soft[name])["product"] for soft in table.soft_rewards]
    rankings |= {f"prm_{column}{suffix}": scores[column].to_numpy() for column in scores}
    votes[f"weighted_vote{suffix}"] = f"prm_product{suffix}"
    grader_by_method |= dict.fromkeys([f"weighted_vote{suffix}", *(f"prm_{column}{suffix}" for column in scores)], name)
table = table.assign(length=table.steps.str.len(), **rankings)

# %% [markdown] tags=["lesson"]
# For one problem and one N, each selector then gives a chance to each candidate, as in the toy case.


# %%
def compute_selection_probabilities(candidates, n):
    probabilities = {"random": np.full(len(candidates["group"]), 1 / len(candidates["group"]))}
    for name, weights in votes.items():
        probabilities[name] = select_by_vote(candidates["group"], n, candidates[weights] if weights else None)
    for name in rankings:
        probabilities[name] = select_by_score(candidates[name], n)
    return probabilities


# %% [markdown] tags=["lesson"]
# N doubles, up to the number of candidates that every problem has.

# %%
problems = {}
for key, rows in table.groupby("problem"):
    problems[key] = {column: rows[column].to_numpy() for column in ("group", "correct", "length", *rankings)}
min_count = min(len(candidates["group"]) for candidates in problems.values())
max_n = min(results.config.n or min_count, min_count)
sizes = sorted({*(2**power for power in range(max_n.bit_length())), max_n})

# %% [markdown] tags=["lesson"]
# A selector's accuracy on a problem is the chance that it gives to right candidates. The oracle fails only if all N
# are wrong.


# %%
def compute_accuracies(candidates):
    accuracies = {}
    for n in sizes:
        for method, probabilities in compute_selection_probabilities(candidates, n).items():
            accuracies[method, n] = probabilities @ candidates["correct"]
        wrong_count = (~candidates["correct"]).sum()
        accuracies["oracle", n] = 1 - compute_subset_probabilities(len(candidates["correct"]), n)[wrong_count]
    return accuracies


# %%
accuracy = pd.DataFrame({key: compute_accuracies(candidates) for key, candidates in problems.items()}).T.round(12)
methods = list(accuracy.columns.unique(level=0))
units = table.drop_duplicates("problem").set_index("problem").loc[accuracy.index, ["subset"]]
units = units.reset_index(drop=True).assign(problem=accuracy.index)

# %% [markdown] tags=["lesson"]
# The curve is the mean over problems, and its band comes from resampling them.

# %%
draws, rows = resample_rate(units, accuracy, resamples, seed), []
for method in methods:
    for n in sizes:
        column = accuracy.columns.get_loc((method, n))
        rows.append((method, n, *compute_rate_interval(draws[:, column], accuracy[method, n])))
curves = pd.DataFrame(rows, columns=["method", "n", "accuracy", "low", "high"])
page.save_table(curves, "best_of_n")
selector_names = {method: describe_selector(method, step_graders) for method in methods}
curves["name"] = curves.method.map(selector_names)


# %%
def plot_curve(axes, rows):
    for bound in ("random", "oracle"):
        plot_reference_line(axes, sizes, curves.accuracy[curves.method == bound])
    plot_band(axes, rows, "n", "accuracy")
    ticks = sizes[:: 1 + len(sizes) // 6]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(str, ticks))


selector_curves = curves[~curves.method.isin(["random", "oracle"])]
plot_panels(page, selector_curves, "name", plot_curve, "N (dashed: a random pick, and the oracle)", "accuracy, %")
page.show_figure("best_of_n")

# %%
cells = curves.assign(cell=list(map(format_interval, curves.accuracy, curves.low, curves.high, strict=True)))
cells = cells.pivot(index="name", columns="n", values="cell").loc[curves.name.unique()].add_prefix("N = ")
page.show_table(cells.rename_axis("Accuracy, % (95% interval)").reset_index(), "paper_best_of_n")

# %% [markdown]
# ## Paired contrasts
#
# At the largest N. A contrast is conclusive, and its dot filled, only if its interval excludes 0 and a permutation
# test agrees after Holm's correction. The main pairs, shown here, are one family; `tables/selector_contrasts.csv` has
# all others as a second.

# %%
first_suffix, *other_suffixes = [suffixes[name] for name in step_graders if name not in failed_graders] or [""]
product, weighted_vote = f"prm_product{first_suffix}", f"weighted_vote{first_suffix}"
main_pairs = [("orm", product), ("majority", product), ("random", product), ("majority", weighted_vote)]
main_pairs += [("random", "orm"), ("random", "majority")]
main_pairs += [(product, f"prm_product{suffix}") for suffix in other_suffixes]
failed_methods = {method for method, grader in grader_by_method.items() if grader in failed_graders}
main_pairs = [pair for pair in main_pairs if failed_methods.isdisjoint(pair)]

# %% [markdown] tags=["lesson"]
# Those pairs are fixed before any figure is seen. Picking the most striking pair afterwards would be a test of luck.

# %%
pairs = list(combinations(methods, 2))
column_pairs = [((first, max_n), (second, max_n)) for first, second in pairs]
gaps = compute_rate_contrasts(units, accuracy, draws, column_pairs, seed)
contrasts = pd.DataFrame(pairs, columns=["first", "second"]).assign(n=max_n).join(gaps)
is_main = pd.Series([pair in main_pairs for pair in pairs])
contrasts = add_verdicts(contrasts, [is_main]).assign(main=is_main)
contrasts.loc[[not failed_methods.isdisjoint(pair) for pair in pairs], "verdict"] = FAILED
page.save_table(contrasts, "selector_contrasts")


# %%
def add_selector_names(rows):
    return rows.assign(first=rows["first"].map(selector_names), second=rows.second.map(selector_names))


main_contrasts = pd.DataFrame(main_pairs, columns=["first", "second"]).merge(contrasts)
named_contrasts = add_selector_names(main_contrasts).assign(pair=lambda rows: rows["first"] + " → " + rows.second)
plot_forest(
    page, named_contrasts, "pair", "delta", f"change in accuracy at N = {max_n}, with 95% interval", reference_line=0
)
page.show_figure("selector_contrasts")
page.show_table(format_contrasts(named_contrasts, "accuracy"), "paper_contrasts")

# %% [markdown]
# ## Length bias
#
# How many steps longer a selector's pick is than the average candidate of the same problem. Right candidates
# can differ in length too, so the last row shows a random right one, on the problems that have any.

# %%
extra_steps = {}
for key, candidates in problems.items():
    lengths, selections = candidates["length"], compute_selection_probabilities(candidates, max_n)
    extra_steps[key] = {method: weights @ lengths - lengths.mean() for method, weights in selections.items()}
extra_steps = pd.DataFrame(extra_steps).T.drop(columns="random")
shifts = resample_mean(units, extra_steps, resamples, seed)
rows = [(method, *compute_interval(shift)) for method, shift in zip(extra_steps, shifts.T, strict=True)]

# %%
excess = table.length - table.groupby("problem").length.transform("mean")
correct_excess = excess[table.correct].groupby(table.problem).mean()
solved = units[units.problem.isin(correct_excess.index)]
shift = resample_mean(solved, correct_excess[solved.problem], resamples, seed)[:, 0]
rows.append(("a right candidate", *compute_interval(shift)))
bias = pd.DataFrame(rows, columns=["method", "steps", "low", "high"])
page.save_table(bias, "length_bias")

# %%
bias["name"] = bias.method.map(selector_names).fillna(bias.method)
plot_forest(page, bias, "name", "steps", "steps in the pick, minus the problem's mean", reference_line=0)
page.show_figure("length_bias")

# %% [markdown]
# ## Reading

# %% tags=["answer"]
final = curves[curves.n == max_n].set_index("method")
display_text(
    f"For each of {format_count(problem_count, 'problem')}, one of {format_count(max_n, 'candidate solution')} was",
    f"chosen. A random pick is right {final.accuracy['random']:.1f}% of the time,",
    f"and a perfect one, the oracle, {final.accuracy['oracle']:.1f}%.",
    *limitations,
)

# %% tags=["answer"]
main_methods = [*main_contrasts["first"], *main_contrasts.second]
ranked = final[final.index.isin(main_methods)].sort_values("accuracy", ascending=False)
# Any of these might have come first, so the leader's contrasts are corrected for all their pairs.
family = add_verdicts(contrasts[contrasts["first"].isin(main_methods) & contrasts.second.isin(main_methods)])
metric = "accuracy among the main selectors" if len(ranked) < len(final.drop("oracle")) else "accuracy"
display_text(describe_ranking(ranked.set_index("name").accuracy, add_selector_names(family), metric))

# %% tags=["answer"]
plot_forest(page, ranked, "name", "accuracy", "right final answers, %, with 95% interval")
page.show_figure("answer")
display_list(
    f"Choosing by {row.second} instead of {row.first} {describe_gap(row, 'accuracy')}."
    for row in named_contrasts.itertuples()
)
