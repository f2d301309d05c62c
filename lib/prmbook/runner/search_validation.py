"""Check that a search study has the settings, models and files that its methods need."""

from collections.abc import Mapping

from prmbook.backends.deployments import get_deployment
from prmbook.config.model_settings import ModelSettings
from prmbook.config.section_settings import SearchSettings
from prmbook.errors import PrmbookError
from prmbook.runner import modality_checks
from prmbook.runner.run import Run
from prmbook.runner.search_values import ValueStore
from prmbook.search.methods import MethodSpec


def _check_scoring_policies(config: SearchSettings, values: ValueStore) -> None:
    """Raise unless the prefix tree can compute each local policy that judges or has a value head."""
    policies: list[ModelSettings] = list(config.policies) if "judge" in values.needs else []
    if "policy" in values.head_bases.values():
        policies.append(values.base_models["policy"])
    for policy in policies:
        get_deployment(policy).check_architecture(needs_prefix_tree=True)


def _check_modalities(run: Run, config: SearchSettings, methods: Mapping[str, MethodSpec], values: ValueStore) -> None:
    graders = {}
    for name, method in methods.items():
        for source, grader in ({"prm": run.study.grader} | config.extra_graders).items():
            if source in method.needs and source not in method.described_image_scorers:
                graders[name] = grader
    modality_checks.check_grader_modality(run, graders)
    modality_checks.check_policy_modality(run, [*config.policies, *filter(None, [config.value_model])])
    retrieves_by_image = "retrieve" in values.needs and run.inputs.images and run.index.images
    if retrieves_by_image and not get_deployment(values.base_models["policy"]).supports_hidden_states:
        raise PrmbookError("Retrieval by image needs a vision model's encoder. Name a local `search.value_model`.")


def _check_hidden_states(values: ValueStore) -> None:
    for need, method_names in values.needs.items():
        base = values.head_bases.get(need)
        if base and not get_deployment(values.base_models[base]).supports_hidden_states:
            fix = "a local `search.value_model`" if base == "policy" else "a local PRM as `grader`"
            raise PrmbookError(
                f"The hidden states of {values.base_models[base].model} are needed for {', '.join(method_names)}, "
                f"and a server or a critic gives none. Name {fix}, or leave those out with `search.methods` and "
                "`search.ablation: false`."
            )


def validate_methods(run: Run, config: SearchSettings, methods: Mapping[str, MethodSpec], values: ValueStore) -> None:
    for need, key, setting in (("orm", "search.orm", config.orm), ("retrieve", "pool", run.study.pool)):
        if need in values.needs and not setting:
            method_names = ", ".join(values.needs[need])
            raise PrmbookError(f"The study needs `{key}`, for {method_names}. Or choose others with `search.methods`.")
    _check_scoring_policies(config, values)
    _check_modalities(run, config, methods, values)
    _check_hidden_states(values)
    values.cards  # noqa: B018 - reading them validates them
