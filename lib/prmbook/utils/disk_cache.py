"""A cache of expensive results in the user's cache directory. Each key is a digest of all inputs of its result."""

from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from prmbook.utils import file_io


def get_cache_path(kind: str, key: str) -> Path:
    return user_cache_path("prmbook") / kind / key


def read_cache(kind: str, key: str) -> str | None:
    with suppress(OSError):
        return get_cache_path(kind, key).read_text(encoding="ascii")
    return None


def write_cache(kind: str, key: str, value: str | bytes) -> None:
    # If the cache directory is read-only, the result is recomputed next time.
    with suppress(OSError), file_io.open_atomic(get_cache_path(kind, key)) as file:
        file.write(value.encode() if isinstance(value, str) else value)
