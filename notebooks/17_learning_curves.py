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
# # Learning curves
#
# **Did the model learn anything that holds on new problems?** Training loss cannot say: it also falls when a model
# learns its examples by heart. So we follow the loss on problems that were held out, and hold a grader against a
# baseline that never reads the step.

# %% tags=["parameters"]
study = ""  # a YAML file, a bundled name or a run directory; by default the run in `out`, or else demo-training
# Overrides of that study, such as ["data.per_subset=10"]:
overrides = []
out = ""
files = []  # a run, to analyse without resuming it
exploring = True  # never modify a stored run; commands set this to False

# %%
import json

import matplotlib.pyplot as plt
import pandas as pd

from prmbook.analysis.loading import load_results
from prmbook.analysis.training_results import TrainingResults, compute_auroc
from prmbook.data.sampling import draw_study_sample
from prmbook.report.page import Page, display_text, skip_section
from prmbook.runner.analysis_inputs import resolve_analysis_inputs
from prmbook.storage import run_directory

inputs = resolve_analysis_inputs(study, overrides, out, files, exploring, default_study="demo-training")
results = load_results(inputs.sources, inputs.overrides, expected=TrainingResults)
page, curve = Page(inputs.export_directory, results.caveat), results.curve

# %% [markdown] tags=["lesson"]
# ## AUROC, by hand
#
# AUROC is the chance that a right step outscores a wrong one. Below, two right steps meet two wrong ones. The right
# step wins three of those four meetings, so it is 0.75. A grader that knows nothing gets 0.5.

# %%
compute_auroc(labels=pd.Series([1, 1, 0, 0]), scores=pd.Series([0.9, 0.4, 0.6, 0.1]))

# %% [markdown]
# ## The examples
#
# Held-out examples come from problems that no training example has.

# %%
training, held_out = results.examples[~results.examples.held_out], results.examples[results.examples.held_out]
counts = results.manifest["counts"] | {"drawn for training": len(training), "held out": len(held_out)}
page.show_table(pd.DataFrame(counts.items(), columns=["Examples", "Count"]), "examples")

# %% [markdown]
# ## The curve
#
# If the held-out loss rises while the training loss falls, the model is learning its examples and not the task.

# %%
evaluations = curve.filter(regex="^update$|^held_out").dropna(subset="held_out_loss").dropna(axis="columns")
smoothed = curve.loss.rolling(max(len(curve) // 20, 1), min_periods=1).mean()

# %%
_, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
axes.plot(curve["update"], smoothed, label="training, running mean")
axes.plot(evaluations["update"], evaluations.held_out_loss, "o-", label="held out")
axes.set(xlabel="update", ylabel="loss", ylim=(0, None))
axes.legend()
page.show_figure("learning_curve")
page.save_table(curve, "curve", latex=False)
page.show_table(evaluations, "held_out")

# %% [markdown]
# ## A baseline that sees only a step's position
#
# In many data sets, late steps are wrong more often than early ones. A grader can pass for skilled by learning just
# that. The baseline scores a step by the share of right steps at its position in the training examples, drawn a
# little towards the overall share where examples are few.


# %%
def score_position(position, prior_weight=10):
    labels = training.label[training.position == position]
    return (labels.sum() + prior_weight * training.label.mean()) / (len(labels) + prior_weight)


# %%
# The solutions that a test with this study's `data` and seed would score. Training excluded all of that `data`.
test_solutions = []
if run_directory.SOLUTIONS in run_directory.read_description(results.run)["sample"]:
    test_solutions = draw_study_sample(results.study, run_directory.read_solutions(results.run))

# %%
baseline = None
if results.config.loss in ("steps", "soft"):
    max_steps = max([results.examples.position.max() + 1, *(len(solution.steps) for solution in test_solutions)])
    position_scores = pd.Series([score_position(position) for position in range(max_steps)])
    baseline = compute_auroc(held_out.label, held_out.position.map(position_scores))
if baseline is None:
    skip_section("It needs held-out steps that are labelled right, and some that are labelled wrong.")
else:
    display_text(f"On the held-out steps, position alone has an AUROC of {baseline:.2f}.")

# %% [markdown]
# If the study's `data` has solutions, a command saves the baseline's scores for them as `tables/position.csv`. Given to
# `prmbook analyse` beside a run of the trained grader, they make an arm of their own.

# %%
if baseline is not None and test_solutions:
    rows = []
    for solution in test_solutions:
        scores = json.dumps(position_scores[: len(solution.steps)].round(6).tolist())
        rows.append({"id": solution.id, "subset": solution.subset, "label": solution.label, "step_scores": scores})
    page.save_table(pd.DataFrame(rows).astype({"label": "Int64"}), "position", latex=False)

# %% [markdown]
# ## Reading

# %% tags=["answer"]
first, last = evaluations.iloc[0], evaluations.iloc[-1]
display_text(
    f"Over {last['update']:,.0f} updates and {curve.seconds.sum() / 60:.1f} minutes, the loss on",
    f"{len(held_out):,} held-out examples went from {first.held_out_loss:.3f} to {last.held_out_loss:.3f}.",
)
for column in evaluations.filter(like="auroc"):
    name = column.removeprefix("held_out_auroc_")
    display_text(f"The AUROC of {name} went from {first[column]:.2f} to {last[column]:.2f}.")
if baseline is not None:
    display_text(f"Position alone has {baseline:.2f}. To test a gap, run the adapter as an arm of a study.")

# %% tags=["answer"]
display_text(
    "To use the model, give these keys as a study's", "policy:" if results.config.loss == "text" else "grader:"
)
print(json.dumps(results.model_keys, indent=2, ensure_ascii=False))
