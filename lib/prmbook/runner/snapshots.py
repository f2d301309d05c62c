"""A command stores its resolved study as an immutable snapshot. Its kernels and shards read that, never the YAML."""

import json
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prmbook.config.constants import SNAPSHOT_SUFFIX
from prmbook.config.study_config import StudyConfig
from prmbook.errors import PrmbookError
from prmbook.records import Row, compute_digest
from prmbook.utils import file_io

DIRECTORY_NAME = ".snapshots"


@dataclass(frozen=True)
class Snapshot:
    study: Row
    identities: dict[str, Row]  # by stage directory: everything that its rows depend on; files by content


def read_snapshot(path: Path) -> Snapshot:
    if not path.is_file():
        raise PrmbookError(f"{path} is missing: a command with other settings has replaced this job's snapshot.")
    stored = file_io.read_json(path, {"study": dict, "identities": dict})
    return Snapshot(stored["study"], stored["identities"])


def compare_identities(old: Row, new: Row) -> list[str]:
    """Return the differences between `old` and `new` after a JSON round trip, so that a tuple equals a list."""
    return file_io.diff_settings(*json.loads(json.dumps([old, new])))


def _is_in_use(path: Path) -> bool:
    for lock_path in path.parent.glob(f"{path.name}.*.lock"):
        try:
            with file_io.hold_lock(lock_path, "in use"):
                pass
        except PrmbookError:
            return True
        lock_path.unlink(missing_ok=True)  # left by a command that was killed
    return False


def _remove_conflicting_snapshots(output_directory: Path, identities: dict[str, Row]) -> None:
    """Delete the snapshots that conflict with `identities`, which stops their queued Slurm jobs. Raise if in use."""
    for path in sorted((output_directory / DIRECTORY_NAME).glob(f"*{SNAPSHOT_SUFFIX}")):
        other = read_snapshot(path)
        for name in sorted(identities.keys() & other.identities.keys()):
            changes = compare_identities(other.identities[name], identities[name])
            if changes and _is_in_use(path):
                raise PrmbookError(
                    f"Another command is running in {output_directory} with other settings for {name} "
                    f"({'; '.join(changes)}). Wait until it ends, or use another output directory."
                )
            if changes:
                path.unlink(missing_ok=True)


@contextmanager
def hold_snapshot(output_directory: Path, study: StudyConfig, identities: dict[str, Row]) -> Iterator[Path]:
    """Store a snapshot and yield its path. Until exit, no command whose `identities` differ can replace study.json."""
    content = {"format": file_io.FORMAT, "study": study.model_dump(exclude_unset=True), "identities": identities}
    path = output_directory / DIRECTORY_NAME / f"{compute_digest(json.dumps(content))}{SNAPSHOT_SUFFIX}"
    lock_path = path.with_name(f"{path.name}.{uuid.uuid4().hex}.lock")
    with ExitStack() as stack:
        with file_io.hold_lock(path.with_name(".lock")):
            _remove_conflicting_snapshots(output_directory, identities)
            file_io.write_json(path, content)
            stack.callback(lock_path.unlink, missing_ok=True)
            stack.enter_context(file_io.hold_lock(lock_path))
        yield path


def _iter_paths(setting: Any) -> Iterator[Path]:
    if isinstance(setting, dict):
        setting = list(setting.values())
    if isinstance(setting, list | tuple):
        for value in setting:
            yield from _iter_paths(value)
    elif isinstance(setting, str) and Path(setting).is_absolute():
        yield Path(setting)


def stat_referenced_files(study: StudyConfig) -> dict[Path, tuple[int, ...]]:
    """Return the size, times and inode of each local file that `study` names, or that is in a directory it names.

    `data` and `pool` are excluded, since a run reads them once and stores its sample of them.
    """
    statuses: dict[Path, tuple[int, ...]] = {}
    for path in _iter_paths(study.model_dump(exclude={"data", "pool"}, exclude_unset=True)):
        for file in (path, *path.glob("*")):
            try:
                status = file.stat()
            except OSError, ValueError:  # a missing file, or a setting that only looks like a path
                continue
            statuses[file] = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    return statuses
