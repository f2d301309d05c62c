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
# # A grader that has learnt with references
#
# **Does a relevant reference help only a grader that was trained with references?** PathFinder never saw one in
# training. RetrievalPRM's recipe (arXiv:2502.14361) is to put them in the training prompts. We have a 135M demo
# grader from before such training, `pocket-plain`, and the same one from after it, `pocket`.

# %% tags=["parameters"]
study = ""  # a YAML file, a bundled name or a run directory; by default the run in `out`, or else learnt-references
# Overrides of that study, such as ["data.per_subset=10"]:
overrides = []
out = ""

# %%
import pandas as pd

from prmbook import paths
from prmbook.analysis.arm_results import ArmResults
from prmbook.analysis.contrasts import build_contrast_table, expand_pairs_by_rule, select_main_contrasts
from prmbook.analysis.estimates import resample_arm_f1
from prmbook.analysis.formatting import describe_gap
from prmbook.analysis.loading import load_results
from prmbook.grading import grade
from prmbook.model import load_grader
from prmbook.records import PoolStep
from prmbook.report.figures import plot_forest
from prmbook.report.page import Page, display_text
from prmbook.runner.pipeline import complete_run
from prmbook.runner.study_types import open_notebook_run

run = open_notebook_run(study, overrides, out, exploring=True, default_study="learnt-references")

# %% [markdown]
# ## A step that cannot be judged alone
#
# Nobody knows what a *zorbet* holds, and the problem does not say. Both steps below compute correctly. Only the
# reference shows that the first has the right size and the second a wrong one.

# %%
problem = "Mia has 2 zorbets of pencils and empties each zorbet. How many pencils does she have now?"
steps = {size: f"One zorbet holds {size}, so the zorbets hold 2 * {size} = {2 * size}." for size in (4, 6)}
reference_step = "Each zorbet holds 4, and all the zorbets 3 * 4 = 12. The answer is 12."
reference = PoolStep("How many are in 3 zorbets?", reference_step, correct=True, math=True, consistency=True)

# %% [markdown]
# A wrong size is a *consistency* error. A grader that reads its references should give size 4 a high probability of
# being consistent, and size 6 a low one.

# %%
consistency = {}
for model in ("pocket-plain", "pocket"):
    grader = load_grader(model)
    for size, step in steps.items():
        consistency[model, size] = grade(grader, problem, [step], [[reference]]).steps[0]["consistency"]
pd.Series(consistency).unstack().rename_axis(columns="size in the step").round(2)

# %% [markdown]
# ## The recipe
#
# `pocket` was made by the study below, which chapter 14 runs. Each training problem has a unit of its own, so no
# size is worth remembering: the loss falls only if the grader looks the size up. Some prompts have random references
# or none, so that no arm's prompt is strange to it.

# %%
print((paths.PARAMS / "train-pocket.yaml").read_text(encoding="utf-8"))

# %% [markdown]
# ## Both graders, on units that neither has seen
#
# Random references match retrieved ones in length and verdict. The gap between the two is what relevance is worth.

# %%
complete_run(run)
results = load_results(run.output_directory, expected=ArmResults)
pairs = expand_pairs_by_rule(results, results.arm_set.pairs)
contrasts = select_main_contrasts(build_contrast_table(results, pairs, resample_arm_f1(results)))

# %% [markdown]
# If the recipe is what matters, only the interval of the grader that was trained with references lies clear of 0.

# %%
table = contrasts.assign(pair=contrasts["first"] + " → " + contrasts.second)
page = Page(None, run.caveat)
plot_forest(page, table, "pair", "delta", "change in mean F1", reference_line=0)
page.show_figure("learnt_references")

# %% [markdown]
# ## Reading

# %%
for _, contrast in contrasts.iterrows():
    display_text(f"Going from {contrast['first']} to {contrast.second} {describe_gap(contrast, 'mean F1')}.")
