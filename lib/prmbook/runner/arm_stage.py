"""The stage that scores one arm."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path

from prmbook import serializers
from prmbook.backends.protocols import ScoringBackend
from prmbook.contract import format_references
from prmbook.errors import PrmbookError, suggest_alternative
from prmbook.records import Row, ScoreRequest, Solution, is_context_limited
from prmbook.runner import serving
from prmbook.runner.context_limits import UNRECORDED, ContextLimits
from prmbook.runner.identity import GraderIdentity
from prmbook.runner.reference_stage import ReferenceStage
from prmbook.runner.run import Run
from prmbook.runner.stages import Stage
from prmbook.runner.study_loader import resolve_arm
from prmbook.storage import format_1, run_directory
from prmbook.utils import file_io
lazy from prmbook.model import load_grader

PACKAGES = ("prmbook", "torch", "transformers", "tokenizers", "bitsandbytes", "sentence-transformers", "scikit-learn")


class ArmStage(Stage):
    chapters = ("04_run_arm",)
    arm: str

    def __init__(self, run: Run, arm: str) -> None:
        super().__init__(run)
        if arm not in run.study.arm_names:
            raise PrmbookError(f"The study has no arm '{arm}'. {suggest_alternative(arm, run.study.arm_names)}")
        self.arm, self.resolved_arm = arm, resolve_arm(run.study, arm)
        self.folder_name, self.lock_error_message = f"arms/{arm}", f"Another run is scoring arm {arm}."
        self.has_references = self.resolved_arm.references != "none"
        self.is_outcome_grader = arm not in run.study.configured_arms

    @property
    def rows_file(self) -> Path:
        return self.folder / run_directory.SCORES

    @property
    def grader_identity(self) -> GraderIdentity:
        return self.run.get_grader_identity(self.resolved_arm.grader)

    @cached_property
    def settings(self) -> Row:
        """Everything that the scores depend on. Model, prompts, data, pool and encoder are identified by content."""
        arm = self.resolved_arm
        settings = self.grader_identity.settings | {"data": self.run.inputs.digest, "references": arm.references}
        if self.has_references:
            settings["labels"] = arm.labels
            settings["reference_prompt"] = self.grader_identity.contract.compute_fingerprint(arm.labels)
            if arm.grader.references_at not in (None, "before_question"):
                settings["references_at"] = arm.grader.references_at
            settings |= ReferenceStage(self.run).get_selection_identity(arm.selection)
        return settings

    def _list_changed_settings(self) -> list[str]:
        if not (self.folder / run_directory.MANIFEST).exists():
            return ["its manifest is missing"]
        manifest, contract_name = run_directory.read_manifest(self.folder), self.resolved_arm.grader.contract
        stored = manifest["settings"]
        if manifest["format"] == 1 and format_1.has_same_prompts(contract_name, self.has_references):
            stored |= {key: self.settings.get(key) for key in ("prompt", "reference_prompt")}
        return file_io.diff_settings(stored, self.settings)

    def validate(self) -> None:
        self.settings  # noqa: B018 - computing them validates the model and its contract
        has_rows = any(path.stat().st_size for path in self.folder.glob(f"{run_directory.SCORES}*"))
        if has_rows and (changes := self._list_changed_settings()):
            raise PrmbookError(
                f"{self.folder} holds rows made under other settings ({'; '.join(changes)}). "
                "They were not modified. Use another output directory, or move that one."
            )

    def load_rows(self) -> dict[str, Row]:
        return run_directory.read_scores(self.list_row_files(self.rows_file), self.grader_identity.contract.scoring)

    def list_requirements(self) -> serving.ModelRequirements:
        return [(self.resolved_arm.grader, {})]

    def load_model(self) -> ScoringBackend:
        """Load the arm's grader. A served one caches its replies in the arm's directory."""
        study, settings = self.run.study, self.resolved_arm.grader
        grader = load_grader(**settings.non_default_keys, seed=study.seed, batch_tokens=study.batch_tokens)
        self.register_model(grader)
        return grader

    def _prepare_solution(self, solution: Solution) -> Solution:
        """Return `solution` as the grader reads it: as a single step, for an outcome grader."""
        return replace(solution, steps=("\n\n".join(solution.steps),)) if self.is_outcome_grader else solution

    @property
    def solutions(self) -> list[Solution]:
        run = self.run
        return [self._prepare_solution(solution) for solution in run.solutions if run.is_in_shard(solution.problem)]

    def _get_limiting_lengths(self, row: Row) -> list[int | None]:
        """Return the context length that determined the stored `row`, as a list that is empty if none did."""
        if is_context_limited(row):
            return [row.get("context_length", UNRECORDED)]
        for critique in row.get("critiques", ()):  # without the key `out_of_room`, the token counts give the length
            is_truncated = "out_of_room" not in critique and not critique["finished"]
            if is_truncated and critique["tokens"] < self.resolved_arm.grader.policy_settings.max_new_tokens:
                return [critique["prompt_tokens"] + critique["tokens"]]
        return []

    def pending(self) -> list[ScoreRequest]:
        """Return a request, without references, for each solution to score.

        Each has no row, a row that stops earlier than this study needs, or one that a shorter context determined.
        """
        self.validate()
        arm, scoring = self.resolved_arm, self.grader_identity.contract.scoring
        stored, limits, requests = self.load_rows(), ContextLimits(), []
        for solution in self.solutions:
            row = stored.get(solution.id)
            if not row or any(limits.should_retry(arm.grader, length) for length in self._get_limiting_lengths(row)):
                requests.append(ScoreRequest(solution, None, arm.labels, 0, arm.stop_below))
            elif not scoring.is_settled(row, arm.stop_below):
                requests.append(ScoreRequest(solution, None, arm.labels, len(row["steps"]), arm.stop_below))
        return requests

    def _add_references(self, request: ScoreRequest, row: Row) -> ScoreRequest:
        return replace(request, references=ReferenceStage(self.run).get_prompt_references(row, self.resolved_arm))

    def build_requests(self) -> list[ScoreRequest]:
        """Return the pending requests, with the arm's references."""
        requests = self.pending()
        if not requests or not self.has_references:
            return requests
        rows = ReferenceStage(self.run).select_references(self.resolved_arm)
        return [self._add_references(request, rows[request.solution.id]) for request in requests]

    def build_trial_requests(self, solutions: Sequence[Solution]) -> list[ScoreRequest]:
        """Return requests for `solutions`, which are not part of the run. Their references are not stored."""
        arm = self.resolved_arm
        requests = [ScoreRequest(self._prepare_solution(solution), labels=arm.labels) for solution in solutions]
        if not self.has_references:
            return requests
        rows = ReferenceStage(self.run).build_selector(arm).select_references(solutions)
        return list(map(self._add_references, requests, rows, strict=True))

    def estimate_costs(self) -> dict[str, float]:
        """Return the approximate token count of each problem, assuming that no step is flagged."""
        count_tokens = self.grader_identity.contract.tokenizer.count_tokens
        costs: dict[str, float] = defaultdict(float)
        for request in self.build_requests():
            problem = request.solution.problem
            problem_length, *step_lengths = count_tokens([problem, *request.solution.steps])
            if request.references:  # they come first in the prompt, so nothing after them is shared
                texts = [format_references(references, "tokens") for references in request.references]
                costs[problem] += sum(count_tokens(texts)) + sum(accumulate(step_lengths, initial=problem_length))
            else:
                costs[problem] += problem_length + 2 * sum(step_lengths)
        return costs

    def _write_manifest(self, device: str, has_rows: bool) -> None:
        study, arm = self.run.study, self.resolved_arm
        environments = run_directory.read_manifest(self.folder)["environments"] if has_rows else []
        environment = {"device": device} | {package: version(package) for package in PACKAGES}
        manifest = {
            "format": file_io.FORMAT,
            "settings": self.settings,
            "scoring": serializers.SCORING.dump(self.grader_identity.contract.scoring),
            "model": arm.grader.model,
            "adapter": arm.grader.adapter,
            "revision": self.grader_identity.deployment.revision,
            "data": study.data.source,
            "pool": None,
            "encoder": None,
            "references_file": None,
            "n_solutions": len(self.run.solutions),
            "environments": environments if environment in environments else [*environments, environment],
        }
        if self.has_references and study.pool:
            manifest["pool"], manifest["encoder"] = study.pool.source, arm.selection.encoder
            manifest["references_file"] = ReferenceStage(self.run).get_references_path(arm).name
        file_io.write_json(self.folder / run_directory.MANIFEST, manifest)

    def store_rows(self, rows: Iterable[Row], device: str) -> None:
        """Write the manifest, then append each of `rows` as it arrives, after any stored steps of its solution."""
        stored, limits = self.load_rows(), ContextLimits()
        self._write_manifest(device, has_rows=bool(stored))

        def complete_row(row: Row) -> Row:
            if is_context_limited(row):
                return row | {"context_length": limits.get_length(self.resolved_arm.grader)}
            if row["id"] in stored and "critiques" not in row:  # a critic's row always has every step
                return row | {"steps": stored[row["id"]]["steps"] + row["steps"]}
            return row

        self.append(self.rows_file, map(complete_row, rows))
        if not self.run.shard:
            file_io.keep_latest_rows(self.rows_file)
