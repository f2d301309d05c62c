"""The stage that trains an adapter. Its rows are the held-out curve."""

import shutil
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from prmbook import serializers
from prmbook.backends.deployments import get_deployment
from prmbook.config.constants import SAMPLES_SOURCE
from prmbook.contract import Contract
from prmbook.errors import PrmbookError
from prmbook.records import Example, Labels, PoolStep, Row, Solution, compute_digest
from prmbook.runner.reference_stage import ReferenceSelector
from prmbook.runner.run import Run
from prmbook.runner.stages import Stage
from prmbook.storage import run_directory
from prmbook.training import batches, examples
from prmbook.training.batches import TokenizedExample
from prmbook.utils import file_io, output_registry
from prmbook.utils.model_registry import locate_model
from prmbook.utils.tokenizer import Tokenizer
lazy from prmbook.engine.devices import describe_device
lazy from prmbook.engine.pretrained import get_context_length, load_config, load_tokenizer
lazy from prmbook.model import load_contract
lazy from prmbook.training.trainer import Trainer

# Settings that do not affect the adapter, or that its identity includes by content.
EXCLUDED_SETTINGS = {"model", "adapter", "revision", "device", "data", "pass_tokens", "evaluations", "timeout"}
CHECKPOINT_INTERVAL_SECONDS = 60
References = tuple[Sequence[PoolStep], Labels]


class TrainingStage(Stage):
    chapters = ("14_training",)
    folder_name = "training"
    lock_error_message = "Another run is training here."

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        if not run.study.training:
            raise PrmbookError(f"The study {run.study.name} has no `training` section.")
        self.config = run.study.training
        self.adapter_directory = run.output_directory / run_directory.ADAPTER
        self.state_file = self.folder / "state.pt"
        self.counts: Counter[str] = Counter()  # the source's examples: those read, and those dropped for each reason
        self.notes: list[str] = []
        self._excluded_problems: set[str] = set()
        self._next_checkpoint_time = 0.0

    @property
    def rows_file(self) -> Path:
        return self.folder / run_directory.CURVE

    @cached_property
    def contract(self) -> Contract | None:
        """The grader's contract, or None for a policy."""
        return None if self.config.loss == "text" else load_contract(self.config, for_training=True)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.contract.tokenizer if self.contract else load_tokenizer(locate_model(self.config))

    @cached_property
    def settings(self) -> Row:
        """The settings that the adapter depends on, with models and data as content digests."""
        config, study = self.config, self.run.study
        settings = config.model_dump(mode="json", exclude=EXCLUDED_SETTINGS, exclude_none=True)
        settings |= get_deployment(config).get_weights_identity()
        settings |= examples.get_source_identity(config) | {"seed": study.seed, "kept_out": self.run.inputs.digest}
        settings["guard"] = study.retrieval.guard
        settings["contract"] = Path(config.contract_name).name if self.contract else None
        if self.contract:
            settings["prompt"] = self.contract.compute_fingerprint("tokens" if config.references else None)
        if study.uses_pool:
            settings["retrieval"] = self.run.index.get_identity(study.get_selection())
        return settings

    def validate(self) -> None:
        output_registry.check_writable(self.run.output_directory, run_directory.ADAPTER)
        self.settings  # noqa: B018 - computing them validates the model, its contract and the data's files
        if not (self.state_file.exists() or self.adapter_directory.exists()):
            return
        stored = file_io.read_json(self.folder / run_directory.MANIFEST, {"settings": dict})["settings"]
        if changes := file_io.diff_settings(stored, self.settings):
            raise PrmbookError(
                f"{self.run.output_directory} holds a training under other settings ({'; '.join(changes)}). "
                "Use another output directory; to continue from the stored adapter, set `training.adapter` to it."
            )

    def pending(self) -> list[Path]:
        return [] if self.adapter_directory.exists() else [self.adapter_directory]

    def load_examples(self) -> tuple[list[Example], list[Example]]:
        """Return the training and held-out examples, without the study's problems and their near copies."""
        config, study, inputs = self.config, self.run.study, self.run.inputs
        self.counts, self.notes = Counter(), []
        groups = examples.group_by_problem(examples.read_examples(config, study.seed, self.notes), self.counts)
        test_problems = {row.problem for row in inputs.solutions} | {row.problem for row in inputs.questions}
        pool_problems = [step.question for step in self.run.index.pool] if study.uses_pool else []
        problems = list(dict.fromkeys([*groups, *pool_problems]))
        self._excluded_problems = examples.find_overlapping_problems(problems, test_problems, study.retrieval)
        for problem in self._excluded_problems & groups.keys():
            self.counts["of the study's problems"] += len(groups.pop(problem))
        for group in groups.values() if config.loss in ("steps", "outcomes") else ():
            unanimous = [example for example in group if example.label in (0, 1)]
            self.counts["judged both ways"] += len(group) - len(unanimous)
            group[:] = unanimous
        for group in groups.values() if config.loss == "pairs" else ():
            if not any(batches.find_sibling_pairs(group)):  # so that the held-out problems have pairs too
                self.counts["of problems with no pair"] += len(group)
                group.clear()
        size = 10**9 if config.data.source == SAMPLES_SOURCE else config.data.size  # its size counts solutions
        groups = {problem: group for problem, group in groups.items() if group}
        return examples.split_held_out(groups, size, config.held_out, study.seed)

    def _select_references(self, split: Sequence[Example], max_tokens: int) -> list[References]:
        """Return each example's references. As at test time, they depend on the step's text and not on its label."""
        study, formats = self.run.study, self.config.references
        if not study.uses_pool or not self.contract:
            return [((), "tokens")] * len(split)
        index = self.run.index.load_index(study.retrieval.encoder)
        limit = min(max_tokens, study.retrieval.max_prompt_tokens)
        selector = ReferenceSelector(
            index, study.get_selection(), self.contract, limit, study.seed, last_step_only=True
        )
        solutions = [Solution(compute_digest(row.problem, row.steps[:-1]), row.problem, row.steps) for row in split]
        references: list[References] = []
        for solution, selection in zip(solutions, selector.select_references(solutions), strict=True):
            variant = formats[int(compute_digest(study.seed, solution.problem), 16) % len(formats)]
            steps = [self.run.index.pool_by_id[row["id"]] for row in selection["steps"][0].get(variant.references, ())]
            steps = [step for step in steps if step.question not in self._excluded_problems]
            references.append((steps, variant.labels))
        return references

    def tokenize_examples(self, split: Sequence[Example]) -> list[TokenizedExample]:
        """Tokenize `split`. Drop and count the examples that exceed `training.max_tokens` or the context length."""
        config, contract = self.config, self.contract
        max_tokens = min(get_context_length(load_config(locate_model(config))), config.max_tokens)
        if config.loss == "outcomes":  # an ORM scores a whole solution as one step
            split = [replace(example, steps=("\n\n".join(example.steps),)) for example in split]
        if contract is None:
            items = [batches.tokenize_reply(self.tokenizer, config.system_text, example) for example in split]
        else:
            inputs = zip(split, self._select_references(split, max_tokens), strict=True)
            items = [batches.tokenize_labelled_step(contract, example, *references) for example, references in inputs]
        if contract and config.loss == "pairs":
            items = [batches.build_pair(contract, items[a], items[b]) for a, b in batches.find_sibling_pairs(split)]
        within_limit = [item for item in items if item.length <= max_tokens]
        self.counts[f"over {max_tokens:,} tokens"] += len(items) - len(within_limit)
        if not within_limit:
            counts = ", ".join(f"{count:,} {reason}" for reason, count in self.counts.items() if count)
            hint = " A pair needs two steps with different labels after the same steps." * (config.loss == "pairs")
            raise PrmbookError(
                f"training.data.source={config.data.source} leaves nothing to train on, or nothing to hold out from "
                f"other problems: {counts or 'no example'}.{hint}"
            )
        return within_limit

    def build_batches(self, items: Sequence[TokenizedExample]) -> list[list[TokenizedExample]]:
        config = self.config
        return batches.build_batches(items, config.batch_size, config.epochs, self.run.study.seed, config.updates)

    def start_training(self, training: Sequence[Example], held_out: Sequence[Example], trainer: Trainer) -> list[Row]:
        """Write the manifest and the examples, load any checkpoint into `trainer`, and return its learning curve."""
        self.check_identity()
        rows = [serializers.EXAMPLE.dump(example) | {"held_out": False} for example in training]
        rows += [serializers.EXAMPLE.dump(example) | {"held_out": True} for example in held_out]
        examples_file = self.folder / run_directory.EXAMPLES
        is_resumed = self.state_file.exists() and examples_file.exists()
        if is_resumed and compute_digest(file_io.read_rows(examples_file)) != compute_digest(rows):
            raise PrmbookError(
                f"{self.state_file} was trained on other examples than the guard now allows, so it cannot be resumed. "
                "Use another output directory."
            )
        counts = {reason: count for reason, count in self.counts.items() if count}
        manifest = {"format": file_io.FORMAT, "settings": self.settings, "counts": counts, "notes": self.notes}
        manifest |= {
            "updates": trainer.total_updates,
            "device": describe_device(self.config.precision, trainer.model.device),
        }
        manifest["separator"] = self.contract.separator if self.contract else None
        file_io.write_json(self.folder / run_directory.MANIFEST, manifest)
        file_io.write_rows(examples_file, rows)
        return trainer.load_state(self.state_file) if self.state_file.exists() else []

    def save_checkpoint(self, trainer: Trainer, curve: Sequence[Row]) -> None:
        if trainer.global_step == trainer.total_updates or time.monotonic() > self._next_checkpoint_time:
            trainer.save_state(self.state_file, curve)
            self._next_checkpoint_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS
            file_io.write_rows(self.rows_file, curve)

    def finish_training(self, trainer: Trainer, curve: Sequence[Row]) -> None:
        """Write `curve`, save the adapter atomically, and delete the checkpoint. Only a finished run has an adapter."""
        file_io.write_rows(self.rows_file, curve)
        temporary_directory = self.folder / "draft"
        shutil.rmtree(temporary_directory, ignore_errors=True)
        temporary_directory.mkdir()
        trainer.model.save(temporary_directory)
        temporary_directory.rename(output_registry.register_output(self.run.output_directory, run_directory.ADAPTER))
        self.state_file.unlink()
