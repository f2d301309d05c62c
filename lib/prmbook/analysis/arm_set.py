"""The arms of an analysis: their options, rules and groups, and the pairs to contrast."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import combinations, product
from typing import Any

from prmbook.analysis import config_diff
from prmbook.analysis.options import ArmOptions, ArmStudyOptions
from prmbook.analysis.run_loader import RECORDED_RULE, RECORDED_VERDICTS, ArmRows
from prmbook.config.arm_settings import ThresholdTuning
from prmbook.records import Row
from prmbook.scoring import THRESHOLD


class ArmSet:
    """Arms, restricted to the solutions `ids`. A parameter `arm` names an arm, and `name` an arm or a group."""

    def __init__(self, arms: Mapping[str, ArmRows], options: ArmStudyOptions, ids: Sequence[str]) -> None:
        self._arms, self.names, self.options, self.ids = arms, list(arms), options, ids

    def __getitem__(self, arm: str) -> ArmRows:
        return self._arms[arm]

    def get_rows(self, arm: str) -> list[Row]:
        return [self[arm].rows[key] for key in self.ids]

    def has_scores(self, arm: str) -> bool:
        """Return whether `arm` has step scores. A critic has none: its steps only restate its prediction."""
        row = self[arm].rows[self.ids[0]]
        return "steps" in row and "critiques" not in row

    def get_option(self, arm: str, key: str) -> Any:
        """Return option `key`. A per-arm value precedes a shared one; within each, `--set` precedes the study."""
        for section in (self.options.arms.get(arm), self[arm].arm_options, self.options, self[arm].study_options):
            if getattr(section, key, None) is not None:
                return getattr(section, key)
        return None

    def get_rules(self, name: str) -> list[str]:
        """Return an arm's rules, or those that a group's members share, with the primary rule first."""
        if name in self.groups:
            first, *others = (self.get_rules(member) for member in self.groups[name])
            return [rule for rule in first if all(rule in rules for rules in others)]
        rules = list(self[name].scoring.rules) if self.has_scores(name) else [RECORDED_RULE]
        return sorted(rules, key=lambda rule: rule != self.get_option(name, "rule"))

    def get_tuning_subset(self, arm: str) -> str | None:
        threshold = self.get_option(arm, "threshold")
        return threshold.tune_on if isinstance(threshold, ThresholdTuning) and self.has_scores(arm) else None

    def get_seen_subsets(self, *names: str) -> set[str]:
        """Return the subsets on which the threshold of any of `names` is tuned."""
        return set(filter(None, [self.get_tuning_subset(arm) for name in names for arm in self.get_members(name)]))

    def get_settings(self, arm: str) -> Row:
        """Return the stored and declared settings of `arm`, with its threshold and rule."""
        declared = self.options.arms.get(arm, ArmOptions())
        settings = self[arm].settings | declared.model_dump(include={"references", "labels"}, exclude_none=True)
        if config_diff.has_references(settings):
            settings.setdefault("labels", "tokens")  # the default of a study file
        else:
            settings.pop("labels", None)
        if self.has_scores(arm) and self[arm].scoring != RECORDED_VERDICTS:
            threshold = self.get_option(arm, "threshold")
            settings["threshold"] = THRESHOLD if threshold is None else threshold
            if isinstance(threshold, ThresholdTuning):
                settings["threshold"] = f"tuned on {threshold.tune_on}"
            if len(self[arm].scoring.rules) > 1:
                settings["rule"] = self.get_rules(arm)[0]
        return settings

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for arm in self.names:
            if group := self.get_option(arm, "group"):
                groups.setdefault(group, []).append(arm)
        return groups

    def get_members(self, name: str) -> list[str]:
        return self.groups.get(name, [name])

    @property
    def compared_names(self) -> list[str]:
        """Each group, and each arm that is in no group."""
        return list(dict.fromkeys(self.get_option(arm, "group") or arm for arm in self.names))

    def find_differences(self, first: str, second: str) -> list[str]:
        """Return the names of the recorded differences between two arms or groups."""
        changes = []
        for pair in product(self.get_members(first), self.get_members(second)):
            settings = [self.get_settings(arm) for arm in pair]
            changes += config_diff.find_grader_changes(*settings) + config_diff.find_reference_changes(*settings)
        return list(dict.fromkeys(changes))

    @cached_property
    def roles(self) -> dict[str, str]:
        """The arm that corresponds to each of the published study's arms A to E."""
        return config_diff.find_roles({arm: self.get_settings(arm) for arm in self.names if arm in self.compared_names})

    @cached_property
    def pairs(self) -> list[tuple[str, str]]:
        """The contrasts to test: those that the options request, else the published eight, else all pairs."""
        baseline, requested_pairs = self.options.baseline, self.options.contrasts
        if baseline is None and requested_pairs is None:
            if len(self.roles) == len(self.names) == len(config_diff.ROLES):
                return [
                    (self.roles[first], self.roles[second]) for first, second in map(tuple, config_diff.STUDY_CONTRASTS)
                ]
            return list(combinations(self.compared_names, 2))
        pairs = [(baseline, name) for name in self.compared_names if name != baseline] if baseline else []
        finished_names = {*self.names, *self.groups}
        return [pair for pair in dict.fromkeys([*pairs, *(requested_pairs or ())]) if set(pair) <= finished_names]
