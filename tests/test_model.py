import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import bitsandbytes
import kernels
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import tiny
from prmbook import model as model_module
from prmbook.config.constants import get_default_contract
from prmbook.config.model_settings import PolicySettings
from prmbook.engine import devices, quantization
from prmbook.engine.checkpoint import Checkpoint
from prmbook.engine.devices import get_compute_dtype
from prmbook.errors import PrmbookError
from prmbook.grading import grade
from prmbook.model import load_grader, load_policy
from prmbook.records import GenerationRequest

PROBLEM, STEPS = "Mia has 7 apples.", ["She buys 5 more.", "We add:\n7 + 5 = 12.", "The answer is 12."]


def copy_with_edited_weights(source, directory, edit_weights):
    shutil.copytree(source, directory, dirs_exist_ok=True)
    tensors = {name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()}
    edit_weights(tensors)
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    return str(directory)


def compute_step_scores(directory, contract, **settings):
    return [step["score"] for step in grade(load_grader(directory, contract, "fp32", **settings), PROBLEM, STEPS).steps]


def load_with_transformers(directory, auto_class=transformers.AutoModelForCausalLM):
    return auto_class.from_pretrained(directory), transformers.AutoTokenizer.from_pretrained(directory)


def test_nf4_quantizes_linear_layers_but_not_head_or_embeddings(tiny_model, tiny_grader):
    grader = load_grader(tiny_model)
    assert not any(isinstance(module, torch.nn.Linear) for module in grader.base_model.modules())
    assert grader.base_model.embed_tokens.weight.dtype == get_compute_dtype("nf4", grader.base_model.device)
    assert torch.equal(grader.head.layers[0].weight, tiny_grader.head.layers[0].weight)
    nf4_steps, fp32_steps = (grade(loaded_grader, PROBLEM, STEPS).steps for loaded_grader in (grader, tiny_grader))
    assert nf4_steps == tiny.approx_steps(fp32_steps, 0.2)


def test_nf4_weights_equal_transformers_with_bitsandbytes(tiny_model, monkeypatch):
    monkeypatch.setattr(quantization, "BLOCK_WEIGHTS", 1)  # several blocks per layer
    nf4_config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    reference_model = transformers.AutoModel.from_pretrained(
        tiny_model, quantization_config=nf4_config, dtype=torch.bfloat16
    )
    reference_model.dequantize()
    weight = load_grader(tiny_model, device="cpu").base_model.layers[1].mlp.up_proj(torch.eye(64).bfloat16())
    assert torch.equal(weight.T, reference_model.layers[1].mlp.up_proj.weight.cpu())


@pytest.mark.parametrize(("precision", "max_upcast_bytes"), [("nf4", 0), ("bf16", 0), ("bf16", 1e9)])
def test_cpu_without_bf16_computes_in_fp32_on_same_weights(tiny_model, monkeypatch, precision, max_upcast_bytes):
    monkeypatch.setattr(model_module, "MAX_UPCAST_BYTES", max_upcast_bytes)
    graders = {}
    for has_bf16 in (True, False):
        monkeypatch.setattr(devices, "cpu_has_bf16", lambda answer=has_bf16: answer)
        graders[has_bf16] = load_grader(tiny_model, precision=precision, device="cpu")
    bf16_layer, fp32_layer = (grader.base_model.layers[1].mlp.up_proj for grader in graders.values())
    assert torch.equal(bf16_layer(torch.eye(64).bfloat16()).float(), fp32_layer(torch.eye(64)))
    assert [grader.device for grader in graders.values()] == ["cpu, bfloat16", "cpu, float32"]
    assert grade(graders[False], PROBLEM, STEPS).steps == tiny.approx_steps(
        grade(graders[True], PROBLEM, STEPS).steps, 0.03
    )


def test_int8_is_accurate_with_outlier_channel():
    torch.manual_seed(0)
    linear, inputs = torch.nn.Linear(128, 256), torch.randn(2, 40, 128)
    inputs[..., 3] *= 50
    error = quantization.Int8Linear(linear)(inputs.bfloat16()) - linear(inputs)
    assert error.norm() / linear(inputs).norm() < 0.02


def test_model_too_large_for_device_is_rejected(tiny_model, monkeypatch):
    monkeypatch.setattr(model_module, "get_free_bytes", lambda device: 1000)
    with pytest.raises(PrmbookError, match="does not fit: at nf4 it needs about 0.5 GB"):
        load_grader(tiny_model)


@pytest.mark.parametrize(
    ("edit_weights", "contract", "message"),
    [
        (lambda tensors: tensors.pop("lm_head.weight"), "pathfinder", "lacks the head"),
        (lambda tensors: tensors.pop("model.norm.weight"), "pathfinder", "lacks weights, such as norm.weight"),
        (lambda tensors: None, "qwen-prm", "lacks the head that its contract reads: score.0.weight"),
        (
            lambda tensors: tensors.update({"score.weight": torch.ones(2, 64)}),
            "pathfinder",
            "would not use: score.weight",
        ),
    ],
)
def test_missing_or_unused_weights_are_rejected(tiny_model, tmp_path, edit_weights, contract, message):
    with pytest.raises(PrmbookError, match=message):
        load_grader(copy_with_edited_weights(tiny_model, tmp_path, edit_weights), contract, "fp32")


def test_qwen_prm_loads_without_its_remote_code(tiny_model, tmp_path):
    head = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
    directory = copy_with_edited_weights(
        tiny_model, tmp_path, lambda tensors: tensors.update(head.state_dict(prefix="score."))
    )
    config = json.loads((tmp_path / "config.json").read_bytes())
    config |= {"architectures": ["Qwen2ForProcessRewardModel"], "auto_map": {"AutoModel": "remote.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8")
    (tmp_path / "remote.py").write_text("raise SystemExit('remote code ran')", encoding="utf-8")
    model, tokenizer = load_with_transformers(tiny_model)
    chat = [
        {"role": "system", "content": "Please reason step by step, and put your final answer within \\boxed{}."},
        {"role": "user", "content": PROBLEM},
        {"role": "assistant", "content": "<extra_0>".join(STEPS) + "<extra_0>"},
    ]
    ids = tokenizer.apply_chat_template(chat, return_dict=True, return_tensors="pt")["input_ids"]
    tag_states = model.model(ids).last_hidden_state[ids == tokenizer.convert_tokens_to_ids("<extra_0>")]
    assert compute_step_scores(directory, "qwen-prm") == pytest.approx(
        head(tag_states).softmax(1)[:, 1].tolist(), abs=1e-4
    )


def test_math_shepherd_scores_match_transformers_with_metaspace_tokenizer(tmp_path):
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Split("\n", "isolated")]
    )
    backend.decoder = decoders.Metaspace()
    backend.train_from_iterator(
        tiny.build_corpus(), trainers.BpeTrainer(special_tokens=["<unk>", "<s>"], show_progress=False)
    )
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    pretrained = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", unk_token="<unk>")
    directory = tiny.save_checkpoint(tmp_path, transformers.MistralForCausalLM, pretrained)
    model, tokenizer = load_with_transformers(directory)
    text = f"{PROBLEM} " + "".join(f"Step {number}: {step} ки\n" for number, step in enumerate(STEPS, 1))
    ids = torch.tensor([tokenizer.encode(text)])
    expected = model(ids).logits[ids == tokenizer.encode("ки")[-1]][:, tokenizer.encode("+ -")[1:]].softmax(1)[:, 0]
    assert compute_step_scores(directory, "math-shepherd") == pytest.approx(expected.tolist(), abs=1e-4)


def test_rlhflow_prm_and_orm_scores_match_transformers(tmp_path):
    directory = tiny.save_checkpoint(tmp_path, transformers.LlamaForCausalLM)
    model, tokenizer = load_with_transformers(directory)

    def compute_reference_score(user_turns):
        chat = [
            message
            for turn in user_turns
            for message in ({"role": "user", "content": turn}, {"role": "assistant", "content": "+"})
        ]
        ids = tokenizer.apply_chat_template(chat, return_dict=True, return_tensors="pt")["input_ids"]
        # This template ends in two tokens after the "+", where Llama 3's ends in one.
        return model(ids).logits[0, -4, [tokenizer.encode(sign)[-1] for sign in "+-"]].softmax(0)[0].item()

    turns = [f"{PROBLEM} {STEPS[0]}", *STEPS[1:]]
    assert compute_step_scores(directory, "rlhflow-prm") == pytest.approx(
        [compute_reference_score(turns[:count]) for count in (1, 2, 3)], abs=1e-4
    )
    processbench_score = compute_step_scores(directory, "rlhflow-prm", separator="\n\n")[0]
    assert processbench_score == pytest.approx(compute_reference_score([f"{PROBLEM}\n\n{STEPS[0]}"]), abs=1e-4)
    assert compute_step_scores(directory, "rlhflow-orm")[-1] == pytest.approx(
        compute_reference_score([PROBLEM + " " + "\n\n".join(STEPS)]), abs=1e-4
    )


def test_skywork_scores_match_transformers_from_pickled_checkpoint(tiny_model, tmp_path):
    head = torch.nn.Linear(64, 1)
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(Path(tiny_model) / "model.safetensors") | head.state_dict(prefix="v_head.summary.")
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    model, tokenizer = load_with_transformers(tiny_model)
    ids, ends = tokenizer.encode(tokenizer.bos_token + PROBLEM + "\n"), []
    for step in STEPS:
        for line in step.split("\n"):
            ids += tokenizer.encode(line) + tokenizer.encode("\n")
        ends.append(len(ids) - 1)
    expected = head(model.model(torch.tensor([ids])).last_hidden_state[0, ends]).sigmoid()[:, 0]
    assert compute_step_scores(str(tmp_path), "skywork") == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("separator", ["\n", "\n\n"])
def test_trl_and_documented_custom_contract_match_transformers(tmp_path, separator):
    directory = tiny.save_checkpoint(tmp_path, transformers.Qwen2ForTokenClassification)
    docs = (Path(__file__).parents[1] / "docs" / "graders.md").read_text(encoding="utf-8")
    (tmp_path / "custom.py").write_text(docs.split("```python\n")[1].split("```")[0], encoding="utf-8")
    model, tokenizer = load_with_transformers(directory, transformers.AutoModelForTokenClassification)
    ids, ends = [tokenizer.bos_token_id, *tokenizer.encode(PROBLEM)], []
    for step in STEPS:
        ids += tokenizer.encode(step) + tokenizer.encode(separator)
        ends.append(len(ids) - 1)
    expected = model(torch.tensor([ids])).logits[0, ends].softmax(1)[:, 1].tolist()
    assert compute_step_scores(directory, "trl" if separator == "\n" else str(tmp_path / "custom.py")) == pytest.approx(
        expected, abs=1e-4
    )
    assert compute_step_scores(directory, "trl", separator=separator) == pytest.approx(expected, abs=1e-4)


def test_known_hub_id_selects_its_contract():
    assert get_default_contract("Qwen/Qwen2.5-Math-PRM-7B") == "qwen-prm"
    assert get_default_contract("declare-lab/PathFinder-PRM-7B") == "pathfinder"


def test_checkpoint_with_only_sentencepiece_tokenizer_loads(tmp_path):
    import sentencepiece

    tiny.save_checkpoint(tmp_path, transformers.MistralForCausalLM)
    for path in [*tmp_path.glob("tokenizer*"), *tmp_path.glob("chat_template*")]:
        path.unlink()
    options = {"model_type": "bpe", "vocab_size": 600, "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.build_corpus()), model_prefix=tmp_path / "tokenizer", **options
    )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}', encoding="utf-8")
    grader = load_grader(str(tmp_path), "math-shepherd", "fp32")
    processor = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert grader.contract.build_prompts(PROBLEM, STEPS[:1])[0].ids == [
        1,
        *processor.encode(f"{PROBLEM} Step 1: {STEPS[0]} ки"),
    ]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mapped files")
def test_reading_checkpoint_shapes_and_head_leaves_no_file_mapped(tmp_path):
    checkpoint = Checkpoint(Path(tiny.save_checkpoint(tmp_path)))
    assert checkpoint.read_linear("lm_head")["weight"].shape == tuple(checkpoint.shapes["lm_head.weight"])
    assert str(tmp_path) not in Path("/proc/self/maps").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_fp32_compute_on_cpu_keeps_embeddings_in_bf16(tmp_path, monkeypatch, tied):
    monkeypatch.setattr("prmbook.engine.devices.cpu_has_bf16", lambda: False)
    fp32_directory = tiny.save_checkpoint(tmp_path / "fp32", tie_word_embeddings=tied)
    bf16_directory = shutil.copytree(fp32_directory, tmp_path / "bf16")
    model = transformers.AutoModelForCausalLM.from_pretrained(fp32_directory).bfloat16()
    model.save_pretrained(bf16_directory)
    model.float().save_pretrained(fp32_directory)
    bf16_grader, fp32_grader = (
        load_grader(directory, precision="nf4", device="cpu") for directory in (bf16_directory, fp32_directory)
    )
    assert (bf16_grader.base_model.dtype, bf16_grader.base_model.get_input_embeddings().weight.dtype) == (
        torch.float32,
        torch.bfloat16,
    )
    assert grade(bf16_grader, "p", ["a", "b"]).steps == tiny.approx_steps(
        grade(fp32_grader, "p", ["a", "b"]).steps, 1e-6
    )
    policies = (
        load_policy(PolicySettings(model=str(directory), max_new_tokens=4))
        for directory in (bf16_directory, fp32_directory)
    )
    assert len({next(policy.sample([GenerationRequest("p", 0)])).text for policy in policies}) == 1


def test_bitsandbytes_kernels_are_not_requested_from_hub(monkeypatch):
    requested_urls = []
    monkeypatch.setattr("httpx2.Client.send", lambda client, request, **_: requested_urls.append(request.url))
    sources = "".join(path.read_text("utf-8") for path in Path(bitsandbytes.__file__).parent.rglob("*.py"))
    names = re.findall(r'get_kernel\(\s*"(.+?)"', sources)
    assert len(names) == 2
    for name in names:
        with pytest.raises(FileNotFoundError):
            kernels.get_kernel(name, version=1, backend="cpu")
    assert not requested_urls


@pytest.mark.slow
def test_load_contract_avoids_slow_imports(tiny_model):
    code = f"""
import sys, prmbook.runner.pipeline, prmbook.model as model
model.load_contract(model.GraderSettings(model={tiny_model!r}))
print(*{{"torch._dynamo", "transformers.modeling_utils", "bitsandbytes", "peft"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
