"""Small checkpoints and data files in the same formats as the real ones."""

import gzip
import json
from itertools import product
from pathlib import Path

import pytest
import torch
import transformers

from prmbook.benchmarks.checkpoints import train_tokenizer
from prmbook.contract import BAD, GOOD, MASK, STAGE_2, PathFinder
from prmbook.data.synthetic.problems import generate_benchmark
from prmbook.records import ScoreRequest
from prmbook.utils.tokenizer import Tokenizer


def build_corpus():
    texts = [
        f"{solution.problem}\n\n" + "\n\n".join(solution.steps) + " ки\n" for solution in generate_benchmark()[::8]
    ]
    return [*texts, *[PathFinder.instruction + STAGE_2.replace("<", " ").replace(">", " ")] * 20]


def build_tokenizer(added_tokens=(GOOD, BAD, MASK, "<extra_0>")):
    return train_tokenizer(build_corpus(), 900, added_tokens)


def load_qwen_tokenizer(real_data, directory):
    """Return Qwen2.5's tokenizer and chat template, with PathFinder's three tokens added."""
    directory.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
        (directory / name).write_bytes(gzip.decompress((real_data / "qwen2.5" / f"{name}.gz").read_bytes()))
    qwen_tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    qwen_tokenizer.add_tokens([GOOD, BAD, MASK])
    return qwen_tokenizer


def save_checkpoint(directory, model_class=transformers.Qwen2ForCausalLM, tokenizer=None, seed=0, **changes):
    """Save a checkpoint with random weights, large enough that every score depends on the whole prompt."""
    tokenizer = tokenizer or build_tokenizer()
    config = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config |= {"num_key_value_heads": 2, "vocab_size": len(tokenizer), "max_position_embeddings": 8192}
    torch.manual_seed(seed)
    model = model_class(model_class.config_class(**config | {"initializer_range": 0.1} | changes))
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def train_policy(directory, problems, replies):
    """Save a checkpoint that is trained to give any of `replies` to any of `problems`."""
    save_checkpoint(directory, initializer_range=0.02)
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    policy_tokenizer = Tokenizer(transformers.AutoTokenizer.from_pretrained(directory))
    sequences = [
        policy_tokenizer.encode_prompt(problem, "", reply) + [policy_tokenizer.pretrained.eos_token_id]
        for problem, reply in product(problems, replies)
    ]
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for ids in sequences * (240 // len(sequences)):
        model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(directory)
    return str(directory)


def save_adapter(directory, model, seed=0, weight_std=0.05, **options):
    """Save a LoRA adapter with random weights, as if trained, and return the adapted model."""
    import peft

    torch.manual_seed(seed)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options))
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight += weight_std * torch.randn_like(weight)
    adapted.save_pretrained(directory)
    return adapted


def approx_steps(steps, tolerance):
    """Return a value equal to scored steps whose floats are within `tolerance` of those in `steps`."""
    return [
        {
            key: pytest.approx(value, abs=tolerance, rel=0) if isinstance(value, float) else value
            for key, value in step.items()
        }
        for step in steps
    ]


def build_requests(solutions, references=None, all_steps=True):
    stop_below = 0 if all_steps else 0.5
    return [
        ScoreRequest(solution, references and references[solution.id], stop_below=stop_below) for solution in solutions
    ]


def write_study(path, **settings):
    Path(path).write_text(json.dumps(settings), encoding="utf-8")
    return str(path)


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def build_solution_rows(count=8):
    return [
        {"id": solution.id, "problem": solution.problem, "steps": list(solution.steps), "label": solution.label}
        for solution in generate_benchmark()
        if int(solution.id.rpartition("-")[2]) < count // 2 and solution.subset in ("familiar", "longer")
    ]


def build_pathfinder_rows(question, previous_steps, step, math, consistency):
    """Return the two rows that PathFinder-600K has for a step."""
    user = {"role": "user", "content": f"{PathFinder.instruction}\n\n Question: {question}"}
    text = "".join(f"{previous}\n\n" for previous in previous_steps) + f"Current Step: {step} Math reasoning: "
    stage_1_labels = f"{text}{math}, Consistency: {consistency}"
    stages = [
        (f"{text}{MASK}, Consistency: {MASK}", stage_1_labels),
        (f"{stage_1_labels}, Correctness: {MASK}", f"{stage_1_labels}, Correctness: {BAD}"),
    ]
    return [
        {
            "inputs": [user, {"role": "assistant", "content": input_text}],
            "labels": [user, {"role": "assistant", "content": label_text}],
        }
        for input_text, label_text in stages
    ]
