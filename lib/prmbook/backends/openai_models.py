"""The sampling and scoring back ends for a model on an OpenAI-compatible server."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from time import monotonic

from prmbook.backends import openai_messages as messages
from prmbook.backends.openai_client import OpenAIClient
from prmbook.backends.openai_probes import CHAT_PATH, CONTINUE_OPTIONS, MAX_LOGPROBS, NEUTRAL_OPTIONS, ServerProbe
from prmbook.backends.protocols import Backend, CostEstimate, SamplingBackend, ScoringBackend, ServerIdentity
from prmbook.contract import Contract
from prmbook.contracts.policy_contracts import JudgeContract
from prmbook.engine.scheduler import score_sequentially
from prmbook.errors import ContextLengthError, PrmbookError, RequestRejectedError
from prmbook.records import CompletionOutput, ContextLimitedScore, GenerationRequest, Row, ScoreRequest, compute_digest
from prmbook.utils.images import Images, find_image_names, strip_image_markers, to_data_url
from prmbook.utils.tokenizer import escape_control_markup
lazy from prmbook.config.model_settings import GraderSettings, PolicySettings
lazy from prmbook.records import TokenizedPrompt


def _is_out_of_context(reply: Row, max_new_tokens: int, one_step: bool) -> bool:
    """Return whether the server's context length truncated `reply`, and not `max_new_tokens`."""
    is_truncated = "truncated" in reply if one_step else not reply["finished"] and "filtered" not in reply
    return is_truncated and reply["tokens"] < max_new_tokens


def compute_good_probability(top_logprobs: Row, good: str, bad: str) -> float:
    """Return P(`good`) against P(`bad`). A token that is missing from `top_logprobs` gets its upper bound."""
    probs = {token: max(math.exp(logprob), 1e-300) for token, logprob in top_logprobs.items()}
    upper_bound = max(min(1 - sum(probs.values()), *probs.values()), 1e-30)
    good_prob, bad_prob = probs.get(good, upper_bound), probs.get(bad, upper_bound)
    return good_prob / (good_prob + bad_prob)


class _ServedModel(Backend):
    client: OpenAIClient

    @property
    def device(self) -> str:
        return f"{self.client.host}, serving {self.client.model_description}"

    def fetch_server_identity(self) -> ServerIdentity:
        return ServerIdentity(self.client.host, self.client.settings.model, self.client.model_description)

    def use_reply_cache(self, replies: dict[str, Row], append_reply: Callable[[Row], None]) -> None:
        self.client.cached_replies, self.client.append_reply = replies, append_reply


class ServedPolicy(_ServedModel, SamplingBackend):
    def __init__(self, settings: PolicySettings, seed: int = 0, images: Images | None = None) -> None:
        self.settings, self.seed, self.client = settings, seed, OpenAIClient(settings)
        self.probe, images = ServerProbe(self.client), {} if images is None else images
        self._get_url = lru_cache(settings.batch_size)(lambda name: to_data_url(images[name], settings.image_size))

    def find_missing_capabilities(self, required: Iterable[str] = ()) -> list[str]:
        missing = ["top_k"] if not self.probe.extra_options and self.settings.top_k else []
        if self.probe.extra_options and self.settings.temperature and self.probe.ignores_top_k:
            missing.append("control of sampling (it accepts `top_k` and ignores it, so only temperature 0 is reliable)")
        if "continuing a reply" in required and not self.probe.supports_continuation:
            missing.append("continuing a reply")
        if "log-probabilities" in required and not self.probe.supports_logprobs:
            missing.append("log-probabilities")
        if "seeing images" in required and not self.probe.supports_images:
            missing.append("seeing images")
        return missing

    def _build_message(self, role: str, text: str) -> Row:
        if role == "system":  # configuration, not users' text
            return {"role": role, "content": text}
        if role == "user" and (names := find_image_names(text)):
            text = escape_control_markup(strip_image_markers(text))
            return {"role": role, "content": messages.build_content_parts(text, map(self._get_url, names))}
        return {"role": role, "content": escape_control_markup(text)}

    def _build_payload(self, request: GenerationRequest) -> Row:
        texts = {"system": self.settings.system_text, "user": request.problem, "assistant": request.reply_prefix}
        payload: Row = {"messages": [self._build_message(role, text) for role, text in texts.items() if text]}
        payload |= self.probe.extra_options | (CONTINUE_OPTIONS if request.steps else {})
        payload |= {"temperature": self.settings.temperature, "top_p": self.settings.top_p or 1.0}
        payload |= {"top_k": self.settings.top_k} if self.settings.top_k else {}
        # One request per sample instead of `n`, so that a sample depends only on its own seed.
        return payload | {"seed": int(compute_digest(self.seed, *request), 16) % 2**31}

    def _fetch_reply(self, request: GenerationRequest, one_step: bool, **options: int) -> Row:
        def is_cacheable(reply: Row) -> bool:
            return not _is_out_of_context(reply, self.settings.max_new_tokens, one_step)

        payload = self._build_payload(request) | options
        if not one_step:  # without log-probabilities, which slow the server and which only searches use
            reply = self.client.send_request(CHAT_PATH, payload, messages.parse_chat_response, is_cacheable)
            if request.steps and self.probe.echoes_prefix:
                return reply | {"text": reply["text"].removeprefix(escape_control_markup(request.reply_prefix))}
            return reply
        payload |= {"stream": True} | ({"logprobs": True, "top_logprobs": 1} if self.probe.supports_logprobs else {})
        parse_stream = partial(messages.parse_step_stream, needs_logprobs=self.probe.supports_logprobs)
        return self.client.send_request(CHAT_PATH, payload, parse_stream, is_cacheable)

    def _sample_request(self, request: GenerationRequest, one_step: bool) -> CompletionOutput:
        max_tokens = self.settings.max_new_tokens
        self.probe.check_no_truncation(self.settings.system_text + request.problem + request.reply_prefix, max_tokens)
        # vLLM and SGLang reject a max_tokens that exceeds the context. Without it, they generate to the context's end.
        for options in ({"max_tokens": max_tokens}, {}):
            try:
                reply = self._fetch_reply(request, one_step, **options)
            except ContextLengthError:
                continue
            return CompletionOutput(
                request,
                reply["text"].strip(),
                reply["tokens"],
                reply.get("log_probability"),
                reply["finished"],
                out_of_room=_is_out_of_context(reply, max_tokens, one_step),
                prompt_tokens=reply.get("prompt_tokens"),
            )
        return CompletionOutput(request, "", 0, 0.0, finished=False, out_of_room=True)

    def sample(self, requests: Sequence[GenerationRequest], one_step: bool = False) -> Iterator[CompletionOutput]:
        required = ["continuing a reply"] if one_step or any(request.steps for request in requests) else []
        if missing := self.find_missing_capabilities(required):
            raise PrmbookError(f"The server {self.client.host} lacks {missing[0]}.")
        if one_step:
            self.probe.supports_logprobs  # noqa: B018 - probed here, and not by every thread
        return self.client.map_concurrently(partial(self._sample_request, one_step=one_step), requests)

    def _judge_question(self, question: str) -> float:
        def is_cacheable(reply: Row) -> bool:
            return messages.are_valid_logprobs(reply["likeliest"])

        self.probe.check_no_truncation(question, max_new_tokens=1)
        payload = {"messages": [self._build_message("user", question)], "max_tokens": 1} | self.probe.extra_options
        payload |= {"temperature": 1.0, "top_p": 1.0, "logprobs": True, "top_logprobs": MAX_LOGPROBS}
        try:
            reply = self.client.send_request(CHAT_PATH, payload, messages.parse_chat_response, is_cacheable)
        except ContextLengthError:
            return ContextLimitedScore(0)
        if not (top_logprobs := reply["likeliest"]):
            raise PrmbookError(f"The server {self.client.host} returned no log-probabilities, which a judge needs.")
        space = " " if sorted(top_logprobs, key=top_logprobs.get)[-1] in (" Yes", " No") else ""  # as SmolVLM does
        return compute_good_probability(top_logprobs, f"{space}Yes", f"{space}No")

    def judge(self, paths: Sequence[tuple[str, Sequence[str]]]) -> list[float]:
        questions = [JudgeContract.format_question(problem, steps) for problem, steps in paths]
        self.probe.extra_options  # noqa: B018 - probed here, and not by every thread
        pairs = self.client.map_concurrently(lambda text: (text, self._judge_question(text)), dict.fromkeys(questions))
        scores = dict(pairs)
        return [scores[question] for question in questions]


class ServedGrader(_ServedModel, ScoringBackend):
    """A grader for contracts with verdict tokens. It sends its own token ids, in one request per score."""

    def __init__(self, settings: GraderSettings, contract: Contract) -> None:
        self.contract, self.client = contract, OpenAIClient(settings)

    def estimate_cost(self, requests: Sequence[ScoreRequest], pilot_seconds: float, sample_key: str) -> CostEstimate:
        shuffled = sorted(requests, key=lambda request: compute_digest("check", request.solution.id))
        pilot, start = shuffled[: self.client.settings.batch_size], monotonic()  # one round of concurrent requests
        token_count = sum(step["prompt_tokens"] for row in self.score(pilot) for step in row["steps"])
        scale = len(requests) / len(pilot)
        return CostEstimate(scale * (monotonic() - start), scale * token_count)

    def _fetch_top_logprobs(self, ids: list[int], use_cache: bool = True) -> Row:
        payload = {"prompt": ids, "max_tokens": 1, "temperature": 1.0, "top_p": 1.0, "logprobs": MAX_LOGPROBS}
        payload |= NEUTRAL_OPTIONS | {"return_tokens_as_token_ids": True}

        def parse_response(response: Row) -> Row:
            prompt_tokens = (response.get("usage") or {}).get("prompt_tokens")
            if prompt_tokens and prompt_tokens < len(ids):
                raise PrmbookError(
                    f"The server {self.client.host} truncates long prompts without an error: it read "
                    f"{prompt_tokens:,} of {len(ids):,} tokens. Give it a longer context, or turn truncation off."
                )
            return messages.parse_next_logprobs(response)

        is_cacheable = messages.are_valid_logprobs if use_cache else None
        return self.client.send_request("/completions", payload, parse_response, is_cacheable)

    def find_missing_capabilities(self, required: Iterable[str] = ()) -> list[str]:
        self.client.model_card  # noqa: B018 - a wrong model name is the clearer error
        with suppress(RequestRejectedError):
            if self._fetch_top_logprobs(self.contract.tokenizer.encode("One, two,"), use_cache=False):
                return []
        return ["log-probabilities after a prompt of token ids"]

    def _score_prefix(self, ids: list[int]) -> float:
        top_logprobs, keys = self._fetch_top_logprobs(ids), []
        for token in self.contract.verdict_ids:
            id_key = f"token_id:{token}"
            keys.append(id_key if id_key in top_logprobs else self.contract.tokenizer.pretrained.decode([token]))
        if not top_logprobs.keys() & set(keys):
            raise PrmbookError(
                f"Neither verdict token is among the top {MAX_LOGPROBS} tokens of {self.client.settings.model} on "
                f"{self.client.host}. Check that `contract` matches the model."
            )
        return compute_good_probability(top_logprobs, *keys)

    def _score_request(self, request: ScoreRequest) -> Row:
        def score_prompt(prompt: TokenizedPrompt) -> Row:
            return {name: self._score_prefix(prompt.ids[: position + 1]) for name, position in prompt.positions.items()}

        try:
            return score_sequentially(self.contract, request, score_prompt)
        except ContextLengthError:
            return request.row([]) | {"skipped": "too long for the server's context"}

    def score(self, requests: Iterable[ScoreRequest]) -> Iterator[Row]:
        return self.client.map_concurrently(self._score_request, requests)
