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
# # Speed
#
# **How fast does the book score and sample beside vLLM, and what does that cost in accuracy?** Contestants get the
# same token ids, and take turns on fresh shares of the work, because a machine's speed drifts. A ratio is the median
# over those rounds. Run it on an idle machine, with `prmbook speed`. It uses a GPU if there is one.

# %% tags=["parameters"]
model = "pocket"  # or a hub id; or "7b-shape": random weights in Qwen2.5-7B's shape, which need no network
layers = 28  # of the 7B shape
precision = "bf16"
policy = "HuggingFaceTB/SmolLM2-135M-Instruct"
vllm = ""  # the Python of an environment that has vLLM; without it, only our own rates are measured
data = "generated"  # the published figures use ProcessBench, PRM800K as the pool, and GSM8K's questions
pool = "generated"
questions = "generated"
candidates = ""  # a file of recorded candidates, for the part "candidates"
per_subset = 6
problems_a_round = 16  # for sampling; half as many for the beam search
max_new_tokens = 256
rounds = 3
seed = 0  # another seed is a fresh draw
plain_every = 1  # time the plain loops on every k-th step, and scale by tokens
# Further parts: candidates, llama.cpp, commands and training.
parts = ["memory", "scoring", "references", "loops", "sampling", "beam", "drift"]
copies = 1
out = ""

# %%
import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from prmbook import paths
from prmbook.analysis.loading import load_results
from prmbook.analysis.stats import resample_f1
from prmbook.backends.unbatched_grader import UnbatchedGrader
from prmbook.benchmarks.checkpoints import train_tokenizer, write_7b_shape, write_head_prm, write_merged_checkpoint
from prmbook.benchmarks.llama_baseline import time_llama_cpp
from prmbook.benchmarks.peak_memory import track_peak_memory
from prmbook.benchmarks.peft_baseline import PaddedPeftTrainer
from prmbook.benchmarks.synthetic_run import add_pool, build_synthetic_run
from prmbook.benchmarks.vllm_baseline import VllmGrader, VllmPolicy, VllmPoolingGrader, VllmProcess
from prmbook.config.model_settings import PolicySettings
from prmbook.contract import PathFinder
from prmbook.contracts.third_party import QwenPrm
from prmbook.data.answers import Checker
from prmbook.data.pools import draw_pool, read_pool
from prmbook.data.questions import load_questions
from prmbook.data.solutions import draw_sample, load_solutions
from prmbook.data.sources import list_data_files
from prmbook.data.synthetic import problems
from prmbook.engine.devices import cpu_has_bf16, describe_device, get_compute_dtype, select_device
from prmbook.engine.prefix_tree import PrefixTree
from prmbook.engine.scheduler import build_step_prompts
from prmbook.model import load_grader, load_policy
from prmbook.records import GenerationRequest, ScoreRequest, Solution
from prmbook.report.page import Page, display_text
from prmbook.runner.pipeline import complete_run
from prmbook.runner.search_models import SearchModels
from prmbook.runner.study_types import open_run
from prmbook.runner.training_stage import TrainingStage
from prmbook.scoring import THRESHOLD
from prmbook.search.baselines import build_beam_search
from prmbook.search.core import run_method
from prmbook.search.requests import run_searches
from prmbook.search.selectors import select_by_score, select_by_vote
from prmbook.training.trainable_model import TrainableModel
from prmbook.training.trainer import Trainer
from prmbook.utils.model_registry import get_caveat, locate_model

# %% [markdown]
# ## The limit, by hand
#
# Nearly all of a model's work is matrix products, in which each weight costs a token one multiplication and one
# addition. So 1,000 tokens through 7 billion weights take 14 trillion operations. On a CPU that does 200 billion a
# second, that is 70 seconds, and no engine can do better. An engine can only come near that rate, or compute fewer
# tokens.

# %%
weights, tokens, operations_per_second = 7e9, 1000, 200e9
2 * weights * tokens / operations_per_second

# %% [markdown]
# ## The work
#
# A seeded sample of solutions, and a pool to draw references from. Each measure goes into `metrics`.

# %%
page = Page(paths.resolve_path(out or paths.get_outputs_directory() / "speed"), get_caveat([model]))
page.output_directory.mkdir(parents=True, exist_ok=True)
temp_directory, device, rng = Path(tempfile.mkdtemp(dir=page.output_directory)), select_device("auto"), Random(seed)

# %%
benchmark = load_solutions(data)
solutions = draw_sample(benchmark, per_subset, seed)
pool_source = (
    problems.generate_pool() if pool == "generated" else read_pool(list_data_files(pool, default_split="train"))
)
pool_steps, _ = draw_pool(pool_source, 50_000, seed)
metrics = {}

# %% [markdown]
# vLLM runs in the type that we compute in: bf16, or fp32 on a CPU that would only emulate it. Loading and compiling
# are not timed.


# %%
def start_vllm(directory, **options):
    dtype = str(get_compute_dtype("bf16", device)).removeprefix("torch.")
    return closing(VllmProcess(vllm, directory, dtype, page.output_directory / "vllm.log", **options))


# %% [markdown]
# ## Timing
#
# A call returns before an accelerator has finished its work, so the timer waits for the device.


# %%
def measure_seconds(function):
    start = time.perf_counter()
    function()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start


# %% [markdown]
# In each round, every implementation processes the same split of the workload and returns how many steps or tokens
# that was. The order alternates between rounds, so that drift in the machine's speed favours none of them.


# %%
def split_into_rounds(items):
    return [items[start::rounds] for start in range(rounds)]


def run_benchmarks(implementations, splits):
    rows = []
    for index, split in enumerate(tqdm(splits, "timing", unit="round", delay=10)):
        rates = {}
        for name in reversed(implementations) if index % 2 else implementations:
            start = time.perf_counter()
            count = implementations[name](split)
            rates[name] = count / (time.perf_counter() - start)
        rows.append(rates)
    return pd.DataFrame(rows, columns=list(implementations))


# %% [markdown]
# From those rates we keep our own median, and the ratio to each baseline with its range.


# %%
def record_rates(name, unit, rates):
    metrics[f"{name}, {unit} a second"] = rates.prmbook.median()
    for baseline in rates.columns.drop("prmbook"):
        ratios = rates.prmbook / rates[baseline]
        metrics[f"{name}, against {baseline}, x"] = ratios.median()
        metrics[f"{name}, its lowest round, x"] = ratios.min()
        metrics[f"{name}, its highest round, x"] = ratios.max()


# %% [markdown]
# ## The grader, and its memory
#
# The peak runs from before loading to the end of a solution of many steps, whose prompts are about 4,096 tokens long.

# %%
if model == "7b-shape":
    texts = [PathFinder.instruction] * 100 + ["\n\n".join([item.problem, *item.steps]) for item in benchmark]
    tokenizer = train_tokenizer(texts, 32_000)
    vocab_size = 152_064 * layers // 28  # vLLM's head shrinks with its layers
    write_shape = partial(write_7b_shape, tokenizer=tokenizer, vocab_size=max(vocab_size, len(tokenizer)))
    source = write_shape(temp_directory / "grader", layers)
else:
    source = write_merged_checkpoint(temp_directory / "grader", model)

# %%
with track_peak_memory() as peak:
    grader = load_grader(source, precision=precision)
    if "memory" in parts:
        list(grader.score([ScoreRequest(Solution("long", "1" * 3950, ("So x is 1.",) * 10))]))
if "memory" in parts:
    metrics["peak memory, GB"] = peak[0] / 1e9

# %% [markdown]
# ## Scoring
#
# Every step of each solution; and, with two references, its middle step. References come first in a prompt, so they
# leave little to share.
#
# We skip most of the last layer, which would flatter a model that is cut short. So vLLM then gets one layer fewer:
# both compute the same whole layers, and our gain from the last one is left out.

# %%
workloads = {"scoring": [], "references": []}
for solution in rng.sample(solutions, len(solutions)):
    steps = solution.steps[: len(solution.steps) // 2 + 1]
    references = [rng.sample(pool_steps, 2)] * len(steps)
    workloads["scoring"].append(ScoreRequest(solution))
    workloads["references"].append(ScoreRequest(replace(solution, steps=steps), references, start=len(steps) - 1))
workloads = {name: requests for name, requests in workloads.items() if name in parts}


def count_scored_steps(backend, requests):
    return sum(len(row["steps"]) for row in backend.score(requests))


# %% [markdown]
# The *matrix rate* is that of this machine on the model's own shapes: the limit from above, as measured.

# %%
flop_rates = []
for size in (1024, 2048, 8192 if device.type == "cuda" else 3072):
    left, right = torch.randn(2, size, size, device=device, dtype=grader.base_model.dtype)
    flop_rates += [2 * size**3 / measure_seconds(partial(torch.matmul, left, right.T)) for _ in range(8)]
del left, right  # frees the device's memory for vLLM
matrix_rate = max(flop_rates)
metrics["matrix rate, GFLOP/s"] = matrix_rate / 1e9

# %% [markdown]
# *Useful* work is the matrix products of each distinct prefix. A layer costs a token 2 operations per weight, and
# `4 * hidden_size` for each earlier token that it attends to. The last layer computes only keys and values.


# %%
def list_prompts_by_step(requests):
    return [step.prompts for request in requests for step in build_step_prompts(grader.contract, request)]


def count_useful_flops(requests):
    tree, config = PrefixTree(), grader.base_model.config
    for prompts in list_prompts_by_step(requests):
        tree.add(prompts)
    width = config.hidden_size
    kv_flops = 4 * width * (width * config.num_key_value_heads // config.num_attention_heads)
    linear_flops = kv_flops + 2 * width * (2 * width + 3 * config.intermediate_size)
    layer_flops = linear_flops * len(tree.tokens) + 4 * width * sum(tree.positions)
    return (config.num_hidden_layers - 1) * layer_flops + kv_flops * len(tree.tokens)


# %% [markdown]
# After a warm-up, each workload is timed in `rounds` splits. Its useful work per second is then compared with the
# matrix rate.

# %%
our_seconds = {}
with ExitStack() as engines:
    implementations = {"prmbook": partial(count_scored_steps, grader)}
    if vllm and workloads:
        is_truncated = model == "7b-shape" and layers < 28
        vllm_source = write_shape(temp_directory / "vllm", layers - 1) if is_truncated else source
        engine = engines.enter_context(start_vllm(vllm_source))
        implementations["vLLM"] = partial(count_scored_steps, VllmGrader(engine, grader.contract))
    run_benchmarks(implementations, [[ScoreRequest(Solution("warm-up", "p", ("s",)))]])
    for name, requests in workloads.items():
        splits = split_into_rounds(requests)
        rates = run_benchmarks(implementations, splits)
        record_rates(name, "steps", rates)
        our_seconds[name] = ([len(list_prompts_by_step(split)) for split in splits] / rates.prmbook).sum()
        useful_rate = count_useful_flops(requests) / our_seconds[name]
        metrics[f"{name}, share of the matrix rate, %"] = 100 * useful_rate / matrix_rate

# %% [markdown]
# ## Against the plain loops, and llama.cpp
#
# The retrieval study makes two whole passes a step, and the authors' script one. Both compute the logits of every
# position. llama.cpp needs `pip install -e ".[bench]"`, which builds it for this CPU.

# %%
for name, requests in workloads.items() if "loops" in parts else ():
    unbatched, steps = UnbatchedGrader(grader), list_prompts_by_step(requests)
    timed_steps = steps[::plain_every]
    scale = sum(len(prompts[0].ids) for prompts in steps) / sum(len(prompts[0].ids) for prompts in timed_steps)
    first_seconds = sum(measure_seconds(partial(unbatched.compute_logits, prompts[0].ids)) for prompts in timed_steps)
    second_seconds = sum(measure_seconds(partial(unbatched.compute_logits, prompts[1].ids)) for prompts in timed_steps)
    metrics[f"{name}, against one pass a step, x"] = scale * first_seconds / our_seconds[name]
    metrics[f"{name}, against two passes a step, x"] = scale * (first_seconds + second_seconds) / our_seconds[name]

if "llama.cpp" in parts:
    sequences = [prompt.needed_ids for prompts in list_prompts_by_step(workloads["scoring"]) for prompt in prompts]
    llama_seconds = time_llama_cpp(grader.base_model, sequences, temp_directory)
    metrics["scoring, against llama.cpp, x"] = llama_seconds / our_seconds["scoring"]

# %% [markdown]
# ## Candidates under a head PRM
#
# Up to 16 recorded candidates of one problem a round, under random weights in Qwen2.5-Math-PRM's layout. vLLM's
# pooling mode scores all steps of a candidate in one request, but skips its prefix cache. The prefix tree computes
# the problem once, and any opening that candidates share.

# %%
if "candidates" in parts:
    question_batch = rng.sample(load_questions(candidates), rounds)
    texts = ["\n\n".join([item.problem, *item.steps]) for item in benchmark]
    source_path = write_head_prm(temp_directory / "head", 30, train_tokenizer(texts, 32_000, [QwenPrm.tag]))
    head_grader = load_grader(source_path, "qwen-prm", precision)
    splits = [[ScoreRequest(solution) for solution in question.to_solutions()[:16]] for question in question_batch]
    with ExitStack() as engines:
        implementations = {"prmbook": partial(count_scored_steps, head_grader)}
        if vllm:
            engine = engines.enter_context(start_vllm(source_path, step_tag_id=head_grader.contract.tag_id))
            implementations["vLLM"] = partial(count_scored_steps, VllmPoolingGrader(engine, head_grader.contract))
        run_benchmarks(implementations, [[ScoreRequest(Solution("warm-up", "p", ("s",)))]])
        record_rates("candidates", "steps", run_benchmarks(implementations, splits))

# %% [markdown]
# ## Sampling for best-of-N
#
# Eight samples of each problem, all at once. The two draw different texts, so the rate is of tokens written.


# %%
def count_sampled_tokens(sampler, question_batch):
    requests = [GenerationRequest(question.problem, index) for question in question_batch for index in range(8)]
    return sum(output.tokens for output in sampler.sample(requests))


if "sampling" in parts:
    question_batch = rng.sample(load_questions(questions, has_policy=True), rounds * problems_a_round)
    settings = PolicySettings(
        model=policy, precision=precision, max_new_tokens=max_new_tokens, batch_size=8 * problems_a_round
    )
    sampler = load_policy(settings)
    with ExitStack() as engines:
        implementations = {"prmbook": partial(count_sampled_tokens, sampler)}
        if vllm:
            engine = engines.enter_context(start_vllm(str(locate_model(settings).directory)))
            implementations["vLLM"] = partial(count_sampled_tokens, VllmPolicy(engine, sampler.tokenizer, settings))
        record_rates("sampling", "tokens", run_benchmarks(implementations, split_into_rounds(question_batch)))
    sampler.reset_prefix_cache()

# %% [markdown]
# ## A beam search
#
# The pocket policy and grader on generated problems, at 800 tokens a problem. Both sides keep their prefixes from
# round to round. The rate is of the tokens that the search is charged.


# %%
def count_search_tokens(backend, question_batch):
    contexts = [run.stages[0].create_context(question.problem, 800) for question in question_batch]
    searches = {index: run_method(build_beam_search(), context) for index, context in enumerate(contexts)}
    list(run_searches(searches, backend))
    return sum(context.total_tokens for context in contexts)


if "beam" in parts:
    run = open_run("demo-search", ["data.per_subset=200"])
    question_batch = rng.sample(run.questions, rounds * max(problems_a_round // 2, 1))
    our_models, vllm_models = SearchModels(run, Checker(), {}), SearchModels(run, Checker(), {})
    sampler, contract = our_models.policies[0], our_models.prm.contract
    with ExitStack() as engines:
        implementations = {"prmbook": partial(count_search_tokens, our_models)}
        if vllm:
            policy_source = write_merged_checkpoint(temp_directory / "policy", "pocket-policy")
            engine = engines.enter_context(start_vllm(policy_source))
            vllm_models.policies = [VllmPolicy(engine, sampler.tokenizer, sampler.settings)]
            prm_source = write_merged_checkpoint(temp_directory / "prm", "pocket-plain")
            vllm_models.prm = VllmGrader(engines.enter_context(start_vllm(prm_source)), contract)
            implementations["vLLM"] = partial(count_search_tokens, vllm_models)
        record_rates("beam search", "tokens", run_benchmarks(implementations, split_into_rounds(question_batch)))

# %% [markdown]
# ## Training
#
# Updates on the pool's labelled steps, against peft with a padded row for each prompt. Both find the same gradients.


# %%
def train_on_batch(trainer, batch):
    trainer.compute_gradients(batch)
    trainer.step()
    return len(batch)


if "training" in parts:
    training_config = {"model": source, "precision": precision, "data": {"size": 2000}}
    study_path, overrides = temp_directory / "training.yaml", [f"seed={seed}", f"training.data.source={pool}"]
    study_path.write_text(json.dumps({"training": training_config}), "utf-8")
    stage = TrainingStage(open_run(str(study_path), overrides, temp_directory / "training"))
    warm_up, *batches = stage.build_batches(stage.tokenize_examples(stage.load_examples()[0]))[: rounds + 1]
    trainable = TrainableModel(stage.config, stage.tokenizer, stage.contract)
    trainers = {
        "prmbook": Trainer(trainable, rounds + 1),
        "peft": PaddedPeftTrainer(trainable, temp_directory / "peft"),
    }
    implementations = {name: partial(train_on_batch, trainer) for name, trainer in trainers.items()}
    run_benchmarks(implementations, [warm_up[:2]])
    record_rates("training", "labelled steps", run_benchmarks(implementations, batches))

# %% [markdown]
# ## What lower precision costs
#
# `pocket-plain`'s probabilities against its own in fp32, on generated problems, where its verdicts mean
# something. The plain loop at the same precision shows how much of the drift is the precision's. `int8` is left
# out on a GPU, which lacks it, and on a CPU without bf16, where it takes hours.


# %%
def compute_probabilities(backend):
    requests = [ScoreRequest(solution) for solution in draw_sample(problems.generate_benchmark(), per_subset, seed)]
    scores = []
    for row in sorted(backend.score(requests), key=lambda row: row["id"]):
        for step in row["steps"]:
            scores += [step[name] for name in PathFinder.scoring.scores]
    return np.array(scores)


# %% [markdown]
# A verdict *flips* if rounding moves its score across the threshold. Two sizes of pass show whether a score depends on
# what else is in its batch.


# %%
def measure_drift(low_precision, reference_scores):
    low_grader = load_grader("pocket-plain", precision=low_precision)
    scores_by_backend = {
        f"prmbook, {n} tokens a pass": compute_probabilities(replace(low_grader, batch_tokens=n)) for n in (2048, 256)
    }
    scores_by_backend["plain loop"] = compute_probabilities(UnbatchedGrader(low_grader))
    for name, values in scores_by_backend.items():
        gap, flipped = np.abs(values - reference_scores), (values < THRESHOLD) != (reference_scores < THRESHOLD)
        batch_gap = np.abs(values - next(iter(scores_by_backend.values()))).max()
        yield low_precision, name, len(reference_scores), gap.mean(), gap.max(), 100 * flipped.mean(), batch_gap


# %%
if "drift" in parts:
    reference_scores, rows = compute_probabilities(load_grader("pocket-plain", precision="fp32")), []
    for low_precision in ("bf16", "int8", "nf4") if device.type == "cpu" and cpu_has_bf16() else ("bf16", "nf4"):
        rows += measure_drift(low_precision, reference_scores)
    columns = ["precision", "scorer", "verdicts", "mean drift", "largest", "flipped, %", "largest gap to the first"]
    page.show_table(pd.DataFrame(rows, columns=columns), "drift")

# %% [markdown]
# ## Commands and analysis
#
# Five arms of made-up scores for every solution, each step with two random references: more text for the report
# to carry than a real study has. `copies` repeats the data, to show how the times grow. A command's time includes
# starting Python.


# %%
def time_command(*arguments):
    command = [sys.executable, "-m", "prmbook", *arguments]
    return measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True))


if "commands" in parts:
    all_solutions = []
    for copy in range(copies):
        all_solutions += [
            replace(item, id=f"{item.id}.{copy}", problem=item.problem + "." * copy) for item in benchmark
        ]
    synthetic_run = build_synthetic_run(temp_directory, all_solutions, pool_steps, rng)
    metrics["--help, s"] = time_command("--help")
    reopen_run = partial(open_run, str(temp_directory / "study.yaml"), output_directory=synthetic_run.output_directory)
    metrics["checking that a run is finished, s"] = measure_seconds(lambda: complete_run(reopen_run()))

# %% [markdown]
# The report is timed as its user would wait for it, as a command. The resampling is then timed alone.

# %%
if "commands" in parts:
    run_directory = synthetic_run.output_directory
    add_pool(run_directory, pool_steps)
    report_seconds = time_command("analyse", run_directory, "--out", run_directory)
    metrics[f"report on 5 x {len(all_solutions)} solutions, s"] = report_seconds
    metrics["its size, MB"] = (run_directory / "report.html").stat().st_size / 1e6
    results = load_results([run_directory])
    resample = partial(resample_f1, results.solutions, results.hits, 10_000)
    metrics["10,000 resamples of all arms, twice, s"] = 2 * measure_seconds(resample)

# %% [markdown]
# So are best-of-N's selectors, on 500 problems with 256 candidates each.


# %%
def select_at_every_n(generator):
    groups, scores = generator.geometric(0.1, 256), -generator.random((5, 256))
    for n in 2 ** np.arange(9):
        select_by_vote(groups, n)
        select_by_vote(groups, n, scores[0])
        for selector_scores in scores:
            select_by_score(selector_scores, n)


# %%
if "commands" in parts:
    generator = np.random.default_rng(seed)
    metrics["selectors on 500 x 256 candidates, s"] = sum(
        measure_seconds(partial(select_at_every_n, generator)) for _ in range(500)
    )

# %% [markdown]
# ## Reading

# %%
shutil.rmtree(temp_directory, ignore_errors=True)
page.show_table(pd.DataFrame(metrics.items(), columns=["measure", "value"]), "speed")
display_text(f"Measured with {model} at {describe_device(precision, device)}.", "" if vllm else "vLLM was not timed.")
if workloads.keys() == {"scoring", "references"}:
    steps = sum(len(solution.steps) for solution in benchmark)
    plain_hours, reference_hours = (steps / metrics[f"{name}, steps a second"] / 3600 for name in workloads)
    display_text(
        f"At these rates, five arms over all {steps:,} steps take about {plain_hours + 4 * reference_hours:.2f} hours."
    )
