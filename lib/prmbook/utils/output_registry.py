"""Track the files that prmbook wrote in an output directory. Only those are replaced, and they are never inputs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prmbook.errors import PrmbookError
from prmbook.utils import file_io

REGISTRY_FILE = "prmbook-files.txt"
_EXPORT_NAME = re.compile(r"(tables|figures)/[\w.-]+")

# Format 1 listed only its tables and figures. A file that matches a key shows that it also wrote that key's values.
_NOTEBOOKS = "notebooks/[0-9][0-9]_*.ipynb"
_FORMAT_1_OUTPUTS = {
    ".written": ["report.html", "heads.safetensors", "cards.json", "labels.jsonl", _NOTEBOOKS],
    "arms/*/.*.lock": ["arms/*", "shards", _NOTEBOOKS],
    "arms/*/manifest.json": ["arms/*"],
    "index/pool-*.json": ["index", _NOTEBOOKS],
    "candidates/.*.lock": ["candidates", "shards", _NOTEBOOKS],
    "candidates/samples-*.json": ["candidates"],
    "search/.*.lock": ["search", "shards", _NOTEBOOKS],
    "search/results-*.json": ["search"],
    "notebooks/16_speed.ipynb": ["index.html", "[0-9][0-9]_*.html", _NOTEBOOKS],
}


def _list_format_1_outputs(directory: Path) -> list[str]:
    patterns = [pattern for key, values in _FORMAT_1_OUTPUTS.items() if any(directory.glob(key)) for pattern in values]
    if file_io.is_run_description(directory / "study.json"):
        patterns += ["study.json", "solutions.jsonl", "candidates"]
    names = [path.relative_to(directory).as_posix() for pattern in patterns for path in directory.glob(pattern)]
    if (directory / ".written").exists():
        names += (directory / ".written").read_text(encoding="utf-8").splitlines()
    return list(dict.fromkeys(names))


def list_outputs(directory: Path) -> list[str]:
    """Return the files and directories that prmbook wrote in `directory`, in the order of writing."""
    if (directory / REGISTRY_FILE).exists():
        return (directory / REGISTRY_FILE).read_text(encoding="utf-8").splitlines()
    return _list_format_1_outputs(directory)


def _write_registry(directory: Path, names: list[str]) -> None:
    with file_io.open_atomic(directory / REGISTRY_FILE) as file:
        file.write("".join(f"{name}\n" for name in names).encode())


def check_writable(directory: Path, name: str) -> None:
    path = directory / name
    has_content = path.is_file() or (path.is_dir() and any(path.iterdir()))
    if has_content and name not in list_outputs(directory):
        raise PrmbookError(f"{path} exists, and prmbook did not write it. Use another output directory.")


def register_output(directory: Path, name: str) -> Path:
    """Register `name` as an output of `directory`, and return its path. Raise if prmbook did not write that path."""
    check_writable(directory, name)
    with file_io.hold_lock(directory / ".ledger.lock"):
        names = list_outputs(directory)
        # An export is listed again each time, so that `remove_stale_exports` knows that it is current.
        if name not in names or _EXPORT_NAME.fullmatch(name) or not (directory / REGISTRY_FILE).exists():
            _write_registry(directory, [*names, name])
    return directory / name


def is_output(path: Path, directory: Path, names: list[str]) -> bool:
    """Return whether `path` is, or is inside, one of the `names` registered in `directory`."""
    return any(path.is_relative_to(directory / name) for name in names)


@contextmanager
def remove_stale_exports(directory: Path) -> Iterator[None]:
    """On exit, delete each registered table or figure that was not written again inside the block."""
    with file_io.hold_lock(directory / ".report.lock"):
        previous_count = len(list_outputs(directory))
        yield
        with file_io.hold_lock(directory / ".ledger.lock"):
            names = list_outputs(directory)
            stale = set(filter(_EXPORT_NAME.fullmatch, names[:previous_count])) - set(names[previous_count:])
            for name in stale:
                (directory / name).unlink(missing_ok=True)
            _write_registry(directory, [name for name in dict.fromkeys(names) if name not in stale])
