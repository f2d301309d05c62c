"""The methods that a search study selects, and the digest of the code that determines their results."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import prmbook
from prmbook.backends.deployments import get_policy_identity
from prmbook.config.section_settings import SearchSettings
from prmbook.data.answers import get_checker_identity
from prmbook.errors import PrmbookError, suggest_alternative
from prmbook.records import compute_digest
from prmbook.search.methods import ABLATION, METHODS, MethodSpec
from prmbook.search.methods.from_file import read_method
from prmbook.utils import hashes

# The sources that turn stored replies into results: the methods, the votes, and the prompts that are priced.
RESULT_SOURCES = (
    *("search/**/*.py", "runner/search_*.py", "runner/cost_factory.py", "contract.py", "contracts/*.py", "records.py"),
    *("utils/tokenizer.py", "utils/images.py", "engine/vision.py", "backends/deployments.py"),
)


def load_methods(config: SearchSettings) -> dict[str, MethodSpec]:
    """Return the selected methods by name, with those of the ablation if it is enabled."""
    methods = {}
    for entry in dict.fromkeys(config.methods or METHODS):
        if entry not in METHODS and not entry.endswith(".py"):
            raise PrmbookError(f"search.methods: unknown method '{entry}'. {suggest_alternative(entry, METHODS)}")
        if (name := Path(entry).stem) in methods:
            raise PrmbookError(f"search.methods: two are named '{name}'. Rename one of their files.")
        methods[name] = METHODS.get(entry) or read_method(Path(entry))
    has_ablation = not config.methods if config.ablation is None else config.ablation
    return methods | ABLATION if has_ablation else methods


def group_methods_by_need(methods: Mapping[str, MethodSpec]) -> dict[str, list[str]]:
    needs: dict[str, list[str]] = {}
    for name, method in methods.items():
        for need in method.needs:
            needs.setdefault(need, []).append(name)
    return needs


@cache
def _hash_result_sources() -> str:
    package = Path(prmbook.__file__).parent
    return hashes.hash_source_code(sorted(path for pattern in RESULT_SOURCES for path in package.glob(pattern)))


def compute_code_identity(config: SearchSettings) -> str:
    """Return a digest of the methods, cost model and answer checker. If it changes, searches replay their replies."""
    user_digest = hashes.hash_source_code(Path(entry) for entry in config.methods or () if entry.endswith(".py"))
    value_model = config.value_model and get_policy_identity(config.value_model)
    return compute_digest(_hash_result_sources(), user_digest, config.sizes, value_model, get_checker_identity())
