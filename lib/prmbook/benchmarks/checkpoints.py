"""Write checkpoints that both prmbook and its baselines can load."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from prmbook.config.model_settings import ModelSettings
from prmbook.contract import BAD, GOOD, MASK
from prmbook.engine.pretrained import load_tokenizer
from prmbook.model import load_pretrained
from prmbook.records import compute_digest
from prmbook.utils.model_registry import locate_model

CHAT_TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
# As in Qwen's tokenizer, punctuation absorbs the newlines after it: ".\n\n" is one token across two steps.
SPLIT_REGEX = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SHAPE_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
SHAPE_135M = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}


def train_tokenizer(texts: Iterable[str], size: int, added_tokens: Sequence[str] = (GOOD, BAD, MASK)) -> Any:
    """Return a Qwen-style BPE tokenizer of `size` tokens, trained on `texts` without network access."""
    backend = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(SPLIT_REGEX), "isolated"), byte_level])
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=byte_level.alphabet(), show_progress=False)
    trainer.special_tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    backend.train_from_iterator(texts, trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<|endoftext|>")
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.add_tokens(list(added_tokens))
    return tokenizer


def write_7b_shape(directory: Path, layer_count: int, tokenizer: Any, vocab_size: int = 152064) -> str:
    """Write random weights in Qwen2.5-7B's shape, one layer at a time. Speed does not depend on their values."""
    config = transformers.Qwen2Config(num_hidden_layers=layer_count, vocab_size=vocab_size, **SHAPE_7B)
    config.architectures = ["Qwen2ForCausalLM"]
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in transformers.Qwen2ForCausalLM(config).state_dict().items()}
    config.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    noise = (0.02 * torch.randn(2**20 + 7, generator=torch.Generator().manual_seed(0))).bfloat16()
    files = {name: f"model-{'-'.join(name.split('.')[:3])}.safetensors" for name in shapes}
    for file in set(files.values()):
        tensors = {}
        for name, shape in shapes.items():
            if files[name] == file:
                rolled = noise.roll(int(compute_digest(name), 16) % len(noise))
                tiled = rolled.repeat(shape.numel() // len(noise) + 1)[: shape.numel()].view(shape)
                tensors[name] = tiled + ("norm" in name)
        save_file(tensors, directory / file, {"format": "pt"})
    (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}), "utf-8")
    return str(directory)


def write_head_prm(directory: Path, layer_count: int, tokenizer: Any) -> str:
    """Write random weights in SmolLM2-135M's shape and Qwen2.5-Math-PRM's layout, which vLLM can pool."""
    config = transformers.Qwen2Config(num_hidden_layers=layer_count, vocab_size=len(tokenizer), **SHAPE_135M)
    config.architectures, width = ["Qwen2ForProcessRewardModel"], config.hidden_size
    score = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, 2))
    network = torch.nn.ModuleDict({"model": transformers.Qwen2Model(config), "score": score})
    config.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    save_file(network.bfloat16().state_dict(), directory / "model.safetensors", {"format": "pt"})
    return str(directory)


def write_merged_checkpoint(directory: Path, model: str) -> str:
    """Write `model` as a plain bf16 checkpoint, with any pocket adapter merged and PathFinder's tokens added."""
    files = locate_model(ModelSettings(model=model))
    pretrained = load_pretrained(files, "nf4" if files.built_in_adapter else "fp32", torch.device("cpu"))
    tokenizer = load_tokenizer(files).pretrained
    tokenizer.add_tokens([GOOD, BAD, MASK])
    pretrained.config.vocab_size = len(pretrained.get_input_embeddings().weight)
    pretrained.resize_token_embeddings(max(len(tokenizer), pretrained.config.vocab_size), mean_resizing=False)
    pretrained.to(torch.bfloat16).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)
