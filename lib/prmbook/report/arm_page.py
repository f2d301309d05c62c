"""The page that the notebooks on a study of arms share."""

from pathlib import Path

import pandas as pd

from prmbook.analysis.arm_results import ArmResults
from prmbook.analysis.summaries import StudySummarizer
from prmbook.report.page import Page


def format_headers(table: pd.DataFrame) -> pd.DataFrame:
    return table.rename(columns=lambda name: name.replace("_", " "))


class ArmsPage(Page):
    def __init__(self, output_directory: Path | None, results: ArmResults) -> None:
        super().__init__(output_directory, results.caveat)
        self.summarizer = StudySummarizer(results)
        self.limitations = self.summarizer.describe_missing_results()
        self._arm_labels = {arm: self.summarizer.format_label(arm) for arm in results.arms}

    def label_arms(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table` with each name in its `arm` column replaced by that arm's label."""
        return table.assign(arm=table.arm.map(self._arm_labels))
