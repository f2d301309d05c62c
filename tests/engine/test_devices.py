"""Device selection, with torch and nvidia-smi mocked. No GPU is needed."""

import os

import pytest
import torch

from prmbook.cli import main
from prmbook.engine import devices
from prmbook.errors import PrmbookError

CUDA = torch.device("cuda")


@pytest.fixture
def mock_gpu(monkeypatch, tmp_path):
    if os.name != "posix":
        pytest.skip("the mock nvidia-smi is a shell script")

    def install(nvidia_smi_output, build, capability=None):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{nvidia_smi_output}'\n", encoding="utf-8")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capability))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: int(bool(capability)))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: nvidia_smi_output.partition(",")[0])
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_120"])

    return install


@pytest.mark.parametrize(
    ("machine", "cause", "index"),
    [
        (("NVIDIA A100, 550.54.15", "13.0"), "driver cannot run", "cu126"),
        (("NVIDIA RTX 5070, 581.29", None), "built for the CPU alone", "cu130"),
        (("Tesla V100, 580.65.06", "13.0", (7, 0)), "no kernels", "cu126"),
    ],
)
def test_unusable_gpu_fails_with_install_command(mock_gpu, capsys, tmp_path, machine, cause, index):
    mock_gpu(*machine)
    assert main(["run", "pilot", "--out", str(tmp_path / "out")]) == 1
    stderr = capsys.readouterr().err
    assert cause in stderr
    assert f"--index-url https://download.pytorch.org/whl/{index}" in stderr
    assert devices.select_device("cpu").type == "cpu"


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), "float16"), ((8, 9), "bfloat16"), ((12, 0), "bfloat16")])
def test_compute_dtype_follows_gpu_capability(mock_gpu, capability, dtype):
    mock_gpu("GPU, 580.1", "13.0", capability)
    assert devices.describe_device("nf4", devices.select_device("auto")) == f"nf4 on cuda (GPU), computing in {dtype}"
    with pytest.raises(PrmbookError, match="precision=int8 needs a CPU"):
        devices.get_compute_dtype("int8", CUDA)


def test_mps_is_selected_if_available(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.select_device("auto").type == devices.select_device("mps").type == "mps"


def test_reserved_but_unallocated_memory_counts_as_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2, 8))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 6)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 1)
    assert devices.get_free_bytes(CUDA) == 7
