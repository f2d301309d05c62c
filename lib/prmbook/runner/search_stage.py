"""The stage that runs a search study. It stores a row for each method, budget and problem, and every model reply."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, get_args

lazy from safetensors.torch import load_file

from prmbook.backends.deployments import get_deployment, get_policy_identity
from prmbook.backends.protocols import Backend
from prmbook.config.constants import BUILT_IN_VALUE_HEADS
from prmbook.config.model_settings import ModelSettings
from prmbook.data.answers import Checker
from prmbook.errors import PrmbookError
from prmbook.records import Question, Row, compute_digest
from prmbook.runner import serving
from prmbook.runner.cost_factory import ModelCostFactory
from prmbook.runner.run import Run
from prmbook.runner.search_methods import compute_code_identity, group_methods_by_need, load_methods
from prmbook.runner.search_replies import REPLIES_SCHEMA, ReplyLog, has_timeout, trace_requests
from prmbook.runner.search_validation import validate_methods
from prmbook.runner.search_values import CARDS_FILE, HEADS_FILE, ValueStore
from prmbook.runner.stages import Stage
from prmbook.search import sandbox
from prmbook.search.context import ScoreSource, SearchContext, StepPath, get_step_texts
from prmbook.search.core import run_method
from prmbook.search.cost_model import CostModel
from prmbook.search.methods import ABLATION, MethodSpec
from prmbook.search.methods.from_file import VALID_NEEDS
from prmbook.search.requests import Request, RequestHandler, run_searches
from prmbook.storage import run_directory
from prmbook.utils import file_io, hashes
lazy from prmbook.runner.search_models import SearchModels

MAX_CONCURRENT_PROBLEMS = 16


class SearchJob(NamedTuple):
    method: str
    budget: int
    question: Question
    code_identity: str

    @property
    def key(self) -> str:
        return run_directory.compute_search_key(*self)


class SearchStage(Stage):
    chapters = ("12_run_search",)
    folder_name = "search"
    lock_error_message = "Another run is searching in this output directory."

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        if not run.study.search:
            raise PrmbookError(f"The study {run.study.name} has no `search` section.")
        self.config = run.study.search
        self.cost_model = CostModel(ModelCostFactory(run))
        self.values_directory = BUILT_IN_VALUE_HEADS.get(self.config.values, Path(self.config.values))

    @cached_property
    def methods(self) -> dict[str, MethodSpec]:
        return load_methods(self.config)

    @cached_property
    def needs(self) -> dict[str, list[str]]:
        return group_methods_by_need(self.methods)

    @cached_property
    def code_identity(self) -> str:
        return compute_code_identity(self.config)

    @cached_property
    def values(self) -> ValueStore:
        return ValueStore(self.run, self.config, self.values_directory, self.needs)

    @property
    def base_model_digests(self) -> dict[str, str]:
        """The digests of the heads' base models, as cards.json stores them."""
        return self.values.base_model_digests

    def list_requirements(self) -> serving.ModelRequirements:
        """Return none if every search has an earlier result: a replay contacts a server only if a reply is missing."""
        models = [(model, needs) for model, needs in self._list_all_requirements() if get_deployment(model).is_remote]
        searched = {(row["method"], row["budget"], row["id"]) for row in self.load_rows().values()} if models else set()
        return [] if all((job.method, job.budget, job.question.id) in searched for job in self.jobs) else models

    def _list_all_requirements(self) -> serving.ModelRequirements:
        method_names = [*self.needs.get("log-probabilities", ()), *self.needs.get("judge", ())]
        requirements = {"continuing a reply": ["every method"]}
        requirements |= {"log-probabilities": list(dict.fromkeys(method_names))} if method_names else {}
        requirements |= serving.IMAGE_REQUIREMENTS if self.run.inputs.images else {}
        graders = {"prm": self.run.study.grader} | self.config.extra_graders
        models: serving.ModelRequirements = [(policy, requirements) for policy in self.config.policies]
        return models + [(grader, {}) for source, grader in graders.items() if source in self.needs]

    def load_model(self, store: bool = True) -> SearchModels:
        """Return the models, which load on first use. With `store`, served ones cache their replies in the stage."""

        def prepare_model(model: Backend, settings: ModelSettings) -> None:
            serving.check_requirements(model, settings, dict(self._list_all_requirements()).get(settings, {}))
            self.register_model(model)

        heads = load_file(self.values_directory / HEADS_FILE) if self.values.head_bases else {}
        return SearchModels(self.run, Checker(), heads, prepare_model if store else None)

    @cached_property
    def settings(self) -> Row:
        """Everything that a reply depends on. Models are identified by content."""
        run, study = self.run, self.run.study
        scorers = {source: run.get_grader_identity(grader).settings for source, grader in self.config.scorers.items()}
        return ({"scorers": scorers} if scorers else {}) | {
            "prm": run.get_grader_identity(study.grader).settings,
            "orm": self.config.orm and run.get_grader_identity(self.config.orm).settings,
            "policies": [get_policy_identity(policy) for policy in self.config.policies],
            "reward": self.config.reward,
            "heads": hashes.hash_files(
                filter(Path.exists, [self.values_directory / name for name in (HEADS_FILE, CARDS_FILE)])
            ),
            "retrieval": study.pool and run.index.get_identity(study.get_selection()),
            "sandbox": sandbox.get_identity() if self.config.code else None,
            "seed": study.seed,
            "max_depth": self.config.max_depth,
        }

    @property
    def rows_file(self) -> Path:
        return self.folder / f"results-{compute_digest(self.settings)}.jsonl"

    @property
    def replies_file(self) -> Path:
        return self.folder / f"replies-{compute_digest(self.settings)}.jsonl"

    @property
    def method_budgets(self) -> list[tuple[str, int]]:
        """Each method at each budget. The ablation's methods run only at the largest."""
        budgets = sorted(set(self.config.budgets))
        return [(name, budget) for name in self.methods for budget in (budgets[-1:] if name in ABLATION else budgets)]

    @property
    def jobs(self) -> list[SearchJob]:
        jobs = []
        for question in self.run.questions:
            jobs += [SearchJob(name, budget, question, self.code_identity) for name, budget in self.method_budgets]
        return jobs

    def validate(self) -> None:
        validate_methods(self.run, self.config, self.methods, self.values)
        if self.run.study.pool:
            self.run.index.pool  # noqa: B018 - reading the pool validates it
        for policy_index in range(len(self.config.policies)):
            self.cost_model.get_model_cost("sample", policy_index)  # raises if a model's size is unknown
        for source in self.needs.keys() & set(get_args(ScoreSource)):
            self.cost_model.get_model_cost(source, 0)
        if self.config.code:
            sandbox.check_sandbox()

    def extend_description(self, description: Row) -> None:
        description["search"] = {"results": self.rows_file.name, "runs": self.method_budgets}
        description["search"]["code"] = self.code_identity
        description["search"]["parts"] = {name: method.counter_names for name, method in self.methods.items()}
        if self.run.study.pool:
            self.run.index.extend_description(description)

    def load_rows(self) -> dict[str, Row]:
        return {row["key"]: row for row in self.read(self.rows_file, run_directory.SEARCH_SHAPE)}

    def pending(self) -> list[SearchJob]:
        """Return each job with no result, or with one that a timeout or a shorter context determined."""
        results, log = self.load_rows(), ReplyLog(self.run)
        jobs = [job for job in self.jobs if self.run.is_in_shard(job.question.problem)]
        return [job for job in jobs if job.key not in results or log.is_outdated(results[job.key])]

    def estimate_costs(self) -> Counter[str]:
        if "retrieve" in self.needs:
            self.run.index.load_index(self.run.study.retrieval.encoder)  # built here, so that no shard waits for it
        budgets: Counter[str] = Counter()
        for job in self.pending():
            budgets[job.question.problem] += job.budget
        return budgets

    def create_context(self, problem: str, budget: int) -> SearchContext:
        config, seed, cards = self.config, self.run.study.seed, self.values.cards
        return SearchContext(
            problem, budget, config.max_depth, len(config.policies), seed, cards, self.cost_model, config.code
        )

    def run_jobs(self, jobs: Sequence[SearchJob], handler: RequestHandler) -> Iterator[Row]:
        """Yield a result row for each job. Replies are stored on arrival, so an interrupted search can replay them."""
        log = ReplyLog(self.run)

        def handle_and_store(requests: Sequence[Request]) -> Sequence[Any]:
            if (kind := requests[0].kind) in VALID_NEEDS and kind not in self.needs:
                raise PrmbookError(f"A method in search.methods asks for '{kind}'. Add that to `needs` in its file.")
            replies = handler(requests)
            self.append(self.replies_file, [log.build_row(requests, replies)])
            return replies

        def start_searches() -> Iterator[tuple[tuple[SearchJob, SearchContext, set[Request]], Any]]:
            for job in jobs:
                context, requests = self.create_context(job.question.problem, job.budget), set[Request]()
                search = trace_requests(run_method(self.methods[job.method].search, context), requests)
                yield (job, context, requests), search

        max_concurrency = MAX_CONCURRENT_PROBLEMS * len(self.method_budgets)
        stored_replies = log.load_replies(self.read(self.replies_file, REPLIES_SCHEMA))
        results = run_searches(start_searches(), handle_and_store, stored_replies, max_concurrency)
        for (job, context, requests), path in results:
            yield _build_result_row(job, context, path, handler) | log.describe_limits(requests)

    def store_rows(self, rows: Iterable[Row]) -> None:
        file_io.write_json(self.rows_file.with_suffix(".json"), {"format": file_io.FORMAT} | self.settings)
        self.append(self.rows_file, rows)


def _build_result_row(job: SearchJob, context: SearchContext, path: StepPath, handler: RequestHandler) -> Row:
    # The gold answer is first used here, after the search has ended.
    request = Request("judge_answers", "", ("\n\n".join(get_step_texts(path)),), gold=job.question.answer or "")
    ((answer_check,),) = handler([request])
    return {
        "key": job.key,
        "method": job.method,
        "budget": job.budget,
        "id": job.question.id,
        "subset": job.question.subset,
        "steps": get_step_texts(path),
        "answer": answer_check["answer"],
        "correct": answer_check["correct"],
        "policy_tokens": round(context.policy_tokens),
        "grader_tokens": round(context.grader_tokens),
        "cut_short": context.is_truncated,
        "fired": dict(+context.fired),
        "tree": context.get_tree_rows(),
    } | ({"check_timed_out": True} if has_timeout([answer_check]) else {})
