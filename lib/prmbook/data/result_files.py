"""Infer the arm, and any subset, of each file of recorded results whose rows have no `arm` column."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from prmbook.data.row_reader import Record, parse_number
from prmbook.data.sources import DataFile, get_file_stem
from prmbook.data.subsets import read_stated_subsets

PROCESSBENCH_FILE = re.compile(
    r"(.+)_(error|correct)"
)  # ProcessBench's script: a directory per model, two files per subset


@dataclass
class ResultFile:
    file: DataFile
    records: list[Record]
    ids: list[str]
    arm: str = ""
    subset: str = ""  # if the file is one subset

    @property
    def directory(self) -> Path:
        return self.file.path.absolute().parent

    @property
    def directory_name(self) -> str:
        return self.directory.resolve().name

    @property
    def stem(self) -> str:
        return get_file_stem(self.file.path.name)

    @property
    def keys(self) -> set[tuple[str, str]]:
        subsets = read_stated_subsets(self.records, self.ids) or [""] * len(self.ids)
        return set(zip(subsets, self.ids, strict=True))


def _parse_subset_and_arm(result: ResultFile, known_subsets: Collection[str]) -> tuple[str, str] | None:
    """Parse `mine/math.csv`, `mine_math.csv` or `math/mine.csv`, unless the rows state other subsets."""
    stated = {subset for subset, _ in result.keys} - {""}
    if len(stated) > 1:
        return None
    for subset in sorted({*known_subsets, *stated}, key=lambda name: (-len(name), name)):
        if subset not in stated and stated.intersection(known_subsets):
            continue
        pattern = re.compile(rf"(?:^|[-_. ]){re.escape(subset)}$|^{re.escape(subset)}[-_. ]", re.IGNORECASE)
        if pattern.search(result.stem):
            return subset, pattern.sub("", result.stem, count=1) or result.directory_name
        if result.directory_name.lower() == subset.lower():
            return subset, result.stem
    return None


def _assign_by_known_subsets(files: Sequence[ResultFile], known_subsets: Collection[str]) -> None:
    names = list(filter(None, [_parse_subset_and_arm(result, known_subsets) for result in files]))
    if len(names) < len(files) or len({subset for subset, _ in names}) < 2:
        return
    has_duplicates = len(set(names)) < len(names)  # as with `a/math_scores.csv` and `b/math_scores.csv`
    for result, (subset, arm) in zip(files, names, strict=True):
        result.subset, result.arm = subset, arm
        if has_duplicates:
            is_subset_directory = result.directory_name.lower() == subset.lower()
            result.arm = result.directory.resolve().parent.name if is_subset_directory else result.directory_name


def _check_labels_agree(files: Sequence[ResultFile]) -> None:
    """Raise if `files` disagree on a label: subsets whose ids each start at 0 would otherwise pass for arms."""
    first_records: dict[tuple[str, str], Record] = {}
    for result in files:
        for record, row_id in zip(result.records, result.ids, strict=True):
            first = first_records.setdefault((str(record.get("subset") or record.get("split")), row_id), record)
            labels = parse_number(first.get("label")), parse_number(record.get("label"))
            if first.path != record.path and None not in labels and labels[0] != labels[1]:
                record.fail(
                    f"'{row_id}' has label {labels[0]:g} and {labels[1]:g} in {first.path.name} and this file, so they "
                    "cannot be compared as arms. If each file is a subset, add `--set data.files=subsets`."
                )


def _are_disjoint(files: Sequence[ResultFile]) -> bool:
    keys = [result.keys for result in files]
    return len(files) > 1 and len(set().union(*keys)) == sum(map(len, keys))


def assign_arms(files: Sequence[ResultFile], known_subsets: Collection[str], file_role: str | None) -> None:
    """Set each file's `arm`, and its `subset` if it is one. `file_role` is the value of `data.files`."""
    for result in files:
        script_file = PROCESSBENCH_FILE.fullmatch(result.stem)
        if script_file and file_role != "arms":
            result.arm, result.subset = result.directory_name, script_file[1]
    remaining = [result for result in files if not result.arm]
    if file_role != "arms":
        _assign_by_known_subsets(remaining, known_subsets)
        by_directory = defaultdict(list)
        for result in remaining:
            if not result.arm:
                by_directory[result.directory].append(result)
        for siblings in by_directory.values():
            if file_role == "subsets" or _are_disjoint(siblings):  # files that share no solution cannot be arms
                for result in siblings:
                    result.arm, result.subset = result.directory_name, result.stem
            else:
                _check_labels_agree(siblings)

    subsets_by_arm = defaultdict(list)
    # As with `a/predictions.jsonl` and `b/predictions.jsonl`.
    stems, directories = {result.stem for result in remaining}, {result.directory_name for result in remaining}
    is_directory_arm = len(stems) == 1 and len(directories) == len(remaining) > 1 and not _are_disjoint(remaining)
    for result in remaining:
        if result.arm:
            subsets_by_arm[result.arm].append(result.file.path.name)
        else:
            result.arm = result.directory_name if is_directory_arm else result.file.part
    for arm, names in subsets_by_arm.items():
        files[0].records[0].options.add_note(f"Read as the subsets of one arm, '{arm}': {', '.join(names):.300}.")
