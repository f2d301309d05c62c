"""A study with its output directory, and the state that its stages share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from prmbook.backends.deployments import get_deployment
from prmbook.config.model_settings import GraderSettings
from prmbook.config.study_config import StudyConfig
from prmbook.records import Question, Solution, compute_digest
from prmbook.runner.identity import GraderIdentity
from prmbook.runner.index import StoredIndex
from prmbook.runner.inputs import Inputs, read_stored_inputs
from prmbook.runner.snapshots import stat_referenced_files
from prmbook.runner.stage_interface import StageInterface
from prmbook.runner.study_loader import resolve_grader
from prmbook.utils.model_registry import get_caveat


@dataclass(frozen=True)
class Kind:
    """A study type."""

    read_inputs: Callable[[StudyConfig], Inputs]
    build_stages: Callable[[Run], Sequence[StageInterface]]


@dataclass(frozen=True)
class Shard:
    """A job that processes a subset of the problems, and writes its rows to a separate file until they are merged."""

    name: str
    problem_digests: frozenset[str]


class Run:
    def __init__(self, study: StudyConfig, kind: Kind, output_directory: Path, from_directory: bool = False) -> None:
        """With `from_directory`, reuse the sample and pool in `output_directory` if they match `study`."""
        self.study, self.kind, self.output_directory = study, kind, output_directory
        self.from_directory = from_directory
        self.shard: Shard | None = None
        self.snapshot_path: Path | None = None  # set in a kernel that a command started
        self.file_statuses = stat_referenced_files(study)  # taken before any of those files is hashed or loaded
        self._identities: dict[GraderSettings, GraderIdentity] = {}

    @property
    def caveat(self) -> str:
        return get_caveat(settings.model for settings in self.study.models)

    def is_in_shard(self, problem: str) -> bool:
        return self.shard is None or compute_digest(problem) in self.shard.problem_digests

    def get_grader_identity(self, grader: GraderSettings) -> GraderIdentity:
        if grader not in self._identities:
            self._identities[grader] = GraderIdentity(resolve_grader(self.study, grader), self.study.seed)
        return self._identities[grader]

    @cached_property
    def inputs(self) -> Inputs:
        for settings in self.study.models:  # first, since the inputs' digest needs the policy's weights
            if isinstance(settings, GraderSettings) and settings.is_critic:
                settings = settings.policy_settings
            get_deployment(settings).check_architecture(needs_prefix_tree=isinstance(settings, GraderSettings))
        stored = read_stored_inputs(self.study, self.output_directory) if self.from_directory else None
        return stored or self.kind.read_inputs(self.study)

    @cached_property
    def index(self) -> StoredIndex:
        return StoredIndex(self.study, self.output_directory, self.from_directory)

    @cached_property
    def images(self) -> dict[str, bytes]:
        """The images of the problems and of the pool, by name."""
        return self.inputs.images | (self.index.images if self.study.uses_pool else {})

    @cached_property
    def stages(self) -> Sequence[StageInterface]:
        return self.kind.build_stages(self)

    @property
    def questions(self) -> list[Question]:
        """The input questions, with any candidates that a stage has sampled."""
        questions = self.inputs.questions
        for stage in self.stages:
            questions = stage.extend_questions(questions)
        return questions

    @property
    def solutions(self) -> list[Solution]:
        """The solutions that the arms score: the input sample, or the questions' candidates."""
        solutions = list(self.inputs.solutions)
        for question in self.questions:
            solutions += question.to_solutions()
        return solutions
