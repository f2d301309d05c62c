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
# # Sampling candidates
#
# **What does the policy write when it is asked the same problem N times?** So far a grader has judged given solutions.
# To put it to use we need a *policy*, the model that writes them, and each of its attempts is a *candidate*. Best-of-N
# can only choose among these, so their variety bounds what any grader can gain.

# %% tags=["parameters"]
study = ""  # a YAML file, a bundled name or a run directory; by default the run in `out`, or else demo-best-of-n
# Changes to that study, such as ["data.per_subset=10"]:
overrides = []
out = ""
exploring = True  # so a stored run is never changed. A command turns this off.
shard = ""  # set when the study is sharded: the file that lists this job's problems

# %%
import numpy as np
import pandas as pd
from scipy.special import softmax
from tqdm import tqdm

from prmbook.report.figures import plot_histogram
from prmbook.report.page import display_text
from prmbook.runner.candidate_stage import CandidateStage
from prmbook.runner.study_types import open_notebook_run
from prmbook.utils.images import strip_image_markers

# %% [markdown]
# ## One token, by hand
#
# The policy has written "7 + 5 =", and gives three next tokens these logits. It leans to a wrong one. Logits are
# divided by the *temperature* before they become probabilities, so a low one nearly always picks the favourite.

# %%
logits = pd.Series({"13": 2.0, "12": 1.0, "11": 0.0})
probabilities = pd.DataFrame(
    {temperature: softmax(logits / temperature) for temperature in (0.2, 1, 2)}, index=logits.index
)
probabilities.round(3)

# %% [markdown]
# If one draw is right with chance $p$, some draw of $N$ is right with chance $1 - (1 - p)^N$. That is the most that a
# perfect grader could reach. With 8 draws it is 5% at the lowest temperature, and 89% at 1. A greedy policy gives a
# grader nothing to choose from, and a very hot one spoils the steps that it would have got right.

# %%
np.round(1 - (1 - probabilities.loc["12"]) ** 8, 2)

# %% [markdown]
# ## The study's candidates
#
# Each sample is seeded by its problem and number, and stored as soon as it ends, so it is drawn once. A prompt is
# computed once for all its samples, and they go on sharing it until their tokens differ.

# %%
run = open_notebook_run(study, overrides, out, exploring, shard, default_study="demo-best-of-n")
stage = CandidateStage(run)
if stage.pending():
    with stage.hold_lock():
        policy, prompts = stage.load_model(), stage.pending()
        stage.store_rows(tqdm(policy.sample(prompts), "candidates", len(prompts), unit="sample", smoothing=0))

# %% [markdown]
# Here is the first problem, with its first candidates. They may differ in their words alone, or in numbers too.

# %%
questions = [question for question in run.questions if run.is_in_shard(question.problem)]
print(strip_image_markers(questions[0].problem))
for candidate in questions[0].candidates[:3]:
    print("", *candidate.steps, sep="\n")

# %% [markdown]
# A blank line ends a step. Length matters later, because a product of step scores favours short solutions.

# %%
rows = []
for question in questions:
    for candidate in question.candidates:
        rows.append((question.id, question.subset, len(candidate.steps), candidate.text, candidate.finished))
candidates = pd.DataFrame(rows, columns=["problem", "subset", "steps", "text", "finished"])
plot_histogram(candidates, "steps", "subset", run.caveat)

# %% [markdown]
# ## Reading

# %%
distinct_count = candidates.groupby("problem").text.nunique().mean()
display_text(
    f"{len(candidates):,} candidates for {len(questions):,} problems; "
    f"on average {distinct_count:.1f} of a problem's are distinct."
)
display_text(f"{(~candidates.finished).sum():,} are marked as truncated.")
