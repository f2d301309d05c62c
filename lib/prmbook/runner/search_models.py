"""Handle a search's requests with real models, each loaded on first use."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any

import torch

from prmbook.backends.deployments import get_deployment
from prmbook.backends.protocols import Backend, SamplingBackend, ScoringBackend, score_last_steps
from prmbook.config.model_settings import GraderSettings, ModelSettings
from prmbook.contracts.search_prompts import IN_PYTHON, format_insight
from prmbook.data.answers import Checker
from prmbook.engine.checkpoint import ScoreHead, Tensors
from prmbook.errors import PrmbookError
from prmbook.model import load_grader, load_policy
from prmbook.records import ContextLimitedScore, GenerationRequest, append_hint, is_context_limited
from prmbook.retriever import Embedding, MultiModalRanker, ReferenceIndex, Vectors
from prmbook.runner.cost_factory import POLICY_HEADS, PRM_HEADS, get_policy_heads
from prmbook.runner.run import Run
from prmbook.search import sandbox
from prmbook.search.requests import GeneratedStep, Request

INSIGHT_COUNT = 6


class SearchModels:
    """A `RequestHandler`. `heads` holds the weights of the value heads."""

    def __init__(
        self,
        run: Run,
        checker: Checker,
        heads: Tensors,
        on_load: Callable[[Backend, ModelSettings], None] | None = None,
    ) -> None:
        assert run.study.search
        self.run, self.config, self.checker, self.heads = run, run.study.search, checker, heads
        self.on_load = on_load or (lambda model, settings: None)
        self.head_names = {*POLICY_HEADS, *PRM_HEADS} - self.config.extra_graders.keys()
        self._scorers: dict[str, ScoringBackend] = {}

    @cached_property
    def policies(self) -> list[SamplingBackend]:
        policies = [load_policy(settings, self.run.study.seed, self.run.images) for settings in self.config.policies]
        for policy in policies:
            self._prepare_model(policy, policy.settings)
        return policies

    @cached_property
    def prm(self) -> ScoringBackend:
        return self._load_grader(self.run.study.grader)

    @cached_property
    def _value_model(self) -> SamplingBackend:
        settings = self.config.value_model
        return load_policy(settings, images=self.run.images) if settings else self.policies[0]

    def _load_grader(self, settings: GraderSettings) -> ScoringBackend:
        study = self.run.study
        grader = load_grader(**settings.non_default_keys, seed=study.seed, batch_tokens=study.batch_tokens)
        self._prepare_model(grader, settings)
        return grader

    def _prepare_model(self, model: Backend, settings: ModelSettings) -> None:
        model.reserve_search_cache()
        self.on_load(model, settings)

    def preload_models(self, needs: Collection[str]) -> None:
        """Load the models for `needs` now, so that a later timing excludes their loading."""
        self.policies  # noqa: B018
        for source in {"prm", "orm", *POLICY_HEADS, *PRM_HEADS} & set(needs):
            self._get_scorer(source)
        if "retrieve" in needs:
            self._retrieve_insights([Request("retrieve", "?", ())])

    def _attach_head(self, source: str, head: torch.nn.Module) -> ScoringBackend:
        base_model: Backend = self._value_model if source in get_policy_heads(self.run) else self.prm
        return base_model.attach_head(head)

    def _load_scorer(self, source: str) -> ScoringBackend:
        if source in self.head_names:
            head = ScoreHead([(self.heads[f"{source}.weight"], self.heads[f"{source}.bias"])])
            return self._attach_head(source, head)
        return self._load_grader(self.config.extra_graders[source]) if source in self.config.extra_graders else self.prm

    def _get_scorer(self, source: str) -> ScoringBackend:
        if source not in self._scorers:
            self._scorers[source] = self._load_scorer(source)
        return self._scorers[source]

    def compute_features(self, requests: Sequence[Request]) -> list[list[float] | None]:
        """Return the hidden state that a value head would read for each request, to train the head on."""
        grader = self._attach_head(requests[0].kind, torch.nn.Identity())
        name = grader.contract.scoring.scores[-1]
        rows = score_last_steps(grader, [(request.problem, request.steps) for request in requests])
        return [row["steps"][0][name] if row["steps"] else None for row in rows]

    def _score_paths(self, requests: Sequence[Request]) -> list[float]:
        source, paths = requests[0].kind, [(request.problem, request.steps) for request in requests]
        if source == "judge":
            return self.policies[requests[0].model].judge(paths)
        grader = self._get_scorer(source)
        scoring, scores = grader.contract.scoring, []
        for row in score_last_steps(grader, paths):
            step = row["steps"][0] if row["steps"] else None
            if step is None:
                score = 0.0  # the grader returned no score for this path
            elif source in self.head_names:
                score = step[scoring.scores[-1]]
            else:
                score = scoring.get_soft_reward(step) if self.config.reward == "soft" else scoring.get_probability(step)
            scores.append(ContextLimitedScore(score) if is_context_limited(row) else score)
        return scores

    def _sample_steps(self, requests: Sequence[Request]) -> list[GeneratedStep]:
        policy, replies = self.policies[requests[0].model], []
        prompts = [
            GenerationRequest(append_hint(request.problem, request.hint), request.sample_index, request.steps)
            for request in requests
        ]
        steps = {step.prompt: step for step in policy.sample(prompts, one_step=True)}
        for prompt in prompts:
            step = steps[prompt]
            if get_deployment(policy.settings).is_remote and step.prompt_was_too_long and not prompt.steps:
                self._reject_oversized_problem(prompt.problem)
            tokens = max(step.tokens, 1)  # every request has a cost, so a search with a full context terminates
            finished, out_of_room = step.finished or step.out_of_room, step.out_of_room and not step.finished
            replies.append(GeneratedStep(step.text, tokens, step.log_probability, finished, out_of_room))
        return replies

    def _reject_oversized_problem(self, text: str) -> None:
        """Raise if `text`, which exceeds the server's context, is a bare problem: it would get no answer to judge."""
        for question in self.run.questions:
            if text in (question.problem, append_hint(question.problem, IN_PYTHON)):
                raise PrmbookError(f"The problem '{question.id}' is too long for the server's context.")

    def _embed_image(self, image: str) -> Vectors:
        """Return the mean of the patch embeddings of `image`, from the vision model's encoder."""
        return self._value_model.embed_image(image).float().mean(0).cpu().numpy()

    @cached_property
    def _index(self) -> ReferenceIndex:
        index = self.run.index.load_index(self.run.study.retrieval.encoder)
        if not (self.run.inputs.images and self.run.index.images):
            return index
        assert isinstance(index.embedding, Embedding)
        return ReferenceIndex(index.pool, MultiModalRanker(index.embedding, index.questions, self._embed_image))

    def _retrieve_insights(self, requests: Sequence[Request]) -> list[list[str]]:
        if not self.run.study.pool:  # annotation then runs without hints; a search study has failed validation
            return [[] for _ in requests]
        selection = self.run.study.get_selection().model_copy(update={"only": "correct", "count": INSIGHT_COUNT})
        index = self._index
        problems = index.encode_queries([request.problem for request in requests])
        queries = index.encode_queries([" ".join([request.problem, *request.steps]) for request in requests])
        insights = []
        for request, problem, query in zip(requests, problems, queries, strict=True):
            neighbourhood = index.find_neighbourhood(request.problem, problem, selection)
            step_indices = index.find_nearest_steps(neighbourhood, query, selection)
            insights.append([format_insight(index.pool[step_index].step) for step_index in step_indices])
        return insights

    def __call__(self, requests: Sequence[Request]) -> Sequence[Any]:
        kind = requests[0].kind
        if kind == "judge_answers":
            return [self.checker.judge(request.gold or None, request.steps) for request in requests]
        if kind == "run":
            return sandbox.run_programs([request.steps for request in requests])
        if kind == "sample":
            return self._sample_steps(requests)
        return self._retrieve_insights(requests) if kind == "retrieve" else self._score_paths(requests)
