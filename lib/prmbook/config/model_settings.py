"""The keys of a grader and of a policy."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from prmbook.config.base import Count, Section
from prmbook.config.constants import BUILT_IN_MODELS, get_default_contract
from prmbook.records import Row

POLICY_SYSTEM = "Solve the problem step by step, with a blank line after each step. Put the final answer in \\boxed{}."
CRITIC_KEYS = ("votes", "temperature", "top_p", "top_k", "max_new_tokens")


def _check_server_url(server: str) -> str:
    """Reject a malformed URL, or one that may hold a secret. The URL is stored with the run, and is never echoed."""
    parts = urlsplit(server)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or server.split() != [server]:
        raise ValueError("expected a URL such as http://127.0.0.1:8000/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("the URL must have no user, password or query. Put an API key in PRMBOOK_API_KEY.")
    return server


Temperature = Annotated[float, Field(ge=0, le=10)]  # 0 is greedy
TopP = Annotated[float, Field(gt=0, le=1)]


class ModelSettings(Section):
    model: str
    precision: Literal["nf4", "int8", "bf16", "fp32"] = "nf4"
    device: str = Field(default="auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    revision: str | None = None
    adapter: str | None = None
    server: Annotated[str, AfterValidator(_check_server_url)] | None = None
    batch_size: Annotated[Count, Field(le=4096)] = 64  # concurrent generations or server requests
    timeout: float = Field(default=1800, gt=0, le=10**6)  # seconds to wait for data from a server

    @property
    def host(self) -> str:
        return urlsplit(self.server or "").netloc

    @property
    def non_default_keys(self) -> Row:
        return self.model_dump(exclude_defaults=True)

    def check(self) -> None:
        """Raise ValueError for conflicting keys. Not a validator, since an arm's keys are merged with the study's."""
        if self.server and self.adapter:
            raise ValueError(f"`adapter: {self.adapter}`: a server loads its own adapters. Set `model` to its name.")


class GraderSettings(ModelSettings):
    model: str = "pocket"
    contract: str = ""
    instruction: str | None = None
    separator: Annotated[str, Field(min_length=1)] | None = None
    references_at: Literal["before_question", "after_question", "before_step"] | None = None
    # For a critic only. ProcessBench's script is greedy, or votes at temperature 1 and top-p 0.9.
    votes: Annotated[Count, Field(le=256)] | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: Count | None = None
    max_new_tokens: Count | None = None

    @property
    def is_critic(self) -> bool:
        return self.contract == "critic"

    @property
    def policy_settings(self) -> PolicySettings:
        """The settings of the policy that generates a critic's replies."""
        defaults = {"temperature": 1.0, "top_p": 0.9} if (self.votes or 1) > 1 else {"temperature": 0.0}
        overrides = self.model_dump(include=set(PolicySettings.model_fields), exclude_none=True)
        return PolicySettings.model_validate(defaults | {"max_new_tokens": 8192, "system": ""} | overrides)

    def check(self) -> None:
        super().check()
        for key in ("references_at",) if self.is_critic else CRITIC_KEYS:
            if getattr(self, key) is not None:
                raise ValueError(f"`{key}` does nothing under contract {self.contract_name}.")
        if self.is_critic and (self.votes or 1) > 1 and self.temperature == 0:
            raise ValueError(f"`votes: {self.votes}` would be the same reply at `temperature: 0`. Raise `temperature`.")

    @property
    def contract_name(self) -> str:
        return self.contract or get_default_contract(self.model)


class PolicySettings(ModelSettings):
    temperature: Temperature = 0.8
    top_p: TopP | None = None
    top_k: Count | None = None
    max_new_tokens: Count = 1024
    system: str | None = None
    image_size: Annotated[int, Field(ge=16, le=4096)] | None = None  # an image's longest side, in pixels

    @property
    def system_text(self) -> str:
        if self.system is not None:
            return self.system
        return "" if self.model in BUILT_IN_MODELS else POLICY_SYSTEM

    @property
    def sampling(self) -> Row:
        keys = {"temperature", "top_p", "top_k", "max_new_tokens", "image_size"}
        return self.model_dump(include=keys, exclude_none=True)
