"""Resolve a model's name to its files. This is the only lookup of the pocket models' adapters."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from prmbook.config.constants import ASSETS_DIRECTORY, BUILT_IN_MODELS, POCKET_BASE_MODEL, get_base_model
from prmbook.config.model_settings import ModelSettings
from prmbook.records import compute_digest
from prmbook.utils import hashes, hub

CAVEAT = "The pocket grader is a 135M demo grader trained on generated problems. It says nothing about a 7B model."


def get_caveat(models: Iterable[object]) -> str:
    """Return the note that a figure must carry if any of `models` is a pocket model, or else an empty string."""
    return "pocket: a 135M demo grader trained on generated problems" if BUILT_IN_MODELS.keys() & set(models) else ""


@dataclass(frozen=True)
class ModelFiles:
    name: str
    directory: Path
    built_in_adapter: Path | None = None  # a pocket model's adapter directory
    adapter: Path | None = None  # the user's adapter directory

    @property
    def adapters(self) -> list[Path]:
        return [directory for directory in (self.built_in_adapter, self.adapter) if directory]

    @property
    def is_pocket_sized(self) -> bool:
        """Whether it is small enough to keep dequantized with adapters merged, which is several times faster."""
        return get_base_model(self.name) == POCKET_BASE_MODEL

    @property
    def tokenizer_directory(self) -> Path:
        """The directory of the tokenizer. An adapter that was trained with new tokens has its own."""
        with_tokenizer = [directory for directory in self.adapters if (directory / "tokenizer.json").is_file()]
        return with_tokenizer[-1] if with_tokenizer else self.directory

    @property
    def digest(self) -> str:
        built_in = hashes.hash_adapter(self.built_in_adapter) if self.built_in_adapter else None
        return compute_digest(hashes.hash_model(self.directory), built_in)

    @property
    def adapter_digest(self) -> str | None:
        return hashes.hash_adapter(self.adapter) if self.adapter else None


def locate_model(settings: ModelSettings) -> ModelFiles:
    """Return the files of a local model, which are downloaded if they are not cached."""
    model, base_model, revision = settings.model, get_base_model(settings.model), settings.revision
    built_in = ASSETS_DIRECTORY / "adapters" / model if model in BUILT_IN_MODELS else None
    adapter_directory = hub.fetch_model_directory(settings.adapter) if settings.adapter else None
    # Both calls raise for an unusable directory, before the weights are downloaded.
    if adapter_directory:
        hub.list_adapter_files(adapter_directory)
    hub.fetch_config_directory(base_model, revision)
    return ModelFiles(model, hub.fetch_model_directory(base_model, revision), built_in, adapter_directory)


def locate_base_model(settings: ModelSettings) -> ModelFiles:
    """Return the files of a local model without its adapters, built-in or given."""
    return locate_model(ModelSettings(model=get_base_model(settings.model), revision=settings.revision))
