"""The stage that samples a best-of-N study's candidates. They are then scored as an arm's solutions are."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from prmbook import serializers
from prmbook.backends.deployments import get_deployment
from prmbook.backends.protocols import SamplingBackend
from prmbook.data.candidates import split_candidate_steps
from prmbook.errors import PrmbookError
from prmbook.records import Candidate, CompletionOutput, GenerationRequest, Question, Row, compute_digest
from prmbook.runner import modality_checks, serving
from prmbook.runner.context_limits import ContextLimits
from prmbook.runner.inputs import get_sampling_identity
from prmbook.runner.run import Run
from prmbook.runner.stages import Stage
from prmbook.storage import run_directory
from prmbook.utils import file_io
lazy from prmbook.model import load_policy


class CandidateStage(Stage):
    chapters = ("09_candidates",)
    folder_name = "candidates"
    is_shared = True
    lock_error_message = "Another run is sampling these candidates."

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        config = run.study.best_of_n
        self.policy = config.policy if config else None
        self.candidate_count = config.n if config and config.policy and config.n else 0
        self._sampled: list[Question] | None = None
        self._sampled_file_sizes: list[int] = []  # when `_sampled` was read; a retried sample changes them

    @cached_property
    def settings(self) -> Row:
        return get_sampling_identity(self.run.study)

    @property
    def rows_file(self) -> Path:
        return self.folder / f"samples-{compute_digest(self.settings)}.jsonl"

    def load_rows(self) -> dict[GenerationRequest, Row]:
        rows = self.read(self.rows_file, run_directory.SAMPLE_SHAPE)
        return {GenerationRequest(row["problem"], row["number"]): row for row in rows}

    def _build_prompts(self, problem: str) -> list[GenerationRequest]:
        return [GenerationRequest(problem, sample_index) for sample_index in range(self.candidate_count)]

    def _list_prompts(self) -> list[GenerationRequest]:
        problems = dict.fromkeys(question.problem for question in self.run.inputs.questions)
        return [prompt for problem in filter(self.run.is_in_shard, problems) for prompt in self._build_prompts(problem)]

    def pending(self) -> list[GenerationRequest]:
        """Return each prompt with no sample, or with one that a shorter context truncated."""
        stored, limits = self.load_rows(), ContextLimits()

        def is_outdated(row: Row) -> bool:
            if not self.policy or row["finished"] or not row.get("out_of_room"):
                return False
            token_count = (row.get("prompt_tokens") or 0) + row["tokens"]
            return limits.should_retry(self.policy, row.get("context_length", token_count))

        return [prompt for prompt in self._list_prompts() if prompt not in stored or is_outdated(stored[prompt])]

    def validate(self) -> None:
        study = self.run.study
        modality_checks.check_grader_modality(self.run, {name: study.get_grader(name) for name in study.arm_names})
        modality_checks.check_policy_modality(self.run, [self.policy] if self.policy else [])

    def list_requirements(self) -> serving.ModelRequirements:
        requirements = serving.IMAGE_REQUIREMENTS if self.run.inputs.images else {}
        return [(self.policy, requirements)] if self.policy else []

    def load_model(self) -> SamplingBackend:
        assert self.policy
        policy = load_policy(self.policy, self.run.study.seed, self.run.images)
        self.register_model(policy, cache_replies=False)  # each reply is stored as a row anyway
        return policy

    def estimate_costs(self) -> Counter[str]:
        return Counter(prompt.problem for prompt in self.pending())

    def store_rows(self, samples: Iterable[CompletionOutput]) -> None:
        file_io.write_json(self.rows_file.with_suffix(".json"), {"format": file_io.FORMAT} | self.settings)
        rejected_problems, limits = [], ContextLimits()

        def build_rows() -> Iterator[Row]:
            for sample in samples:
                if self.policy and get_deployment(self.policy).is_remote and sample.prompt_was_too_long:
                    rejected_problems.append(sample.prompt.problem)
                elif self.policy and sample.out_of_room:
                    yield serializers.dump_completion(sample) | {"context_length": limits.get_length(self.policy)}
                else:
                    yield serializers.dump_completion(sample)

        self.append(self.rows_file, build_rows())
        if rejected_problems:
            ids = [question.id for question in self.run.inputs.questions if question.problem in rejected_problems]
            raise PrmbookError(
                f"{len(ids):,} of the problems, such as '{ids[0]}', are too long for the server's context. "
                "The other samples are kept. Increase the context length, and run the same command."
            )

    def extend_questions(self, questions: list[Question]) -> list[Question]:
        """Add the candidates only once all are sampled, so that no arm or analysis uses an incomplete set."""
        if not self.candidate_count:
            return questions
        file_sizes = [path.stat().st_size for path in self.list_row_files(self.rows_file) if path.exists()]
        if file_sizes != self._sampled_file_sizes:
            stored = self.load_rows()
            if not all(prompt in stored for prompt in self._list_prompts()):
                return questions
            self._sampled, self._sampled_file_sizes = [], file_sizes
            for question in questions:
                prompts = self._build_prompts(question.problem)
                rows = [stored[prompt] for prompt in prompts if prompt in stored]  # a shard has only its own
                candidates = [Candidate(split_candidate_steps(row["text"]), finished=row["finished"]) for row in rows]
                self._sampled.append(replace(question, candidates=tuple(candidates)))
        return self._sampled or questions
