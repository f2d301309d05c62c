"""Estimate a back end's time and tokens from a short pilot. Nothing is stored."""

import time
from collections.abc import Sequence

import numpy as np

from prmbook.backends.protocols import CostEstimate, SamplingBackend
from prmbook.engine.parity_check import SAMPLE_PROBLEM
from prmbook.engine.prefix_tree import PrefixTree
from prmbook.engine.scheduler import ScoringModel, build_step_prompts
from prmbook.records import CompletionOutput, GenerationRequest, Row, ScoreRequest, Solution, compute_digest
from prmbook.scoring import Scoring

TOKEN_COUNT_SAMPLE_SIZE = 300  # tokens are counted on this many, and scaled
PILOT_GROWTH_FACTOR = 4  # of a sampling pilot's batch size or length, between attempts


def _count_new_tokens(grader: ScoringModel, request: ScoreRequest) -> np.ndarray:
    """Return the number of tokens that each step of `request` adds to the prefix tree."""
    tree = PrefixTree()
    tree.add(grader.contract.build_prompts("?", ["?"]))  # the instruction is computed once for all
    sizes = [len(tree.tokens)]
    for step in build_step_prompts(grader.contract, request):
        tree.add(step.prompts)
        sizes.append(len(tree.tokens))
    return np.diff(sizes)


def _classify_step(label: int | None, index: int) -> str:
    if label == index:
        return "error"
    return "first" if index == 0 else "later"


def _estimate_stop_rates(scoring: Scoring, pilot_rows: list[Row], requests: list[ScoreRequest]) -> dict[str, float]:
    """Return how often scoring stopped at each kind of step, shrunk towards the overall rate."""
    requests_by_id = {request.solution.id: request for request in requests}
    stops: dict[str, list[bool]] = {"error": [], "first": [], "later": []}
    for row in pilot_rows:
        request = requests_by_id[row["id"]]
        for index, step in enumerate(row["steps"], start=request.start):
            stops[_classify_step(row["label"], index)].append(scoring.should_stop(step, request.stop_below))
    overall_rate = sum(map(sum, stops.values())) / max(sum(map(len, stops.values())), 1)
    return {kind: (sum(outcomes) + overall_rate) / (len(outcomes) + 1) for kind, outcomes in stops.items()}


def _measure_throughput(grader: ScoringModel) -> float:
    start, tokens_before = time.monotonic(), grader.computed_tokens
    list(grader.score([ScoreRequest(Solution("probe", SAMPLE_PROBLEM, ("We add: 7 + 5 = 12.",) * 8))]))
    return (grader.computed_tokens - tokens_before) / (time.monotonic() - start)


def estimate_scoring(grader: ScoringModel, requests: Sequence[ScoreRequest], seconds: float, key: str) -> CostEstimate:
    """Return an estimate from a pilot of about `seconds` on a sample of `requests`, which `key` seeds."""
    grader.reset_prefix_cache()
    pilot_tokens = seconds * _measure_throughput(grader)
    shuffled = sorted(requests, key=lambda request: compute_digest("check", key, request.solution.id))
    sample = shuffled[:TOKEN_COUNT_SAMPLE_SIZE]
    costs = [_count_new_tokens(grader, request) for request in sample]
    totals = np.array([cost.sum() for cost in costs])
    pilot_rows: list[Row] = []
    tokens, computed_share = 0, 1.0
    start, tokens_before = time.monotonic(), grader.computed_tokens
    while len(pilot_rows) < len(sample) and tokens < pilot_tokens / 2:
        expected = computed_share * totals[len(pilot_rows) :].cumsum()
        count = max(int(np.searchsorted(expected, pilot_tokens - tokens)), 1)
        pilot_rows += grader.score(sample[len(pilot_rows) : len(pilot_rows) + count])
        tokens = grader.computed_tokens - tokens_before
        computed_share = max(tokens, 1) / totals[: len(pilot_rows)].sum()
    seconds_per_token = (time.monotonic() - start) / max(tokens, 1)

    stop_rates, expected_tokens = _estimate_stop_rates(grader.contract.scoring, pilot_rows, sample), 0.0
    for request, cost in zip(sample, costs, strict=True):
        reach_probability = 1.0
        for index, step_tokens in enumerate(cost, start=request.start):
            expected_tokens += reach_probability * step_tokens
            reach_probability *= 1 - stop_rates[_classify_step(request.solution.label, index)]
    scale = len(requests) / len(sample)
    return CostEstimate(scale * expected_tokens * seconds_per_token, scale * expected_tokens, scale * totals.sum())


def estimate_sampling(
    policy: SamplingBackend, requests: Sequence[GenerationRequest], seconds: float
) -> tuple[CostEstimate, list[CompletionOutput]]:
    """Return the estimate and the pilot's outputs. Within `seconds` it grows to a full batch, then to full length."""
    settings, deadline = policy.settings, time.monotonic() + seconds
    shuffled = sorted(requests, key=lambda request: compute_digest("check", request.problem, request.sample_index // 8))
    batch_size = min(settings.batch_size, len(shuffled))
    count, length = min(2, batch_size), min(16, settings.max_new_tokens)
    while True:
        policy.settings, start = settings.model_copy(update={"max_new_tokens": length}), time.monotonic()
        outputs = list(policy.sample(shuffled[:count]))
        policy.settings, elapsed = settings, time.monotonic() - start
        truncated_count = sum(output.tokens >= length and not output.finished for output in outputs)
        is_truncated = truncated_count > 0 and length < settings.max_new_tokens
        if time.monotonic() + PILOT_GROWTH_FACTOR * elapsed > deadline or (count == batch_size and not is_truncated):
            break
        if count < batch_size:
            count = min(PILOT_GROWTH_FACTOR * count, batch_size)
        else:
            length = min(PILOT_GROWTH_FACTOR * length, settings.max_new_tokens)
    output_tokens = max(sum(output.tokens for output in outputs), 1)
    tokens = (output_tokens + truncated_count * (settings.max_new_tokens - length)) * len(requests) / count
    is_upper_bound = is_truncated or count < batch_size
    return CostEstimate(tokens * elapsed / output_tokens, tokens, is_upper_bound=is_upper_bound), outputs
