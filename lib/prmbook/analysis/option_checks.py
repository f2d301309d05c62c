"""Validate the options of a study of arms against its results."""

from collections.abc import Sequence
from typing import NoReturn

from prmbook.analysis.arm_set import ArmSet
from prmbook.analysis.config_diff import has_references
from prmbook.analysis.options import ArmOptions
from prmbook.config.arm_settings import check_contrasts
from prmbook.config.loader import apply_overrides
from prmbook.config.study_config import StudyConfig
from prmbook.errors import PrmbookError, suggest_alternative


def _reject_key(key: str, reason: str) -> NoReturn:
    raise PrmbookError(f"--set {key} cannot apply: {reason}.")


def _check_arm(arm_set: ArmSet, arm: str) -> None:
    requested, rules, stored = arm_set.options.arms.get(arm, ArmOptions()), arm_set.get_rules(arm), arm_set[arm]
    if requested.rule and requested.rule not in rules:
        raise PrmbookError(f"Arm {arm} has no rule '{requested.rule}'. {suggest_alternative(requested.rule, rules)}")
    if requested.threshold is not None and not arm_set.has_scores(arm):
        _reject_key(f"arms.{arm}.threshold", "that arm has predictions and no step scores")
    for key in ("references", "labels"):
        value = getattr(requested, key)
        if value and stored.settings.get(key, value) != value:
            raise PrmbookError(
                f"--set arms.{arm}.{key}={value} contradicts {stored.origin}, "
                f"which records {key}={stored.settings[key]}."
            )
    if requested.labels and not has_references(arm_set.get_settings(arm)):
        _reject_key(f"arms.{arm}.labels", "it needs references=retrieved or random")


def check_arm_options(arm_set: ArmSet, study: StudyConfig | None) -> None:
    """Raise if an option names an unknown arm or rule, or contradicts an arm's stored results."""
    options, arms = arm_set.options, arm_set.names
    # Options may name an unfinished arm of `study`. Its contrasts are omitted until it finishes.
    groups = {name: arm.group for name, arm in study.configured_arms.items()} if study else {}
    groups |= {arm: arm_set.get_option(arm, "group") for arm in arms}
    for name in options.arms:
        if name not in groups:
            raise PrmbookError(f"--set: no arm '{name}'. {suggest_alternative(name, groups)}")
    try:
        check_contrasts(groups, options.baseline, options.contrasts or [])
    except ValueError as error:
        raise PrmbookError(str(error)) from None
    for arm in arms:
        _check_arm(arm_set, arm)
    if options.threshold is not None and not any(map(arm_set.has_scores, arms)):
        _reject_key("threshold", "these results have no step scores")
    if options.rule and not any(options.rule in arm_set.get_rules(arm) for arm in arms):
        _reject_key(f"rule={options.rule}", "no arm has that rule")


def _check_shared_decisions(arm_set: ArmSet) -> None:
    """Raise if a shared threshold or rule applies to no arm, because a per-arm value takes precedence in each."""
    applicable_arms = {
        "threshold": [arm for arm in arm_set.names if "threshold" in arm_set.get_settings(arm)],
        "rule": [arm for arm in arm_set.names if arm_set.options.rule in arm_set.get_rules(arm)],
    }
    for key, arms in applicable_arms.items():
        value = getattr(arm_set.options, key)
        if value is not None and all(arm_set.get_option(arm, key) != value for arm in arms):
            _reject_key(key, f"each arm that could use it has its own setting. Use arms.NAME.{key}")


def check_overrides(arm_set: ArmSet, overrides: Sequence[str]) -> None:
    """Raise for a key of `overrides` that has no effect. The keys of a stored study are not checked."""
    if not any(arm_set[arm].is_imported for arm in arm_set.names):
        for key in apply_overrides({}, overrides).get("data") or ():
            if key != "subsets":
                _reject_key(f"data.{key}", "it is for result files, and a run has stored its data")
    for arm in arm_set.options.arms:
        if arm not in arm_set.names:
            _reject_key(f"arms.{arm}", "that arm is unfinished")
    _check_shared_decisions(arm_set)


def check_unlabelled_overrides(arm_set: ArmSet, overrides: Sequence[str], has_error_types: bool) -> None:
    """Raise for a key of `overrides` that has no effect on solutions without first-error labels."""
    values = apply_overrides({}, overrides)
    unused_keys = ["baseline", "contrasts"] + ([] if has_error_types else ["seed", "resamples"])
    unused_keys = [key for key in unused_keys if values.get(key) is not None]
    unused_keys += [f"arms.{arm}.group" for arm, options in arm_set.options.arms.items() if options.group]
    if unused_keys:
        _reject_key(unused_keys[0], "without first-error labels there is no F1 to resample or contrast")
