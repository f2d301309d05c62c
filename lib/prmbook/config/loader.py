"""Read a study from its YAML file, a bundled name or a run directory, with any `--set` overrides."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from prmbook import paths
from prmbook.config import constants
from prmbook.config.arm_settings import BM25, ArmSettings
from prmbook.config.base import Section
from prmbook.config.model_settings import GraderSettings
from prmbook.errors import PrmbookError, suggest_alternative
from prmbook.records import Row

MAX_STUDY_BYTES = 2**18
MAX_STUDY_VALUES = 20_000
# The keys that can hold a path, each with the built-in names that are not paths.
PATH_KEYS = {
    "model": tuple(constants.BUILT_IN_MODELS),
    "adapter": (),
    "source": (constants.LESSONS_SOURCE, constants.SAMPLES_SOURCE, *constants.GENERATED_SOURCES),
    "encoder": (BM25,),
    "contract": (),
    "methods": (),
    "values": tuple(constants.BUILT_IN_VALUE_HEADS),
}
# Sections whose keys are user-defined names, which may contain dots.
NAMED_SECTIONS: dict[str, type[Section]] = {"arms": ArmSettings, "graders": GraderSettings}
NAMED_VALUES = ("columns", "sbatch", "sizes")  # likewise, but each key holds a plain value that is never a path
AMBIGUOUS_SEPARATOR = (
    r'`separator` holds a backslash and an n. Use double quotes: "\n" is a newline, and "\\n" is those two characters'
)
PathResolver = Callable[[str], Path]  # makes a path absolute


class _StringLoader(yaml.BaseLoader):
    """A loader that leaves scalars as strings, so that pydantic converts `no` and `1e-3` to each field's type."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("", "~", "null") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen_keys = set()
        for key, value in node.value:
            if key.value == "separator" and "\\n" in value.value and value.style != '"':
                raise yaml.MarkedYAMLError(None, None, AMBIGUOUS_SEPARATOR, value.start_mark)
            if key.value in seen_keys:
                raise yaml.MarkedYAMLError(None, None, f"the key '{key.value}' is repeated", key.start_mark)
            seen_keys.add(key.value)
        mapping = super().construct_mapping(node, deep)
        sources = mapping.pop("<<", None) or []
        merged: Row = {}
        for source in sources if isinstance(sources, list) else [sources]:
            if not isinstance(source, dict):
                raise yaml.MarkedYAMLError(None, None, "`<<` takes a mapping or a list of mappings", node.start_mark)
            merged |= {key: value for key, value in source.items() if key not in merged}  # the earlier one wins
        return merged | mapping


def _iterate_nodes(value: Any) -> Iterator[None]:
    yield None
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _iterate_nodes(child)


def _parse_yaml(text: str | bytes, origin: object) -> Any:
    try:
        value = yaml.load(text, _StringLoader)
        if len(list(islice(_iterate_nodes(value), MAX_STUDY_VALUES))) == MAX_STUDY_VALUES:
            raise PrmbookError(f"{origin}: too large, at over {MAX_STUDY_VALUES:,} values with aliases expanded.")
        return value
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = f"{error.problem}."
        if error.problem_mark and "\N{NO-BREAK SPACE}" in (error.problem_mark.buffer or ""):
            cause += " The text has a no-break space, which YAML does not take for a space."
        raise PrmbookError(f"{origin}, line {line}: {cause}") from None
    except yaml.reader.ReaderError as error:
        cause = f"{error.reason}, at position {error.position}"
        raise PrmbookError(f"{origin} is not UTF-8 text ({cause}). Save it again as UTF-8.") from None
    except (yaml.YAMLError, RecursionError, TypeError) as error:
        raise PrmbookError(f"{origin}: not valid YAML ({type(error).__name__}).") from None


class _ResolvedPath(str):
    """An absolute path that keeps its `original` text, in case that is the name of a served model."""

    original: str


def _is_path(key: str, value: str, resolve: PathResolver) -> bool:
    if key == "instruction":
        return value.endswith(".txt")
    if key not in PATH_KEYS or value in PATH_KEYS[key]:
        return False
    if key in ("contract", "methods"):
        return value.endswith(".py")
    if key == "values" or not constants.HUB_ID.fullmatch(value):
        return True
    return value.lower().endswith(constants.DATA_SUFFIXES) or resolve(value).exists()


def _resolve_paths(value: Any, resolve: PathResolver, key: str = "") -> Any:
    """Return `value` with its paths made absolute. Built-in names and hub ids are unchanged."""
    if isinstance(value, dict) and key not in NAMED_VALUES:
        has_user_keys = key in NAMED_SECTIONS
        return {name: _resolve_paths(child, resolve, "" if has_user_keys else name) for name, child in value.items()}
    if isinstance(value, list):
        return [_resolve_paths(child, resolve, key if key == "methods" else "") for child in value]
    if isinstance(value, str) and _is_path(key, value, resolve):
        path = _ResolvedPath(resolve(value))
        path.original = value
        return path
    return value


def restore_served_names(value: Any, key: str = "", inherited_server: object = None) -> Any:
    """Restore the original text of each `model` that has a `server`. An arm's grader inherits the study's server."""
    if isinstance(value, list):
        return [restore_served_names(child) for child in value]
    if not isinstance(value, dict):
        return str(value) if isinstance(value, _ResolvedPath) else value
    study_server = value["grader"].get("server") if not key and isinstance(value.get("grader"), dict) else None
    restored = {}
    for name, child in value.items():
        child_server = study_server if not key and name == "arms" else inherited_server
        restored[name] = restore_served_names(child, name, child_server)
    if value.get("server", inherited_server) and isinstance(value.get("model"), _ResolvedPath):
        restored["model"] = value["model"].original
    return restored


def _count_name_parts(parts: list[str], section_name: str, settings: Row, value: Any) -> int:
    """Return how many of the leading `parts` form the name of an arm or a grader."""
    existing_names = settings.get(section_name) or ()
    existing_ends = [end for end in range(1, len(parts) + 1) if ".".join(parts[:end]) in existing_names]
    field_names = NAMED_SECTIONS[section_name].model_fields
    for end in range(max(existing_ends, default=1), len(parts)):
        if parts[end] in field_names:
            return end
    if existing_ends:
        return max(existing_ends)
    return len(parts) if isinstance(value, dict) else max(len(parts) - 1, 1)


def _split_key(key: str, settings: Row, value: Any) -> list[str]:
    """Split a dotted `key` into its parts. A user-defined name is one part, even if it contains dots."""
    parts = key.strip().split(".")
    first, *rest = parts
    if first in NAMED_SECTIONS and rest:
        end = _count_name_parts(rest, first, settings, value)
        return [first, ".".join(rest[:end]), *rest[end:]]
    for end, part in enumerate(parts[:-1], start=1):
        if part in NAMED_VALUES:
            return [*parts[:end], ".".join(parts[end:])]
    return parts


def apply_overrides(settings: Row, overrides: Sequence[str]) -> Row:
    """Return a copy of `settings` with each KEY=VALUE of `overrides` applied. Paths go through `resolve_path`."""
    if isinstance(overrides, str) and overrides:
        raise PrmbookError(f'`overrides` is a list, such as ["{overrides}"].')
    settings = dict(settings)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise PrmbookError(f"--set takes KEY=VALUE, such as data.per_subset=10, not '{override}'.")
        is_yaml = re.match(r"\s*([\[{'\"]|~?$|null$)", text)
        value = _parse_yaml(text, f"--set {key}") if is_yaml else text
        *parents, last = _split_key(key, settings, value)
        if last == "separator" and "\\n" in text and not text.lstrip().startswith('"'):
            raise PrmbookError(f"--set {key}: {AMBIGUOUS_SEPARATOR}.")
        section = settings
        for parent in parents:
            child = section.get(parent) or {}
            if parent == "threshold" and not isinstance(child, dict):
                child = {}  # `tune_on` replaces a numeric threshold
            if not isinstance(child, dict):
                raise PrmbookError(f"--set {key}: '{parent}' is not a mapping.")
            section[parent] = dict(child)  # a copy: YAML aliases share one mapping
            section = section[parent]
        is_named_value = parents and parents[0] not in NAMED_SECTIONS and parents[-1] in NAMED_VALUES
        section[last] = value if is_named_value else _resolve_paths(value, paths.resolve_path, last)
    return settings


def find_study(study: str) -> Path:
    """Resolve `study` as a YAML file, then as a bundled study's name, then as a run directory."""
    bundled = {path.stem: path for path in sorted(paths.PARAMS.glob("*.yaml"))}
    path = paths.resolve_path(study)
    if study in bundled and not path.is_file():
        return bundled[study]
    if not path.exists() and not study.endswith(constants.SNAPSHOT_SUFFIX):
        suggestion = suggest_alternative(study, bundled)
        raise PrmbookError(f"'{study}' is neither a file, a run directory nor a bundled study. {suggestion}")
    return path


def read_yaml(path: Path) -> Row:
    if path.stat().st_size > MAX_STUDY_BYTES:
        raise PrmbookError(f"{path}: over the limit of {MAX_STUDY_BYTES:,} bytes for a study file.")
    settings = _parse_yaml(path.read_bytes(), path)  # YAML reads UTF-8 and UTF-16
    if not isinstance(settings, dict):
        raise PrmbookError(f"{path}: a study file is a mapping of keys, such as `name: mine`.")
    settings = _resolve_paths(settings, lambda text: (path.parent / Path(text).expanduser()).resolve())
    return {"name": path.stem} | settings
