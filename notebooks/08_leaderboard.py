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
# # A ranking of graders
#
# **Which grader finds first errors best on the same solutions?** Graders can differ in many things at once,
# so a gap here need not have a single cause.

# %% tags=["parameters"]
study = ""  # a YAML file, a bundled name or a run directory; by default the run in `out`, or else demo
# Overrides of that study, such as ["data.per_subset=10"]:
overrides = []
out = ""
files = []  # runs or result files, instead of a study
exploring = True  # never modify a stored run; commands set this to False

# %%
from itertools import combinations

import pandas as pd

from prmbook.analysis.arm_results import ArmResults
from prmbook.analysis.contrasts import (
    build_contrast_table,
    expand_pairs_by_rule,
    get_oriented_contrast,
    select_main_contrasts,
)
from prmbook.analysis.estimates import build_f1_table, resample_arm_f1
from prmbook.analysis.formatting import describe_ranking, format_interval, format_subset
from prmbook.analysis.loading import load_results
from prmbook.analysis.significance import adjust_holm
from prmbook.report.arm_page import ArmsPage
from prmbook.report.page import display_list, display_table, skip_section
from prmbook.runner.analysis_inputs import resolve_analysis_inputs

# %% [markdown] tags=["lesson"]
# ## Three graders, by hand
#
# A table always has a top row, even if all its graders are alike. Three graders make three pairs, and each pair is a
# chance for luck to look like skill. Suppose that the paired tests of chapter 05 gave these p-values.

# %%
p = pd.Series({"X against Z": 0.01, "X against Y": 0.03, "Y against Z": 0.40})

# %% [markdown]
# Holm's method multiplies the smallest by three, the next by two, and the last by one. That keeps the chance of any
# false claim under 5%. X still beats Z. But its lead over Y, which looked clear at 0.03, is now at 0.06.

# %%
adjust_holm(p)

# %% [markdown]
# Now for a real study. The default one has set-ups of a single grader, which are ranked in just the same way. The
# bundled study `leaderboard` has five public graders.

# %%
inputs = resolve_analysis_inputs(study, overrides, out, files, exploring)
results = load_results(inputs.sources, inputs.overrides, expected=ArmResults)
page, failed_names = ArmsPage(inputs.export_directory, results), results.predictor.failed_names

# %% [markdown]
# ## Mean F1
#
# Every grader is scored on the same resamples of problems, so its gap to the first has a paired interval, which is
# usually narrower than the two separate ones suggest. Any of them might have come first, so the verdicts are
# corrected for all pairs.

# %%
draws = resample_arm_f1(results)
primary_f1 = page.summarizer.select_primary_rows(build_f1_table(results, draws))
all_pairs = expand_pairs_by_rule(results, list(combinations(results.arm_set.compared_names, 2)))
contrasts = build_contrast_table(results, [pair for pair in all_pairs if pair.is_primary], draws)
main_contrasts = select_main_contrasts(contrasts)

# %% [markdown] tags=["lesson"]
# Each row of the board then gets its contrast with the leader. Graders with the same mean share a rank, and
# one that failed has none.

# %%
means = primary_f1[primary_f1.subset == "mean"].assign(has_failed=lambda table: table.arm.isin(failed_names))
means = means.sort_values(["has_failed", "f1"], ascending=[True, False], kind="stable")
rows = []
for row in means.itertuples():
    contrast = get_oriented_contrast(main_contrasts, means.arm.iloc[0], row.arm)
    gap_to_leader = (0, 0, 0, "") if contrast is None else contrast[["delta", "low", "high", "verdict"]]
    rows.append((row.arm, row.rule, row.f1, row.low, row.high, *gap_to_leader))

# %%
board = pd.DataFrame(rows, columns=["grader", "rule", "f1", "low", "high", "gap", "gap_low", "gap_high", "verdict"])
ranked_f1 = board.f1.mask(board.grader.isin(failed_names))
board["rank"] = ranked_f1.round(9).rank(method="min", ascending=False).astype("Int64")
page.save_table(board, "leaderboard")

# %%
rule_by_grader = board.set_index("grader").rule
pairs = main_contrasts.assign(
    first_rule=main_contrasts["first"].map(rule_by_grader), second_rule=main_contrasts.second.map(rule_by_grader)
)
columns = ["first", "first_rule", "second", "second_rule", "delta", "low", "high", "p", "p_holm", "verdict"]
page.save_table(pairs[columns], "leaderboard_pairs")

# %%
if board.f1.notna().all():
    table = pd.DataFrame({"Grader": board.grader.map(page.summarizer.format_label), "Rank": board["rank"]})
    table["Mean F1"] = list(map(format_interval, board.f1, board.low, board.high, strict=True))
    gaps = [format_interval(row.gap, row.gap_low, row.gap_high, "+z.1f") for row in board.itertuples()]
    table["Gap to the first"] = ["", *gaps[1:]]
    display_table(table.assign(Verdict=board.verdict))
else:
    skip_section("Mean F1 is undefined.")

# %% [markdown]
# ## Reading

# %% tags=["answer"]
findings, subsets = [], results.solution_set.subsets
for subset in subsets if len(subsets) > 1 else ():
    scores = primary_f1[primary_f1.subset == subset].set_index("arm").f1.drop(failed_names, errors="ignore")
    if scores.notna().all() and len(scores) > 1:
        ranking = describe_ranking(scores, select_main_contrasts(contrasts, subset), "F1")
        findings.append(f"On {format_subset(subset)}: {ranking}")
display_list(findings)
