"""The keys of `best_of_n`, `search`, `training` and `shards`."""

from typing import Annotated, Literal

from pydantic import Field

from prmbook.config.base import Count, Section
from prmbook.config.constants import BUILT_IN_MODELS, get_base_model
from prmbook.config.data_settings import PoolSettings
from prmbook.config.model_settings import GraderSettings, PolicySettings
from prmbook.records import Labels

ORM = "orm"  # the name under which a best-of-N study scores its outcome grader


class BestOfNSettings(Section):
    n: Annotated[Count, Field(le=4096)] | None = None
    policy: PolicySettings | None = None
    orm: GraderSettings | None = None
    recheck: bool = False  # run the answer checker even if the file has correctness flags


class SearchSettings(Section):
    policies: list[PolicySettings] = Field(min_length=1)
    orm: GraderSettings | None = None
    budgets: list[Count] = Field(min_length=1)  # per problem, in tokens of the first policy
    methods: list[str] | None = None  # names, or `.py` files
    max_depth: Count = 8
    ablation: bool | None = None  # by default, only if all methods run
    code: bool = False  # whether steps are Python
    sizes: dict[str, Annotated[float, Field(gt=0, le=10**4)]] = {}  # of served models, in billions of parameters
    value_model: PolicySettings | None = None  # the base model of the value head, if not the first policy
    values: str = "pocket"  # the directory of the value heads and the thought cards
    scorers: dict[Literal["value", "td_value", "quality", "ppm", "ar_prm"], GraderSettings] = {}  # instead of heads
    reward: Literal["makers", "soft"] = "makers"

    @property
    def extra_graders(self) -> dict[str, GraderSettings]:
        """The graders of the score sources that are neither the study's PRM nor a head."""
        graders: dict[str, GraderSettings] = {"orm": self.orm} if self.orm else {}
        return graders | {str(source): grader for source, grader in self.scorers.items()}


class ShardSettings(Section):
    count: Annotated[Count, Field(le=1000)]
    scheduler: Literal["local", "slurm"] = "local"
    minutes: Count = 240  # a Slurm job's time limit, after which it is requeued
    sbatch: dict[str, str] = {}  # further options, such as partition and gres


class ReferenceFormat(Section):
    """A kind of references and labels for training prompts."""

    references: Literal["none", "retrieved", "random"] = "retrieved"
    labels: Labels = "tokens"


class TrainingSettings(GraderSettings):
    """The initial model and its contract, the training data, and the hyperparameters."""

    model: str
    data: PoolSettings
    loss: Literal["steps", "soft", "pairs", "outcomes", "text"] = "steps"
    references: tuple[ReferenceFormat, ...] = ()  # assigned to problems in rotation
    beta: float | None = Field(default=None, gt=0)  # makes `pairs` step DPO
    system: str | None = None  # a policy's system message
    rank: Annotated[Count, Field(le=256)] = 8
    learning_rate: float = Field(default=2e-4, gt=0, le=1)
    epochs: Annotated[Count, Field(le=100)] = 1
    batch_size: Annotated[Count, Field(le=4096)] = 32  # labelled steps, pairs or replies in an update
    updates: Count | None = None  # instead of `batch_size`: the total number of batches in all epochs
    pass_tokens: int | None = Field(default=None, ge=64, le=16384)  # the default depends on the device
    max_tokens: Annotated[Count, Field(le=16384)] = 2048  # a longer example is skipped and counted
    held_out: Count = 500  # the maximum number of examples, from a tenth of the problems
    evaluations: Annotated[Count, Field(le=1000)] = 10

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    def check(self) -> None:
        if self.server or self.is_critic or self.precision == "int8":
            raise ValueError("training: a server, a critic and int8 weights cannot be trained.")
        super().check()
        if self.adapter and self.model in BUILT_IN_MODELS:
            raise ValueError(f"training: {self.model} is an adapter already. Give its base, {self.base_name}.")
        unused_keys = {"beta"} if self.loss != "pairs" else set()
        unused_keys |= {"contract", "instruction", "separator", "references"} if self.loss == "text" else {"system"}
        for key in sorted(unused_keys & self.model_fields_set):
            raise ValueError(f"training: `{key}` does nothing under the loss `{self.loss}`.")
        if self.updates and "batch_size" in self.model_fields_set:
            raise ValueError("training: set either `updates` or `batch_size`, since each determines the other.")
        if "rank" in self.model_fields_set and (self.adapter or self.model in BUILT_IN_MODELS):
            raise ValueError(f"training: an existing adapter keeps its own `rank`. Remove `rank: {self.rank}`.")

    @property
    def base_name(self) -> str:
        return get_base_model(self.model)

    @property
    def system_text(self) -> str:
        return PolicySettings(model=self.model, system=self.system).system_text
