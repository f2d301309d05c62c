"""Load a user's method: a `.py` file that defines `search`, and may define `needs` and `counted`."""

from pathlib import Path
from typing import get_args

from prmbook.contracts.registry import run_user_file
from prmbook.errors import PrmbookError, suggest_alternative
from prmbook.search.context import ScoreSource
from prmbook.search.methods import METHODS, MethodSpec

VALID_NEEDS = (*get_args(ScoreSource), "cards", "retrieve", "log-probabilities")


def read_method(path: Path) -> MethodSpec:
    if path.stem in METHODS or ":" in path.stem:
        raise PrmbookError(f"{path}: the method name '{path.stem}' is reserved. Rename the file.")
    namespace = run_user_file(path, "method")
    if not callable(namespace.get("search")):
        raise PrmbookError(f"{path} must define `search`: a Search, or an async function of a SearchContext.")
    needs, counted = namespace.get("needs", ["prm"]), namespace.get("counted", [])
    if isinstance(needs, str) or isinstance(counted, str):
        raise PrmbookError(f"{path}: needs={needs!r} and counted={counted!r} must both be lists, such as ['prm'].")
    for need in needs:
        if need not in VALID_NEEDS:
            raise PrmbookError(f"{path}: unknown need '{need}'. {suggest_alternative(need, VALID_NEEDS)}")
    return MethodSpec(namespace["search"], tuple(needs), tuple(counted))
