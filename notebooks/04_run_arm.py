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
# # Run one arm
#
# **What does the grader say of each step under this arm's settings?** This is where a study spends nearly all of its
# time, and `prmbook run` executes this chapter once an arm. It stores probabilities, not verdicts, so a new rule or
# threshold needs no model.

# %% tags=["parameters"]
study = ""  # a YAML file, a bundled name or a run directory; by default the run in `out`, or else demo
# Changes to that study, such as ["data.per_subset=10"]:
overrides = []
out = ""
exploring = True  # so a stored run is never changed. A command turns this off.
shard = ""  # set when the study is sharded: the file that lists this job's problems
arm = "A"

# %%
import pandas as pd
from tqdm import tqdm

from prmbook.analysis.token_usage import count_token_usage, describe_missing_verdicts
from prmbook.engine.prefix_tree import PrefixTree
from prmbook.records import TokenizedPrompt
from prmbook.report.figures import plot_histogram
from prmbook.report.page import display_table, display_text
from prmbook.report.tree_plots import draw_prefix_tree
from prmbook.runner.arm_stage import ArmStage
from prmbook.runner.study_types import open_notebook_run
from prmbook.scoring import THRESHOLD

# %% [markdown]
# ## One solution's prompts, by hand
#
# Each step has a prompt of its own: the problem, the steps before it, the step itself, and the question to the grader.
# Let each of those be one token, for a solution of three steps.

# %%
token_names = ["problem", "step 0", "step 1", "step 2", "right?"]
prompts = [[0, 1, 4], [0, 1, 2, 4], [0, 1, 2, 3, 4]]

# %% [markdown]
# One by one, these take 3 + 4 + 5 = 12 tokens, and that grows with the square of a solution's length. But a token's
# state depends only on what comes before it. So prompts that begin alike can share that beginning, as a *prefix tree*.

# %%
tree = PrefixTree()
tree.add([TokenizedPrompt(ids, {"score": len(ids) - 1}) for ids in prompts])
draw_prefix_tree(tree, token_names)

# %% [markdown]
# The tree has 7 tokens, and gives the same three scores, which are read at the marked ones. References come before the
# problem and differ from step to step, so an arm that has them shares much less.
#
# ## The arm
#
# These are all the settings that its scores depend on. Model, data and pool are given by a digest of their content, so
# that scores of two different graders can never be mixed in one directory.

# %%
run = open_notebook_run(study, overrides, out, exploring, shard)
stage = ArmStage(run, arm)
display_table(pd.DataFrame(stage.settings.items(), columns=["setting", "value"]))

# %% [markdown]
# ## Scoring
#
# A *request* is a solution, its references, and where to stop. The grader merges many requests' prompts into one tree.
# It follows a solution up to its first stage-1 flag, which is all that either rule needs. Each row is on disk as soon
# as its solution ends, so running this cell again carries on where it stopped. A solution that was too long is tried
# again once the model's context has grown. A critic instead reads a solution whole, and writes out its verdict.

# %%
if stage.pending():
    with stage.hold_lock():
        requests, total = stage.build_requests(), len(stage.solutions)
        grader = stage.load_model()
        initial = total - len(requests)
        rows = tqdm(grader.score(requests), f"arm {arm}", total, initial=initial, smoothing=0, mininterval=1)
        stage.store_rows(rows, grader.device)

# %% [markdown]
# ## A first look
#
# A grader that is sure of itself puts its scores near 0 and 1. A heap near 0.5 means that its verdicts hang on the
# threshold, and that a small change to the prompt will flip many of them.

# %%
stored, scoring = stage.load_rows(), stage.grader_identity.contract.scoring
rows = [stored[solution.id] for solution in stage.solutions]
scored = [row for row in rows if row["steps"]]
steps = pd.DataFrame(step for row in scored for step in row["steps"])
if scored and not stage.resolved_arm.grader.is_critic:
    plot_histogram(steps[list(scoring.scores)].melt(var_name="of", value_name="P(good)"), "P(good)", "of", run.caveat)

# %% [markdown]
# ## Reading

# %%
display_text(
    f"Arm {arm} scored {len(steps):,} steps of {len(scored):,} solutions; {len(rows) - len(scored)} were too long."
)
threshold = stage.resolved_arm.stop_below or THRESHOLD
if stage.resolved_arm.grader.is_critic:
    display_text(f"It finds an error in {sum(row['prediction'] >= 0 for row in scored):,}.")
    display_text(describe_missing_verdicts(arm, count_token_usage(scored), "counts as wrong"))
else:
    for rule in scoring.rules:
        flagged_count = sum(scoring.find_first_error(row["steps"], rule, threshold) >= 0 for row in scored)
        display_text(f"Under rule {rule}, at a threshold of {threshold:g}, it finds an error in {flagged_count:,}.")
