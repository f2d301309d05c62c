"""Estimate the duration of training and search by extrapolating from a timed pilot. Nothing is stored."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from prmbook.backends.cost_estimates import TOKEN_COUNT_SAMPLE_SIZE
from prmbook.backends.protocols import CostEstimate
from prmbook.records import compute_digest
from prmbook.runner.search_stage import SearchJob, SearchStage
from prmbook.search.core import run_method
from prmbook.search.requests import Request, RequestHandler, run_searches
from prmbook.training.batches import TokenizedExample, split_micro_batches
lazy from prmbook.training.trainer import Trainer


def estimate_training(
    trainer: Trainer, batches: Sequence[list[TokenizedExample]], held_out: list[TokenizedExample], seconds: float
) -> CostEstimate:
    def count_tokens(batch: list[TokenizedExample]) -> int:
        return sum(len(tree.tokens) for tree, _ in split_micro_batches(batch, trainer.model.pass_tokens))

    trainer.compute_gradients(batches[0][:1])  # warm-up
    start, pilot_tokens = time.monotonic(), 0
    for batch in batches:
        trainer.compute_gradients(batch)
        pilot_tokens += count_tokens(batch)
        if time.monotonic() - start > seconds:
            break
    seconds_per_token = (time.monotonic() - start) / pilot_tokens
    counted_batches = batches[:TOKEN_COUNT_SAMPLE_SIZE]
    tokens = sum(map(count_tokens, counted_batches)) * len(batches) / len(counted_batches)
    evaluation_tokens = (trainer.settings.evaluations + 1) * count_tokens(held_out)
    return CostEstimate((tokens + evaluation_tokens / 2) * seconds_per_token, tokens)  # evaluation is forward-only


def estimate_search(
    stage: SearchStage, jobs: Sequence[SearchJob], handler: RequestHandler, seconds: float
) -> CostEstimate:
    """Extrapolate from the share of their budgets that the searches of two problems spend within `seconds`."""
    question_ids = sorted({job.question.id for job in jobs}, key=compute_digest)[:2]
    pilot_jobs = [job for job in jobs if job.question.id in question_ids]
    contexts = {job: stage.create_context(job.question.problem, job.budget) for job in pilot_jobs}
    start, finished = time.monotonic(), set()
    spent_tokens, elapsed = 0, 0.0  # as of the last round that was charged

    def count_spent_tokens() -> int:
        return sum(
            job.budget if job in finished else min(round(contexts[job].total_tokens), job.budget) for job in contexts
        )

    def handle_until_timeout(requests: Sequence[Request]) -> Sequence[Any]:
        nonlocal spent_tokens, elapsed
        if count_spent_tokens() > spent_tokens:
            spent_tokens, elapsed = count_spent_tokens(), time.monotonic() - start
            if elapsed > seconds:
                raise TimeoutError
        return handler(requests)

    searches: Any = {job: run_method(stage.methods[job.method].search, context) for job, context in contexts.items()}
    with suppress(TimeoutError):
        for job, _ in run_searches(searches, handle_until_timeout):
            finished.add(job)
        spent_tokens, elapsed = count_spent_tokens(), time.monotonic() - start
    total_budget = sum(job.budget for job in jobs)
    return CostEstimate(total_budget * elapsed / spent_tokens, total_budget)
