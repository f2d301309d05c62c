"""The built-in contracts by name, and the loading of a contract from a user's file."""

import runpy
from inspect import isabstract
from pathlib import Path
from typing import Any

from prmbook.config.constants import TRL_SEPARATORS
from prmbook.contract import Contract, PathFinder, PathFinderCard
from prmbook.contracts.critic_contract import CriticContract
from prmbook.contracts.third_party import MathShepherd, QwenPrm, RlhflowOrm, RlhflowPrm, Skywork, Trl, TrlJoined
from prmbook.errors import PrmbookError, suggest_alternative

CONTRACTS: dict[str, type[Contract]] = {
    "pathfinder": PathFinder,
    "pathfinder-card": PathFinderCard,
    "qwen-prm": QwenPrm,
    "math-shepherd": MathShepherd,
    "rlhflow-prm": RlhflowPrm,
    "rlhflow-orm": RlhflowOrm,
    "skywork": Skywork,
    "trl": Trl,
    "trl-joined": TrlJoined,
    "critic": CriticContract,
}


def get_default_separator(model: str, contract: str, on_processbench: bool = False) -> str | None:
    contract_class = find_contract(contract)
    if on_processbench and contract_class.processbench_separator:
        return contract_class.processbench_separator
    if contract in ("trl", "trl-joined"):
        return TRL_SEPARATORS.get(model.lower(), contract_class.separator)
    return contract_class.separator


def check_contract_changes(contract: str, **changes: str | None) -> None:
    """Raise if `changes` sets an attribute that `contract` would ignore."""
    for name, value in changes.items():
        if value is not None and getattr(find_contract(contract), name) is None:
            raise PrmbookError(f"contract {contract} has no {name} to change.")


def check_contract_servable(contract: str, server: str | None) -> None:
    if server and (head := find_contract(contract).head):
        reason = f"contract {contract} reads hidden states through the head {head[0]}, which a server does not return"
        raise PrmbookError(f"{reason}. Load this grader locally, with `server: null`.")


def run_user_file(path: Path, kind: str) -> dict[str, Any]:
    """Execute the Python file at `path`, and return its globals. `kind` is used in messages and the module name."""
    if not path.is_file():
        raise PrmbookError(f"{path}: no such {kind} file.")
    try:
        return runpy.run_path(str(path), run_name=f"users_{kind}")
    except Exception as error:
        raise PrmbookError(f"{path}: {type(error).__name__}: {error}") from error


def find_contract(name: str) -> type[Contract]:
    """Return the built-in contract `name`, or the one that the `.py` file `name` defines."""
    if name in CONTRACTS:
        return CONTRACTS[name]
    if not name.endswith(".py"):
        raise PrmbookError(f"Unknown contract '{name}'. {suggest_alternative(name, CONTRACTS)}")
    classes = []
    for value in run_user_file(Path(name), "contract").values():
        is_defined_in_file = isinstance(value, type) and value.__module__ == "users_contract"
        if is_defined_in_file and issubclass(value, Contract) and not isabstract(value):
            classes.append(value)
    if len(classes) != 1:
        raise PrmbookError(f"{name} must define one Contract subclass with `reads`; it defines {len(classes)}.")
    return classes[0]
