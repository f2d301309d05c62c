"""Select the retrieved and the random references of every step once, for all arms to share."""

from collections.abc import Iterator, Sequence
from itertools import batched, islice
from pathlib import Path
from random import Random

from tqdm import tqdm

from prmbook.config.arm_settings import SelectionSettings
from prmbook.contract import Contract, format_reference_body, format_references
from prmbook.records import PoolStep, Row, Solution, compute_digest
from prmbook.retriever import EncodedQuery, RandomControl, ReferenceIndex
from prmbook.runner.stages import Stage
from prmbook.runner.study_loader import ResolvedArm, resolve_arm, resolve_grader
from prmbook.storage import format_1, run_directory
from prmbook.utils import file_io

CHUNK_SIZE = 512  # solutions embedded at a time
TEMPLATE_TOKENS = 1024  # more than any chat template and built-in instruction add
LABEL_TOKENS = 16  # more than another label format adds to a reference


class ReferenceSelector:
    def __init__(
        self,
        index: ReferenceIndex,
        selection: SelectionSettings,
        contract: Contract,
        token_limit: int,
        seed: int,
        last_step_only: bool = False,
    ) -> None:
        """With `last_step_only`, select references only for a solution's last step, as a training example needs."""
        self.index, self.selection, self.contract = index, selection, contract
        self.token_limit, self.seed, self.step_slice = token_limit, seed, slice(-1 if last_step_only else 0, None)
        texts = [format_reference_body(step, contract.tokenizer.escape_special_tokens) for step in index.pool]
        self.control = RandomControl(index, contract.tokenizer.count_tokens(texts))

    def select_references(self, solutions: Sequence[Solution]) -> Iterator[Row]:
        """Yield a row for each solution: the guard's matches, and each step's references with their similarity."""
        for chunk in batched(solutions, CHUNK_SIZE, strict=False):
            texts = [text for solution in chunk for text in (solution.problem, *solution.steps[self.step_slice])]
            queries = iter(self.index.encode_queries(texts))
            for solution in chunk:
                step_count = len(solution.steps[self.step_slice])
                yield self._build_row(solution, next(queries), list(islice(queries, step_count)))

    def _is_within_limit(self, problem: str, steps: Sequence[str], references: Sequence[PoolStep]) -> bool:
        """Return whether the prompt fits in every label format, so that all arms drop the same references."""
        text = "".join([self.contract.instruction or "", problem, *steps, format_references(references, "words")])
        if len(text.encode()) + LABEL_TOKENS * len(steps) + TEMPLATE_TOKENS <= self.token_limit:  # tokens <= bytes
            return True
        for labels in ("tokens", "words", "flipped"):
            length = max(
                len(prompt.id_array) for prompt in self.contract.build_prompts(problem, steps, references, labels)
            )
            if length > self.token_limit:
                return False
            if length + LABEL_TOKENS * len(references) <= self.token_limit:
                break
        return True

    def _count_fitting_references(self, problem: str, steps: Sequence[str], *index_lists: Sequence[int]) -> int:
        """Return how many references fit in each of `index_lists`, so that the control has as many as the retrieval."""
        count = len(index_lists[0])
        for pool_indices in index_lists:
            references = [self.index.pool[pool_index] for pool_index in pool_indices]
            while count and not self._is_within_limit(problem, steps, references[:count]):
                count -= 1
        return count

    def _build_row(self, solution: Solution, problem_query: EncodedQuery, step_queries: Sequence[EncodedQuery]) -> Row:
        index, rng = self.index, Random(compute_digest(self.seed, solution.id))
        neighbourhood = index.find_neighbourhood(solution.problem, problem_query, self.selection)
        retrieved_by_step = [index.retrieve(neighbourhood, query, self.selection, rng) for query in step_queries]

        def describe_reference(pool_index: int, query: EncodedQuery) -> Row:
            return {
                "id": index.pool[pool_index].id,
                "similarity": round(float(index.embedding.step_vectors[pool_index] @ query.vector), 4),
                "question_similarity": round(float(neighbourhood.similarity[index.question_indices[pool_index]]), 4),
            }

        step_rows, first_step = [], len(solution.steps) - len(step_queries)
        for offset, random in enumerate(self.control.sample_matches(neighbourhood, retrieved_by_step, rng)):
            query, retrieved = step_queries[offset], retrieved_by_step[offset].tolist()
            steps = solution.steps[: first_step + offset + 1]
            count = self._count_fitting_references(solution.problem, steps, retrieved, random)
            step_rows.append(
                {
                    "dropped": len(random) - count,
                    "retrieved": [describe_reference(pool_index, query) for pool_index in retrieved[:count]],
                    "random": [describe_reference(pool_index, query) for pool_index in random[:count]],
                }
            )
        return {
            "id": solution.id,
            "verbatim": int(neighbourhood.verbatim.sum()),
            "near_copies": int((neighbourhood.excluded & ~neighbourhood.verbatim).sum()),
            "containment_matches": len(neighbourhood.containment_matches),
            "highest_similarity": round(float(neighbourhood.similarity.max()), 4),
            "steps": step_rows,
        }


def _read_selections(path: Path) -> dict[str, Row]:
    return {row["id"]: row for row in file_io.read_rows(path, run_directory.REFERENCES_SHAPE)}


class ReferenceStage(Stage):
    chapters = ("02_pool_and_index", "03_contamination")
    folder_name = "index"
    is_shared = True

    @property
    def arms(self) -> list[ResolvedArm]:
        """An arm with the study's own selection, whose guard defines contamination; then each arm with references."""
        study = self.run.study
        arms = [resolve_arm(study, name) for name, arm in study.arms.items() if arm.references != "none"]
        grader = arms[0].grader if arms else resolve_grader(study, study.grader)
        return [ResolvedArm(grader, "retrieved", selection=study.get_selection()), *arms]

    def get_selection_identity(self, selection: SelectionSettings) -> Row:
        study = self.run.study
        shared = {"seed": study.seed, "max_prompt_tokens": study.retrieval.max_prompt_tokens}
        return self.run.index.get_identity(selection) | shared

    def get_identity(self) -> Row:
        """Return nothing: its file names contain a digest of their inputs, and each arm's identity covers its own."""
        return {}

    def get_references_path(self, arm: ResolvedArm) -> Path:
        """Return the references file of `arm`. Arms with the same selection, tokenizer and prompt share one."""
        settings, data_digest = self.get_selection_identity(arm.selection), self.run.inputs.digest
        identity = self.run.get_grader_identity(arm.grader)
        format_1_path = self.folder / format_1.get_references_name(settings, identity.settings, data_digest)
        has_custom_prompt = arm.grader.instruction or arm.grader.references_at
        if format_1_path.exists() and not has_custom_prompt and format_1.has_same_prompts(arm.grader.contract, True):
            return format_1_path
        return self.folder / f"references-{compute_digest(settings, identity.length_settings, data_digest)}.jsonl"

    @property
    def rows_file(self) -> Path:
        return self.get_references_path(self.arms[0])

    def pending(self) -> list[Path]:
        """Return the references files that lack a solution."""
        solution_ids = {solution.id for solution in self.run.solutions}
        paths = dict.fromkeys(self.get_references_path(arm) for arm in self.arms)
        return [path for path in paths if not solution_ids <= _read_selections(path).keys()]

    def validate(self) -> None:
        self.run.index.pool  # noqa: B018 - reading the pool validates it

    def extend_description(self, description: Row) -> None:
        self.run.index.extend_description(description)
        description["index"]["guard"] = self.rows_file.name

    def build_selector(self, arm: ResolvedArm) -> ReferenceSelector:
        study, identity = self.run.study, self.run.get_grader_identity(arm.grader)
        index = self.run.index.load_index(arm.selection.encoder)
        token_limit = min(study.retrieval.max_prompt_tokens, identity.context_length)
        return ReferenceSelector(index, arm.selection, identity.contract, token_limit, study.seed)

    def select_references(self, arm: ResolvedArm | None = None) -> dict[str, Row]:
        """Return the `ReferenceSelector` rows of `arm` by solution id, and compute those that are not yet stored."""
        arm = arm or self.arms[0]
        path, solutions = self.get_references_path(arm), self.run.solutions
        if not {solution.id for solution in solutions} <= _read_selections(path).keys():
            with file_io.hold_lock(self.folder / ".references.lock"):
                stored = _read_selections(path)
                missing = [solution for solution in solutions if solution.id not in stored]
                rows = self.build_selector(arm).select_references(missing)
                file_io.append_rows(path, tqdm(rows, "references", len(missing), unit="solution", delay=2))
        stored = _read_selections(path)
        return {solution.id: stored[solution.id] for solution in solutions}

    def get_prompt_references(self, row: Row, arm: ResolvedArm) -> list[list[PoolStep]]:
        """Return the references in the prompt of `arm` for each step of `row`, a `ReferenceSelector` row."""
        pool = self.run.index.pool_by_id
        return [[pool[reference["id"]] for reference in step[arm.references]] for step in row["steps"]]
