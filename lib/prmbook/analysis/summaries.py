"""Describe the arms of a study, and their missing results, for a report."""

from pathlib import Path

import pandas as pd

from prmbook.analysis.arm_results import ArmResults
from prmbook.analysis.config_diff import has_references
from prmbook.analysis.formatting import format_count
from prmbook.scoring import THRESHOLD

LABEL_DESCRIPTIONS = {
    "tokens": "judged in tokens",
    "words": "judged in words",
    "none": "unjudged",
    "flipped": "judgements flipped",
}
# Templates for the settings in which arms differ.
GRADER_PHRASES = {"precision": "{}", "contract": "contract {}", "threshold": "threshold {}", "rule": "rule {}"}
REFERENCE_PHRASES = {
    "count": "{} a step",
    "questions": "from {} questions",
    "level": "found by {}",
    "only": "{} steps",
    "guard": "guard {}",
    "references_at": "placed {}",
    "dimensions": "{} dimensions",
}


class StudySummarizer:
    def __init__(self, results: ArmResults) -> None:
        self.results, self.arm_set = results, results.arm_set
        self._settings = {arm: self.arm_set.get_settings(arm) for arm in results.arms}
        self._reference_settings = list(filter(has_references, self._settings.values()))
        baseline_arm = self.arm_set.get_members(results.options.baseline or results.arms[0])[0]
        self._baseline_settings = self._settings.get(baseline_arm, {})

    def _is_varied(self, key: str, among_references: bool = False) -> bool:
        all_settings = self._reference_settings if among_references else self._settings.values()
        return len({settings.get(key) for settings in all_settings}) > 1

    def _is_changed(self, arm: str, key: str, among_references: bool = False) -> bool:
        """Return whether `arm` sets `key` to another value than the baseline, or the first arm with references."""
        baseline = self._reference_settings[0] if among_references else self._baseline_settings
        return key in self._settings[arm] and self._settings[arm][key] != baseline.get(key)

    def _describe_grader(self, arm: str) -> list[str]:
        settings, manifest, phrases = self._settings[arm], self.arm_set[arm].manifest, []
        if self._is_varied("model") and "model" in settings:
            phrases.append(Path(manifest.get("model") or settings["model"]).name)
        if "adapter" in settings and self._is_varied("adapter"):
            phrases.append(f"adapter {Path(manifest['adapter']).name}")
        if "instruction" in settings and self._is_varied("instruction"):
            phrases.append("own instruction")
        if "votes" in settings and (self._is_varied("contract") or self._is_varied("votes")):
            phrases.append("critic" if settings["votes"] == 1 else f"critic, vote of {settings['votes']}")
        for key, phrase in GRADER_PHRASES.items():
            is_implied = key == "contract" and (self._is_varied("model") or "votes" in settings)
            is_named_on_every_arm = key == "precision" and key in settings and self._is_varied(key)
            if key == "threshold" and settings.get(key) == THRESHOLD and "votes" in self._baseline_settings:
                continue  # the default, which differs from the baseline only because a critic has no threshold
            if (self._is_changed(arm, key) or is_named_on_every_arm) and not is_implied:
                phrases.append(phrase.format(settings[key]))
        if self._is_changed(arm, "separator") and not self._is_varied("contract"):
            phrases.append(f"separator {settings['separator']!r}")
        return phrases

    def _describe_references(self, arm: str) -> list[str]:
        settings = self._settings[arm]
        if not has_references(settings):
            return ["no references"] if "references" in settings and self._is_varied("references") else []
        phrases = [f"{settings['references']} references"]
        if self._is_varied("labels", among_references=True):
            phrases.append(LABEL_DESCRIPTIONS[settings["labels"]])
        if self._is_changed(arm, "encoder", among_references=True) or settings.get("encoder") == "bm25":
            phrases.append(f"by {Path(self.arm_set[arm].manifest['encoder']).name}")
        for key, phrase in REFERENCE_PHRASES.items():
            if self._is_changed(arm, key, among_references=True):
                phrases.append(phrase.format(settings[key]).replace("_", " "))
        return phrases

    def format_label(self, name: str) -> str:
        """Return the `name` of an arm or a group, with any settings that distinguish it in parentheses."""
        if name in self.arm_set.groups:
            return f"{name} (mean of {format_count(len(self.arm_set.groups[name]), 'arm')})"
        phrases = [phrase for phrase in self._describe_grader(name) + self._describe_references(name) if phrase != name]
        return f"{name} ({description})" if (description := ", ".join(phrases)) else name

    def select_primary_rows(self, f1: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of `f1` for each compared arm or group under its primary rule, with a `label` column."""
        keys = [(name, self.arm_set.get_rules(name)[0]) for name in self.arm_set.compared_names]
        rows = pd.DataFrame(keys, columns=["arm", "rule"]).merge(f1)
        return rows.assign(label=rows.arm.map(self.format_label))

    def describe_missing_results(self) -> list[str]:
        """Return sentences on critics without a verdict, and on solutions that are skipped as too long."""
        results, skipped_ids, sentences = self.results, self.results.solution_set.skipped_ids, []
        for arm in results.arms:
            if arm in results.predictor.failed_names:
                sentences.append(f"{arm} failed: it gave no verdict on any solution, so it is not ranked.")
            elif missing_count := results.predictor.count_missing_verdicts(arm):
                total = format_count(len(results.ids), "solution")
                ending = "; each counts as wrong." if results.solution_set.is_labelled else "."
                sentences.append(f"{arm} failed to give a verdict on {missing_count:,} of {total}{ending}")
        if skipped_ids:
            counts = []
            for arm in results.arms:
                if skipped_count := sum("skipped" in self.arm_set[arm].rows[key] for key in skipped_ids):
                    counts.append(f"{skipped_count:,} for {arm}")
            sentences.append(
                f"{len(skipped_ids):,} of {len(results.ids) + len(skipped_ids):,} solutions are too "
                f"long ({', '.join(counts)}), and are left out of every arm."
            )
        return sentences
