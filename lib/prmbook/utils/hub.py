"""Resolve a hub id or a path to local files."""

import json
import logging
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tqdm import tqdm
lazy from huggingface_hub import constants, get_cached_repo_tree, snapshot_download
lazy from huggingface_hub.errors import CachedRepoTreeNotFoundError, GatedRepoError

from prmbook.config.constants import HUB_ID
from prmbook.errors import PrmbookError

# No Python file is ever fetched: nothing here runs a checkpoint's code.
METADATA_FILES = ("*.json", "*.txt", "*.model", "*.jinja")
MODEL_FILES = (*METADATA_FILES, "*.safetensors")
PICKLED_WEIGHTS = ("pytorch_model*.bin", "adapter_model.bin")
MAX_TIMEOUT = 24 * 86_400  # seconds; the OS stores a socket's timeout as 31 bits of milliseconds

# Listing a repository fetches no file, which the hub's client would warn about.
logging.getLogger("huggingface_hub._snapshot_download").addFilter(
    lambda record: not record.getMessage().startswith("No files matched")
)


class _DelayedProgressBar(tqdm):
    """A progress bar that stays hidden if the files are already cached."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 3})

    def display(self, *args: Any, **kwargs: Any) -> Any:
        return self.n and self.format_dict["elapsed"] >= self.delay and super().display(*args, **kwargs)


def fetch_repository(source: str, repo_type: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """Return `source` if it exists, or else download its files that match `patterns`. Offline, use the hub's cache."""
    if Path(source).exists():
        return Path(source)
    if not HUB_ID.fullmatch(source):
        raise PrmbookError(f"{source}: no such file or directory.")
    # Behind a mirror these are often set to years, which would make every download fail.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT)
    try:
        options: dict[str, Any] = {"allow_patterns": list(patterns), "tqdm_class": _DelayedProgressBar}
        return Path(snapshot_download(source, repo_type=repo_type, revision=revision, **options))
    except Exception as error:
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            raise PrmbookError(
                f"The {repo_type} '{source}' is gated. Request access on its Hugging Face page, then run "
                "`hf auth login` or set HF_TOKEN."
            ) from None
        cause = str(error).strip().partition("\n")[0]
        raise PrmbookError(
            f"'{source}' is not a local path, and no {repo_type} of that name is cached or could be fetched from "
            f"the Hugging Face hub. Check the name and the network, or give a directory. ({cause})"
        ) from None


def list_files(directory: Path) -> list[str]:
    return [path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()]


def list_repository_files(source: str, repo_type: str, revision: str | None = None) -> list[str]:
    """Return the names of a hub repository's files, without downloading any."""
    snapshot = fetch_repository(source, repo_type, [], revision)
    try:
        return [file.path for file in get_cached_repo_tree(source, repo_type=repo_type, revision=revision)]
    except CachedRepoTreeNotFoundError:  # offline, with a cache that an older client filled
        return list_files(snapshot)


@cache
def fetch_model_directory(source: str, revision: str | None = None) -> Path:
    directory = fetch_repository(source, "model", MODEL_FILES, revision)
    if not any(directory.glob("*.safetensors")):
        directory = fetch_repository(source, "model", [*MODEL_FILES, *PICKLED_WEIGHTS], revision)
    return directory


@cache
def fetch_tokenizer_directory(source: str, revision: str | None = None) -> Path:
    """Return the local directory of a checkpoint, without downloading its weights."""
    return fetch_repository(source, "model", METADATA_FILES, revision)


def fetch_config_directory(source: str, revision: str | None = None) -> Path:
    """Return `fetch_tokenizer_directory(source)`. Raise if it is not a checkpoint, or is already quantized."""
    directory = fetch_tokenizer_directory(source, revision)
    path = directory / "config.json"
    if not path.is_file():
        list_weight_files(directory)  # raises, and says what the directory is
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise PrmbookError(f"{path} is not valid JSON: {error}.") from None
    if config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config"):
        raise PrmbookError(f"{source} is already quantized. Give the original checkpoint, and set `precision`.")
    return directory


def list_weight_files(directory: Path) -> list[Path]:
    files = sorted(directory.glob("model*.safetensors")) or sorted(directory.glob("pytorch_model*.bin"))
    if files and (directory / "config.json").is_file():
        return files
    if (directory / "adapter_config.json").is_file():
        raise PrmbookError(f"{directory} is an adapter. Give it as `adapter`, and its base model as `model`.")
    raise PrmbookError(f"{directory} is not a checkpoint: it needs config.json and model.safetensors.")


def list_adapter_files(directory: Path) -> list[Path]:
    for name in ("adapter_model.safetensors", "adapter_model.bin"):
        files = [directory / "adapter_config.json", directory / name]
        if all(path.is_file() for path in files):
            return files
    raise PrmbookError(f"{directory} is not a PEFT adapter: expected adapter_config.json, adapter_model.safetensors.")


def get_revision(directory: Path) -> str | None:
    return directory.name if directory.parent.name == "snapshots" else None
