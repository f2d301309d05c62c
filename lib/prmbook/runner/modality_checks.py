"""Reject a text-only model before any work if a problem has images: it would have to guess."""

from collections.abc import Iterable, Mapping

from prmbook.backends.deployments import get_deployment
from prmbook.config.model_settings import GraderSettings, PolicySettings
from prmbook.errors import PrmbookError
from prmbook.runner.run import Run
from prmbook.utils import images


def _locate_image(run: Run) -> str:
    first = next(question for question in run.inputs.questions if images.find_image_names(question.problem))
    return f"{run.study.data.source}: problem '{first.id}' has an image"


def check_grader_modality(run: Run, graders: Mapping[str, GraderSettings]) -> None:
    """Raise if a problem has images. `graders` maps each arm or method to the grader that would read the problem."""
    if graders and run.inputs.images:
        models = ", ".join(dict.fromkeys(grader.model for grader in graders.values()))
        raise PrmbookError(f"{_locate_image(run)}, and {models} can read only text. Leave out {', '.join(graders)}.")


def check_policy_modality(run: Run, policies: Iterable[PolicySettings]) -> None:
    """Raise if a problem has images and a local policy is text-only. A served one is checked when it is probed."""
    for policy in policies if run.inputs.images else ():
        if not get_deployment(policy).may_support_images():
            raise PrmbookError(
                f"{_locate_image(run)}, and {policy.model} can read only text here. Use a SmolVLM or Idefics3 "
                "model, or any vision model on a `server`."
            )
