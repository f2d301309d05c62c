"""The value heads and thought cards in the directory `search.values`, which notebook 11 writes."""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from safetensors import safe_open

from prmbook.backends.deployments import get_deployment
from prmbook.config.model_settings import ModelSettings
from prmbook.config.section_settings import SearchSettings
from prmbook.errors import PrmbookError
from prmbook.records import compute_digest
from prmbook.runner.cost_factory import POLICY_HEADS, PRM_HEADS, get_policy_heads
from prmbook.runner.run import Run

HEADS_FILE, CARDS_FILE = "heads.safetensors", "cards.json"


class ValueStore:
    """The heads and cards among `needs`, which maps each need to the methods that have it."""

    def __init__(self, run: Run, config: SearchSettings, directory: Path, needs: Mapping[str, list[str]]) -> None:
        self.directory, self.needs = directory, needs
        self.base_models: dict[str, ModelSettings] = {"policy": config.value_model or config.policies[0]}
        self.base_models["prm"] = run.study.grader
        self.head_bases = {  # the key in `base_models` of each head that is needed
            head: "policy" if head in get_policy_heads(run) else "prm"
            for head in (*POLICY_HEADS, *PRM_HEADS)
            if head in needs and head not in config.scorers
        }

    @cached_property
    def base_model_digests(self) -> dict[str, str]:
        digests = {}
        for name, settings in self.base_models.items():
            weights = get_deployment(settings).get_weights_identity()
            has_adapter = "adapter" in weights
            digests[name] = compute_digest(weights["model"], weights["adapter"]) if has_adapter else weights["model"]
        return digests

    def _has_head(self, name: str) -> bool:
        with safe_open(self.directory / HEADS_FILE, "numpy") as heads:
            return f"{name}.weight" in heads.offset_keys()

    @cached_property
    def cards(self) -> list[tuple[int, list[str]]]:
        """The thought cards. Reading them checks that they and the heads were built for the study's base models."""
        stored = json.loads(path.read_bytes()) if (path := self.directory / CARDS_FILE).exists() else {}
        bases = self.head_bases | ({"cards": "policy"} if "cards" in self.needs else {})
        for need, base in sorted(bases.items()):
            has_same_base = stored.get("bodies", {}).get(base) == self.base_model_digests[base]
            if not has_same_base or (need != "cards" and not self._has_head(need)):
                raise PrmbookError(
                    f"{self.directory} has no heads and cards for this policy and grader, such as `{need}` for "
                    f"{', '.join(self.needs[need])}. Build them with notebooks/11_values.py, and set search.values "
                    "to its output directory."
                )
        return stored.get("cards", [])
