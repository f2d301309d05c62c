"""Load a grader (a model that scores solution steps) or a policy (a model that writes them), local or served.

A local grader has three parts: a transformers base model at NF4, int8, bf16 or fp32; its *contract*, the prompt format
that it was trained on (see `contract`); and its *head*, the float32 output layers that turn a hidden state into a
probability. A *critic* is a grader that generates its verdict as text.
"""

import ctypes
import logging
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import transformers

from prmbook.backends.critic_grader import CriticGrader
from prmbook.backends.deployments import get_deployment
from prmbook.backends.hf_grader import HFGrader
from prmbook.backends.openai_models import ServedGrader, ServedPolicy
from prmbook.backends.protocols import SamplingBackend, ScoringBackend
from prmbook.config.base import validate_section
from prmbook.config.model_settings import GraderSettings, PolicySettings
from prmbook.contract import Contract
from prmbook.contracts import registry
from prmbook.contracts.critic_contract import CriticContract
from prmbook.engine.adapters import PeftAdapter, get_adapted_linear
from prmbook.engine.batch_size import choose_batch_tokens
from prmbook.engine.checkpoint import Checkpoint, ScoreHead, Tensors, build_verdict_head
from prmbook.engine.devices import get_compute_dtype, get_free_bytes, select_device
from prmbook.engine.fake_quantization import round_to_nf4_cached
from prmbook.engine.pretrained import check_model, load_config, load_policy_tokenizer, load_tokenizer, supports_images
from prmbook.engine.quantization import BlockedLinear, Int8Linear, Nf4Linear, replace_linear_layers
from prmbook.engine.vision import TEXT_MODEL_KEY_MAPPING, VISION_WEIGHT_PREFIXES, MultiModalEmbedding, VisionTokenizer
from prmbook.errors import PrmbookError
from prmbook.utils import hashes
from prmbook.utils.images import Images
from prmbook.utils.model_registry import ModelFiles, locate_model
lazy from prmbook.backends.hf_policy import HFPolicy

MIN_WORKING_BYTES = 0.5e9  # the memory that a forward pass needs in addition to the weights
MAX_UPCAST_BYTES = 2.5e9  # on a CPU that computes in fp32, a larger bf16 model is upcast one block at a time

# bitsandbytes would download these compiled kernels from the hub and run them, on a CPU with bf16 and on macOS 26.
# Map them to an empty path unless the user has mapped them, and silence the log message that they were not found.
HUB_KERNELS = ("kernels-community/quantization-bitsandbytes", "kernels-community/bitsandbytes-mps")
os.environ["LOCAL_KERNELS"] = ":".join(
    dict.fromkeys([*(f"{name}={os.devnull}" for name in HUB_KERNELS), *os.environ.get("LOCAL_KERNELS", "").split(":")])
).strip(":")
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def load_grader(
    model: str = "pocket",
    contract: str | None = None,
    precision: str = "nf4",
    device: str = "auto",
    revision: str | None = None,
    *,
    seed: int = 0,
    batch_tokens: int | Literal["auto"] = "auto",
    **keys: Any,
) -> ScoringBackend:
    """Load a grader from the keys of a study's `grader` section. A known hub id selects its `contract`.

    `seed` is a critic's sampling seed, and `batch_tokens` the number of tokens in one forward pass.
    """
    keys = {"model": model, "contract": contract, "precision": precision, "device": device, "revision": revision} | keys
    keys = {key: str(value) if isinstance(value, Path) else value for key, value in keys.items() if value is not None}
    settings = validate_section(GraderSettings, keys, "load_grader")
    try:
        settings.check()
    except ValueError as error:
        raise PrmbookError(f"load_grader: {error}") from None
    registry.check_contract_servable(settings.contract_name, settings.server)
    if settings.is_critic:
        critic_contract = load_contract(settings)
        assert isinstance(critic_contract, CriticContract)
        return CriticGrader(load_policy(settings.policy_settings, seed), critic_contract, settings.votes or 1)
    if settings.server:
        return ServedGrader(settings, load_contract(settings))
    return _load_local_grader(settings, batch_tokens)


def load_policy(settings: PolicySettings, seed: int = 0, images: Images | None = None) -> SamplingBackend:
    if settings.server:
        return ServedPolicy(settings, seed, images)
    capabilities = check_model(settings, needs_prefix_tree=False)
    tokenizer, files = load_policy_tokenizer(settings, {} if images is None else images), locate_model(settings)
    network = load_pretrained(files, settings.precision, select_device(settings.device))
    policy = HFPolicy(settings, network, tokenizer, capabilities, seed)
    if isinstance(tokenizer, VisionTokenizer):  # after HFPolicy has packed the language model's layers
        with _silence_transformers():
            embedding = MultiModalEmbedding(
                network.get_input_embeddings(), files.directory, tokenizer, language_model=network
            )
            network.set_input_embeddings(embedding)
    return policy


def load_contract(settings: GraderSettings, for_training: bool = False) -> Contract:
    """Return the contract with its tokenizer, without loading weights. With `for_training`, add any missing tokens."""
    name, instruction, separator = settings.contract_name, settings.instruction, settings.separator
    registry.check_contract_changes(name, instruction=instruction, separator=separator)
    if settings.is_critic:
        return CriticContract.derive(instruction=instruction)()
    files, contract_class = get_deployment(settings).files, registry.find_contract(name)
    tokenizer = load_tokenizer(files, contract_class.special_tokens if for_training else None)
    derived_class = contract_class.derive(
        instruction=instruction and tokenizer.escape_special_tokens(instruction),
        separator=registry.get_default_separator(settings.model, name) if separator is None else separator,
        references_at=settings.references_at,
    )
    return derived_class(tokenizer)


def _load_local_grader(settings: GraderSettings, batch_tokens: int | Literal["auto"]) -> HFGrader:
    precision, device = settings.precision, select_device(settings.device)
    logit_scale = check_model(settings, needs_prefix_tree=True).logit_scale
    contract, files = load_contract(settings), locate_model(settings)
    if contract.head:
        grader = _load_with_score_head(files, contract, precision, device)
    else:
        grader = _load_with_lm_head(files, contract, precision, device, logit_scale)
    grader.head.to(device)
    grader.batch_tokens = choose_batch_tokens(grader.base_model) if batch_tokens == "auto" else batch_tokens
    grader.weight_bytes = Checkpoint(files.directory).estimate_bytes(precision, get_compute_dtype(precision, device))
    grader.check_fast_path()
    return grader


def _load_with_score_head(files: ModelFiles, contract: Contract, precision: str, device: torch.device) -> HFGrader:
    checkpoint = Checkpoint(files.directory)
    heads = {}
    for name in contract.head:
        heads[name] = checkpoint.read_linear(name)
        if files.adapter and not heads[name]:
            heads[name] = PeftAdapter(files.adapter).read_linear(name)
        if "weight" not in heads[name]:
            raise PrmbookError(f"{files.name} lacks the head that its contract reads: {name}.weight.")
    if (output_count := len(heads[contract.head[-1]]["weight"])) > 2:
        raise PrmbookError(f"{files.name}: the head {contract.head[-1]} has {output_count} outputs; expected 1 or 2.")
    base_model, heads = load_network(files, precision, device, with_head=False, heads=heads)
    return HFGrader(base_model, contract, ScoreHead([(layer["weight"], layer.get("bias")) for layer in heads.values()]))


def _load_with_lm_head(
    files: ModelFiles, contract: Contract, precision: str, device: torch.device, logit_scale: float
) -> HFGrader:
    checkpoint = Checkpoint(files.directory)
    network, _ = load_network(files, precision, device, with_head=bool(files.adapter), heads={})
    get_lm_head: Callable[[], Tensors] = partial(checkpoint.map_linear, "lm_head")
    if files.adapter:  # the adapter may have changed lm_head, so it cannot be mapped from disk
        get_lm_head = {key: tensor.detach().cpu() for key, tensor in get_adapted_linear(network.lm_head).items()}.copy
    elif "lm_head.weight" not in checkpoint.shapes and getattr(network.config, "tie_word_embeddings", False):
        tied_weight = network.get_input_embeddings().weight.detach()
        get_lm_head = ({"weight": tied_weight} | checkpoint.read_linear("lm_head")).copy
    if max(contract.verdict_ids) >= len(get_lm_head().get("weight", ())):
        raise PrmbookError(f"{files.name} lacks the head that its contract reads: the verdict rows of lm_head.weight.")
    head = build_verdict_head(get_lm_head(), contract.verdict_ids, logit_scale)
    return HFGrader(network.base_model, contract, head, get_lm_head, logit_scale)


def load_pretrained(files: ModelFiles, precision: str, device: torch.device) -> Any:
    """Return a causal language model with its `lm_head`, for sampling or training."""
    return load_network(files, precision, device, with_head=True, heads={})[0]


def load_network(
    files: ModelFiles, precision: str, device: torch.device, with_head: bool, heads: dict[str, Tensors]
) -> tuple[Any, dict[str, Tensors]]:
    """Return the model on `device`, with `lm_head` if `with_head`, and the `heads` with any adapter applied."""
    _check_model_fits(files, precision, device, with_head)
    dtype = get_compute_dtype(precision, device)
    is_4bit = precision == "nf4" and not files.is_pocket_sized
    cpu_linear_class = _select_cpu_linear_class(files, precision, dtype) if device.type == "cpu" else None
    options: dict[str, Any] = {"dtype": dtype}
    if is_4bit and device.type != "cpu":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    elif cpu_linear_class:
        options["dtype"] = "auto"  # without a conversion, the weights stay memory-mapped until they are packed
    elif precision != "fp32" and dtype == torch.float32:
        options["dtype"] = torch.bfloat16  # upcast below, so that the weights are the same on any CPU
    if with_head and supports_images(files):
        options |= {"config": load_config(files).text_config, "key_mapping": TEXT_MODEL_KEY_MAPPING}
    auto_model = transformers.AutoModelForCausalLM if with_head else transformers.AutoModel
    with _silence_transformers():
        # device_map="auto" would silently offload layers to the CPU.
        network, loading_info = auto_model.from_pretrained(
            files.directory, device_map={"": device}, trust_remote_code=False, output_loading_info=True, **options
        )
    network.config.name_or_path = files.name
    if loading_info["missing_keys"]:
        raise PrmbookError(f"{files.name} lacks weights, such as {min(loading_info['missing_keys'])}.")
    prefixes = tuple(f"{name}." for name in ("lm_head", *heads)) + (
        VISION_WEIGHT_PREFIXES if "key_mapping" in options else ()
    )
    if unused_keys := sorted(name for name in loading_info["unexpected_keys"] if not name.startswith(prefixes)):
        raise PrmbookError(f"{files.name} has weights that its contract would not use: {', '.join(unused_keys[:4])}.")

    if precision == "nf4" and not is_4bit:
        round_to_nf4_cached(network, hashes.hash_model(files.directory))
    if files.built_in_adapter:
        PeftAdapter(files.built_in_adapter).apply(network, {}, merge=True)
    if files.adapter:
        heads = PeftAdapter(files.adapter).apply(network, heads, merge=not is_4bit and precision != "int8")
    if cpu_linear_class:
        replace_linear_layers(network, cpu_linear_class, dtype)
    elif network.dtype != dtype:
        network.to(dtype)
    if device.type == "cpu":
        _raise_malloc_thresholds()
    return network.eval().requires_grad_(False), heads


def _check_model_fits(files: ModelFiles, precision: str, device: torch.device, with_head: bool) -> None:
    dtype = get_compute_dtype(precision, device)
    required_bytes = Checkpoint(files.directory).estimate_bytes(precision, dtype, with_head) + MIN_WORKING_BYTES
    if required_bytes > (free_bytes := get_free_bytes(device)):
        raise PrmbookError(
            f"{files.name} does not fit: at {precision} it needs about {required_bytes / 1e9:.1f} GB, and {device} has "
            f"{free_bytes / 1e9:.1f} GB free. Use a lower precision or a larger device."
        )


def _select_cpu_linear_class(files: ModelFiles, precision: str, dtype: torch.dtype) -> type[BlockedLinear] | None:
    """Return the class that replaces `nn.Linear` on a CPU, or None if the weights are stored in the compute `dtype`."""
    if precision == "int8":
        return Int8Linear
    if precision == "nf4" and not files.is_pocket_sized:
        return Nf4Linear
    needs_upcast = precision == "bf16" and dtype == torch.float32
    needs_blocks = needs_upcast and Checkpoint(files.directory).estimate_bytes("fp32", dtype) > MAX_UPCAST_BYTES
    return BlockedLinear if needs_blocks else None


def _raise_malloc_thresholds() -> None:
    """Stop glibc from returning large freed tensors to the OS, which makes every layer page-fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD in malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**27)


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Suppress the warning that a head's weights are unexpected. `load_network` checks the keys itself."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
