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
# # Tree search at equal compute
#
# **Which way of valuing a step buys the most accuracy for its tokens?** Best-of-N finishes every solution before it
# judges any. A search judges as it goes, and spends its next tokens where a path looks good. The methods here run on
# the same policy, problems and draws.

# %% tags=["parameters"]
study = ""  # a YAML file, a bundled name or a run directory; by default the run in `out`, or else demo-search
# Overrides of that study, such as ["data.per_subset=10"]:
overrides = []
out = ""
files = []  # a run, to analyse without resuming it
exploring = True  # never modify a stored run; commands set this to False
problem_id = ""  # the problem whose trees are drawn; by default, the one that splits the methods most evenly

# %%
from itertools import combinations

import pandas as pd

from prmbook.analysis.formatting import describe_gap, format_contrasts, format_count, format_interval, format_list
from prmbook.analysis.loading import load_results
from prmbook.analysis.search_results import SearchResults
from prmbook.analysis.significance import CONCLUSIVE, add_verdicts, compute_rate_contrasts
from prmbook.analysis.stats import compute_rate_interval, resample_rate
from prmbook.report.figures import plot_band, plot_forest, plot_panels, plot_reference_line
from prmbook.report.page import Page, display_list, display_source, display_text, skip_section
from prmbook.report.tree_plots import draw_search
from prmbook.runner.analysis_inputs import resolve_analysis_inputs
from prmbook.search import baselines, methods, parts
from prmbook.search.context import Step
from prmbook.search.core import Node
from prmbook.utils.images import strip_image_markers

# %% [markdown] tags=["lesson"]
# ## One choice, by hand
#
# Most of these methods grow a tree whose nodes are steps, by repeating four moves. *Select* a promising node. *Expand*
# it, by sampling next steps. *Evaluate* those. *Back up* their values towards the root, so that each node has a value
# $Q$ and a count of visits $N$.
#
# Suppose that the first step A has been evaluated at 0.9, 0.6 and 0.6, and its rival B once, at 0.5.

# %%
root = Node()
a, b = root.add_children([(Step("A"),), (Step("B"),)])
for node, value in [(a, 0.9), (a, 0.6), (a, 0.6), (b, 0.5)]:
    parts.backup_mean(node, value)

# %% [markdown]
# A looks better, but one look at B proves little. The *UCT* rule adds a bonus that shrinks as a node is visited:
#
# $$\mathrm{UCT} = Q + c \sqrt{\frac{\ln N_\mathrm{parent}}{N}}$$
#
# With $c = 1$, A gets $0.7 + \sqrt{\ln 4 / 3} = 1.38$ and B gets $0.5 + \sqrt{\ln 4} = 1.68$, so B is tried next. With
# $c = 0.2$, the search stays with A.

# %%
pd.DataFrame({f"c = {c}": {"A": parts.uct(c)(a), "B": parts.uct(c)(b)} for c in (1, 0.2)}).round(2)

# %% [markdown] tags=["lesson"]
# ## The ten papers in one table
#
# They differ above all in two things. A *value* steers the search at an unfinished step. A *reward* is the ground truth
# that the value rests on, or is learnt from. No search here sees the gold answer: where a paper's does, we put a grader
# in its place. docs/search.md lists every such change.
#
# | Method | Value of a step | Reward | Selects by | Rollouts in the search | Learns |
# |---|---|---|---|---|---|
# | LATS | A prompted judge, and agreement | An ORM's verdict | UCT | To the end | Nothing; it reflects in words |
# | AlphaMath | A head on the policy | Gold, in training | PUCT | None | Value and policy |
# | TS-LLM | A TD(λ) head | An ORM; gold, in training | PUCT | None | Value, ORM and policy |
# | LE-MCTS | A PRM | The PRM | UCT | None | Nothing |
# | ReST-MCTS* | A path's learnt quality | Gold, in training | UCT | Two steps | Value and policy |
# | rStar-Math | A preference model | Gold, in training | UCT | To the end | That model, and the policy |
# | Forest-of-Thought | A prompted judge | Consensus of trees | Best of a layer | None | Nothing |
# | Mulberry | Several prompted judges | The judges | UCT | To the end | The policy |
# | AStar | Agreement, when cards are made | Agreement, and an ORM | Thought cards | To the end | Cards |
# | AR-MCTS | A two-phase PRM | Gold, in training | Best of a layer | None | That PRM |
#
# Now for a real study. If it has not been run yet, the next cell runs it, which takes a while.

# %%
inputs = resolve_analysis_inputs(study, overrides, out, files, exploring, default_study="demo-search")
results = load_results(inputs.sources, inputs.overrides, expected=SearchResults)
page, searches, seed = Page(inputs.export_directory, results.caveat), results.rows, results.options.seed

# %% [markdown]
# Each method's tree below is of the same problem. A step shows its $Q$ with its $N$ in brackets, or just its score if
# the method keeps no values, or a dot if it was never scored. The path that the method answers with is marked.

# %%
problem_id = problem_id or (searches.groupby("id").correct.mean() - 0.5).abs().idxmin()
if question := results.questions.get(problem_id):
    display_text(strip_image_markers(question.problem), f"(The answer is {question.answer}.)")


# %%
def display_tree(method):
    """Display the search of `problem_id` at the method's largest budget. A report has its browser instead."""
    if inputs.export_directory:
        return
    rows = searches[(searches.method == method) & (searches.id == problem_id)]
    if rows.empty or "tree" not in rows or not rows.tree.iloc[-1]:
        display_text(f"This run has no tree of {method}.")
        return
    search = rows.sort_values("budget").iloc[-1]
    draw_search(search.tree, search.steps)
    tokens, outcome = search.policy_tokens + search.grader_tokens, "right" if search.correct else "wrong"
    display_text(f"For {tokens:,} tokens, {method} chose the marked path, which is {outcome}:")
    display_list(search.steps)


# %% [markdown] tags=["lesson"]
# ## Majority, best-of-N and the weighted vote
#
# These three baselines sample whole solutions until the budget ends. Majority vote needs no grader. The other two score
# a solution $y$ by the product of its steps' PRM scores, $s(y) = \prod_t p_t$. Best-of-N takes the solution with the
# highest. The weighted vote takes the answer $a$ with the highest sum:
#
# $$\arg\max_a \sum_{y \,:\, \mathrm{answer}(y) = a} s(y)$$

# %%
display_source(baselines.build_sampling_method)

# %%
for name in ("majority", "best_of_n", "weighted_best_of_n"):
    display_tree(name)

# %% [markdown] tags=["lesson"]
# ## Greedy, beam and DVTS
#
# These three go a layer at a time, and keep the $k$ best paths of each. The PRM is their only value and reward, and a
# path is as good as its worst step: $s = \min_t p_t$.

# %%
display_source(baselines.run_layered_search)

# %% [markdown]
# *Greedy* search keeps one path of eight proposals, so it can never undo a choice.

# %%
display_source(baselines.search_greedy)
display_tree("greedy")

# %% [markdown]
# A *beam* keeps as many as the budget allows. They compete, and so tend to descend from one early step.

# %%
display_source(baselines.build_beam_search)
display_tree("beam")

# %% [markdown]
# *DVTS*, diverse verifier tree search, guards against that with greedy searches that do not compete until the end.

# %%
display_source(baselines.search_dvts)
display_tree("dvts")

# %% [markdown] tags=["lesson"]
# ## LATS
#
# LATS trains nothing. Its value is the policy's own opinion, blended with the share of samples that proposed this very
# step:
#
# $$V = \lambda \, \mathrm{judge} + (1 - \lambda) \, \mathrm{agreement}$$
#
# It rolls out to an answer, and backs up a reward of 1 or 0. The paper asks the environment for that, and we ask the
# ORM. After a failure the policy writes a reflection, which is a hint for the next attempt.

# %%
display_source(methods.lats)
display_tree("lats")

# %% [markdown] tags=["lesson"]
# ## AlphaMath
#
# The policy and the value model are one network with two heads, so a value costs almost nothing, and no rollout is
# needed. The reward, +1 or -1 from the gold answer, is used only to train that head. Selection is by *PUCT*, whose
# bonus goes to steps that the policy itself finds likely:
#
# $$\mathrm{PUCT} = Q + c \, P \frac{\sqrt{N_\mathrm{parent}}}{1 + N}$$
#
# Here $P$ is the geometric mean of the probabilities of the step's tokens.

# %%
display_source(methods.alphamath)
display_tree("alphamath")

# %% [markdown] tags=["lesson"]
# ## TS-LLM
#
# This is AlphaZero's search. A value head scores inner steps, and the ORM is the reward at a finished path. The head
# learns TD(λ) returns, which blend the outcome with the head's own later values:
#
# $$G_t = (1 - \lambda) \, v_{t+1} + \lambda \, G_{t+1}$$
#
# After a few simulations the search commits to one step, with a chance in proportion to its visits, and goes on from
# there.

# %%
display_source(methods.ts_llm)
display_tree("ts_llm")

# %% [markdown] tags=["lesson"]
# ## LE-MCTS
#
# Each step is written by a model drawn from a pool, and a ready-made PRM is both value and reward. A weak model will
# write bad steps, and under a mean those would sink a good parent. So the backup is *optimistic*, and looks only at the
# best child:
#
# $$Q \leftarrow Q + \frac{\max_i Q_i - Q}{N}$$

# %%
display_source(methods.le_mcts)
display_tree("le_mcts")

# %% [markdown] tags=["lesson"]
# ## ReST-MCTS*
#
# Its value is a path's *quality*: how much of the way to a right answer it has come. In training, the gold answer says
# whether a step leads there, and in how many steps $d$. The step then gains or loses its share of what is left:
#
# $$v_t = \max\left(0,\; v_{t-1} \pm \frac{1 - v_{t-1}}{d}\right)$$
#
# In the search, a new step's value is averaged with the best one seen on a rollout of two steps.

# %%
display_source(methods.rest_mcts)
display_tree("rest_mcts")

# %% [markdown] tags=["lesson"]
# ## rStar-Math
#
# A few rollouts give a step a noisy $Q$, but they can still tell the best of some siblings from the worst. So the value
# is a *process preference model*, trained on such pairs. The gold answer is the reward that ranks them:
#
# $$\mathrm{loss} = -\ln \sigma(r_\mathrm{better} - r_\mathrm{worse})$$
#
# In the search, that model stands in for the reward too. Where steps are Python, one that fails to run is dropped.

# %%
display_source(methods.rstar_math)
display_tree("rstar_math")

# %% [markdown] tags=["lesson"]
# ## Forest-of-Thought
#
# Several small trees grow apart, each with the policy as its judge. The only reward is their consensus: we stop when
# three agree. A step is drawn again if the policy was unsure of its $n$ tokens:
#
# $$\frac{1}{n} \sum_i \ln p(\mathrm{token}_i) < -0.5$$

# %%
display_source(methods.forest_of_thought)
display_tree("forest_of_thought")

# %% [markdown] tags=["lesson"]
# ## Mulberry
#
# Several models each finish the chosen path, and all of them rate every step. The mean rating $R$ is both value and
# reward, and a path is cut at the first step that it rejects. A parent then takes in its $k$ new children:
#
# $$Q \leftarrow \frac{N Q + \sum_i R_i}{N + k}$$
#
# It was made for problems with images, on which no single model is a good judge.

# %%
display_source(methods.mulberry)
display_tree("mulberry")

# %% [markdown] tags=["lesson"]
# ## AStar
#
# AStar does its tree search once, on other problems, and over ways of prompting. Its reward $R$ needs no gold answer:
# it is the share of completions that agree. Each problem's best sequence of prompts is kept as a *thought card*:
#
# $$\arg\max \; k R - (1 - k) \cdot \mathrm{length}$$
#
# A new problem just replays the cards of the most similar ones, and an ORM weighs their answers. If there is an image,
# the policy first puts it into words for that ORM.

# %%
display_source(methods.astar)
display_tree("astar")

# %% [markdown] tags=["lesson"]
# ## AR-MCTS
#
# Samples of one prompt are much alike, so each branch gets a retrieved hint of its own. The value is a PRM, trained
# first to rank steps and then to predict their Monte Carlo value. The gold answer is the reward of those $k$ rollouts:
#
# $$V = \frac{1}{k} \sum_j [\mathrm{answer}_j = \mathrm{gold}]$$

# %%
display_source(methods.ar_mcts)
display_tree("ar_mcts")

# %% [markdown]
# ## Accuracy against compute
#
# A method pays for each token that a model must read or write for it, weighted by that model's size. Some stop early
# of their own accord, so the curves use the tokens really spent. A method has no point at a budget that is too small
# for it. Bands are 95% intervals.

# %%
hits = searches.pivot(index="id", columns=["method", "budget"], values="correct").astype(float)
units = searches.drop_duplicates("id").set_index("id").loc[hits.index, ["subset"]].assign(problem=hits.index)
draws = resample_rate(units, hits, results.options.resamples, seed)
rates = [(*key, *compute_rate_interval(draws[:, column], hits[key])) for column, key in enumerate(hits)]

# %% [markdown] tags=["lesson"]
# A name with a colon belongs to the ablation at the end. Majority vote is the baseline, since it needs no grader;
# if it has no run at the largest budget, the first method that has one is.

# %%
tokens = searches.groupby(["method", "budget"])[["policy_tokens", "grader_tokens"]].mean()
table = pd.DataFrame(rates, columns=["method", "budget", "accuracy", "low", "high"])
table = table.join(tokens, on=["method", "budget"])
ablation, table = table[table.method.str.contains(":")], table[~table.method.str.contains(":")]
methods_by_budget, max_budget = table.groupby("budget").method.agg(list), table.budget.max()
baseline = "majority" if "majority" in methods_by_budget[max_budget] else methods_by_budget[max_budget][0]
page.save_table(table, "search")
curves = table.assign(tokens=table.policy_tokens + table.grader_tokens)


# %%
def plot_curve(axes, rows):
    baseline_rows = curves[curves.method == baseline]
    plot_reference_line(axes, baseline_rows.tokens, baseline_rows.accuracy)
    plot_band(axes, rows, "tokens", "accuracy")


plot_panels(page, curves, "method", plot_curve, f"tokens a problem (dashed: {baseline})", "accuracy, %", ylim=(-3, 103))
page.show_figure("search")

# %%
ranking = curves[curves.budget == max_budget].sort_values("accuracy", ascending=False, kind="stable")
intervals = list(map(format_interval, ranking.accuracy, ranking.low, ranking.high, strict=True))
columns = {"Method": ranking.method, "Accuracy, % (95% interval)": intervals, "Tokens spent": ranking.tokens}
display_text(f"At a budget of {max_budget:,} tokens:")
page.show_table(pd.DataFrame(columns), "paper_search")

# %% [markdown]
# ## Paired contrasts
#
# Each method against the baseline at the largest budget. A contrast is conclusive, and its dot filled, only if its
# interval excludes 0 and a permutation test agrees after Holm's correction. `tables/search_contrasts.csv` has every
# other pair too, corrected within its budget.


# %%
def compute_contrasts(triples):
    """Return one contrast for each (first, second, budget) of `triples`."""
    gaps = compute_rate_contrasts(units, hits, draws, [((a, budget), (b, budget)) for a, b, budget in triples], seed)
    return pd.DataFrame(triples, columns=["first", "second", "budget"]).join(gaps)


# %%
triples = []
for budget, names in methods_by_budget.items():
    baseline_first = sorted(names, key=lambda method: method != baseline)
    triples += [(first, second, budget) for first, second in combinations(baseline_first, 2)]

# %%
contrasts = compute_contrasts(triples)
is_main = (contrasts["first"] == baseline) & (contrasts.budget == max_budget)
contrasts = add_verdicts(contrasts, [is_main, contrasts.budget]).assign(main=is_main)
page.save_table(contrasts, "search_contrasts")

# %%
main_contrasts = contrasts[contrasts.main].sort_values("delta", ascending=False, kind="stable")
if len(main_contrasts):
    plot_forest(
        page,
        main_contrasts,
        "second",
        "delta",
        f"accuracy minus that of {baseline}, with 95% interval",
        reference_line=0,
    )
    page.show_figure("search_contrasts")
    page.save_table(format_contrasts(main_contrasts, "accuracy"), "paper_contrasts")
else:
    skip_section("Only one method has a run at the largest budget.")

# %% [markdown]
# ## Did each method get to act?
#
# A method whose own part never fires is only a name. These are the parts that set each one apart, at the largest
# budget, and what came of running any code and translating any images.


# %%
def count_activations(method):
    counts = pd.DataFrame(list(searches.fired[(searches.method == method) & (searches.budget == max_budget)]))
    extra_parts = sorted(part for part in counts if part.startswith("code: ") or part == "a translation")
    for part, times in counts.reindex(columns=[*results.parts[method], *extra_parts]).fillna(0).items():
        yield method, part, 100 * (times > 0).mean(), times.mean()


# %%
activations = []
for method in methods_by_budget[max_budget] if results.parts else ():
    activations += count_activations(method)
if activations:
    page.show_table(
        pd.DataFrame(activations, columns=["method", "part", "problems, %", "times a problem"]), "search_parts"
    )
else:
    skip_section("The run counted no method's parts.")

# %% [markdown]
# ## One search, several sources of value
#
# The papers change the search and the value together, so a ranking cannot say which of the two matters. Here is beam
# search, with nothing changed but what scores a step.

# %%
others = ablation[ablation.method != "beam:prm"]
if 0 < len(others) < len(ablation):
    gaps = add_verdicts(compute_contrasts([("beam:prm", row.method, row.budget) for row in others.itertuples()]))
    display_text(f"This part runs at a budget of {ablation.budget.iloc[0]:,} tokens.")
    plot_forest(page, gaps, "second", "delta", "accuracy minus that with the PRM, with 95% interval", reference_line=0)
    page.show_figure("search_ablation")
    page.show_table(ablation, "search_ablation")
else:
    skip_section("The study has no such ablation, or too small a budget for it.")

# %% [markdown]
# ## Reading

# %% tags=["answer"]
leaders = ranking[ranking.accuracy > ranking.accuracy.max() - 1e-9]
if len(ranking) == 1:
    outcome = f"That method, {baseline}, was right"
elif len(leaders) == 1:
    outcome = f"Of the methods, {leaders.method.iloc[0]} was right most often,"
else:
    outcome = f"Of the methods, {format_list(leaders.method)} tie as right most often,"
display_text(
    f"{format_count(len(ranking), 'search method')} had a budget of {max_budget:,} tokens for each of",
    f"{format_count(searches.id.nunique(), 'problem')}. {outcome} on {leaders.accuracy.iloc[0]:.0f}%.",
)

# %% tags=["answer"]
conclusive = main_contrasts[main_contrasts.verdict.isin(CONCLUSIVE)]
baseline_text = f"{baseline}, at {ranking.accuracy[ranking.method == baseline].iloc[0]:.0f}%"
if len(conclusive):
    display_text(
        f"Only for {format_list(conclusive.second)} is the gap to {baseline_text}, more than chance could give."
    )
elif len(main_contrasts):
    display_text(f"No method differs clearly from {baseline_text}: every gap to it could be chance.")

# %% tags=["answer"]
plot_forest(page, ranking, "method", "accuracy", "right final answers, %, with 95% interval", limits=(0, 100))
page.show_figure("answer")
display_list(
    f"Searching by {row.second} instead of {baseline} {describe_gap(row, 'accuracy')}."
    for row in conclusive.itertuples()
)
