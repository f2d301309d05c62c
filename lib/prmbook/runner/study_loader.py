"""Load a study from a file, a snapshot or a run directory, and resolve what depends on its contracts."""

from collections.abc import Sequence
from dataclasses import dataclass

from prmbook.config.arm_settings import ArmSettings, SelectionSettings
from prmbook.config.base import validate_section
from prmbook.config.constants import SNAPSHOT_SUFFIX
from prmbook.config.loader import apply_overrides, find_study, read_yaml, restore_served_names
from prmbook.config.model_settings import GraderSettings
from prmbook.config.study_config import StudyConfig
from prmbook.contracts.registry import (
    check_contract_changes,
    check_contract_servable,
    find_contract,
    get_default_separator,
)
from prmbook.errors import PrmbookError, suggest_alternative
from prmbook.records import Labels
from prmbook.runner import snapshots
from prmbook.storage.run_directory import read_description


def _check_accepts_references(grader: GraderSettings, owner: str, section: str) -> None:
    if not find_contract(grader.contract_name).takes_references and not grader.references_at:
        raise PrmbookError(
            f"{owner} has references, but contract {grader.contract_name} takes none. "
            f"Set their position in the prompt with `{section}.references_at`."
        )


def _check_contracts(study: StudyConfig) -> None:
    """Raise if a setting conflicts with its contract. `StudyConfig` cannot: reading a stored study must run no code."""
    for grader in study.models:
        if isinstance(grader, GraderSettings):
            check_contract_changes(grader.contract_name, instruction=grader.instruction, separator=grader.separator)
            check_contract_servable(grader.contract_name, grader.server)
    if study.training and study.uses_pool:
        _check_accepts_references(study.training, "training", "training")
    all_rules: dict[str, None] = {}
    has_only_critics = all(study.get_grader(name).is_critic for name in study.configured_arms)
    for name, arm in study.configured_arms.items():
        grader = study.get_grader(name)
        rules = find_contract(grader.contract_name).scoring.rules
        if arm.references != "none":
            _check_accepts_references(grader, f"arm {name}", "grader")
        sections = (arm, study) if has_only_critics else (arm,)
        if grader.is_critic and any(section.threshold is not None or section.rule for section in sections):
            raise PrmbookError(f"arm {name} is a critic, which names a step itself. It takes no threshold or rule.")
        if arm.rule and arm.rule not in rules:
            raise PrmbookError(f"arm {name} has no rule '{arm.rule}'. {suggest_alternative(arm.rule, rules)}")
        all_rules |= dict.fromkeys(rules)
    if study.rule and study.rule not in all_rules:
        raise PrmbookError(f"no arm has the rule '{study.rule}'. {suggest_alternative(study.rule, all_rules)}")


def load_study(study: str, overrides: Sequence[str] = ()) -> StudyConfig:
    """Return the validated `study` with `overrides` applied. Paths in a YAML file are relative to its directory."""
    path = find_study(study)
    if path.is_dir():
        raw_config = read_description(path)["study"]
    elif path.name.endswith(SNAPSHOT_SUFFIX):
        raw_config = snapshots.read_snapshot(path).study
    else:
        raw_config = read_yaml(path)
    config = validate_section(StudyConfig, restore_served_names(apply_overrides(raw_config, overrides)), path)
    try:
        _check_contracts(config)
    except PrmbookError as error:
        raise PrmbookError(f"{path}: {error}") from None
    return config


@dataclass(frozen=True)
class ResolvedArm:
    """An arm's settings, including those that it inherits from its study."""

    grader: GraderSettings
    references: str = "none"
    labels: Labels = "tokens"
    selection: SelectionSettings = SelectionSettings()
    stop_below: float = 0  # scoring stops after a step with a gate below this


def resolve_grader(study: StudyConfig, grader: GraderSettings) -> GraderSettings:
    """Return `grader` with its contract and separator set. Only a study of arms reports ProcessBench's metric."""
    contract = grader.contract_name
    separator = grader.separator or get_default_separator(grader.model, contract, on_processbench=study.kind == "arms")
    return grader.model_copy(update={"contract": contract, "separator": separator})


def resolve_arm(study: StudyConfig, name: str) -> ResolvedArm:
    """Return the arm `name` with its inherited settings. This runs a contract's file, so the analysis avoids it."""
    arm, grader = study.configured_arms.get(name, ArmSettings()), resolve_grader(study, study.get_grader(name))
    return ResolvedArm(grader, arm.references, arm.labels, study.get_selection(arm), study.get_stop_threshold(name))
