"""Read a checkpoint's config and tokenizer, and check its architecture, without its weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from prmbook.config.constants import get_base_model
from prmbook.config.model_settings import GraderSettings, ModelSettings, PolicySettings
from prmbook.engine.capabilities import Capabilities, check_capabilities
from prmbook.engine.vision import VISION_MODELS, VisionTokenizer
from prmbook.errors import PrmbookError
from prmbook.utils import hub
from prmbook.utils.images import Images
from prmbook.utils.model_registry import ModelFiles, locate_model
from prmbook.utils.tokenizer import Tokenizer

UNLIMITED_POSITIONS = 10**9


def get_context_length(config: Any) -> int:
    """Return the model's context length. A recurrent model may have none."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or UNLIMITED_POSITIONS


def _read_config(name: str, directory: Path) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    except Exception as error:
        cause = " ".join(str(error).split())
        raise PrmbookError(f"{name}: transformers cannot read config.json without remote code: {cause:.200}") from None
    config.name_or_path = name
    return config


def load_config(files: ModelFiles) -> Any:
    return _read_config(files.name, files.directory)


def check_model(settings: ModelSettings, needs_prefix_tree: bool) -> Capabilities:
    """Return a local model's capabilities, or raise PrmbookError if it cannot be used. No weights are downloaded.

    Scoring, judging, value heads and training need the prefix tree. Sampling does not.
    """
    config = _read_config(settings.model, hub.fetch_config_directory(get_base_model(settings.model), settings.revision))
    if config.model_type in VISION_MODELS:
        if isinstance(settings, GraderSettings):
            raise PrmbookError(f"{settings.model} is a vision model, which can be a policy or a judge, but not a PRM.")
        config = config.text_config
        config.name_or_path = settings.model
    return check_capabilities(config, settings.precision, needs_prefix_tree)


def load_tokenizer(files: ModelFiles, new_tokens: Mapping[str, str] | None = None) -> Tokenizer:
    pretrained = transformers.AutoTokenizer.from_pretrained(files.tokenizer_directory, trust_remote_code=False)
    return Tokenizer(pretrained, new_tokens)


def supports_images(files: ModelFiles) -> bool:
    return load_config(files).model_type in VISION_MODELS


def load_policy_tokenizer(settings: PolicySettings, images: Images) -> Tokenizer:
    if not supports_images(locate_model(settings)):
        return load_tokenizer(locate_model(settings))
    if settings.adapter:
        raise PrmbookError(f"{settings.model} is a vision model. Merge the adapter into it, and set that as `model`.")
    return VisionTokenizer(locate_model(settings).directory, images, settings.image_size)
