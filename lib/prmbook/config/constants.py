"""The names of built-in models, known hub models, built-in data sources and file types."""

import re
from pathlib import Path

# Built-in models. Each is a PEFT adapter of POCKET_BASE_MODEL in assets/adapters, with its contract if it is a grader.
ASSETS_DIRECTORY = Path(__file__).parents[1] / "assets"
POCKET_BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUILT_IN_MODELS = {
    "pocket": "pathfinder",
    "pocket-plain": "pathfinder",
    "pocket-prm": "rlhflow-prm",
    "pocket-orm": "rlhflow-orm",
    "pocket-policy": None,
    "pocket-policy-2": None,
}
# The built-in choices of `search.values`: directories with value heads and thought cards.
BUILT_IN_VALUE_HEADS = {"pocket": ASSETS_DIRECTORY, "charts": ASSETS_DIRECTORY / "of_charts"}

# Hub models, by lower-case id.
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# The authors pass "\n\n" through a shell, so these TRL models were trained and evaluated with literal backslashes, not
# with newlines (huggingface/search-and-learn, recipes/training).
TRL_SEPARATORS = {
    "huggingfaceh4/qwen2.5-math-1.5b-instruct-prm-0.2": r"\n\n",
    "huggingfaceh4/qwen2.5-math-7b-instruct-prm-0.2": r"\n\n",
}
CONTRACT_BY_MODEL = {
    "qwen/qwen2.5-math-prm-7b": "qwen-prm",
    "qwen/qwen2.5-math-prm-72b": "qwen-prm",
    "qwen/qwen2.5-math-7b-prm800k": "qwen-prm",
    "peiyi9979/math-shepherd-mistral-7b-prm": "math-shepherd",
    "rlhflow/llama3.1-8b-prm-deepseek-data": "rlhflow-prm",
    "rlhflow/llama3.1-8b-prm-mistral-data": "rlhflow-prm",
    "rlhflow/llama3.1-8b-orm-deepseek-data": "rlhflow-orm",
    "rlhflow/llama3.1-8b-orm-mistral-data": "rlhflow-orm",
    "skywork/skywork-o1-open-prm-qwen-2.5-1.5b": "skywork",
    "skywork/skywork-o1-open-prm-qwen-2.5-7b": "skywork",
    **dict.fromkeys(TRL_SEPARATORS, "trl"),
}

# Built-in data sources. The last two are for training only.
GENERATED_SOURCES = ("generated", "planted", "charts")  # the keys of `data.synthetic.catalog.SOURCES`
SAMPLES_SOURCE = "pocket-samples"  # solutions sampled from the pocket policy
LESSONS_SOURCE = "pocket-lessons"  # a policy's replies to the search prompts, mostly its verdicts

# File types.
TEXT_FORMATS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")  # text formats, which may be gzipped
DATA_SUFFIXES = (*TEXT_FORMATS, *(f"{suffix}.gz" for suffix in TEXT_FORMATS), ".xlsx", ".parquet", ".arrow")
SNAPSHOT_SUFFIX = ".snapshot.json"


def get_base_model(model: str) -> str:
    return POCKET_BASE_MODEL if model in BUILT_IN_MODELS else model


def get_default_contract(model: str) -> str:
    """Return the contract of a known `model`, or else `pathfinder`, which rejects a model without its three tokens."""
    return BUILT_IN_MODELS.get(model.lower()) or CONTRACT_BY_MODEL.get(model.lower(), "pathfinder")
