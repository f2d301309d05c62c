"""Served models in a stage: their required capabilities, the identity that each server reports, and their replies."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from prmbook.backends.protocols import Backend, ServerIdentity
from prmbook.config.model_settings import ModelSettings, PolicySettings
from prmbook.errors import PrmbookError
from prmbook.storage import run_directory
from prmbook.utils import file_io
lazy from prmbook.model import load_grader, load_policy

Requirements = Mapping[str, Sequence[str]]  # each capability that a model needs, and what needs it
ModelRequirements = list[tuple[ModelSettings, Requirements]]
IMAGE_REQUIREMENTS = {"seeing images": ["its problems"]}


def _check_same_model(stage_directory: Path, identity: ServerIdentity) -> None:
    """Raise if the stage has rows from other weights under the same name, such as `judge`."""
    stored = run_directory.read_served_models(stage_directory).get(identity.model_name)
    has_rows = any(path.stat().st_size for path in stage_directory.glob("*.jsonl*"))
    if has_rows and stored and stored["model"] != identity.description:
        raise PrmbookError(
            f"{stage_directory} holds replies of {stored['model']}, and {identity.host} now serves "
            f"{identity.description}. Use another output directory; or, if it is the same model, delete "
            f"{run_directory.SERVED} there."
        )


def check_requirements(model: Backend, settings: ModelSettings, requirements: Requirements) -> None:
    """Raise unless `model` has every capability in `requirements`."""
    for capability in model.find_missing_capabilities(requirements):
        users = f", for {', '.join(requirements[capability])}" if capability in requirements else ""
        raise PrmbookError(f"The server {settings.host} lacks what this study needs: {capability}{users}.")


def probe_server(stage_directory: Path, settings: ModelSettings, requirements: Requirements) -> str:
    """Raise unless the server of `settings` can do the stage's work. Return a line for the terminal."""
    model = load_policy(settings) if isinstance(settings, PolicySettings) else load_grader(**settings.non_default_keys)
    check_requirements(model, settings, requirements)
    identity = model.fetch_server_identity()
    assert identity
    _check_same_model(stage_directory, identity)
    return f"{identity.host} serves {identity.description}, and can do what is needed."


def record_server_identity(stage_directory: Path, identity: ServerIdentity) -> None:
    with file_io.hold_lock(stage_directory / ".served.lock"):
        _check_same_model(stage_directory, identity)
        models = run_directory.read_served_models(stage_directory)
        hosts = [*models.get(identity.model_name, {}).get("hosts", []), identity.host]
        models[identity.model_name] = {"model": identity.description, "hosts": list(dict.fromkeys(hosts))}
        file_io.write_json(stage_directory / run_directory.SERVED, {"format": file_io.FORMAT, "models": models})
