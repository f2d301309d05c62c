"""The provenance table of each kind of report."""

from pathlib import Path

from prmbook.analysis.arm_results import ArmResults
from prmbook.analysis.candidate_results import CandidateResults
from prmbook.analysis.config_diff import has_references
from prmbook.analysis.search_results import SearchResults
from prmbook.analysis.token_usage import count_token_usage
from prmbook.analysis.training_results import TrainingResults
from prmbook.records import Row
from prmbook.storage import run_directory


def _format_environments(manifest: Row) -> str:
    return "; ".join(map(_format_settings, manifest.get("environments", ())))


def _format_settings(settings: Row) -> str:
    return ", ".join(f"{key} {value}" for key, value in settings.items())


def _describe_served_models(directory: Path) -> Row:
    """Return the model that each server reported to the stage in `directory`."""
    models = run_directory.read_served_models(directory)
    return {f"served as {name}": f"{entry['model']}, by {', '.join(entry['hosts'])}" for name, entry in models.items()}


def _describe_arm(results: ArmResults, name: str) -> Row:
    arm = results.loaded.arms[name]
    metadata = {key: arm.manifest.get(key) for key in ("model", "revision", "adapter", "data", "pool", "encoder")}
    metadata["verdicts from"] = arm.manifest.get("verdicts from")
    metadata["file"] = arm.origin.name if arm.is_imported else None
    metadata["group"] = results.arm_set.get_option(name, "group")
    for key, value in results.arm_set.get_settings(name).items():
        is_digest = (metadata.get(key) and metadata[key] != value) or key.endswith("prompt")
        is_digest = is_digest and not str(value).startswith("served ")
        metadata[f"{key} digest" if is_digest else key] = repr(value) if key == "separator" else value
    metadata["run with"] = _format_environments(arm.manifest) or None
    return {key: value for key, value in metadata.items() if value is not None}


def describe_arms(results: ArmResults) -> tuple[Row, dict[str, list[object]]]:
    """Return the metadata that all arms share, and each arm's value of the metadata that differs."""
    all_metadata = [_describe_arm(results, name) for name in results.arms]
    with_references = list(filter(has_references, all_metadata))
    without_references = [metadata for metadata in all_metadata if not has_references(metadata)]
    shared, differing = {}, {}
    for key in dict.fromkeys(key for metadata in all_metadata for key in metadata):
        # A setting that only arms with references have is shared if they all agree on it.
        is_reference_key = key != "labels" and not any(key in metadata for metadata in without_references)
        values = {str(metadata.get(key, "")) for metadata in (with_references if is_reference_key else all_metadata)}
        if len(values) == 1:
            shared[key] = values.pop()
        else:
            differing[key] = [metadata.get(key, "") for metadata in all_metadata]
    return shared, differing


def describe_candidates(results: CandidateResults) -> Row:
    sample = run_directory.read_description(results.run)["sample"]
    shared: Row = {"data": results.study.data.source}
    if sample:
        shared["data digest"] = sample["digest"]
    if policy := results.config.policy:
        settings = sample.get("policy") or policy.model_dump(exclude={"model"})
        shared["policy"] = f"{policy.model}: {_format_settings(settings)}"
    shared |= _describe_served_models(results.run / "candidates")
    for name, arm in results.arms.items():
        environments = _format_environments(arm.manifest)
        shared[f"grader {name}"] = f"{arm.manifest['model']}: {_format_settings(arm.settings)}; run with {environments}"
        usage = count_token_usage(arm.rows.values())
        shared[f"tokens of {name}"] = f"{usage['prompt_tokens']:,} in prompts, {usage['written_tokens']:,} written"
    return shared


def describe_training(results: TrainingResults) -> Row:
    config, manifest = results.config, results.manifest
    shared = {"base model": config.base_name, "starts from": config.adapter or config.model, "data": config.data.source}
    return shared | {"run with": manifest["device"]} | manifest["settings"]


def describe_searches(results: SearchResults) -> Row:
    shared: Row = {}
    if results.study and results.study.search:
        study, config = results.study, results.study.search
        shared = {"data": study.data.source, "prm model": study.grader.model}
        shared |= {"orm model": config.orm.model} if config.orm else {}
        shared["policy models"] = ", ".join(policy.model for policy in config.policies)
    for key, value in results.settings.items():
        if key == "policies":
            shared[key] = "; ".join(map(_format_settings, value))
        elif value is not None:
            shared[key] = _format_settings(value) if isinstance(value, dict) else value
    return shared | _describe_served_models(results.run / "search")
