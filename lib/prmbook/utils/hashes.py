"""Content hashes of files and checkpoints. A disk cache lets all processes share one read of each file."""

import ast
import hashlib
import re
import time
from collections.abc import Iterable
from pathlib import Path

from prmbook.records import compute_digest
from prmbook.utils import disk_cache
from prmbook.utils.hub import list_adapter_files, list_weight_files

DOCUMENTED_NODES = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
SHA256 = re.compile(r"[0-9a-f]{64}")
TOKENIZER_FILES = ("*token*", "vocab.*", "merges.txt", "chat_template.*")
CONFIG_FILES = ("config.json", "*/config.json", "modules.json", "sentence_bert_config.json")


def _is_older_than_clock_tick(changed_ns: int) -> bool:
    """Return whether a new write would change the timestamp. One within the same file system tick would not."""
    tick = 2 if changed_ns % 10**9 == 0 else 0.05
    return time.time() - changed_ns / 1e9 > tick


def hash_file(path: Path) -> str:
    target = path.resolve()
    if path.is_symlink() and target.parent.name == "blobs" and SHA256.fullmatch(target.name):
        return target.name  # the hub's cache names a large file by its hash
    stat = target.stat()
    cache_key = compute_digest(str(target), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
    if cached_hash := disk_cache.read_cache("hashes", cache_key):
        return cached_hash
    is_cacheable = _is_older_than_clock_tick(stat.st_ctime_ns)
    with target.open("rb") as file:
        file_hash = hashlib.file_digest(file, "sha256").hexdigest()
    if is_cacheable:
        disk_cache.write_cache("hashes", cache_key, file_hash)
    return file_hash


def hash_files(files: Iterable[Path]) -> str:
    return compute_digest([hash_file(path) for path in files])


def _glob_files(directory: Path, patterns: Iterable[str]) -> list[Path]:
    matches = {path for pattern in patterns for path in directory.glob(pattern)}
    return sorted(path for path in matches if path.is_file() and path.suffix != ".py")


def hash_model(directory: Path) -> str:
    """Hash the weights, configuration, tokenizer and pooling files, but not the model card or training logs."""
    return hash_files(_glob_files(directory, CONFIG_FILES + TOKENIZER_FILES) + list_weight_files(directory))


def hash_adapter(directory: Path) -> str:
    return hash_files(_glob_files(directory, TOKENIZER_FILES) + list_adapter_files(directory))


def hash_tokenizer(directory: Path) -> str:
    return hash_files(_glob_files(directory, TOKENIZER_FILES))


def hash_source_code(files: Iterable[Path]) -> str:
    """Return a digest of Python files that ignores their comments, docstrings and formatting."""
    dumps = []
    for path in files:
        tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, DOCUMENTED_NODES) and ast.get_docstring(node) is not None:
                del node.body[0]
        dumps.append(ast.dump(tree))
    return compute_digest(dumps)
