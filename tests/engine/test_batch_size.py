from types import SimpleNamespace

import pytest
import torch
import transformers

import tiny
from prmbook.benchmarks.checkpoints import SHAPE_7B
from prmbook.engine import batch_size
from prmbook.errors import PrmbookError
from prmbook.model import load_grader
from prmbook.runner.study_loader import load_study


@pytest.mark.parametrize(("free_gb", "expected"), [(2, 2048), (12, 4096), (64, 16384)])
def test_auto_batch_of_7b_on_gpu_follows_free_memory(monkeypatch, free_gb, expected):
    config = transformers.Qwen2Config(num_hidden_layers=28, **SHAPE_7B)
    model = SimpleNamespace(config=config, device=torch.device("cuda"), dtype=torch.bfloat16, modules=list)
    monkeypatch.setattr(batch_size, "supports_flash_attention", lambda _: True)
    monkeypatch.setattr(batch_size, "get_free_bytes", lambda _: free_gb * 1e9)
    assert batch_size.choose_batch_tokens(model) == expected
    assert batch_size.estimate_working_bytes(model, expected) < 0.6 * free_gb * 1e9


def test_auto_batch_on_cpu_grows_only_for_packed_weights(tiny_model):
    assert load_grader(tiny_model, precision="fp32", device="cpu").batch_tokens == 2048
    assert load_grader(tiny_model, precision="nf4", device="cpu").batch_tokens == 16384
    assert load_grader(tiny_model, precision="nf4", device="cpu", batch_tokens=128).batch_tokens == 128


@pytest.mark.parametrize("value", ["large", 8])
def test_invalid_batch_tokens_names_both_forms(tmp_path, value):
    assert load_study(tiny.write_study(tmp_path / "study.yaml", batch_tokens=256)).batch_tokens == 256
    with pytest.raises(PrmbookError, match=f"batch_tokens.*`auto` or an integer of at least 64, but got {value}"):
        load_study(tiny.write_study(tmp_path / "study.yaml", batch_tokens=value))
