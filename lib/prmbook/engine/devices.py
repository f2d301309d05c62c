"""Select the device and its compute dtype. A GPU that torch cannot use is an error, never a fallback to the CPU."""

import gc
import os
import re
import shutil
import subprocess
import sys
import warnings
from functools import cache
from typing import Any

import psutil
import torch

from prmbook.errors import PrmbookError

CUDA_13_DRIVER = 580  # the oldest driver that runs a CUDA 13 build


def _query_nvidia_gpu() -> str | None:
    """Return the first GPU's name and driver version from nvidia-smi, or None if it lists none."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return None
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    if result.returncode == 0:
        return result.stdout.strip().partition("\n")[0] or None
    return "whose driver needs a reboot" if "mismatch" in result.stdout else None


def _build_gpu_error(gpu: str, cause: str, build: str) -> PrmbookError:
    index_url = f"https://download.pytorch.org/whl/{build}"
    release = torch.__version__.partition("+")[0]
    return PrmbookError(
        f"This machine has an NVIDIA GPU ({gpu}), but {cause}. To fix it, run: "
        f"{sys.executable} -m pip install --force-reinstall torch=={release} --index-url {index_url} "
        "To run on the CPU instead, set each model's `device: cpu`, as with --set grader.device=cpu."
    )


def _has_kernels(device: torch.device) -> bool:
    """Return whether torch has code for `device`: a cubin runs on later GPUs of its major version, PTX on any later."""
    capability = torch.cuda.get_device_capability(device)
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list())):
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return True
    return False


def _select_cuda_device(name: str) -> torch.device:
    device = torch.device("cuda" if name == "auto" else name)
    if (device.index or 0) >= torch.cuda.device_count():
        raise PrmbookError(f"device={name} was requested, but torch sees {torch.cuda.device_count()} GPUs.")
    if torch.version.cuda and not _has_kernels(device):
        build = "cu126" if torch.cuda.get_device_capability(device) < (7, 5) else "cu130"
        gpu = torch.cuda.get_device_name(device)
        raise _build_gpu_error(gpu, f"torch {torch.__version__} has no kernels for it", build)
    return device


def select_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise PrmbookError(f"Unknown device '{name}'. Choose from: auto, cpu, mps, cuda, cuda:N.")
    if name == "cpu":
        return torch.device("cpu")
    if name in ("auto", "mps") and torch.backends.mps.is_available():
        return torch.device("mps")
    if name == "mps":
        raise PrmbookError("device=mps was requested, but torch finds no Apple GPU.")
    with warnings.catch_warnings(action="ignore"):  # torch warns of an old driver, which the errors below report
        if torch.cuda.is_available():
            return _select_cuda_device(name)
    gpu = _query_nvidia_gpu()
    if gpu and torch.version.cuda:
        raise _build_gpu_error(gpu, f"its driver cannot run torch's CUDA {torch.version.cuda} build", "cu126")
    if gpu:
        driver = re.search(r"(\d+)\.[\d.]+$", gpu)
        build = "cu130" if driver and int(driver[1]) >= CUDA_13_DRIVER else "cu126"
        raise _build_gpu_error(gpu, "this torch is built for the CPU alone", build)
    if name != "auto":
        raise PrmbookError(f"device={name} was requested, but torch sees 0 GPUs.")
    return torch.device("cpu")


def cpu_has_bf16() -> bool:
    """Return whether the CPU has bf16 instructions. Emulated bf16 runs at about an eighth of the speed of fp32."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


@cache
def cpu_has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def get_compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype in which `device` multiplies weights that are stored at `precision`."""
    if precision == "int8" and device.type != "cpu":
        raise PrmbookError(f"precision=int8 needs a CPU. On {device}, use nf4 or bf16, or set `device: cpu`.")
    if precision == "fp32" or (precision != "int8" and device.type == "cpu" and not cpu_has_bf16()):
        return torch.float32
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return torch.float16  # GPUs before Ampere, such as the T4 and V100, have tensor cores only for fp16
    return torch.bfloat16


def describe_device(precision: str, device: torch.device) -> str:
    """Return a description such as `nf4 on cuda (Tesla T4), computing in float16`."""
    gpu_name = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    dtype_name = str(get_compute_dtype(precision, device)).removeprefix("torch.")
    return f"{precision} on {device}{gpu_name}, computing in {dtype_name}"


def get_free_bytes(device: torch.device) -> int:
    """Return the free memory of `device`, including what torch has reserved but not allocated."""
    gc.collect()
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return psutil.virtual_memory().available


def get_total_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total


def is_out_of_memory(error: Exception) -> bool:
    has_message = "allocate memory" in str(error) or "out of memory" in str(error)  # CPU and MPS raise RuntimeError
    return has_message or isinstance(error, torch.OutOfMemoryError | MemoryError)


def describe_model_device(model: Any) -> str:
    """Return the device and dtype of `model`, for a run's manifest."""
    return f"{model.device}, {str(model.dtype).removeprefix('torch.')}"
