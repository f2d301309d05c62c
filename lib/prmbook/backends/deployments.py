"""Where a model runs, in this process or on a server, and what is known about it before it is loaded."""

from math import prod
from typing import Protocol

from prmbook.backends.openai_client import OpenAIClient
from prmbook.config.model_settings import GraderSettings, ModelSettings, PolicySettings
from prmbook.records import Row
from prmbook.utils import hub
from prmbook.utils.images import Images
from prmbook.utils.model_registry import ModelFiles, locate_model
from prmbook.utils.tokenizer import Tokenizer, WordTokenizer
lazy from prmbook.engine import pretrained
lazy from prmbook.engine.checkpoint import Checkpoint
lazy from prmbook.engine.devices import describe_device, select_device


class Deployment(Protocol):
    settings: ModelSettings
    is_remote: bool  # if so, its capabilities and context length are probed, and can change between runs

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings

    @property
    def supports_hidden_states(self) -> bool:
        """Whether a value head can be attached to it."""

    @property
    def files(self) -> ModelFiles:
        """Its tokenizer and config, and its weights if they are local."""

    @property
    def revision(self) -> str | None:
        """The hub commit of its weights, if that is known."""

    def get_weights_identity(self) -> Row:
        """Return the keys that identify its weights in manifests and digests."""

    def describe_placement(self, on_cluster: bool = False) -> str:
        """Return where it runs, for the start of a run. `on_cluster` means that Slurm jobs load it."""

    def check_architecture(self, needs_prefix_tree: bool) -> None:
        """Raise PrmbookError if its config shows that it cannot be used."""
        return

    def read_context_length(self) -> int | None:
        """Return its context length in tokens, or None if that is not reported."""

    def count_parameters(self) -> int | None:
        """Return its parameter count, or None if that is not known."""
        return None

    def may_support_images(self) -> bool:
        """Return False if it is known to read text only."""
        return True

    def load_pricing_tokenizer(self, images: Images) -> Tokenizer:
        """Return the tokenizer by which a search counts the tokens of a policy's prompts."""


class LocalDeployment(Deployment):
    is_remote = False

    @property
    def supports_hidden_states(self) -> bool:
        return not (isinstance(self.settings, GraderSettings) and self.settings.is_critic)

    @property
    def files(self) -> ModelFiles:
        return locate_model(self.settings)

    @property
    def revision(self) -> str | None:
        return hub.get_revision(self.files.directory)

    def get_weights_identity(self) -> Row:
        files = self.files
        identity = {"model": files.digest, "adapter": files.adapter_digest, "precision": self.settings.precision}
        return {name: value for name, value in identity.items() if value}

    def describe_placement(self, on_cluster: bool = False) -> str:
        precision, device = self.settings.precision, self.settings.device
        if on_cluster:
            return f"{precision}, on each job's device {device}"
        return describe_device(precision, select_device(device))

    def check_architecture(self, needs_prefix_tree: bool) -> None:
        pretrained.check_model(self.settings, needs_prefix_tree)

    def read_context_length(self) -> int:
        return pretrained.get_context_length(pretrained.load_config(self.files))

    def count_parameters(self) -> int:
        return sum(map(prod, Checkpoint(self.files.directory).shapes.values()))

    def may_support_images(self) -> bool:
        return pretrained.supports_images(self.files)

    def load_pricing_tokenizer(self, images: Images) -> Tokenizer:
        assert isinstance(self.settings, PolicySettings)
        return pretrained.load_policy_tokenizer(self.settings, images)


class ServerDeployment(Deployment):
    is_remote, supports_hidden_states, revision = True, False, None

    @property
    def files(self) -> ModelFiles:
        model = self.settings.model
        return ModelFiles(model, hub.fetch_tokenizer_directory(model, self.settings.revision))

    def get_weights_identity(self) -> Row:
        return {"model": f"served {self.settings.model}"}

    def describe_placement(self, on_cluster: bool = False) -> str:
        return f"on a server: the text of this study is sent to {self.settings.host}"

    def read_context_length(self) -> int | None:
        return OpenAIClient(self.settings).context_length

    def load_pricing_tokenizer(self, images: Images) -> Tokenizer:
        return WordTokenizer()


def get_deployment(settings: ModelSettings) -> Deployment:
    return ServerDeployment(settings) if settings.server else LocalDeployment(settings)


def get_policy_identity(settings: PolicySettings) -> Row:
    """Return all that a policy's samples depend on, except the seed."""
    return get_deployment(settings).get_weights_identity() | settings.sampling | {"system": settings.system_text}
