"""Each bundled 7B study, from a mock hub cache with small checkpoints under the real names."""

import gzip
import json
import os
import shutil
import socket
import subprocess
import sys

import pandas as pd
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import hub_cache
import tiny
from prmbook import paths
from prmbook.config.arm_settings import DEFAULT_ENCODER
from prmbook.contract import PathFinderCard
from prmbook.data.synthetic import problems
from prmbook.runner.executor import execute_notebook
from prmbook.utils.hub import fetch_model_directory
from reports import read_report

pytestmark = pytest.mark.slow

SUBSETS = ("gsm8k", "math", "olympiadbench", "omnimath")
SMALL_OVERRIDES = ["data.per_subset=2", "resamples=100"]


def read_gzipped_rows(path):
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


def write_checkpoint_with_head(directory, name, head):
    tiny.save_checkpoint(directory)
    tensors = {key: tensor.clone() for key, tensor in load_file(directory / "model.safetensors").items()}
    save_file(tensors | head.state_dict(prefix=name), directory / "model.safetensors", {"format": "pt"})
    return directory


def write_shallow_encoder(directory):
    """Write the default encoder with only its first layer: all six would take most of these tests' time."""
    shutil.copytree(fetch_model_directory(DEFAULT_ENCODER), directory)
    transformers.AutoModel.from_pretrained(directory, num_hidden_layers=1).save_pretrained(directory)
    return directory


def add_models(cache, scratch, tiny_model, real_data):
    qwen_head = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
    llama = tiny.save_checkpoint(scratch / "llama", transformers.LlamaForCausalLM)
    qwen_tokenizer = tiny.load_qwen_tokenizer(real_data, scratch / "tokenizer")
    models = {
        DEFAULT_ENCODER: write_shallow_encoder(scratch / "encoder"),
        "declare-lab/PathFinder-PRM-7B": tiny.save_checkpoint(scratch / "pathfinder", tokenizer=qwen_tokenizer),
        "Qwen/Qwen2.5-7B-Instruct": tiny_model,
        "Qwen/Qwen2.5-Math-7B-Instruct": tiny.save_checkpoint(scratch / "short", max_position_embeddings=160),
        "Qwen/Qwen2.5-Math-PRM-7B": write_checkpoint_with_head(scratch / "qwen", "score.", qwen_head),
        "Skywork/Skywork-o1-Open-PRM-Qwen-2.5-1.5B": write_checkpoint_with_head(
            scratch / "sky", "v_head.summary.", torch.nn.Linear(64, 1)
        ),
        "peiyi9979/math-shepherd-mistral-7b-prm": tiny.save_checkpoint(
            scratch / "mistral", transformers.MistralForCausalLM
        ),
        "RLHFlow/Llama3.1-8B-PRM-Deepseek-Data": llama,
        "RLHFlow/Llama3.1-8B-ORM-Mistral-Data": llama,
    }
    for name, directory in models.items():
        hub_cache.add_repository(cache, "model", name, directory)


def add_data(cache, real_data):
    train, test = (
        hub_cache.build_pathfinder_rows(steps)
        for steps in (problems.generate_pool()[:180], problems.generate_pool()[180:192])
    )
    train.append(train[0] | {"labels": []})
    gsm8k = pd.DataFrame(read_gzipped_rows(real_data / "gsm8k" / "test.jsonl.gz"))
    data = {
        "declare-lab/PathFinder-600K": hub_cache.build_pathfinder_600k_files(train, test),
        "Qwen/ProcessBench": {
            f"{name}.json": json.dumps(read_gzipped_rows(real_data / "processbench" / f"{name}.jsonl.gz")).encode()
            for name in SUBSETS
        },
        "HuggingFaceH4/MATH-500": {"test.jsonl": gzip.decompress((real_data / "math500/test.jsonl.gz").read_bytes())},
        "openai/gsm8k": {
            f"{config}/{split}-00000-of-00001.parquet": gsm8k.to_parquet()
            for config in ("main", "socratic")
            for split in ("train", "test")
        },
    }
    for name, files in data.items():
        hub_cache.add_repository(cache, "dataset", name, files)


@pytest.fixture(scope="module")
def cache(tmp_path_factory, real_data, tiny_model):
    directory = tmp_path_factory.mktemp("hub")
    add_models(directory, tmp_path_factory.mktemp("models"), tiny_model, real_data)
    add_data(directory, real_data)
    return directory


@pytest.fixture
def run_cli(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    # `run.py` would install an environment unless this is the one that it manages.
    is_managed_environment = os.path.realpath(sys.prefix) == os.path.realpath(paths.ROOT / ".venv")
    prefix = [sys.executable, paths.ROOT / "run.py"] if is_managed_environment else [sys.executable, "-m", "prmbook"]

    def run_command(command, study, *overrides):
        arguments = [*prefix, command, study, *(f"--set={override}" for override in overrides)]
        result = subprocess.run(arguments + ["--seconds=1"] * (command == "check"), capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-2000:]
        assert "leaked" not in result.stderr
        return result.stdout

    return run_command


def read_table(study, name):
    return pd.read_csv(f"outputs/{study}/tables/{name}.csv")


def assert_first_steps_equal_transformers(run_directory, cache):
    """Compare arm A's stored scores with the model card's calls, on Qwen2.5's tokenizer and chat template."""
    snapshot = next(cache.glob("models--declare-lab--PathFinder-PRM-7B/snapshots/*"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(snapshot)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(snapshot, quantization_config=nf4, dtype=torch.bfloat16)
    model = model.dequantize().float().cpu()
    solutions = pd.read_json(run_directory / "solutions.jsonl", lines=True).set_index("id")
    for row in pd.read_json(run_directory / "arms/A/scores.jsonl", lines=True)[::40].itertuples():
        messages = PathFinderCard.build_messages(solutions.problem[row.id], solutions.steps[row.id][:1])
        ids = tokenizer.apply_chat_template(messages, return_dict=True, return_tensors="pt")["input_ids"]
        assert tokenizer.decode(ids[0]).startswith("<|im_start|>system\nYou are Qwen")
        logits = model(ids).logits[(ids == tokenizer.convert_tokens_to_ids("<extra>")).roll(-1)]
        expected = logits[:, tokenizer.convert_tokens_to_ids(["<+>", "<->"])].softmax(1)[:, 0].tolist()
        assert row.steps[0]["prompt_tokens"] == ids.shape[1]
        assert [row.steps[0]["math"], row.steps[0]["consistency"]] == pytest.approx(expected, abs=0.02)


def test_pilot_study_runs_without_overrides(run_cli, cache):
    stdout = run_cli("run", "pilot")
    assert "contract pathfinder-card, nf4 on " in stdout
    assert "200 of 3,400 solutions from Qwen/ProcessBench (gsm8k.json, math.json, " in stdout
    assert "180 distinct steps of 360 from declare-lab/PathFinder-600K (train/data-00000-of-00002.arrow, " in stdout
    assert "1 of the pool&#39;s 361 rows are malformed" in read_report(paths.get_outputs_directory() / "pilot")
    f1 = read_table("pilot", "f1")
    assert set(f1.arm) == set("ABCDE")
    assert f1[["subset", "n"]][:5].to_numpy().tolist() == [*([subset, 50] for subset in SUBSETS), ["mean", 200]]
    assert_first_steps_equal_transformers(paths.get_outputs_directory() / "pilot", cache)


@pytest.mark.parametrize(("study", "precision"), [("full-nf4", "nf4"), ("full-bf16", "bf16")])
def test_full_study_passes_check(run_cli, study, precision):
    stdout = run_cli("check", study, *SMALL_OVERRIDES)
    assert all(text in stdout for text in (f"at {precision}, contract pathfinder.", "Arm E: about", "Estimated time"))


def test_error_types_report_warns_that_data_is_not_held_out(run_cli):
    run_cli("run", "error-types", "arms={A: {}, B: {references: retrieved}}")
    assert read_table("error-types", "error_types").query("arm == 'B'").iloc[:, 2:6].sum(axis=None) == 12
    assert "not held out" in read_report(paths.get_outputs_directory() / "error-types").partition('id="contents"')[0]


def test_leaderboard_uses_published_settings_of_each_grader(run_cli):
    assert run_cli("run", "leaderboard", *SMALL_OVERRIDES).count(", bf16 on ") == 5
    f1 = read_table("leaderboard", "f1")
    assert f1[f1.seen][["arm", "subset"]].to_numpy().tolist() == [["Skywork", "gsm8k"]]
    assert f1.rule[0] == "typing"
    assert set(read_table("leaderboard", "leaderboard").grader) == set(f1.arm)


@pytest.mark.parametrize(("study", "problem_count"), [("gsm8k-best-of-n", "1,319"), ("math500-best-of-n", "500")])
def test_best_of_n_study_runs_or_passes_check(run_cli, study, problem_count):
    overrides = [*SMALL_OVERRIDES, "best_of_n.n=2", "best_of_n.policy.max_new_tokens=8"]
    command = "run" if study.startswith("gsm8k") else "check"  # they differ only in their data
    stdout = run_cli(command, study, *overrides)
    assert f"2 of {problem_count} problems" in stdout
    if command == "check":
        assert all(text in stdout for text in ("Sampling: a", "Arm B: a", "Arm orm: a", "Estimated time"))
    else:
        assert {"prm_product", "prm_product:B", "orm"} < set(read_table(study, "best_of_n").method)


@pytest.mark.parametrize("study", ["served-best-of-n", "served-critic"])
def test_served_study_is_valid_and_reports_unreachable_server(run_cli, study):
    section = "grader" if study == "served-critic" else "best_of_n.policy"
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(AssertionError, match=r"prmbook: The server 127.0.0.1:\d+ does not answer"):
            run_cli("check", study, *SMALL_OVERRIDES, f"{section}.server=http://127.0.0.1:{unused.getsockname()[1]}/v1")


def test_search_study_runs_with_new_value_heads_and_short_context_policy(run_cli, tmp_path, tiny_model):
    shutil.copytree(paths.PARAMS, tmp_path / "params")  # search.values is relative to the study file
    names = ("Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2.5-Math-7B-Instruct")
    policies = [{"model": name, "max_new_tokens": count} for name, count in zip(names, (3, 40), strict=True)]
    overrides = [
        *SMALL_OVERRIDES,
        f"search.policies={json.dumps(policies)}",
        f"grader.model={tiny_model}",  # with Qwen's vocabulary, one score would cost more than the budget
        "search.max_depth=3",
        "search.budgets=[6000]",
    ]
    study, output_directory = "params/math500-search.yaml", "outputs/math500-search"
    parameters = {"source": "openai/gsm8k", "n_problems": 4}
    execute_notebook(
        "11_values", tmp_path / "values.ipynb", study=study, overrides=overrides, out=output_directory, **parameters
    )
    run_cli("run", study, *overrides, "search.ablation=false", "search.methods=[beam, le_mcts, mulberry, alphamath]")
    assert len(read_table("math500-search", "search")) == 4
    replies = next(tmp_path.glob(f"{output_directory}/search/replies-*")).read_text(encoding="utf-8")
    assert '["", 1, 0.0, true, true]' in replies
