"""`prmbook check`: probe each model of a study, and estimate the study's cost from a timed pilot."""

import shlex
import time
from collections.abc import Iterator, Sequence

from prmbook.backends.cost_estimates import estimate_sampling
from prmbook.backends.deployments import get_deployment
from prmbook.backends.protocols import CostEstimate, SamplingBackend, ScoringBackend
from prmbook.config.constants import BUILT_IN_MODELS
from prmbook.config.model_settings import GraderSettings, PolicySettings
from prmbook.data.candidates import split_candidate_steps
from prmbook.engine.parity_check import SAMPLE_PROBLEM
from prmbook.grading import grade
from prmbook.model import load_grader, load_policy
from prmbook.records import ScoreRequest, Solution
from prmbook.runner.arm_stage import ArmStage
from prmbook.runner.candidate_stage import CandidateStage
from prmbook.runner.run import Run
from prmbook.runner.search_stage import SearchStage
from prmbook.runner.stage_runner import probe_servers
from prmbook.runner.study_loader import resolve_grader
from prmbook.runner.time_estimates import estimate_search, estimate_training
from prmbook.runner.training_stage import TrainingStage
from prmbook.scoring import THRESHOLD
from prmbook.utils.model_registry import CAVEAT
lazy from prmbook.training.trainable_model import TrainableModel
lazy from prmbook.training.trainer import Trainer

CORRECT_STEP, WRONG_STEP = "We add: 7 + 5 = 12.", "We add: 7 + 5 = 15."
SERVER_SAMPLE_COUNT = 1000  # from this many samples on a GPU, `check` advises a server
SERVER_URL = "http://127.0.0.1:8000/v1"  # vLLM's default
NOTEBOOK_SECONDS = 3.0  # a notebook's overhead, measured on a laptop-class CPU


def probe_verdicts(grader: ScoringBackend) -> Iterator[str]:
    """Yield the verdicts on a right and a wrong step. Bad verdicts are no error: an untrained checkpoint must run."""
    verdicts = []
    for step in (CORRECT_STEP, WRONG_STEP):
        (scores,) = grade(grader, SAMPLE_PROBLEM, [step]).steps
        verdicts.append("rejects" if grader.contract.scoring.should_stop(scores, THRESHOLD) else "accepts")
    warning = "" if verdicts == ["accepts", "rejects"] else " WARNING: its verdicts look unreliable."
    yield f"It {verdicts[0]} a right step and {verdicts[1]} a wrong one.{warning}"


def _describe_fast_path(policy: SamplingBackend) -> Iterator[str]:
    if (error := policy.check_fast_path()) is not None:
        yield f"Policy {policy.settings.model}: its fast path is within {error:.1e} of the plain loop."


def describe_server_command(settings: PolicySettings, sample_count: int) -> str:
    """Return the advice to sample on a vLLM server, which has CUDA graphs and a paged KV cache."""
    command, overrides = ["vllm", "serve", settings.model], [f"server={SERVER_URL}"]
    if settings.revision:
        command += ["--revision", settings.revision]
    if settings.adapter:
        command += ["--enable-lora", "--lora-modules", f"adapter={settings.adapter}"]
        overrides += ["model=adapter", "adapter=null"]
    options = " ".join(f"--set best_of_n.policy.{override}" for override in overrides)
    return (
        f"{sample_count:,} samples on a GPU belong on a vLLM server. Start `{shlex.join(command)}`, then add "
        f"`{options}`. If a local grader shares that GPU, give vLLM a lower --gpu-memory-utilization."
    )


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"


class StudyChecker:
    """The pilots of a run. Each yields lines for the terminal, and frees its models before the next loads its own."""

    def __init__(self, run: Run, seconds: float) -> None:
        self.run, self.study = run, run.study
        self.pilot_seconds = seconds / max(sum(stage.folder_name != "index" for stage in run.stages), 1)
        self.costs = [CostEstimate(5 * NOTEBOOK_SECONDS, 0)]  # the analysis
        # Until the candidates are sampled, scoring is estimated on the pilot's samples and multiplied by `scale`.
        self.solutions, self.scale, self.is_pilot_truncated = run.solutions, 1.0, False

    def _add_cost(self, label: str, cost: CostEstimate, load_seconds: float) -> str:
        """Add `cost` to the total, and return a line that describes it."""
        cost.seconds += load_seconds + NOTEBOOK_SECONDS
        self.costs.append(cost)
        maximum = f" (at most {cost.max_tokens:,.0f})" if cost.max_tokens else ""
        qualifier = "at most" if cost.is_upper_bound else "about"
        return f"{label}: {qualifier} {cost.tokens:,.0f} tokens{maximum}, {format_duration(cost.seconds)}."

    def check_sampling(self, stage: CandidateStage, settings: PolicySettings) -> Iterator[str]:
        start, prompts = time.monotonic(), stage.pending()
        policy = load_policy(settings, self.study.seed, self.run.images)
        load_seconds = time.monotonic() - start
        yield from _describe_fast_path(policy)
        cost, samples = estimate_sampling(policy, prompts, self.pilot_seconds)
        yield self._add_cost("Sampling", cost, load_seconds)
        is_servable = settings.model not in BUILT_IN_MODELS
        if policy.device.startswith("cuda") and is_servable and len(prompts) >= SERVER_SAMPLE_COUNT:
            yield describe_server_command(settings, len(prompts))
        self.solutions = [
            Solution(f"pilot-{index}", sample.prompt.problem, split_candidate_steps(sample.text))
            for index, sample in enumerate(samples)
        ]
        total_to_pending = stage.candidate_count * len(self.run.inputs.questions) / len(prompts)
        self.scale = total_to_pending * cost.tokens / max(sum(sample.tokens for sample in samples), 1)
        self.is_pilot_truncated = cost.is_upper_bound

    def _estimate_arm(self, grader: ScoringBackend, arm: str, requests: Sequence[ScoreRequest]) -> CostEstimate:
        cost = grader.estimate_cost(requests, self.pilot_seconds, sample_key=arm)
        scale, is_upper_bound = self.scale, cost.is_upper_bound or self.is_pilot_truncated
        return CostEstimate(scale * cost.seconds, scale * cost.tokens, scale * cost.max_tokens, is_upper_bound)

    def check_grader(self, settings: GraderSettings) -> Iterator[str]:
        requests_by_arm = {
            stage.arm: stage.build_requests() if self.run.solutions else stage.build_trial_requests(self.solutions)
            for stage in self.run.stages
            if isinstance(stage, ArmStage) and stage.resolved_arm.grader == settings
        }
        is_remote = get_deployment(settings).is_remote
        placement = f"on {settings.host}" if is_remote else f"at {settings.precision}"
        yield f"Grader {settings.model} {placement}, contract {settings.contract}."
        if settings.model in BUILT_IN_MODELS:
            yield CAVEAT
        start = time.monotonic()
        grader = load_grader(**settings.non_default_keys, batch_tokens=self.study.batch_tokens)
        load_seconds = time.monotonic() - start
        yield from grader.describe_diagnostics(self.solutions)
        if not settings.is_critic and (not is_remote or not requests_by_arm or any(requests_by_arm.values())):
            yield from probe_verdicts(grader)
        for arm, requests in requests_by_arm.items():
            if requests:
                yield self._add_cost(f"Arm {arm}", self._estimate_arm(grader, arm, requests), load_seconds)
            else:
                yield f"Arm {arm}: finished."

    def check_search(self, stage: SearchStage) -> Iterator[str]:
        start, jobs = time.monotonic(), stage.pending()
        models = stage.load_model(store=False)
        models.preload_models(stage.needs)
        load_seconds = time.monotonic() - start
        for policy in models.policies:
            yield from _describe_fast_path(policy)
        yield self._add_cost("Searching", estimate_search(stage, jobs, models, self.pilot_seconds), load_seconds)

    def check_training(self, stage: TrainingStage) -> Iterator[str]:
        start = time.monotonic()
        training, held_out = stage.load_examples()
        batches = stage.build_batches(stage.tokenize_examples(training))
        yield f"Study {self.study.name} is valid: {sum(map(len, batches)):,} examples in {len(batches):,} updates."
        trainer = Trainer(TrainableModel(stage.config, stage.tokenizer, stage.contract), len(batches))
        load_seconds = time.monotonic() - start
        cost = estimate_training(trainer, batches, stage.tokenize_examples(held_out), self.pilot_seconds)
        yield self._add_cost("Training", cost, load_seconds)


def check_study(run: Run, seconds: float = 60) -> Iterator[str]:
    """Yield lines for the terminal. Each stage is piloted for its share of `seconds`; no score is stored."""
    study, checker, stage = run.study, StudyChecker(run, seconds), run.stages[0]
    yield from dict.fromkeys(probe_servers(run.stages))
    if isinstance(stage, TrainingStage):
        yield from checker.check_training(stage) if stage.pending() else [f"Study {study.name} is finished."]
    elif isinstance(stage, SearchStage):
        jobs = stage.pending()
        yield f"Study {study.name} is valid: {len(jobs):,} searches, on {sum(job.budget for job in jobs):,} tokens."
    elif isinstance(stage, CandidateStage) and stage.policy and stage.pending():
        yield f"Study {study.name} is valid: {len(stage.pending()):,} candidates to sample."
        yield from checker.check_sampling(stage, stage.policy)
    else:
        step_count = sum(len(solution.steps) for solution in run.solutions)
        yield f"Study {study.name} is valid: {len(run.solutions):,} solutions, {step_count:,} steps."
    graders = [resolve_grader(study, settings) for settings in study.models if isinstance(settings, GraderSettings)]
    for settings in () if study.training else dict.fromkeys(graders):
        yield from checker.check_grader(settings)
    if isinstance(stage, SearchStage) and stage.pending():
        yield from checker.check_search(stage)
    total = format_duration(sum(cost.seconds for cost in checker.costs))
    if any(cost.is_upper_bound for cost in checker.costs):
        yield f"Estimated time: at most {total}. The pilot ended early; more --seconds gives a closer figure."
    else:
        yield f"Estimated time: {total}{', with the index now built' if study.uses_pool else ''}."
