"""Select the files of a hub repository or directory that belong to a split, and name them."""

import glob
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from prmbook.config.columns import is_table_header
from prmbook.config.constants import DATA_SUFFIXES
from prmbook.config.read_options import ReadOptions
from prmbook.data.formats import FORMAT_NAMES, MAX_ROW_CHARACTERS
from prmbook.errors import PrmbookError, suggest_alternative
from prmbook.utils import hub, output_registry

STANDARD_SPLITS = ("train", "test", "validation", "valid", "val", "dev")
DEFAULT_CONFIGS = ("main", "default")
_UNSUPPORTED_SUFFIXES = (".xls", ".xlsm", ".xlsb", ".ods", ".numbers", ".feather")
_NOT_DATA = re.compile(r"(dataset_info|dataset_infos|dataset_dict|state)\.json|cache-\w+\.arrow|~\$.*")
_SHARD_SUFFIX = re.compile(r"-(\d+)-of-(\d+).*")
_STANDARD_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(STANDARD_SPLITS)})(?![a-z])")


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str  # the path within its source, such as `train/data-00000-of-00002.arrow`
    part: str  # the short name that distinguishes it in its source, such as `train` or `gsm8k`


def get_file_stem(name: str) -> str:
    """Return `gsm8k` for `gsm8k.jsonl.gz`, and `train` for `train-00000-of-00002.parquet`."""
    unzipped = re.sub(r"(?i)\.gz$", "", name)
    return _SHARD_SUFFIX.sub("", PurePosixPath(unzipped).stem)


def _split_components(name: str) -> list[str]:
    """Return the directories and stem of `name`, without `data`, which `save_to_disk` names every file."""
    *directories, file = name.split("/")
    return [component for component in (*directories, get_file_stem(file)) if component != "data"] or ["data"]


def _find_standard_split(name: str) -> str | None:
    splits = _STANDARD_SPLIT.findall("/".join(_split_components(name)).lower())
    return splits[-1] if splits else None


def _is_named(name: str, word: str) -> bool:
    """Return whether `word` names the file: `math` names `math/test.csv` and `math_test.csv`, not `omni-math.csv`."""
    if word in STANDARD_SPLITS:
        return _find_standard_split(name) == word
    components = _split_components(name.lower())
    return any(word in (component, _STANDARD_SPLIT.sub("", component).strip("-_. ")) for component in components)


def _has_word(name: str, word: str) -> bool:
    return word not in STANDARD_SPLITS and bool(re.search(rf"(?<![a-z-]){re.escape(word)}(?![a-z])", name.lower()))


def _list_splits(names: Sequence[str]) -> list[str]:
    return sorted({"/".join(_split_components(name)) for name in names})


def _select_split(source: str, names: list[str], split: str) -> list[str]:
    selected = names
    for word in split.lower().split("/"):
        named = [name for name in selected if _is_named(name, word)]
        selected = named or [name for name in selected if _has_word(name, word)]
    if not selected:
        raise PrmbookError(f"{source} has no split '{split}'. {suggest_alternative(split, _list_splits(names))}")
    return selected


def _select_default_split(source: str, names: list[str], split: str) -> list[str]:
    """Return the files of `split`, or all files if none has a standard split. Never substitute another split."""
    if selected := [name for name in names if _find_standard_split(name) == split]:
        return selected
    if any(_find_standard_split(name) for name in names):
        raise PrmbookError(f"{source} has no '{split}' split. Set `split` to one of: {', '.join(_list_splits(names))}.")
    return names


def _select_default_config(names: list[str]) -> list[str]:
    """Keep only the default config, if any: GSM8K has each question under both `main` and `socratic`."""
    for config in DEFAULT_CONFIGS:
        if selected := [name for name in names if name.startswith(f"{config}/")]:
            return selected
    return names


def _check_shards(source: str, names: Sequence[str]) -> None:
    present = Counter(_SHARD_SUFFIX.sub("", name) for name in names)
    for name in names:
        shard, count = _SHARD_SUFFIX.search(name), present[_SHARD_SUFFIX.sub("", name)]
        if shard and count < int(shard[2]):
            raise PrmbookError(f"{source} has only {count} of the {int(shard[2])} files of the sharded table {name}.")


def get_part_names(names: Sequence[str]) -> list[str]:
    """Return the files' stems, directories or both, whichever is the shortest that distinguishes them."""
    components = [_split_components(name) for name in names]
    paths = list(map("/".join, components))
    stems = [parts[-1] for parts in components]
    directories = ["/".join(parts[:-1]) for parts in components]
    for shorter in (stems, directories):
        if all(shorter) and len(set(shorter)) == len(set(paths)):
            return shorter
    return paths


def _list_local_files(root: Path) -> list[str]:
    """Return the files under `root`, except registered outputs of prmbook."""
    names = hub.list_files(root)
    for directory in {root, *(path for path in root.rglob("*") if path.is_dir())}:
        if outputs := output_registry.list_outputs(directory):
            names = [name for name in names if not output_registry.is_output(root / name, directory, outputs)]
    return names


def _is_data_file(name: str) -> bool:
    is_hidden = "/." in f"/{name}"
    return name.lower().endswith(DATA_SUFFIXES) and not is_hidden and not _NOT_DATA.fullmatch(PurePosixPath(name).name)


def _is_metadata_file(path: Path, options: ReadOptions) -> bool:
    """Return whether `path` is one JSON object that is not a row, such as a tool's `config.json` or `metrics.json`."""
    if path.suffix.lower() != ".json":
        return False
    try:
        if path.stat().st_size > MAX_ROW_CHARACTERS:
            return False
        value = json.loads(path.read_bytes())
    except OSError, ValueError, RecursionError:
        return False  # reading it as a table reports the error
    has_metadata_name = re.search(r"config|metrics|summary|args|metadata", path.stem.lower()) is not None
    return isinstance(value, dict) and (has_metadata_name or not is_table_header(value, options))


def _drop_metadata_files(root: Path, names: list[str], options: ReadOptions) -> list[str]:
    metadata_names = {name for name in names if _is_metadata_file(root / name, options)}
    if not metadata_names or len(metadata_names) == len(names):
        return names
    options.add_note(f"Not read, as they hold no table: {', '.join(sorted(metadata_names)):.300}.")
    return [name for name in names if name not in metadata_names]


def list_data_files(
    source: str, split: str | None = None, default_split: str | None = None, options: ReadOptions | None = None
) -> list[DataFile]:
    """Return the files of a hub id, directory or file. `default_split` applies unless `split` is a standard one."""
    root, options = Path(source), options or ReadOptions()
    if root.is_file():
        if split:
            _select_split(source, [f"{root.resolve().parent.name}/{root.name}"], split)
        return [DataFile(root, root.name, get_file_stem(root.name))]
    all_names = _list_local_files(root) if root.is_dir() else hub.list_repository_files(source, "dataset")
    names = sorted(filter(_is_data_file, all_names))
    if not names:
        raise PrmbookError(f"{source} contains no data file ({FORMAT_NAMES}).")
    for name in all_names:
        if name.lower().endswith(_UNSUPPORTED_SUFFIXES):
            options.add_note(f"{name} is not read. To use it, save it as .xlsx or .csv.")
    if split:
        names = _select_split(source, names, split)
    remaining_splits = {_find_standard_split(name) for name in names}
    if default_split and (not split or len(remaining_splits) > 1):
        names = _select_default_split(source, names, default_split)
    names = _select_default_config(names)
    _check_shards(source, names)
    root = hub.fetch_repository(source, "dataset", [glob.escape(name) for name in names])
    names = _drop_metadata_files(root, names, options)
    return [DataFile(root / name, name, part) for name, part in zip(names, get_part_names(names), strict=True)]
