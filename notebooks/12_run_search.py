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
# # Running the searches
#
# **What is a search made of?** Of six parts: selection, expansion, evaluation, backup, stopping and the final
# choice. This chapter runs the study's methods, and then builds one more from those parts. Chapter 13 explains each
# method, and compares them.

# %% tags=["parameters"]
study = ""  # a YAML file, a bundled name or a run directory; by default the run in `out`, or else demo-search
# Changes to that study, such as ["data.per_subset=10"]:
overrides = []
out = ""
exploring = True  # so a stored run is never changed. A command turns this off.
shard = ""  # set when the study is sharded: the file that lists this job's problems

# %%
import time
from collections import Counter

import pandas as pd
from tqdm import tqdm

from prmbook.report.page import display_table, display_text
from prmbook.report.tree_plots import draw_search
from prmbook.runner.search_stage import SearchStage
from prmbook.runner.study_types import open_notebook_run
from prmbook.search import parts
from prmbook.search.context import get_step_texts
from prmbook.search.core import Search, run_method
from prmbook.search.cost_model import CostModel
from prmbook.search.requests import Request, run_searches
from prmbook.utils.images import strip_image_markers

# %% [markdown]
# ## One bill, by hand
#
# Any search does better with more compute, so a fair race needs a price list. A method pays for each token that a model
# must compute for it. Let a token be a word. Scoring a step of five words, after a problem of four, costs nine.

# %%
cost_model, problem = CostModel(), "Add 7 and 5."
first_prefixes = cost_model.get_prefix_hashes(Request("prm", problem, ("7 + 5 = 12",)))
len(first_prefixes)

# %% [markdown]
# A rival step costs only one more, since the grader has read all but its last word. So a tree is cheaper than its paths
# apart. A model twice the policy's size would cost twice as much a token.

# %%
second_prefixes = cost_model.get_prefix_hashes(Request("prm", problem, ("7 + 5 = 13",)))
len(second_prefixes - first_prefixes)

# %% [markdown]
# ## The study's methods
#
# A search never calls a model. It makes *requests*, such as "sample a step" or "score this path", and waits for the
# replies. We time each kind.

# %%
run = open_notebook_run(study, overrides, out, exploring, shard, default_study="demo-search")
stage = SearchStage(run)
stage.validate()
models, seconds = stage.load_model(), Counter()


# %%
def time_requests(requests):
    start = time.perf_counter()
    replies = models(requests)
    seconds[requests[0].kind] += time.perf_counter() - start
    return replies


# %% [markdown]
# So every method, at every budget, can run side by side on a few problems, with their requests answered in shared
# batches. A sample is seeded by its problem, prefix and number, so methods that ask for the same one get the same one.
# That takes some luck out of the comparison. Each is charged for it all the same.

# %%
if jobs := stage.pending():
    with stage.hold_lock():
        jobs = stage.pending()
        rows = stage.run_jobs(jobs, time_requests)
        stage.store_rows(tqdm(rows, "searches", len(jobs), unit="search", smoothing=0, mininterval=1))
    display_table(pd.DataFrame(seconds.most_common(), columns=["request", "seconds"]))

# %% [markdown]
# ## A method of your own
#
# This one selects by PUCT, draws three steps at a time, and has the PRM score them. It takes LE-MCTS's optimistic
# backup, and stops at the first convincing answer.

# %%
custom_method = Search(
    select=parts.descend(parts.puct(1.0)),
    expand=parts.next_steps(3),
    evaluate=parts.scored_by("prm"),
    backup=parts.optimistic,
    choose=parts.top_endings(),
    stop=lambda root: any(node.value > 0.9 for node in root.list_finished_leaves()),
)

# %% [markdown]
# A search is given a `SearchContext`, which has the problem and a budget. It has no gold answer to give, so no method
# can cheat. To see your method in the tables with the rest, define it as `search` in a file, and list that file under
# `search.methods`.

# %%
context = stage.create_context(run.questions[0].problem, budget=min(stage.config.budgets))
if exploring and not context.has_images:
    ((_, path),) = run_searches({"custom": run_method(custom_method, context)}, time_requests)
    draw_search(context.get_tree_rows(), get_step_texts(path))
    print(strip_image_markers(context.problem), *get_step_texts(path), sep="\n")

# %% [markdown]
# ## Reading

# %%
stored = stage.load_rows()
searches = pd.DataFrame(stored[job.key] for job in stage.jobs if job.key in stored)
policy_tokens, grader_tokens = searches.policy_tokens.sum(), searches.grader_tokens.sum()
display_text(
    f"The run holds {len(searches):,} searches, "
    f"charged {policy_tokens:,} tokens for writing and {grader_tokens:,} for grading."
)
if context.total_tokens:
    display_text(
        f"Your method spent {context.policy_tokens:.0f} on writing and {context.grader_tokens:.0f} on grading."
    )
