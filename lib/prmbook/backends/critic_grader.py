"""A grader that samples written critiques from a policy, and takes their vote."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from prmbook.backends.cost_estimates import estimate_sampling
from prmbook.backends.protocols import CostEstimate, SamplingBackend, ScoringBackend, ServerIdentity
from prmbook.contracts.critic_contract import CriticContract
from prmbook.records import CompletionOutput, GenerationRequest, Row, ScoreRequest
from prmbook.scoring import NO_ANSWER


def find_last_box(text: str) -> str | None:
    boxes = re.findall(r"\\boxed\{([^{}]*+)[{}]", text)
    return boxes[-1].strip() if boxes else None


def compute_verdict(outputs: Sequence[CompletionOutput], step_count: int) -> int:
    """Return the most common boxed index among the finished `outputs`; on a tie, the first."""
    boxes = [find_last_box(output.text) for output in outputs if output.finished]
    votes = Counter(box for box in boxes if box is not None)
    try:
        index = int(votes.most_common(1)[0][0])
    except IndexError, ValueError:
        return NO_ANSWER
    return index if -1 <= index < step_count else NO_ANSWER


class CriticGrader(ScoringBackend):
    """A grader that samples `votes` critiques from `writer`, which is a local or a served policy."""

    contract: CriticContract

    def __init__(self, writer: SamplingBackend, contract: CriticContract, votes: int = 1) -> None:
        self.policy, self.contract, self.votes = writer, contract, votes

    @property
    def device(self) -> str:
        return self.policy.device

    def fetch_server_identity(self) -> ServerIdentity | None:
        return self.policy.fetch_server_identity()

    def use_reply_cache(self, replies: dict[str, Row], append_reply: Callable[[Row], None]) -> None:
        self.policy.use_reply_cache(replies, append_reply)

    def estimate_cost(self, requests: Sequence[ScoreRequest], pilot_seconds: float, sample_key: str) -> CostEstimate:
        generations = [generation for request in requests for generation in self.build_requests(request)]
        return estimate_sampling(self.policy, generations, pilot_seconds)[0]

    def find_missing_capabilities(self, required: Iterable[str] = ()) -> list[str]:
        return self.policy.find_missing_capabilities()

    def build_requests(self, request: ScoreRequest) -> list[GenerationRequest]:
        message = self.contract.build_message(request, self.policy.escape_special_tokens)
        return [GenerationRequest(message, index) for index in range(self.votes)]

    def score(self, requests: Iterable[ScoreRequest]) -> Iterator[Row]:
        requests_by_message, generations = defaultdict(list), []
        for request in requests:
            generations += self.build_requests(request)
            requests_by_message[generations[-1].problem].append(request)
        outputs_by_message = defaultdict(list)
        for output in self.policy.sample(list(dict.fromkeys(generations))):  # equal solutions are sampled once
            message = output.prompt.problem
            outputs_by_message[message].append(output)
            if len(outputs_by_message[message]) == self.votes:
                outputs = sorted(outputs_by_message.pop(message), key=lambda output: output.prompt.sample_index)
                yield from (_build_row(request, outputs) for request in requests_by_message[message])


def _build_row(request: ScoreRequest, outputs: Sequence[CompletionOutput]) -> Row:
    """Return the row of `request`. Steps before the predicted error score 1 and the rest 0; with no verdict, all 0."""
    if any(output.prompt_was_too_long for output in outputs):
        return request.row([]) | {"skipped": "too long for the critic's context"}
    step_count = len(request.solution.steps)
    prediction, steps = compute_verdict(outputs, step_count), []
    for index in range(request.start, step_count):
        reference_ids = [step.id for step in request.references[index]] if request.references else []
        steps.append({"references": reference_ids, "score": float(prediction == -1 or index < prediction)})
    critiques = []
    for output in outputs:
        critique = {"text": output.text, "finished": output.finished, "index": compute_verdict([output], step_count)}
        critique |= {"prompt_tokens": output.prompt_tokens, "tokens": output.tokens}
        critiques.append(critique | {"out_of_room": output.out_of_room and not output.finished})
    return request.row(steps) | {"prediction": prediction, "critiques": critiques}
