"""Training from a study file: gradients, the saved adapter, data filtering and errors."""

import subprocess
import sys
import time
from collections import Counter
from itertools import islice

import pandas as pd
import peft
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import tiny
from prmbook import grade, load_grader
from prmbook.benchmarks.peft_baseline import PaddedPeftTrainer
from prmbook.cli import main
from prmbook.data.synthetic import problems
from prmbook.errors import PrmbookError
from prmbook.records import Example, TokenizedPrompt, normalize_text
from prmbook.training import batches, examples
from prmbook.training.trainable_model import TrainableModel
from prmbook.training.trainer import Trainer
from prmbook.utils.model_registry import locate_model
from reports import read_report
from training_cases import create_training_stage, run_updates, write_training_study

pytestmark = pytest.mark.usefixtures("warm_kernels")

PROBLEM, STEPS = "Mia has 7 apples.", ["She buys 5 more.", "We add: 7 + 5 = 12."]


@pytest.mark.parametrize("pass_tokens", [64, 4096])
def test_prefix_tree_gradients_equal_padded_peft_gradients(tiny_model, tmp_path, pass_tokens):
    stage = create_training_stage(tmp_path, tiny_model, batch_size=12, learning_rate=1e-2, pass_tokens=pass_tokens)
    trainer, all_batches = run_updates(stage)
    baseline = PaddedPeftTrainer(trainer.model, tmp_path / "baseline")
    assert trainer.compute_gradients(all_batches[-1]) == pytest.approx(
        baseline.compute_gradients(all_batches[-1]), abs=1e-5
    )
    expected = {name: weight.grad for name, weight in baseline.model.named_parameters() if weight.requires_grad}
    assert len(expected) == len(trainer.weights) == 28
    for name, gradient in expected.items():
        actual = trainer.weights[name.removeprefix("base_model.model.").replace(".default.", ".")].grad
        assert gradient.abs().max() > 0
        torch.testing.assert_close(actual, gradient, atol=1e-5, rtol=1e-3)


def compute_last_step_scores(trainer):
    item = batches.tokenize_labelled_step(trainer.model.contract, Example(PROBLEM, tuple(STEPS)))
    return dict(zip(item.names, torch.tensor(trainer.evaluate([item]).margin).sigmoid().tolist(), strict=True))


@pytest.mark.parametrize(
    ("contract", "has_tokens", "tied"),
    [("pathfinder", True, False), ("pathfinder", False, False), ("pathfinder", False, True), ("trl", True, False)],
)
def test_saved_adapter_reproduces_trained_scores_in_prmbook_and_peft(tmp_path, contract, has_tokens, tied):
    tokenizer = tiny.build_tokenizer() if has_tokens else tiny.build_tokenizer(added_tokens=())
    base = tiny.save_checkpoint(tmp_path / "base", tokenizer=tokenizer, tie_word_embeddings=tied)
    trainer, _ = run_updates(create_training_stage(tmp_path, base, contract=contract, batch_size=8, learning_rate=1e-2))
    (directory := tmp_path / "adapter").mkdir()
    trainer.model.save(directory)
    expected = compute_last_step_scores(trainer)
    actual = grade(load_grader(base, contract, "fp32", adapter=directory), PROBLEM, STEPS).steps[-1]
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-4)

    prompt = trainer.model.contract.build_prompts(PROBLEM, STEPS)[0]
    name, position = next(iter(prompt.positions.items()))
    model_class = peft.AutoPeftModelForTokenClassification if contract == "trl" else peft.AutoPeftModelForCausalLM
    bad, good = (0, 1) if contract == "trl" else trainer.model.contract.verdict_ids[::-1]
    logits = model_class.from_pretrained(directory).eval()(torch.tensor([prompt.ids])).logits[0, position]
    assert (logits[good] - logits[bad]).sigmoid().item() == pytest.approx(expected[name], abs=1e-4)


@pytest.mark.parametrize("precision", ["nf4", "bf16"])
def test_saved_adapter_reproduces_trained_scores_at_lower_precision(tiny_model, tmp_path, precision):
    trainer, _ = run_updates(
        create_training_stage(tmp_path, tiny_model, precision=precision, batch_size=8, learning_rate=1e-2)
    )
    trainer.model.save(tmp_path)
    expected = compute_last_step_scores(trainer)
    actual = grade(load_grader(tiny_model, precision=precision, adapter=tmp_path), PROBLEM, STEPS).steps[-1]
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=0.03)


def write_candidates(directory):
    rows = []
    for problem in islice(problems.generate_problems("train"), 30):
        texts = [f"Count them.\n\nThe answer is {problem.answer}.", "Guess.\n\nThe answer is 999."]
        rows.append({"problem": problem.text, "answer": str(problem.answer), "completions": texts})
    return tiny.write_rows(directory / "candidates.jsonl", rows)


@pytest.mark.parametrize("loss", ["steps", "soft", "pairs", "dpo", "outcomes", "text"])
def test_each_loss_decreases_on_held_out_problems(tiny_model, tmp_path, loss):
    rows = []
    for problem in islice(problems.generate_problems("train"), 30):
        for step, label in (
            ("Count them.", 0.9 if loss == "soft" else True),
            ("Guess.", 0.2 if loss == "soft" else False),
        ):
            rows.append({"prompt": problem.text, "completions": [step], "labels": [label]})
    source = write_candidates(tmp_path) if loss in ("outcomes", "text") else tiny.write_rows(tmp_path / "s.jsonl", rows)
    settings = {"loss": "pairs", "beta": 0.5} if loss == "dpo" else {"loss": loss}
    settings |= {} if loss == "text" else {"contract": "trl"}
    stage = create_training_stage(
        tmp_path, tiny_model, data={"source": source}, batch_size=6, epochs=3, learning_rate=1e-2, **settings
    )
    training, held_out = map(stage.tokenize_examples, stage.load_examples())
    all_batches = stage.build_batches(training)
    trainer = Trainer(TrainableModel(stage.config, stage.tokenizer, stage.contract), len(all_batches))
    initial_loss = trainer.evaluate(held_out).loss.mean()
    for batch in all_batches:
        trainer.compute_gradients(batch)
        trainer.step()
    evaluation = trainer.evaluate(held_out)
    assert evaluation.loss.mean() < 0.9 * initial_loss
    if loss == "soft":
        assert torch.tensor(evaluation.margin).sigmoid().tolist() == pytest.approx(evaluation.target.tolist(), abs=0.2)


def test_study_problems_and_copies_are_excluded_from_examples_and_references(tiny_model, tmp_path):
    test_rows = tiny.build_solution_rows(8)
    texts = [problem.text for problem in islice(problems.generate_problems("train"), 40)]
    copies = [test_rows[0]["problem"], test_rows[1]["problem"].upper(), f"Exercise: {test_rows[2]['problem']}"]
    rows = [{"prompt": text, "completions": [f"Step {n}."], "labels": [True]} for n, text in enumerate(texts + copies)]
    steps = {"source": tiny.write_rows(tmp_path / "steps.jsonl", rows)}
    sections = {"data": {"source": tiny.write_rows(tmp_path / "test.jsonl", test_rows)}, "pool": steps}
    stage = create_training_stage(
        tmp_path, tiny_model, sections | {"retrieval": {"guard": 0.9}}, data=steps, references=[{}]
    )
    training, held_out = stage.load_examples()
    assert not {example.problem for example in training + held_out} & set(copies)
    assert stage.counts["of the study's problems"] >= 3
    assert not {example.problem for example in training} & {example.problem for example in held_out}
    prompts = [stage.tokenizer.pretrained.decode(item.prompts[0].ids) for item in stage.tokenize_examples(training)]
    assert all("Teacher's judgement" in prompt for prompt in prompts[:3])
    assert not any(copy in prompt for copy in copies for prompt in prompts)


def test_killed_training_resumes_to_the_same_weights_and_rejects_changed_settings(tiny_model, tmp_path, capsys):
    path = write_training_study(
        tmp_path, tiny_model, data={"source": "generated", "size": 200}, batch_size=2, evaluations=2
    )
    killed, uninterrupted = tmp_path / "killed", tmp_path / "uninterrupted"
    process = subprocess.Popen([sys.executable, "-m", "prmbook", "run", path, "--out", killed])
    while not (killed / "training/state.pt").exists():
        assert process.poll() is None
        time.sleep(0.02)
    for member in [*psutil.Process(process.pid).children(recursive=True), process]:
        member.kill()
    process.wait()
    assert not (killed / "adapter").exists()
    for directory in (killed, uninterrupted):
        assert main(["run", path, "--out", str(directory)]) == 0
    torch.testing.assert_close(
        *(load_file(directory / "adapter/adapter_model.safetensors") for directory in (killed, uninterrupted))
    )
    curve = pd.read_csv(killed / "tables/curve.csv")
    assert curve["update"].tolist() == list(range(len(curve)))
    assert curve.held_out_loss.count() == 3
    assert "position alone" in read_report(killed)
    assert main(["run", path, "--out", str(uninterrupted), "--set=training.learning_rate=0.1"]) == 1
    assert "holds a training under other settings" in capsys.readouterr().err


def test_check_estimates_training_time_and_saves_no_adapter(tiny_model, tmp_path, capsys):
    path = write_training_study(tmp_path, tiny_model)
    assert main(["check", path, "--out", str(tmp_path / "out"), "--seconds=1"]) == 0
    assert "Training: about" in capsys.readouterr().out
    assert not (tmp_path / "out/adapter").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"beta": 0.1}, "`beta` does nothing under the loss `steps`"),
        ({"precision": "int8"}, "cannot be trained"),
        ({"updates": 3, "batch_size": 4}, "`updates` or `batch_size`"),
        ({"max_tokens": 5}, "leaves nothing to train on"),
    ],
)
def test_invalid_training_settings_raise_with_the_cause(tiny_model, tmp_path, settings, message):
    with pytest.raises(PrmbookError, match=message):
        run_updates(create_training_stage(tmp_path, tiny_model, **settings))


@given(st.lists(st.integers(0, 5), min_size=1, max_size=40), st.integers(1, 9), st.integers(1, 3))
def test_each_epoch_contains_each_example_once(problem_ids, size, epochs):
    items = [
        batches.TokenizedExample(str(problem_id), [TokenizedPrompt([n], {"s": 0})], [n], ["s"])
        for n, problem_id in enumerate(problem_ids)
    ]
    result = batches.build_batches(items, size, epochs, seed=0)
    assert Counter(item.targets[0] for batch in result for item in batch) == dict.fromkeys(range(len(items)), epochs)
    assert all(1 <= len(batch) <= size for batch in result)


@given(st.lists(st.text("aAb ", min_size=1, max_size=3), min_size=2, unique=True), st.integers(0, 5))
def test_training_and_held_out_problems_are_disjoint(texts, seed):
    training, held_out = examples.split_held_out({text: [Example(text, ("s",))] for text in texts}, 100, 100, seed)
    assert held_out
    training_problems = {normalize_text(example.problem) for example in training}
    assert not training_problems & {normalize_text(example.problem) for example in held_out}


def test_training_starts_from_the_adapter_of_a_pocket_model(tmp_path):
    stage = create_training_stage(tmp_path, "pocket-policy", precision="nf4", loss="text")
    TrainableModel(stage.config, stage.tokenizer, stage.contract).save(tmp_path)
    saved, built_in = (
        load_file(path / "adapter_model.safetensors")
        for path in (tmp_path, locate_model(stage.config).built_in_adapter)
    )
    factors = [name for name in built_in if ".lora_" in name]
    assert len(factors) == 30 * 7 * 2
    assert all(torch.equal(saved[name], built_in[name]) for name in factors)
