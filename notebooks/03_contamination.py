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
# # Contamination
#
# **Does the pool already hold the benchmark's problems?** Public data sets are built from the same few sources, so it
# often does. A reference could then hand the grader the answer, and retrieval would look useful when it was only
# copying. The *guard* keeps such questions out of the references.

# %% tags=["parameters"]
study = ""  # a YAML file, a bundled name or a run directory; by default the run in `out`, or else demo
# Changes to that study, such as ["data.per_subset=10"]:
overrides = []
out = ""
exploring = True  # so a stored run is never changed. A command turns this off.

# %%
import pandas as pd

from prmbook.analysis.leakage import audit_choices
from prmbook.data.containment import ContainmentIndex
from prmbook.records import normalize_text
from prmbook.report.figures import plot_strips
from prmbook.report.page import display_table, display_text
from prmbook.runner.reference_stage import ReferenceStage
from prmbook.runner.study_types import open_notebook_run

# %% [markdown]
# ## Four questions, by hand
#
# The problem is "What is 7 + 5?". Here are four questions of a pool, each with a made-up cosine to it.

# %%
example = pd.DataFrame({"question": ["what is  7 + 5?", "Exercise: What is 7 + 5?", "What is 8 + 6?", "Solve 2x = 6."]})
example["cosine"] = [0.99, 0.93, 0.88, 0.31]

# %% [markdown]
# The guard has three tests. A *verbatim* match equals the problem once case and white space are folded. A *near copy*
# has a cosine that reaches the guard's threshold, which is 0.95 unless the study says otherwise. An instruction around
# a problem lowers that cosine, so a question that contains the problem, or that the problem contains, is one too.

# %%
example["verbatim"] = example.question.map(normalize_text) == normalize_text("What is 7 + 5?")
example["contains"] = example.index.isin(ContainmentIndex(example.question).find_matches("What is 7 + 5?"))
example["barred"] = example.verbatim | example.contains | (example.cosine >= 0.95)
example

# %% [markdown]
# The third question is the kind that we want: like the problem, and not the problem. No threshold parts it from a
# reworded copy for certain, so we do two things. The guard bars what it finds, in the random arm too. And a solution
# with any barred question counts as *contaminated*, so that chapter 05 can repeat each contrast without those.
#
# ## The study's solutions

# %%
run = open_notebook_run(study, overrides, out, exploring)
selections = audit_choices(ReferenceStage(run).select_references(), run.solutions, run.index.pool_by_id)
matches = pd.DataFrame(selections.values())
matches["subset"] = [solution.subset for solution in run.solutions]

# %% [markdown]
# A solution counts under its closest kind of match. The generated pools have such overlaps put in on purpose.

# %%
matches["overlap"] = "none"
matches.loc[matches.near_copies > 0, "overlap"] = "near copy"
matches.loc[matches.verbatim > 0, "overlap"] = "verbatim"
display_table(pd.crosstab(matches.subset, matches.overlap).reindex(matches.subset.unique()).reset_index())

# %% [markdown]
# Each dot is a solution, placed by the pool question nearest to its problem. Dots that crowd just below the
# line mean that the threshold matters; the study `guard` moves it.

# %%
threshold = run.study.retrieval.guard
plot_strips(
    matches, "highest_similarity", "subset", "overlap", "cosine to the nearest pool question", reference_line=threshold
)

# %% [markdown]
# ## Reading

# %%
is_contaminated = matches.overlap != "none"
share = is_contaminated.groupby(matches.subset).mean()
display_text(f"{is_contaminated.sum():,} of {len(matches):,} solutions are contaminated at a guard of {threshold}.")
display_text(f"The share is highest in {share.idxmax()}, at {share.max():.0%}." if share.any() else "")
verbatim_count, near_copy_count = matches.verbatim.sum(), matches.near_copies.sum()
display_text(f"The guard finds {verbatim_count:,} verbatim matches and {near_copy_count:,} near copies.")
if leaked_count := sum(selection.get("is_leaked", False) for selection in selections.values()):
    display_text(
        f"For {leaked_count:,} of the solutions, a stored reference is from a copy that was not barred at the time."
    )
