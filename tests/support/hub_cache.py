"""A fake Hugging Face hub cache, with the directory layout of real repositories."""

import hashlib
import json
from pathlib import Path

import pyarrow as pa

import tiny

COMMIT = "0" * 40


def add_repository(cache, repository_type, name, files):
    """Add repository `name` and return its snapshot path. `files` is a directory, or maps file names to bytes."""
    if not isinstance(files, dict):
        directory = Path(files)
        files = {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    repository = Path(cache) / f"{repository_type}s--{name.replace('/', '--')}"
    for directory in ("blobs", "refs"):
        (repository / directory).mkdir(parents=True, exist_ok=True)
    (repository / "refs" / "main").write_text(COMMIT, encoding="utf-8")
    for file, content in files.items():
        blob = repository / "blobs" / hashlib.sha256(content).hexdigest()
        blob.write_bytes(content)
        link = repository / "snapshots" / COMMIT / file
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(blob)
    return repository / "snapshots" / COMMIT


def to_arrow_stream(rows):
    table, sink = pa.Table.from_pylist(rows), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=100)
    return sink.getvalue().to_pybytes()


def build_pathfinder_rows(steps):
    rows = []
    for step in steps:
        verdicts = ("<+>" if is_correct else "<->" for is_correct in (step.math, step.consistency))
        rows += tiny.build_pathfinder_rows(step.question, [], step.step, *verdicts)
    return rows


def build_pathfinder_600k_files(train, test):
    """Return the data set's files: `train` as `save_to_disk` writes it, and `test` as JSON."""
    return {
        "README.md": b"A data set.",
        "dataset_dict.json": b'{"splits": ["train", "test"]}',
        "train/data-00000-of-00002.arrow": to_arrow_stream(train[::2]),
        "train/data-00001-of-00002.arrow": to_arrow_stream(train[1::2]),
        "train/dataset_info.json": b"{}",
        "train/state.json": b"{}",
        "test/test.json": json.dumps(test).encode(),
    }
