import re
import shlex

import pytest
import transformers

import tiny
from prmbook.backends.hf_policy import HFPolicy
from prmbook.runner import check
from prmbook.runner.study_loader import load_study
from prmbook.runner.study_types import open_run


@pytest.mark.parametrize(("device", "n", "has_advice"), [("cuda:0", 8, True), ("cuda:0", 2, False), ("cpu", 8, False)])
def test_many_samples_on_gpu_get_a_server_command_whose_overrides_load(
    tmp_path, tiny_model, monkeypatch, device, n, has_advice
):
    monkeypatch.setattr(HFPolicy, "device", f"{device}, float32")
    monkeypatch.setattr(check, "SERVER_SAMPLE_COUNT", 8)
    policy = {"model": tiny_model, "precision": "fp32", "max_new_tokens": 2}
    policy["adapter"] = str(tmp_path / "adapter")
    tiny.save_adapter(tmp_path / "adapter", transformers.AutoModelForCausalLM.from_pretrained(tiny_model))
    data = {"source": tiny.write_rows(tmp_path / "data.jsonl", [{"id": "a", "problem": "1 + 1?", "answer": "2"}])}
    study = tiny.write_study(tmp_path / "study.yaml", data=data, best_of_n={"n": n, "policy": policy})
    text = "\n".join(check.check_study(open_run(study, output_directory=tmp_path / "out"), seconds=0.1))
    assert ("vllm serve" in text) == has_advice
    if has_advice:
        command, options = map(shlex.split, re.findall("`(.*?)`", text))
        assert command == [
            "vllm",
            "serve",
            tiny_model,
            "--enable-lora",
            "--lora-modules",
            f"adapter={policy['adapter']}",
        ]
        served = load_study(study, options[1::2]).best_of_n.policy
        assert (served.server, served.model, served.adapter) == (check.SERVER_URL, "adapter", None)
