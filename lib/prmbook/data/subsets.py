"""Assign rows to subsets, and keep ids unique across subsets."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

from prmbook.data.row_reader import Record
from prmbook.errors import PrmbookError

MAX_PREFIX_SUBSETS = 20  # more id prefixes than this identify problems, not subsets
_PREFIXED = re.compile(r"(.*)-\d+")


def read_stated_subsets(records: Sequence[Record], ids: Sequence[str]) -> list[str] | None:
    """Return the subsets from a `subset` or `split` column, or else from the prefixes of `ids`, or else None."""
    for column in ("subset", "split"):
        if any(record.get(column) is not None for record in records):
            return [record.get_name(column) for record in records]
    prefixes = []
    for row_id in ids:
        match = _PREFIXED.fullmatch(row_id)
        if not match or not re.search(r"[^\W\d]", match[1]):
            return None
        prefixes.append(match[1])
    if len(set(prefixes)) > min(MAX_PREFIX_SUBSETS, max(len(ids) // 2, 4)):
        return None
    if len(set(prefixes)) == 1 and len({record.part for record in records}) > 1:
        return None  # the file names are more specific
    return prefixes


def infer_subsets(records: Sequence[Record], ids: Sequence[str]) -> list[str]:
    """Return the subsets that the rows state, or else their file names, or else "all"."""
    parts = [record.part for record in records]
    subsets = read_stated_subsets(records, ids) or (parts if len(set(parts)) > 1 else ["all"] * len(ids))
    if "mean" in subsets:
        records[subsets.index("mean")].fail("a subset cannot be named 'mean': the tables use that name.")
    return subsets


def qualify_id(subset: str, row_id: str) -> str:
    return f"{subset}-{row_id}"


def make_unique_ids(records: Sequence[Record], ids: Sequence[str], subsets: Sequence[str]) -> list[str]:
    """Return `ids`, each prefixed with its subset if any id repeats across subsets."""
    if len(set(ids)) == len(ids):
        return list(ids)
    by_id: dict[str, Record] = {}
    for record, row_id, subset in zip(records, ids, subsets, strict=True):
        first = by_id.setdefault(qualify_id(subset, row_id), record)
        if first is not record:
            record.fail(f"the id '{row_id}' is a duplicate of {first.path.name}, {first.location}.")
    records[0].options.add_note(f"Ids repeat across subsets, so each has its subset before it, as in '{min(by_id)}'.")
    return list(by_id)


def check_no_duplicate_files(records: Sequence[Record], contents: Sequence[Hashable], noun: str) -> None:
    """Raise if two files have the same `contents`, as two configs of a data set or two formats of a table do."""
    by_file: dict[tuple[Path, str], set[Hashable]] = defaultdict(set)
    for record, content in zip(records, contents, strict=True):
        by_file[record.path, record.part].add(content)
    first_files: dict[frozenset[Hashable], tuple[Path, str]] = {}
    for (path, part), file_contents in by_file.items():
        first_path, first_part = first_files.setdefault(frozenset(file_contents), (path, part))
        if first_part != part:
            raise PrmbookError(f"{path}: '{first_part}' and '{part}' hold the same {noun}. Choose one with `split`.")
        if first_path != path:
            raise PrmbookError(f"{first_path} and {path.name} hold the same {noun}. Set `source` to one of them.")
