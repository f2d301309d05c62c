"""Crash-safe JSON and JSON Lines files. A file is either replaced atomically or appended to in whole lines."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from prmbook.errors import PrmbookError
from prmbook.records import Row

FORMAT = 2
Shape = Mapping[str, Any]  # the keys that a stored object must have, each with its type


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for writing so that a reader sees the old or the new content, even after a crash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_files(directory: Path, contents: Mapping[str, bytes]) -> None:
    """Write each file of `contents` that is missing from `directory` or has different content."""
    for name, content in contents.items():
        if not (directory / name).is_file() or (directory / name).read_bytes() != content:
            with open_atomic(directory / name) as file:
                file.write(content)


def _encode_row(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"


def write_json(path: Path, value: Any) -> None:
    with open_atomic(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def _find_shape_error(value: Any, shape: Shape) -> str | None:
    if not isinstance(value, dict):
        return "it is not an object"
    for key, value_type in shape.items():
        if key not in value or not isinstance(value[key], value_type):
            return f"'{key}' is missing, or of the wrong type"
    return None


def read_json(path: Path, shape: Shape | None = None) -> Row:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise PrmbookError(f"{path} is missing.") from None
    except ValueError as error:
        raise PrmbookError(f"{path} is damaged: {error}") from None
    if not _find_shape_error(value, {"format": int}) and value["format"] > FORMAT:
        raise PrmbookError(f"{path} has format {value['format']}, and this prmbook reads up to {FORMAT}. Upgrade it.")
    if error_message := _find_shape_error(value, {"format": int, **(shape or {})}):
        raise PrmbookError(f"{path} is damaged: {error_message}.")
    return value


def is_run_description(path: Path) -> bool:
    """Return whether `path` is a run's `study.json`, and not another file of that name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(rb'{\s*"format": \d+,\s*"study"', file.read(100)) is not None


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    with open_atomic(path) as file:
        file.writelines(map(_encode_row, rows))


def read_rows(path: Path, shape: Shape | None = None, check: Callable[[Row], str | None] | None = None) -> list[Row]:
    """Return the rows of `path`, ignoring a last line without a newline, which an interrupted write left.

    Raise if a row does not match `shape`, or if `check` returns an error message for it.
    """
    if not path.exists():
        return []
    rows = []
    for line_number, line in enumerate(path.read_bytes().split(b"\n")[:-1], start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            row_error = _find_shape_error(row, shape or {}) or (check and check(row))
        except ValueError:
            row_error = "it is not valid JSON"
        if row_error:
            raise PrmbookError(f"{path}, line {line_number}: damaged, since {row_error}. Delete the line and rerun.")
        rows.append(row)
    return rows


def append_rows(path: Path, rows: Iterable[Row]) -> None:
    """Append `rows` after removing any incomplete last line. Each row is synced before the next is requested."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            file.truncate(path.read_bytes().rfind(b"\n") + 1)
        for row in rows:
            file.write(_encode_row(row))
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def hold_lock(path: Path, error_message: str | None = None, timeout: float = 0) -> Iterator[None]:
    """Lock `path` until the block or process ends. With an `error_message`, raise it after `timeout`; else block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        acquired_lock = FileLock(path).acquire(timeout=timeout if error_message else -1)
    except Timeout:
        raise PrmbookError(error_message) from None
    with acquired_lock:
        yield


def list_part_files(path: Path) -> list[Path]:
    return sorted(path.parent.glob(f"{path.name}.*.part"))


def keep_latest_rows(path: Path, new_rows: Iterable[Row] = ()) -> None:
    """Add `new_rows` to `path`, and keep only the last row for each work item."""
    stored_rows, new_rows, latest = read_rows(path), list(new_rows), {}
    for row in (*stored_rows, *new_rows):
        latest[json.dumps([row.get(name) for name in ("key", "id", "problem", "number", "requests", "checker")])] = row
    if new_rows or len(latest) < len(stored_rows):
        write_rows(path, latest.values())


def merge_parts(directory: Path) -> None:
    """Merge the shards' part files in `directory` into their target files. Safe to repeat after a crash."""
    with ExitStack() as locks:
        for lock in directory.glob(".shard-*.lock"):
            error_message = f"A shard of an earlier run is still running in {directory}. Wait, or cancel it."
            locks.enter_context(hold_lock(lock, error_message, timeout=5))
        for target in {part.with_name(part.name.rsplit(".", 2)[0]) for part in directory.glob("*.part")}:
            parts = list_part_files(target)
            keep_latest_rows(target, chain.from_iterable(map(read_rows, parts)))
            for part in parts:
                part.unlink()
    for lock in directory.glob(".shard-*.lock"):
        lock.unlink()


def _format_setting(setting: object) -> str:
    text = "none" if setting is None else str(setting)
    return text if text.split() == [text] else json.dumps(text)


def diff_settings(old: Row, new: Row) -> list[str]:
    """Return `name: old -> new` for each setting that differs."""
    changed_keys = [key for key in old | new if old.get(key) != new.get(key)]
    return [f"{key}: {_format_setting(old.get(key))} -> {_format_setting(new.get(key))}" for key in changed_keys]
