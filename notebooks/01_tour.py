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
# # A tour: grade one solution
#
# **What does a process reward model see, and what does it say?** A solution can reach the right answer by a wrong road,
# or go astray in its very first line. A *process reward model*, or PRM, is a language model that has been trained to
# tell where. It reads a problem, the steps so far and one current step, and gives the probability that this step is
# right.
#
# The default study uses `pocket`, a 135M demo grader trained on generated problems. It runs on the same
# code as PathFinder-PRM-7B, but says nothing about it.

# %% tags=["parameters"]
study = ""  # a YAML file, a bundled name or a run directory; by default the run in `out`, or else demo
# Overrides of that study, such as ["data.per_subset=10"]:
overrides = []
out = ""
problem = "Mia has 2 drobocks of pencils and empties each drobock. She gives away 3. How many does she have now?"
solution = ""  # by default, the one below

# %%
from functools import lru_cache

import ipywidgets as widgets
import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
from IPython.display import display

from prmbook.analysis.summaries import LABEL_DESCRIPTIONS
from prmbook.contract import PathFinder
from prmbook.errors import PrmbookError
from prmbook.grading import build_solution, grade
from prmbook.model import load_grader
from prmbook.report.page import display_text
from prmbook.runner.reference_stage import ReferenceStage
from prmbook.runner.study_loader import resolve_arm
from prmbook.runner.study_types import open_notebook_run

# %% [markdown]
# ## Three steps, by hand
#
# PathFinder answers in two stages. First it says whether the step's *math* is right, and whether the step is
# *consistent* with what came before. Then, supposing that both are, it says whether the step is *correct* overall. Each
# answer is the probability of the token `<+>` against `<->`. Suppose that it gave three steps these scores.

# %%
scores = [
    {"math": 0.98, "consistency": 0.95, "correctness": 0.90},
    {"math": 0.91, "consistency": 0.20, "correctness": 0.70},
    {"math": 0.10, "consistency": 0.85, "correctness": 0.40},
]
pd.DataFrame(scores)

# %% [markdown]
# A step is rejected if any of its scores is below 0.5. Steps count from 0, so the first error is at step 1. What comes
# after it does not matter: once a solution has gone wrong, its later steps have no clear truth.

# %%
PathFinder.scoring.find_first_error(scores, rule="full")

# %% [markdown]
# ## A real grader
#
# A *study* names a grader, and some *arms*: the set-ups of it that are to be compared.


# %%
def describe_arm(arm):
    if arm.references == "none":
        return f"{arm.grader.model} with no references"
    return f"{arm.grader.model} with {arm.references} references, {LABEL_DESCRIPTIONS[arm.labels]}"


# %%
run = open_notebook_run(study, overrides, out, exploring=True)
arms = {name: resolve_arm(run.study, name) for name in run.study.configured_arms}
pd.Series({name: describe_arm(arm) for name, arm in arms.items()})

# %% [markdown]
# Here is an attempt at the problem in the parameters above. A blank line ends each step.

# %%
solution = solution or (
    "One drobock holds 4, so the drobocks hold 2 * 4 = 8.\n\nThat leaves 8 - 3 = 5 pencils. The answer is 5."
)

# %% [markdown]
# The first arm's model grades it; we hold one in memory at a time. The greener a step, the surer the grader is of it.


# %%
@lru_cache(maxsize=1)
def load_cached_grader(settings):
    return load_grader(**settings.non_default_keys)


grade(load_cached_grader(next(iter(arms.values())).grader), problem, solution)

# %% [markdown]
# ## References
#
# But what does a *drobock* hold? It is an invented unit, so no grader can know whether that first step is right. A
# *pool* of solved problems does know: a drobock holds 5. An arm can put some judged steps from the pool in front of the
# question, and we call those its *references*. An arm without a relevant one can only guess.


# %%
def select_references(arm, attempt):
    if arm.references == "none":
        return [[] for _ in attempt.steps]
    stage = ReferenceStage(run)
    (choice,) = stage.build_selector(arm).select_references([attempt])
    return stage.get_prompt_references(choice, arm)


# %% [markdown]
# The grader's *contract* turns all this into tokens, exactly as in its training. We decode the last step's prompt, to
# see what the model sees.


# %%
def grade_with_arm(name, problem, solution):
    arm, grader = arms[name], load_cached_grader(arms[name].grader)
    attempt = build_solution(grader, problem, solution)
    references = select_references(arm, attempt)
    ids = grader.contract.build_prompts(problem, attempt.steps, references[-1], arm.labels)[0].ids
    prompt = grader.contract.tokenizer.pretrained.decode(ids)
    return grade(grader, problem, attempt.steps, references, arm.labels), prompt


# %% [markdown]
# This is the longest prompt of any arm. The scores are read just before each `<extra>`, so the model writes nothing.

# %%
graded, prompts = {}, {}
for name in arms:
    graded[name], prompts[name] = grade_with_arm(name, problem, solution)
print(max(prompts.values(), key=len))

# %% [markdown]
# And these are the scores under each arm. A bar below the line rejects its step.

# %%
rows = []
for name, result in graded.items():
    for index, step in enumerate(result.steps):
        rows += [(name, index, score, step[score]) for score in result.scoring.scores]
table = pd.DataFrame(rows, columns=["arm", "step", "score", "P(good)"])
grid = sns.catplot(table, kind="bar", x="step", y="P(good)", hue="arm", col="score", height=2.6, aspect=0.9)
grid.refline(y=0.5)
grid.figure.suptitle(run.caveat, y=1.05, fontsize="small")
plt.show()

# %% [markdown]
# ## Try your own
#
# In JupyterLab, paste a problem and a solution, pick an arm, and press the button.


# %%
def display_grade(arm, problem, solution):
    try:
        result, prompt = grade_with_arm(arm, problem, solution)
    except PrmbookError as error:
        display_text(str(error))
        return
    display_text(f"Graded under arm {arm}: {describe_arm(arms[arm])}.")
    display(result)
    print(prompt)


# %%
layout = widgets.Layout(width="95%")
choices = [(f"{name}: {describe_arm(arm)}", name) for name, arm in arms.items()]
form = widgets.interact_manual.options(manual_name="Grade")(
    display_grade,
    arm=widgets.Dropdown(options=choices, layout=layout),
    problem=widgets.Textarea(problem, layout=layout),
    solution=widgets.Textarea(solution, rows=6, layout=layout),
)

# %% [markdown]
# ## Reading

# %%
verdicts = []
for name, result in graded.items():
    verdict = f"first error at step {result.first_error}" if result.first_error >= 0 else "no error"
    verdicts.append(f"{name}: {verdict}")
is_unanimous = len({result.first_error for result in graded.values()}) == 1
display_text(
    f"{'; '.join(verdicts)}.",
    "The arms agree." if is_unanimous else "The arms disagree on this solution.",
    "One solution shows the mechanics; chapter 05 measures the effect.",
)
