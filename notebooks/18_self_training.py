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
# # Self-training
#
# **Does a model get better by learning from its own searches?** A search finds right solutions that the policy would
# seldom write unaided, and labels steps along the way. Train the policy on the first and the scorers on the second, and
# the next search should find more. AlphaMath, TS-LLM, ReST-MCTS*, rStar-Math and Mulberry all turn this wheel. We turn
# it, by default twice with 135M demo models, and test after each round on problems that no round has seen.

# %% tags=["parameters"]
study = ""  # a YAML file, a bundled name or a run directory; by default the run in `out`, or else demo-self-training
# Changes to that study, such as ["data.per_subset=10"]:
overrides = []
out = ""
source = ""  # problems with gold answers to train on, other than the study's; required unless those are generated
rounds = 2
n_problems = 8  # per round
learning_rate = 2e-4

# %%
import pandas as pd

from prmbook.analysis.formatting import describe_gap, format_count
from prmbook.analysis.search_results import SearchResults
from prmbook.analysis.significance import add_verdicts, compute_rate_contrasts
from prmbook.analysis.stats import compute_rate_interval, resample_rate
from prmbook.analysis.training_results import TrainingResults
from prmbook.records import compute_digest
from prmbook.report.figures import plot_band, plot_panels
from prmbook.report.page import Page, display_list, display_table, display_text
from prmbook.runner.annotation import Annotator, build_stepwise_rows, draw_training_problems, list_visited_nodes
from prmbook.runner.kernels import share_imports
from prmbook.runner.pipeline import complete_run
from prmbook.runner.search_stage import SearchStage
from prmbook.runner.study_types import open_notebook_run, open_run
from prmbook.search import annotate, parts
from prmbook.search.context import Step, StepDraw, get_step_texts
from prmbook.search.core import Node
from prmbook.utils import file_io, output_registry

run = open_notebook_run(study, overrides, out, exploring=True, default_study="demo-self-training")
page = Page(run.output_directory / "rounds", run.caveat)

# %% [markdown]
# ## One tree, by hand
#
# Mia has 7 apples, buys 5 and gives away 3. Of two rollouts, one ends right and earns +1. The other slips at its
# second step, and earns -1.

# %%
example_root = Node()
first = example_root.get_or_add_child((Step("7 + 5 = 12"),))
correct, incorrect = first.add_children(
    [(*first.path, Step(text, finished=True)) for text in ("12 - 3 = 9", "12 - 3 = 8")]
)
parts.backup_mean(correct, +1)
parts.backup_mean(incorrect, -1)

# %% [markdown]
# The policy learns the right path. Mulberry adds a *reflective* one, in which the slip is made, noticed and mended.

# %%
annotate.build_reflective_path(correct)

# %% [markdown]
# The scorers learn a label for each step, and the methods differ in which. Q is the share of rollouts that ended right.
# ReST's *quality* is how much of the way to a right answer has been covered.

# %%
quality = dict(annotate.compute_quality_values(example_root, [correct]))
rows = [(node.path[-1].text, (node.value + 1) / 2, quality[node]) for node in (first, correct, incorrect)]
display_table(pd.DataFrame(rows, columns=["step", "Q", "quality"]))

# %% [markdown]
# ## What a round teaches
#
# From each real tree the policy gets two right paths, as in rStar-Math. Every fourth tree may add a reflective one:
# more would teach the policy to make the slips.


# %%
def build_policy_rows(trees):
    rows = []
    for index, (problem, root) in enumerate(trees.items()):
        solved = annotate.find_solved_leaves(root)
        leaves = sorted(solved, key=lambda leaf: -sum(node.value for node in leaf.get_lineage()))[:2]
        paths = [get_step_texts(leaf.path) for leaf in leaves]
        if leaves and index % 4 == 0 and (reflective_path := annotate.build_reflective_path(leaves[0])):
            paths.append(reflective_path)
        if paths:
            rows.append({"problem": problem, "steps": paths, "correct": [True] * len(paths)})
    return rows


# %% [markdown]
# TS-LLM's TD(λ) return blends a path's outcome with the present scorer's values of the steps that follow. A step on
# several paths gets a label from each, and the training takes their mean.


# %%
def build_td_rows(trees, annotator):
    steps, rows = list_visited_nodes(trees), []
    value_by_node = dict(zip([node for _, node in steps], annotator.score_nodes("td_value", steps), strict=True))
    for problem, leaf in steps:
        if leaf.finished:
            values = [value_by_node[node] for node in leaf.get_lineage()]
            returns = annotate.compute_td_returns(values, reward=float(leaf.value > 0))
            rows.append({"prompt": problem, "completions": get_step_texts(leaf.path), "labels": returns})
    return rows


# %% [markdown]
# Q and quality are read off the tree. All these labels are soft, and in TRL's layout.


# %%
def build_q_rows(trees, annotator):
    return build_stepwise_rows(trees, {node: (node.value + 1) / 2 for _, node in list_visited_nodes(trees)})


def build_quality_rows(trees, annotator):
    quality = {}
    for root in trees.values():
        quality.update(annotate.compute_quality_values(root, annotate.find_solved_leaves(root)))
    return build_stepwise_rows(trees, {node: float(quality[node]) for _, node in list_visited_nodes(trees)})


# %% [markdown]
# ## A round
#
# Each training and each test is a study that this chapter writes. Its directory is named for its content, so a second
# run of the chapter resumes all that still applies.


# %%
def open_study(name, settings):
    name = f"{name}-{compute_digest(settings)[:8]}"
    path = output_registry.register_output(page.output_directory, f"{name}.yaml")
    file_io.write_json(path, settings | {"name": name})
    return open_run(str(path), [], output_registry.register_output(page.output_directory, name))


# %% [markdown]
# A study reads its data from a file, which is named for its content too.


# %%
def write_source(name, rows):
    path = output_registry.register_output(page.output_directory, f"{name}-{compute_digest(rows)[:8]}.jsonl")
    file_io.write_rows(path, rows)
    return {"source": str(path)}


# %% [markdown]
# Every model goes on from its last adapter, in a training study of its own, which keeps the test's problems out. A
# model here is just the settings that load it.


# %%
def train_model(model, name, rows, **loss_settings):
    test_rows = [{"id": row.id, "problem": row.problem, "answer": row.answer} for row in run.questions]
    training = model | {"learning_rate": learning_rate, "batch_size": 8} | loss_settings
    training |= {"data": write_source(name, rows), "evaluations": 1}
    settings = {"data": write_source("tested", test_rows), "seed": run.study.seed, "training": training}
    complete_run(training_run := open_study(name, settings))
    return TrainingResults(training_run.output_directory).model_keys


# %% [markdown]
# To search with trained models, we put them in place of the study's first policy and its scorers.


# %%
def open_search_study(models):
    settings, scorers = run.study.model_dump(exclude_unset=True), dict(models)
    settings["search"]["policies"][0] |= scorers.pop("policy")
    settings["search"]["scorers"] = settings["search"].get("scorers", {}) | scorers
    return open_study("search", settings)


# %% [markdown]
# AR-MCTS's scorer has trees of its own, with Monte Carlo values, and two phases. First it learns to rank sibling steps,
# by step DPO. That needs siblings that differ in at least two problems, as one is held out. Then it learns the values.


# %%
def has_unequal_siblings(root):
    return any(len({child.value for child in node.children}) > 1 for node in (root, *root.iter_descendants()))


def train_ar_prm(model, trees):
    rows = build_stepwise_rows(trees, {node: node.value for _, node in list_visited_nodes(trees)})
    if sum(map(has_unequal_siblings, trees.values())) > 1:
        model = train_model(model, "ar_prm", rows, loss="pairs", beta=0.3)
    else:
        display_text("Too few siblings differ for AR-MCTS's first phase, so this round leaves it out.")
    return train_model(model, "ar_prm", rows, loss="soft")


# %% [markdown]
# A round searches with the present models, and trains the policy and each scorer that the study's methods use.


# %%
def run_round(models, questions):
    annotator = Annotator(open_search_study(models))
    trees = annotator.label_problems(annotate.estimate_rstar_values, questions)
    next_models = {"policy": train_model(models["policy"], "policy", build_policy_rows(trees), loss="text")}
    for name, build_rows in {"value": build_q_rows, "td_value": build_td_rows, "quality": build_quality_rows}.items():
        if name in models:
            next_models[name] = train_model(models[name], name, build_rows(trees, annotator), loss="soft")
    if "ar_prm" in models:
        monte_carlo_trees = annotator.label_problems(annotate.estimate_monte_carlo_values, questions)
        next_models["ar_prm"] = train_ar_prm(models["ar_prm"], monte_carlo_trees)
    return next_models


# %% [markdown]
# Before any round, each scorer is the study's PRM, unless `search.scorers` names another.

# %%
stage = SearchStage(run)
policy = stage.config.policies[0]
loading_keys = {"model", "adapter", "revision", "precision", "device"}
initial_models = {"policy": policy.model_dump(include=loading_keys, exclude_defaults=True)}
initial_models["policy"]["system"] = policy.system_text
for name in ("value", "td_value", "quality", "ar_prm"):
    if name in stage.needs:
        initial_models[name] = stage.config.extra_graders.get(name, run.study.grader).non_default_keys

# %% [markdown]
# The models of each round, and those from before the first, then run the study's searches, so that only the training
# differs.

# %%
questions = draw_training_problems(run, source, rounds * n_problems)
models_by_round = [initial_models]
with share_imports(for_models=True):  # so that no training imports the libraries again
    for round_index in range(rounds):
        models_by_round.append(run_round(models_by_round[-1], questions[round_index * n_problems :][:n_problems]))
    test_runs = [open_search_study(models) for models in models_by_round]
    for test_run in test_runs:
        complete_run(test_run)

# %% [markdown]
# ## Accuracy by round
#
# We take each search at the study's largest budget. The policy is also tested alone, by the share of four unguided
# samples that are right.


# %%
async def measure_sample_accuracy(annotation):
    paths = await annotation.context.complete([StepDraw((), sample_index) for sample_index in range(4)])
    return sum(await annotation.check_answers(paths)) / len(paths)


# %%
scores = {}
for round_index, test_run in enumerate(test_runs):
    accuracies = Annotator(test_run).label_problems(measure_sample_accuracy, run.questions)
    scores["the policy alone", round_index] = {question.id: accuracies[question.problem] for question in run.questions}
    searches = SearchResults(test_run.output_directory).rows
    for method, rows in searches[searches.budget == max(run.study.search.budgets)].groupby("method", sort=False):
        scores[method, round_index] = rows.set_index("id").correct.to_dict()

# %% [markdown]
# All rounds answer the same problems, so the intervals come from resampling those.

# %%
scores = pd.DataFrame(scores).astype(float).loc[[question.id for question in run.questions]]
units = pd.DataFrame({"subset": [question.subset for question in run.questions], "problem": scores.index})
draws = resample_rate(units, scores, run.study.resamples, run.study.seed)
rows = [(*key, *compute_rate_interval(draws[:, column], scores[key])) for column, key in enumerate(scores)]
curves = pd.DataFrame(rows, columns=["method", "round", "accuracy", "low", "high"])

# %%
plot_panels(
    page, curves, "method", lambda axes, rows: plot_band(axes, rows, "round", "accuracy"), "round", "accuracy, %"
)
page.show_figure("rounds")
page.show_table(curves, "rounds")

# %% [markdown]
# ## Reading

# %%
methods = [method for method, round_index in scores if round_index == 0 and (method, rounds) in scores]
pairs = [((method, 0), (method, rounds)) for method in methods]
contrasts = add_verdicts(compute_rate_contrasts(units, scores, draws, pairs, run.study.seed)).assign(method=methods)
page.save_table(contrasts, "round_contrasts")
display_text(
    f"After {format_count(rounds, 'round')} of {format_count(n_problems, 'problem')}, tested on {len(scores):,} others:"
)
display_list(f"For {row.method}, self-training {describe_gap(row, 'accuracy')}." for row in contrasts.itertuples())
