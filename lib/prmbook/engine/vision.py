"""Run a vision model as a language model with a larger vocabulary, in which each image patch has a token id.

The prefix tree then shares an image between prompts as it shares their text, and needs no code for images.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from prmbook.utils import images
from prmbook.utils.images import Images
from prmbook.utils.tokenizer import Tokenizer

# Model types that insert image patches among the text tokens of a Llama, with ordinary 1D positions.
VISION_MODELS = ("idefics3", "smolvlm")
TEXT_MODEL_KEY_MAPPING = {r"^model\.text_model\.": "model."}
VISION_WEIGHT_PREFIXES = ("model.vision_model.", "model.connector.")
FIRST_PATCH_ID, MAX_PATCHES = 2**32, 2**16
ENCODED_IMAGE_CACHE_SIZE = 256


class VisionTokenizer(Tokenizer):
    before_reply = " "

    def __init__(self, directory: Path, image_bytes: Images, longest_edge: int | None = None) -> None:
        self.processor = transformers.AutoProcessor.from_pretrained(directory, trust_remote_code=False)
        super().__init__(self.processor.tokenizer)
        self.image_bytes, self.options = image_bytes, {"size": {"longest_edge": longest_edge}} if longest_edge else {}
        self.tokenize_image = cache(self._tokenize_image)

    def preprocess_image(self, name: str) -> Any:
        image = images.open_image(self.image_bytes[name])
        return self.processor(text=self.processor.image_token, images=[image], return_tensors="pt", **self.options)

    def _tokenize_image(self, name: str) -> list[int]:
        """Return the image's token ids. A patch's id encodes its index and the first 40 bits of the image's digest."""
        ids, patch_id = [], FIRST_PATCH_ID + int(name[:10], 16) * MAX_PATCHES
        for token in self.preprocess_image(name)["input_ids"][0].tolist():
            is_patch = token == self.processor.image_token_id
            ids.append(patch_id if is_patch else token)
            patch_id += is_patch
        return ids

    def get_image_name(self, image_id: int) -> str:
        return next(name for name in self.image_bytes if name.startswith(f"{image_id:010x}"))

    def encode_prompt(self, problem: str, system: str = "", reply_prefix: str = "") -> list[int]:
        names = images.find_image_names(problem)
        content = [{"type": "image"} for _ in names]
        content.append({"type": "text", "text": images.strip_image_markers(self.escape_special_tokens(problem))})
        messages = [{"role": "system", "content": [{"type": "text", "text": system}]}] if system else []
        messages.append({"role": "user", "content": content})
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        if reply_prefix:
            text += self.before_reply + self.escape_special_tokens(reply_prefix)
        ids, remaining_names = [], iter(names)
        for token in self.encode(text):
            ids += self.tokenize_image(next(remaining_names)) if token == self.processor.image_token_id else [token]
        return ids


class MultiModalEmbedding(torch.nn.Module):
    """An embedding table for text and patch ids. An image is encoded when one of its patches is first looked up."""

    def __init__(
        self, text_embedding: torch.nn.Module, directory: Path, tokenizer: VisionTokenizer, language_model: Any
    ) -> None:
        super().__init__()
        self.text_embedding, self.tokenizer = text_embedding, tokenizer
        self.encode_image = lru_cache(ENCODED_IMAGE_CACHE_SIZE)(
            _load_image_encoder(directory, tokenizer, language_model)
        )

    def forward(self, ids: Tensor) -> Tensor:
        embedded = self.text_embedding(ids.where(ids < FIRST_PATCH_ID, 0))
        image_ids = (ids - FIRST_PATCH_ID) // MAX_PATCHES
        for image_id in image_ids[ids >= FIRST_PATCH_ID].unique().tolist():
            mask = image_ids == image_id
            embedded[mask] = self.encode_image(self.tokenizer.get_image_name(image_id))[ids[mask] % MAX_PATCHES].to(
                embedded
            )
        return embedded


def _load_image_encoder(directory: Path, tokenizer: VisionTokenizer, language_model: Any) -> Callable[[str], Tensor]:
    """Return a function from an image's name to its patch embeddings. The encoder is never quantized."""
    config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    config.text_config.num_hidden_layers = 0
    dtype, device = language_model.dtype, language_model.device
    model = transformers.AutoModel.from_pretrained(directory, config=config, dtype=dtype, device_map={"": device})

    @torch.inference_mode()
    def encode(name: str) -> Tensor:
        pixels = tokenizer.preprocess_image(name).to(device)
        return model.get_image_features(pixels["pixel_values"], pixels["pixel_attention_mask"]).pooler_output[0]

    return encode
