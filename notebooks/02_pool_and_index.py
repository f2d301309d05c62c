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
# # The pool and its index
#
# **Where do references come from?** From a *pool* of steps that have already been judged right or wrong. The hope is
# that a grader judges a step better when it has just seen how a similar one was judged. This chapter embeds the pool
# and chooses every step's references, once, so that all arms share them.

# %% tags=["parameters"]
study = ""  # a YAML file, a bundled name or a run directory; by default the run in `out`, or else demo
# Changes to that study, such as ["data.per_subset=10"]:
overrides = []
out = ""
exploring = True  # so a stored run is never changed. A command turns this off.

# %%
import numpy as np
import pandas as pd

from prmbook.contract import format_judgement
from prmbook.report.figures import plot_histogram
from prmbook.report.page import display_table, display_text
from prmbook.runner.reference_stage import ReferenceStage
from prmbook.runner.study_types import open_notebook_run

# %% [markdown]
# ## A pool of three, by hand
#
# An *encoder* turns a text into a vector of length 1, such that similar texts point the same way. The *cosine* of two
# such vectors is their dot product. Imagine an encoder with only two dimensions: how much a text is about sharing, and
# how much about speed.

# %%
vectors = {
    "Share 12 sweets among 3.": [1.0, 0.0],
    "Split a drive among 2.": [0.6, 0.8],
    "A train's speed?": [0.0, 1.0],
}
query = np.array([0.96, 0.28])  # "Divide 20 pens among 4 children."
pd.Series({question: np.dot(vector, query) for question, vector in vectors.items()})

# %% [markdown]
# The first has 0.96 and the second 0.6 × 0.96 + 0.8 × 0.28 = 0.8, so those are the two nearest. Real retrieval does
# this twice. It finds the pool's nearest *questions*, and then, among their steps alone, the nearest *steps*. A step
# such as "so x = 4" resembles thousands of others, and it is the question that makes it relevant.
#
# ## The pool
#
# The pool is drawn from its source with a seed, after duplicates are removed.

# %%
run = open_notebook_run(study, overrides, out, exploring)
metadata = run.index.pool_metadata
display_text(f"Read from {', '.join(metadata['files']) or run.study.pool.source}.")
display_table(pd.DataFrame([metadata["counts"]]))

# %% [markdown]
# Each reference is shown with its judgement. A pool without error types shows only whether a step is right. No type is
# invented for it.

# %%
judgements = pd.Series([format_judgement(step, "tokens").strip() for step in run.index.pool], name="shown as")
display_table(judgements.value_counts().reset_index(name="steps"))

# %% [markdown]
# ## The index
#
# Questions and steps are embedded, and one PCA then keeps the directions in which they differ most. It also subtracts
# their mean: all maths texts share so much that, uncentred, every cosine would be high.

# %%
index = run.index.load_index(run.study.retrieval.encoder)
embedding = index.embedding
display_text(
    f"{len(index.pool):,} steps of {len(index.questions):,} questions, in {len(embedding.components)} dimensions."
)
display_text(f"Those keep {embedding.explained.sum():.0%} of the variance.")
display_text(f"{int(embedding.n_cut):,} texts are longer than the encoder's window, and are embedded by their opening.")

# %% [markdown]
# ## Choosing references
#
# If references helped, would it be their relevance, or just the longer prompt? To tell, each retrieved reference gets a
# *control*: a random step of an unrelated question, with the same judgement and the same length in tokens.

# %%
stage = ReferenceStage(run)
for arm in stage.arms:
    stage.select_references(arm)
selections = stage.select_references()

# %% [markdown]
# Here is what the first step of one solution gets, of each kind.

# %%
example, rows = run.solutions[0], []
for kind in ("retrieved", "random"):
    for reference in selections[example.id]["steps"][0][kind]:
        pool_step = run.index.pool_by_id[reference["id"]]
        rows.append((kind, reference["similarity"], pool_step.question, pool_step.step))

# %%
display_text(example.problem)
display_text(example.steps[0])
display_table(pd.DataFrame(rows, columns=["kind", "cosine", "question", "step"]))

# %% [markdown]
# Over all steps, the retrieved references should lie well to the right of the random ones. If they do not, the two arms
# differ in name only.

# %%
steps, rows = [step for selection in selections.values() for step in selection["steps"]], []
for step in steps:
    for kind in ("retrieved", "random"):
        rows += [(kind, reference["similarity"]) for reference in step[kind]]
cosines = pd.DataFrame(rows, columns=["kind", "cosine to the current step"])
plot_histogram(cosines, "cosine to the current step", by="kind")

# %% [markdown]
# ## Reading

# %%
for kind, mean in cosines.groupby("kind")["cosine to the current step"].mean().items():
    display_text(f"The mean cosine of a {kind} step is {mean:.2f}.")
dropped_count, empty_count = sum(step["dropped"] for step in steps), sum(not step["retrieved"] for step in steps)
display_text(
    f"{dropped_count:,} references were dropped to fit the prompt limit, "
    f"and {empty_count:,} of {len(steps):,} steps have none."
)
