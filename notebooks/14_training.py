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
# # Training a grader
#
# **How does a language model learn to grade a step?** By the same prompt that will score it. We show it a step,
# read how much it prefers the verdict *good* to *bad*, and nudge it towards the label. This chapter does the work
# of any study with a `training` section. Its default is a minute's training of a 135M demo model.

# %% tags=["parameters"]
study = ""  # a YAML file, a bundled name or a run directory; by default the run in `out`, or else demo-training
# Changes to that study, such as ["data.per_subset=10"]:
overrides = []
out = ""
exploring = True  # so a stored run is never changed. A command turns this off.

# %%
import time
from contextlib import ExitStack

import pandas as pd
import torch
from tqdm import tqdm

from prmbook.analysis.training_results import summarize_held_out
from prmbook.report.page import display_table, display_text
from prmbook.runner.study_types import open_notebook_run
from prmbook.runner.training_stage import TrainingStage
from prmbook.training.batches import split_micro_batches
from prmbook.training.losses import compute_preference_loss, compute_soft_cross_entropy
from prmbook.training.trainable_model import TrainableModel
from prmbook.training.trainer import Trainer

run = open_notebook_run(study, overrides, out, exploring, default_study="demo-training")
stage = TrainingStage(run)
config = stage.config

# %% [markdown]
# ## The loss, by hand
#
# A *margin* is the logit of *good* minus that of *bad*, so the step's score is its sigmoid. A margin of 0 is a
# coin's toss, and costs ln 2 = 0.69 whatever the label. Being sure and wrong costs the most. A *soft* label, such
# as the share of rollouts that ended right, is served best by a score equal to it.

# %%
margins = torch.tensor([-2.0, 0.0, 2.0])
loss_table = {"margin": margins, "score": margins.sigmoid()}
for label in (1.0, 0.0, 0.75):
    loss_table[f"loss if the label is {label}"] = compute_soft_cross_entropy(margins, torch.tensor(label))
pd.DataFrame(loss_table).round(2)

# %% [markdown]
# The losses `steps`, `soft` and `outcomes` are all this one; `outcomes` labels a whole solution by its answer.
# `pairs` asks only that the better of two sibling steps gets the higher margin: a gap of 1 costs 0.31. `text`
# teaches a policy the next token of right solutions.

# %%
compute_preference_loss(torch.tensor([-1.0, 0.0, 1.0]))

# %% [markdown]
# ## The examples
#
# The study's own problems, and near copies of them, are taken out first. Then some problems are set aside whole,
# so that the held-out curve is of problems that the model has never seen.

# %%
is_pending = bool(stage.pending())
lock = ExitStack()
if is_pending:
    lock.enter_context(stage.hold_lock())
    training, held_out = stage.load_examples()
    display_table(pd.DataFrame(map(vars, training[:3]), columns=["problem", "steps", "label"]))

# %% [markdown]
# Steps of one problem begin with the same tokens. A batch is therefore run as a prefix tree, in which each shared
# token is computed once. The gradients are those of separate prompts.

# %%
if is_pending:
    batches = stage.build_batches(stage.tokenize_examples(training))
    tokenized_held_out = stage.tokenize_examples(held_out)
    prompt_tokens = sum(prompt.needed_length for example in batches[0] for prompt in example.prompts)
    tree_tokens = sum(len(tree.tokens) for tree, _ in split_micro_batches(batches[0], 10**6))
    display_text(
        f"The first of {len(batches):,} batches has {prompt_tokens:,} tokens as separate prompts,",
        f"and {tree_tokens:,} as one tree.",
    )

# %% [markdown]
# ## The loop
#
# The model's weights stay frozen. What learns is LoRA: two thin matrices beside each linear layer. With `beta`,
# each pair is measured from the gap that the starting model gives it, which makes the loss DPO's.

# %%
if is_pending:
    trainer = Trainer(TrainableModel(config, stage.tokenizer, stage.contract, run.study.seed), len(batches))
    for pairs in (*batches, tokenized_held_out) if config.beta else ():
        trainer.set_reference_margins(pairs)
    curve = stage.start_training(training, held_out, trainer)

# %% [markdown]
# Each update adds a row to the curve, and some rows also get the held-out figures. The state is stored every
# minute, so a killed training goes on from there and ends with the same weights.


# %%
def run_update(batch):
    start_time = time.monotonic()
    loss = trainer.compute_gradients(batch)
    trainer.step()
    row = {"update": trainer.global_step, "loss": loss, "items": len(batch), "seconds": time.monotonic() - start_time}
    is_evaluation_due = trainer.global_step * config.evaluations % len(batches) < config.evaluations
    return row | summarize_held_out(trainer.evaluate(tokenized_held_out)) if is_evaluation_due else row


# %%
if is_pending:
    with lock:
        curve = curve or [{"update": 0} | summarize_held_out(trainer.evaluate(tokenized_held_out))]
        first_update = trainer.global_step
        for batch in tqdm(batches[first_update:], "training", len(batches), initial=first_update, mininterval=5):
            curve.append(run_update(batch))
            stage.save_checkpoint(trainer, curve)
        stage.finish_training(trainer, curve)

# %% [markdown]
# ## Reading

# %%
final_row = pd.read_json(stage.rows_file, lines=True).iloc[-1]
display_text(
    f"After {final_row['update']:,.0f} updates the held-out loss is {final_row.held_out_loss:.3f}.",
    "Chapter 17 draws the curve.",
)
display_text(f"The adapter is in {stage.adapter_directory}.")
