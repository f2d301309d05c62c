"""Tiny random checkpoints of current architectures, and each role's error against a plain forward pass."""

from dataclasses import fields

import torch
import transformers

import tiny
from prmbook import grade, load_grader
from prmbook.config.model_settings import PolicySettings
from prmbook.contracts.policy_contracts import JudgeContract
from prmbook.model import load_policy
from prmbook.records import Example, GenerationRequest, ScoreRequest, Solution
from prmbook.runner.study_types import open_run
from prmbook.runner.training_stage import TrainingStage
from prmbook.training import batches
from prmbook.training.trainable_model import TrainableModel
from prmbook.training.trainer import Trainer

PROBLEM = "Mia has 7 apples. She buys 5 more."
SIBLINGS = [("She buys 5 more.", "We add: 7 + 5 = 12."), ("She buys 5 more.", "That leaves 7 - 5 = 2 apples.")]
# Each is set where a config has that field. Windows are far shorter than the prompts.
SMALL_FIELDS = {
    **{"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "initializer_range": 0.1},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 2048},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "sliding_window": 24, "sliding_window_pattern": 2},
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "intermediate_size_mlp"], 32),
    **{"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    **{"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "mamba_d_head", "mamba_d_state"], 16),
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "mamba_n_heads": 8, "mamba_d_ssm": 128},
    **{"mamba_chunk_size": 16, "hidden_size_per_layer_input": 8, "global_head_dim": 16},
}


def build_config(model_type, vocabulary_size, **changes):
    config_class = transformers.CONFIG_MAPPING[model_type]
    available = SMALL_FIELDS | dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], vocabulary_size)
    values = {field.name: available[field.name] for field in fields(config_class) if field.name in available}
    if "kv_lora_rank" in values:
        values = {name: value for name, value in values.items() if name != "head_dim"} | {"num_key_value_heads": 4}
    return config_class(**values | changes)


def write_checkpoint(directory, tokenizer, model_type, **changes):
    """Write a random checkpoint, and return its path. `text_config`, a model type, makes it multimodal."""
    torch.manual_seed(0)
    auto_model = transformers.AutoModelForCausalLM
    if "text_config" in changes:
        changes["text_config"] = build_config(changes["text_config"], len(tokenizer)).to_dict()
        auto_model = transformers.AutoModelForImageTextToText
    model = auto_model.from_config(build_config(model_type, len(tokenizer), **changes))
    if getattr(model.get_output_embeddings(), "bias", None) is not None:
        torch.nn.init.normal_(model.get_output_embeddings().bias)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


class PlainModel:
    """transformers' own eager forward pass, on one unpadded sequence at a time."""

    def __init__(self, path):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")

    @torch.no_grad()
    def compute_logits(self, ids):
        return self.model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]

    def score(self, contract, steps):
        scores = {}
        for prompt in contract.build_prompts(PROBLEM, steps):
            probabilities = self.compute_logits(prompt.ids)[:, list(contract.verdict_ids)].softmax(1)[:, 0]
            scores |= {name: probabilities[index].item() for name, index in prompt.positions.items()}
        return scores


def _measure_score_error(path, contract, scored_steps):
    plain, errors = PlainModel(path), []
    for steps, scores in zip(SIBLINGS, scored_steps, strict=True):
        errors += [abs(scores[name] - expected) for name, expected in plain.score(contract, steps).items()]
    return max(errors)


def measure_grader_error(path, _):
    grader = load_grader(path, precision="fp32", device="cpu")
    return _measure_score_error(path, grader.contract, [grade(grader, PROBLEM, steps).steps[-1] for steps in SIBLINGS])


def _load_policy(path):
    return load_policy(PolicySettings(model=path, precision="fp32", device="cpu", max_new_tokens=4, temperature=0))


def measure_judge_error(path, _):
    policy = _load_policy(path)
    judge = policy.to_grader(JudgeContract(policy.tokenizer))
    requests = [ScoreRequest(Solution(str(index), PROBLEM, steps), start=1) for index, steps in enumerate(SIBLINGS)]
    rows = sorted(judge.score(requests), key=lambda row: row["id"])
    return _measure_score_error(path, judge.contract, [row["steps"][0] for row in rows])


def measure_policy_error(path, _):
    """Return the largest error of a greedy sample's mean log-probability, in a batch of unequal prompts."""
    policy, plain, errors = _load_policy(path), PlainModel(path), []
    long_request = GenerationRequest(PROBLEM * 4, 0)
    for output in policy.sample([GenerationRequest("Add.", 0), long_request, long_request._replace(steps=SIBLINGS[0])]):
        ids = policy.tokenizer.encode_prompt(
            output.prompt.problem, policy.settings.system_text, output.prompt.reply_prefix
        )
        total = 0
        for _ in range(output.tokens):
            log_probability, token = plain.compute_logits(ids)[-1].log_softmax(0).max(0)
            ids, total = [*ids, token.item()], total + log_probability.item()
        errors.append(abs(output.log_probability - total / output.tokens))
    return max(errors)


def measure_training_error(path, directory):
    """Return the largest error of sibling steps' scores before any update, and of the saved adapter after one."""
    training = {"model": path, "precision": "fp32", "device": "cpu", "data": {"source": "generated"}}
    study = tiny.write_study(directory / "study.yaml", training=training | {"learning_rate": 0.01})
    stage = TrainingStage(open_run(study, output_directory=directory / "out"))
    trainer = Trainer(TrainableModel(stage.config, stage.tokenizer, stage.contract), total_updates=2)
    examples = [batches.tokenize_labelled_step(stage.contract, Example(PROBLEM, steps)) for steps in SIBLINGS]

    def score_siblings():
        scores = iter(torch.tensor(trainer.evaluate(examples).margin).sigmoid().tolist())
        return [{name: next(scores) for name in example.names} for example in examples]

    errors = [_measure_score_error(path, stage.contract, score_siblings())]
    trainer.compute_gradients(examples)
    trainer.step()
    (directory / "adapter").mkdir()
    trainer.model.save(directory / "adapter")
    grader = load_grader(path, precision="fp32", device="cpu", adapter=directory / "adapter")
    loaded = grade(grader, PROBLEM, SIBLINGS[0]).steps[-1]
    return max(errors + [abs(loaded[name] - score) for name, score in score_siblings()[0].items()])


ROLES = {
    "grader": measure_grader_error,
    "policy": measure_policy_error,
    "judge": measure_judge_error,
    "training": measure_training_error,
}
