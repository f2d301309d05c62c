"""The results of a training run: its curve, examples and adapter."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
lazy from sklearn.metrics import roc_auc_score

from prmbook.analysis.options import TitleOptions, resolve_options
from prmbook.analysis.results import Results
from prmbook.config.study_config import StudyConfig
from prmbook.errors import PrmbookError
from prmbook.records import Row
from prmbook.storage import run_directory
from prmbook.utils import file_io


def compute_auroc(labels: pd.Series, scores: pd.Series) -> float | None:
    """Return the AUROC of `scores`, with soft `labels` rounded; None unless both classes occur."""
    is_correct = labels >= 0.5
    return float(roc_auc_score(is_correct, scores)) if is_correct.nunique() == 2 else None


def summarize_held_out(terms: pd.DataFrame) -> Row:
    """Return the held-out metrics for one row of the curve. `terms` has one row per term of the loss."""
    metrics: Row = {"held_out_loss": float(terms.loss.mean()) if len(terms) else None}
    for name, rows in terms.groupby("name"):
        if name == "pair":
            metrics["held_out_pairs_in_order"] = float((rows.margin > 0).mean())
        elif name != "token":
            metrics[f"held_out_auroc_{name}"] = compute_auroc(rows.target, rows.margin)
    return metrics


class TrainingResults(Results):
    kind = "training"
    study: StudyConfig

    def __init__(self, run: Path, overrides: Sequence[str] = ()) -> None:
        super().__init__(run)
        assert self.study.training
        self.run, self.config, self.adapter = run, self.study.training, run / run_directory.ADAPTER
        if not self.adapter.exists():
            raise PrmbookError(f"The training in {run} is unfinished. Resume it with `prmbook run {run}`.")
        directory, manifest_shape = run / "training", {"settings": dict, "counts": dict, "updates": int}
        self.manifest = file_io.read_json(directory / run_directory.MANIFEST, manifest_shape)
        self.curve = pd.DataFrame(file_io.read_rows(directory / run_directory.CURVE, {"update": int}))
        if len(self.curve) != self.manifest["updates"] + 1:
            raise PrmbookError(f"{directory / run_directory.CURVE} is missing or truncated. The adapter is intact.")
        example_rows = file_io.read_rows(directory / run_directory.EXAMPLES, {"steps": list, "held_out": bool})
        self.examples = pd.DataFrame(example_rows)
        self.examples["position"] = self.examples.steps.map(len) - 1
        self.notes += self.manifest["notes"]
        self.options = resolve_options(TitleOptions, self.study, overrides)

    @property
    def model_keys(self) -> Row:
        """The keys that load the trained model in another study."""
        config = self.config
        keys: Row = {"model": config.base_name, "adapter": str(self.adapter), "precision": config.precision}
        keys |= config.model_dump(include={"revision", "instruction", "references_at"}, exclude_none=True)
        if config.loss == "text":
            return keys | {"system": config.system_text}
        keys["contract"] = config.contract_name
        return keys | ({"separator": separator} if (separator := self.manifest["separator"]) else {})
