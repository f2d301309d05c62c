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
# # Where values come from
#
# **Can rollouts label steps as well as the truth does?** People who label steps are slow and dear, but a final answer
# is cheap to check. So most search methods make their own labels: they finish a partial solution several times, and
# see how often it ends right. Each such finish is a *rollout*. On generated problems the true label of every step is
# known too, so here those model-made labels can be checked. We then train on them the small *heads* that guide the
# searches of the next two chapters.

# %% tags=["parameters"]
study = ""  # a YAML file, a bundled name or a run directory; by default the run in `out`, or else demo-search
# Changes to that study, such as ["data.per_subset=10"]:
overrides = []
out = ""
source = ""  # problems with gold answers to annotate, other than the study's; required unless those are generated
n_problems = 16

# %%
import pandas as pd
import torch
from safetensors.torch import save_file

from prmbook.analysis.training_results import compute_auroc
from prmbook.data.synthetic import problems
from prmbook.report.figures import plot_forest
from prmbook.report.page import Page, display_text
from prmbook.report.tree_plots import draw_search
from prmbook.runner.annotation import Annotator, build_stepwise_rows, draw_training_problems, list_visited_nodes
from prmbook.runner.search_stage import SearchStage
from prmbook.runner.search_values import CARDS_FILE, HEADS_FILE
from prmbook.runner.study_types import open_notebook_run
from prmbook.search import annotate, parts
from prmbook.search.context import Step, get_step_texts
from prmbook.search.core import Node
from prmbook.search.requests import Request
from prmbook.training.losses import compute_preference_loss, compute_soft_cross_entropy
from prmbook.utils import file_io, output_registry

run = open_notebook_run(study, overrides, out, exploring=True, default_study="demo-search")
page = Page(run.output_directory / "values", run.caveat)

# %% [markdown]
# ## Four rollouts, by hand
#
# Mia has 7 apples, buys 5 and gives away 3, so the gold answer is 9. A rollout earns +1 if it ends there, and -1 if
# not. A step's value, *Q*, is the mean of what the rollouts through it earned.

# %%
rollouts = [
    (["7 + 5 = 12", "12 - 3 = 9"], +1),
    (["7 + 5 = 12", "12 - 3 = 9"], +1),
    (["7 + 5 = 12", "12 - 3 = 8"], -1),
    (["7 + 5 = 13", "13 - 3 = 10"], -1),
]

# %%
example_root = Node()
for steps, reward in rollouts:
    node = example_root
    for text in steps:
        node = node.get_or_add_child((*node.path, Step(text, finished=text == steps[-1])))
    parts.backup_mean(node, reward)
draw_search(example_root.to_rows(), chosen=rollouts[0][0])

# %% [markdown]
# The right first step has Q = (1 + 1 - 1) / 3 = 0.33 from 3 visits, and the wrong one -1. Nobody looked at either.
# The label is noisy both ways: a sound step suffers for a later slip, and a wrong one gains by a lucky ending.
#
# ## Labels from the gold answer alone
#
# Now the same with a real policy. A quarter of the problems is held out, to test the heads on.

# %%
questions = draw_training_problems(run, source, n_problems)
held_out = questions[::4]
test_problems = {question.problem for question in held_out}
heads = {}
annotator = Annotator(run, heads)

# %% [markdown]
# *Terminal-guided* search is the toy's method, and rStar-Math's. *Monte Carlo* is AR-MCTS's: it draws each step with a
# retrieved hint, and values it by the share of four rollouts that end right.

# %%
trees = {
    "terminal-guided": annotator.label_problems(annotate.estimate_rstar_values, questions),
    "Monte Carlo": annotator.label_problems(annotate.estimate_monte_carlo_values, questions),
}

# %% [markdown]
# ## Five heads
#
# A head is one linear layer on the last hidden state of a frozen model, its *body*. Its score is the sigmoid of its
# output. So we compute the hidden states once, and all training is on those.


# %%
def compute_hidden_states(head, tree_name):
    """Return the training nodes that fit the context of the base model of `head`, and their hidden states."""
    steps = [(problem, node) for problem, node in list_visited_nodes(trees[tree_name]) if problem not in test_problems]
    requests = [Request(head, problem, get_step_texts(node.path)) for problem, node in steps]
    states = annotator.models.compute_features(requests)
    nodes = [node for (_, node), state in zip(steps, states, strict=True) if state]
    return nodes, torch.tensor([state for state in states if state])


# %% [markdown]
# Each loss is a function of the head's outputs. A small penalty holds the weights near where that loss found them.
# The inputs are standardised, which the saved head absorbs.


# %%
def fit_head(head, inputs, *losses, decay=0.002):
    mean, scale = inputs.mean(0), inputs.std(0, correction=0) * inputs.shape[1] ** 0.5 + 1e-6
    standardized = (inputs - mean) / scale
    weight, bias = torch.zeros(inputs.shape[1], requires_grad=True), torch.zeros(1, requires_grad=True)
    for loss in losses:
        optimizer, initial_weight = torch.optim.Adam([weight, bias], lr=0.02), weight.detach().clone()
        for _ in range(400):
            optimizer.zero_grad()
            (loss(standardized @ weight + bias) + decay * (weight - initial_weight).square().sum()).backward()
            optimizer.step()
    heads[f"{head}.weight"] = (weight / scale).detach()[None]
    heads[f"{head}.bias"] = (bias - mean @ (weight / scale)).detach()


def build_mse_loss(targets):
    return lambda outputs: (outputs.sigmoid() - torch.tensor(targets)).square().mean()


# %% [markdown]
# **value** is AlphaMath's. It sits on the policy's own body, and learns Q, scaled to lie between 0 and 1.

# %%
nodes, inputs = compute_hidden_states("value", "terminal-guided")
fit_head("value", inputs, build_mse_loss([(node.value + 1) / 2 for node in nodes]))

# %% [markdown]
# **td_value** is TS-LLM's, on the same body. Its target, the TD(λ) return, blends a path's outcome with the first
# head's values of the steps that follow. That has less noise than the outcome alone, and inherits that head's bias.

# %%
values = (inputs @ heads["value.weight"][0] + heads["value.bias"]).sigmoid().tolist()
rows, returns = [], []
for leaf in nodes:
    if leaf.finished:
        path_rows = [nodes.index(node) for node in leaf.get_lineage()]
        rows += path_rows
        returns += annotate.compute_td_returns([values[row] for row in path_rows], reward=float(leaf.value > 0))
fit_head("td_value", inputs[rows], build_mse_loss(returns))

# %% [markdown]
# **quality** is ReST-MCTS*'s, on the PRM's body. It learns how much of the way to a right answer a path has come.

# %%
quality = {}
for root in trees["terminal-guided"].values():
    quality.update(annotate.compute_quality_values(root, annotate.find_solved_leaves(root)))
nodes, inputs = compute_hidden_states("quality", "terminal-guided")
fit_head("quality", inputs, build_mse_loss([float(quality[node]) for node in nodes]))

# %% [markdown]
# **ppm** is rStar-Math's *preference* model, on the same body. A few rollouts give a poor Q, but they can still say
# which of two sibling steps is the better. So it learns only to rank such pairs.


# %%
def build_ranking_losses(pairs, nodes, beta=1):
    """Return a list with the loss of ranking the (better, worse) `pairs`, or an empty list if `nodes` has no pair."""
    indices = [(nodes.index(better), nodes.index(worse)) for better, worse in pairs if {better, worse} <= set(nodes)]
    if not indices:
        return []
    better, worse = torch.tensor(indices).T
    return [lambda outputs: compute_preference_loss(outputs[better] - outputs[worse], beta).mean()]


# %%
pairs = []
for root in trees["terminal-guided"].values():
    pairs += annotate.build_preference_pairs(root, annotate.find_solved_leaves(root))
fit_head("ppm", inputs, *build_ranking_losses(pairs, nodes))

# %% [markdown]
# **ar_prm** is AR-MCTS's, and learns in two phases. First it ranks siblings whose Monte Carlo values leave no doubt.
# Then it learns those values themselves, as soft labels.

# %%
nodes, inputs = compute_hidden_states("ar_prm", "Monte Carlo")
pairs = []
for better in nodes:
    pairs += [(better, worse) for worse in better.parent.children if better.value > 0.8 and worse.value == 0]
soft_labels = torch.tensor([node.value for node in nodes])
ranking_losses = build_ranking_losses(pairs, nodes, beta=0.3)
fit_head("ar_prm", inputs, *ranking_losses, lambda outputs: compute_soft_cross_entropy(outputs, soft_labels).mean())

# %% [markdown]
# ## Labels guided by a head
#
# A head can in turn guide the labelling. rStar-Math's later rounds start each step at the PPM's score. AlphaMath makes
# no rollouts: it trusts its value head inside the tree, and the gold answer only at the ends.

# %%
trees["PPM-guided"] = annotator.label_problems(
    lambda annotation: annotate.estimate_rstar_values(annotation, ppm_guided=True), held_out
)
trees["value-guided"] = annotator.label_problems(annotate.estimate_alphamath_values, held_out)

# %% [markdown]
# AStar learns no weights. It searches over ways of prompting, rewards agreement among answers, and keeps each
# problem's best sequence of prompts as a *thought card*.

# %%
cards = annotator.label_problems(lambda annotation: annotate.build_thought_card(annotation.context), held_out)
save_file(heads, output_registry.register_output(page.output_directory, HEADS_FILE))
file_io.write_json(
    output_registry.register_output(page.output_directory, CARDS_FILE),
    {"bodies": SearchStage(run).base_model_digests, "cards": sorted(cards.values())},
)

# %% [markdown]
# The terminal-guided labels are also written in TRL's layout, which a study takes as `pool.source`. They are
# model-labelled.

# %%
is_good = {node: node.value > 0 for _, node in list_visited_nodes(trees["terminal-guided"])}
file_io.write_rows(
    output_registry.register_output(page.output_directory, "labels.jsonl"),
    build_stepwise_rows(trees["terminal-guided"], is_good),
)

# %% [markdown]
# ## Against the truth
#
# A step is truly good if its path is sound up to and including it. We take the held-out steps of each annotation with
# their labels, and those of the terminal-guided one with each scorer's scores.

# %%
labelled_steps = {}
for name, roots in trees.items():
    steps = [(problem, node) for problem, node in list_visited_nodes(roots) if problem in test_problems]
    labelled_steps[name] = steps, [node.value for _, node in steps]
steps, _ = labelled_steps["terminal-guided"]
labelled_steps["ReST quality"] = steps, [quality[node] for _, node in steps]

# %% [markdown]
# AUROC is the chance that a sound step gets a higher label than an unsound one. Knowing nothing gives 0.5.

# %%
problem_by_text, rows = problems.get_problems_by_text("train"), []
if test_problems <= problem_by_text.keys():
    for name in ("value", "td_value", "quality", "ppm", "ar_prm", "prm"):
        labelled_steps[f"scorer {name}"] = steps, annotator.score_nodes(name, steps)
    for name, (steps, labels) in labelled_steps.items():
        truth = pd.Series(
            [problems.has_expected_equations(problem_by_text[text], get_step_texts(node.path)) for text, node in steps]
        )
        rows.append((name, len(steps), 100 * truth.mean(), compute_auroc(truth, labels)))
agreement = pd.DataFrame(rows, columns=["labels", "steps", "sound, %", "AUROC"]).dropna()

# %% [markdown]
# ## Reading

# %%
if len(agreement):
    plot_forest(page, agreement, "labels", "AUROC", "AUROC against the truth", reference_line=0.5, limits=(0, 1))
    page.show_figure("label_quality")
    page.show_table(agreement, "label_quality")
    worst, best = agreement.sort_values("AUROC").iloc[[0, -1]].itertuples()
    display_text(
        f"Agreement with the truth runs from {worst.AUROC:.2f} ({worst.labels}) to {best.AUROC:.2f} ({best.labels})."
    )
else:
    display_text("There are no true step labels of both kinds to check against.")
display_text(f"To search with these heads, set search.values to {page.output_directory}.")
