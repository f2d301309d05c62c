"""Compare the settings of two arms, and match arms to those of the published study."""

from collections.abc import Mapping

from prmbook.records import Row

# Each setting, and the name under which a change of it is reported.
GRADER_CHANGES = {
    "model": "model",
    "adapter": "adapter",
    "precision": "precision",
    "contract": "contract",
    "instruction": "instruction",
    "separator": "separator",
    "votes": "votes",
    **dict.fromkeys(("temperature", "top_p", "top_k", "sampling_seed"), "sampling"),
    "max_new_tokens": "reply limit",
    "threshold": "threshold",
    "rule": "rule",
}
REFERENCE_CHANGES = {
    "references": "references",
    "labels": "labels",
    "references_at": "place of the references",
    "count": "number of references",
    "questions": "questions searched",
    "level": "level of retrieval",
    "only": "kind of step retrieved",
    "guard": "guard",
    "guard_encoder": "guard's encoder",
    "encoder": "encoder",
    "dimensions": "dimensions",
    "pool": "pool",
    "seed": "seed",
    "max_prompt_tokens": "prompt limit",
}
# The published study's arms, as (references, labels), and its contrasts.
ROLES = {
    "A": ("none", None),
    "B": ("retrieved", "tokens"),
    "C": ("random", "tokens"),
    "D": ("retrieved", "none"),
    "E": ("retrieved", "words"),
}
STUDY_CONTRASTS = ("AB", "AC", "CB", "AD", "DB", "AE", "DE", "EB")


def has_references(settings: Row) -> bool:
    return settings.get("references", "none") != "none"


def _is_complete(settings: Row) -> bool:
    """Return whether a missing key means "not set". A run records every setting; an imported file may omit some."""
    return "data" in settings  # the digest that only a run has


def _is_different(first: Row, second: Row, key: str) -> bool:
    if key in first and key in second:
        return first[key] != second[key]
    return (key in first or key in second) and _is_complete(first) and _is_complete(second)


def _add_default_guard_encoder(settings: Row) -> Row:
    return {"guard_encoder": settings["encoder"]} | settings if "encoder" in settings else settings


def find_grader_changes(first: Row, second: Row) -> list[str]:
    changes = list(dict.fromkeys(name for key, name in GRADER_CHANGES.items() if _is_different(first, second, key)))
    if "contract" in changes:  # a contract determines the separator and rules, and a critic has no threshold
        implied_changes = ["separator", "rule", "votes", "sampling", "reply limit"]
        implied_changes += ["threshold"] if "critic" in (first.get("contract"), second.get("contract")) else []
        changes = [name for name in changes if name not in implied_changes]
    if "votes" in changes:  # a vote needs sampling
        changes = [name for name in changes if name != "sampling"]
    is_explained = {"model", "adapter", "contract", "instruction", "separator"} & set(changes)
    if not is_explained and "prompt" in first and "prompt" in second and first["prompt"] != second["prompt"]:
        changes.append("prompt")  # the contract itself was edited between two runs
    return changes


def find_reference_changes(first: Row, second: Row) -> list[str]:
    modes = {first.get("references"), second.get("references")}
    if None in modes or modes == {"none"}:
        return []
    if "none" in modes:
        return ["references"]  # adding references is one change, whatever their settings
    first, second = _add_default_guard_encoder(first), _add_default_guard_encoder(second)
    changes = [name for key, name in REFERENCE_CHANGES.items() if _is_different(first, second, key)]
    prompts = first.get("reference_prompt"), second.get("reference_prompt")
    is_explained = find_grader_changes(first, second) or {"labels", "place of the references"} & set(changes)
    if not is_explained and None not in prompts and prompts[0] != prompts[1]:
        changes.append("wording of the references")
    return changes


def find_roles(settings: Mapping[str, Row]) -> dict[str, str]:
    """Return the arm for each of the roles A to E. Those arms may differ only in `references` and `labels`."""
    best_roles: dict[str, str] = {}
    for anchor in settings.values():  # match the other arms to each arm with references
        if not has_references(anchor):
            continue
        roles: dict[str, str] = {}
        for name, candidate in settings.items():
            changes = find_grader_changes(anchor, candidate) + find_reference_changes(anchor, candidate)
            signature = candidate.get("references"), candidate.get("labels")
            for role, role_signature in ROLES.items():
                if signature == role_signature and set(changes) <= {"references", "labels"}:
                    roles.setdefault(role, name)
        best_roles = max(best_roles, roles, key=len)
    return best_roles
