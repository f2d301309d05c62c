"""llama.cpp on random Q4_0 weights of a grader's shape, with the same token ids and threads."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
lazy import gguf
lazy import llama_cpp as llama

from prmbook.engine.prefix_tree import get_common_prefix_length, pack_ids

type Shapes = dict[str, tuple[int, ...]]


def _write_gguf(path: Path, config: Any, vocab_size: int) -> None:
    width, mlp_width = config.hidden_size, config.intermediate_size
    kv_width = width * config.num_key_value_heads // config.num_attention_heads
    writer = gguf.GGUFWriter(path, "qwen2")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(mlp_width)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(vocab_size)
    writer.add_tokenizer_model("no_vocab")
    shapes: Shapes = {"token_embd.weight": (vocab_size, width), "output.weight": (vocab_size, width)}
    shapes["output_norm.weight"] = (width,)
    layer: Shapes = {"attn_q": (width, width), "attn_k": (kv_width, width), "attn_v": (kv_width, width)}
    biases = {f"{name}.bias": shape[:1] for name, shape in layer.items()}
    layer |= {"attn_output": (width, width), "attn_norm": (width,), "ffn_norm": (width,)}
    layer |= {"ffn_gate": (mlp_width, width), "ffn_up": (mlp_width, width), "ffn_down": (width, mlp_width)}
    for layer_index in range(config.num_hidden_layers):
        shapes |= {f"blk.{layer_index}.{name}.weight": shape for name, shape in layer.items()}
        shapes |= {f"blk.{layer_index}.{name}": shape for name, shape in biases.items()}
    q4_0, quantized_by_shape = gguf.GGMLQuantizationType.Q4_0, {}
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(name, np.full(shape, float("norm" in name), np.float32))
            continue
        if shape not in quantized_by_shape:
            rows = gguf.quantize(np.random.default_rng(0).normal(0, 0.02, (64, shape[1])).astype(np.float32), q4_0)
            quantized_by_shape[shape] = np.resize(rows, (shape[0], rows.shape[1]))
        writer.add_tensor(name, quantized_by_shape[shape], raw_dtype=q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_llama_cpp(base_model: Any, sequences: Iterable[list[int]], directory: Path) -> float:
    """Return the seconds to compute each sequence's last logits, reusing the KV cache of the sequence before it."""
    _write_gguf(path := directory / "baseline.gguf", base_model.config, len(base_model.get_input_embeddings().weight))
    llama.llama_backend_init()
    llama._logger.set_verbose(False)
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    options = llama.llama_context_default_params()
    options.n_ctx = options.n_batch = 8192
    options.n_threads = options.n_threads_batch = torch.get_num_threads()
    context = llama.llama_init_from_model(model, options)

    def time_prefill(sequences: Iterable[list[int]]) -> float:
        cached_ids, start = list[int](), time.perf_counter()
        for ids in sequences:
            cached_count = get_common_prefix_length(pack_ids(cached_ids), pack_ids(ids[:-1]))
            llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, cached_count, -1)
            new_ids = (llama.llama_token * (len(ids) - cached_count))(*ids[cached_count:])
            assert llama.llama_decode(context, llama.llama_batch_get_one(new_ids, len(new_ids))) == 0
            cached_ids = ids
        llama.llama_synchronize(context)
        return time.perf_counter() - start

    time_prefill([[1] * 32])  # warm-up
    seconds = time_prefill(sequences)
    llama.llama_free(context)
    llama.llama_model_free(model)
    return seconds
