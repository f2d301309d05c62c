"""The costs in a search study: the model that handles each kind of request, its size, and its prompt tokens."""

from functools import partial

from prmbook.backends.deployments import get_deployment
from prmbook.config.model_settings import GraderSettings, ModelSettings, PolicySettings
from prmbook.contract import Contract
from prmbook.contracts.policy_contracts import JudgeContract, ValueHeadContract
from prmbook.errors import PrmbookError
from prmbook.records import GenerationRequest, append_hint, compute_digest
from prmbook.runner.run import Run
from prmbook.search.cost_model import ModelCost
from prmbook.search.requests import Request
from prmbook.utils.tokenizer import Tokenizer

POLICY_HEADS = ("value", "td_value")  # value heads, by their base model
PRM_HEADS = ("quality", "ppm", "ar_prm")


def get_policy_heads(run: Run) -> tuple[str, ...]:
    """Return the heads whose base model is the policy: with images all of them, since the PRM is text-only."""
    return (*POLICY_HEADS, *PRM_HEADS) if run.inputs.images else POLICY_HEADS


def _encode_scoring_prompts(contract: Contract, request: Request) -> list[list[int]]:
    return [prompt.needed_ids for prompt in contract.build_prompts(request.problem, request.steps)]


def _encode_sampling_prompts(tokenizer: Tokenizer, system: str, request: Request) -> list[list[int]]:
    prompt = GenerationRequest(append_hint(request.problem, request.hint), 0, request.steps)
    return [tokenizer.encode_prompt(prompt.problem, system, prompt.reply_prefix)]


class ModelCostFactory:
    def __init__(self, run: Run) -> None:
        assert run.study.search
        self.run, self.config = run, run.study.search
        self._tokenizers: dict[PolicySettings, Tokenizer] = {}

    def _count_parameter_billions(self, settings: ModelSettings) -> float:
        if settings.model in self.config.sizes:
            return self.config.sizes[settings.model]
        parameter_count = get_deployment(settings).count_parameters()
        if parameter_count is None:
            raise PrmbookError(
                f"A search is charged by model size, which the server of {settings.model} does not report. Set it in "
                f'billions of parameters, as in `search.sizes: {{"{settings.model}": 7}}`.'
            )
        return parameter_count / 1e9

    def _compute_relative_size(self, settings: ModelSettings) -> float:
        if settings.model == self.config.policies[0].model:
            return 1.0
        return self._count_parameter_billions(settings) / self._count_parameter_billions(self.config.policies[0])

    def _build_encoder(self, settings: PolicySettings | GraderSettings, kind: str) -> partial[list[list[int]]]:
        if not isinstance(settings, PolicySettings):
            return partial(_encode_scoring_prompts, self.run.get_grader_identity(settings).contract)
        if settings not in self._tokenizers:
            self._tokenizers[settings] = get_deployment(settings).load_pricing_tokenizer(self.run.images)
        tokenizer, system = self._tokenizers[settings], settings.system_text
        if kind == "sample":
            return partial(_encode_sampling_prompts, tokenizer, system)
        contract_class = JudgeContract if kind == "judge" else ValueHeadContract.derive(instruction=system)
        return partial(_encode_scoring_prompts, contract_class(tokenizer))

    def get_model_settings(self, kind: str, model_index: int) -> PolicySettings | GraderSettings:
        if kind in ("sample", "judge"):
            return self.config.policies[model_index]
        if kind in get_policy_heads(self.run) and kind not in self.config.scorers:
            return self.config.value_model or self.config.policies[0]
        return self.config.extra_graders.get(kind, self.run.study.grader)

    def __call__(self, kind: str, model_index: int) -> ModelCost:
        settings = self.get_model_settings(kind, model_index)
        encode_prompts = self._build_encoder(settings, kind)
        digest = compute_digest(get_deployment(settings).get_weights_identity())
        return ModelCost(digest, self._compute_relative_size(settings), encode_prompts)
