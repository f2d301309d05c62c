"""Read problems with their gold answers, and any candidates that the file already has for them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from prmbook.config import columns as column_names
from prmbook.config.columns import AFTER_PROBLEM, ANSWER, BEFORE_PROBLEM, IMAGES, PROBLEM, normalize_column
from prmbook.config.read_options import Columns, ReadOptions
from prmbook.data import cells
from prmbook.data.candidates import read_candidate_texts, read_candidates
from prmbook.data.problem_text import note_lost_backslashes, read_problem_text
from prmbook.data.row_reader import Record, read_records
from prmbook.data.solutions import LoadedSource
from prmbook.data.sources import DataFile, list_data_files
from prmbook.data.subsets import check_no_duplicate_files, infer_subsets, make_unique_ids
from prmbook.data.synthetic.catalog import SOURCES, get_partition
from prmbook.errors import PrmbookError
from prmbook.records import Candidate, Question, compute_digest

_SPREADSHEET_NUMBER = re.compile(r"-?\d[\d.\s]*+,\d\d?|\([\d.]+\)|[\d.]+-")


@dataclass
class _QuestionRow:
    """A problem read from one row, or merged from the rows of its samples."""

    record: Record
    id: str | None
    problem: str
    gold: str | None
    candidates: list[Candidate]
    is_sample: bool


def _flatten_lm_eval_row(record: Record) -> None:
    """Add columns from an lm-eval log: `doc` is the data set's row, and `resps` has the replies to each request."""
    doc, values = record.get_nested("doc"), {}
    for name, value in doc.items() if isinstance(doc, dict) else ():
        if normalize_column(name) in (*PROBLEM, *BEFORE_PROBLEM, *AFTER_PROBLEM, *ANSWER, *IMAGES):
            values[normalize_column(name)] = value
    if record.has("doc_id"):
        values["id"] = record.values["doc_id"]
    if "completions" not in record.options.columns:
        requests = record.get_list("resps")
        if len(requests) != 1:
            record.fail("'resps' must hold one request's replies. A task that compares likelihoods has no candidates.")
        values["completions"] = requests[0]
    for name, value in values.items():
        if name not in record.options.columns:
            record.values.setdefault(name, value)


def _read_distinct_records(files: Sequence[DataFile], options: ReadOptions) -> Iterator[Record]:
    for file in files:
        seen = set()
        for record in read_records(file.path, options, file.part):
            if record.has("doc", "resps"):
                key = compute_digest(repr([record.get(column) for column in ("doc_id", "doc", "resps")]))
                if key in seen:
                    continue  # lm-eval logs the same replies once for each of its filters
                seen.add(key)
                _flatten_lm_eval_row(record)
            yield record


def _read_gold(record: Record, column: str) -> str | None:
    if record.get(column) is None:
        return None
    value = record.require(column)
    if isinstance(value, str) and (cells.is_list_of_texts(value) or re.fullmatch(r"\[-?[\d.]+\]", value)):
        value = record.parse_value(value, column)
    if isinstance(value, list):
        if len(value) > 1:
            source = (record.options.get_mapped_columns(column) or [column])[0]
            record.fail(
                f"'{source}' lists {len(value)} answers, which may be parts or alternatives. Join them in one text, "
                f"or select the first with {record.format_mapping('answer', f'{source}.0')}."
            )
        value = value[0] if value else None
    if value is None:
        return None
    note_lost_backslashes(record, [str(value)])
    gold = record.parse_name(value, column).rpartition("####")[2].strip()  # GSM8K's answer follows its derivation
    if ".json" not in record.path.name.lower() and _SPREADSHEET_NUMBER.fullmatch(gold):
        record.count_note(
            "Some gold answers may have a decimal comma or an accountant's minus, and are compared as they are "
            "written. If so, write them as in -1250.5"
        )
    return None if gold.lower() in ("", "nan", "n/a") else gold


def _check_gold_is_not_index(record: Record, gold: str | None) -> None:
    choices = record.get(record.find_column(AFTER_PROBLEM) or "")
    if isinstance(choices, str) and cells.is_list_of_texts(choices):
        choices = record.parse_value(choices, "options")
    if not isinstance(choices, list) or gold not in [str(index) for index in range(len(choices) + 1)]:
        return
    if not any(gold in re.findall(r"[\d.]*\d", str(choice)) for choice in choices):
        record.fail(f"the answer {gold} is not a choice, and may be a 0-based or 1-based index. Use its letter.")


def _read_row(record: Record, text_columns: Sequence[str]) -> _QuestionRow:
    problem = read_problem_text(record, record.find_column(PROBLEM) or PROBLEM[0])
    text_column = record.find_column(text_columns)
    texts, is_sample = read_candidate_texts(record, text_column) if text_column else ([], False)
    candidates = read_candidates(record, texts, is_sample) if texts else []
    # In a row with one sample and a gold column, `answer` is the sample's own answer.
    answer_column = record.find_column((*column_names.GOLD, "answer") if is_sample else ANSWER)
    gold = _read_gold(record, answer_column) if answer_column else None
    _check_gold_is_not_index(record, gold)
    unflagged = [index for index, candidate in enumerate(candidates) if candidate.correct is None]
    if 0 < len(unflagged) < len(candidates):
        if not answer_column:
            record.fail(f"candidate {unflagged[0]} has no correctness flag, and there is no gold answer to judge by.")
        record.count_note("In some rows a correctness flag is empty, and the answer check stands in for it")
    if not answer_column and (unflagged or not texts):
        record.fail(
            f"it needs a gold answer or a correctness flag for each candidate. The columns are: {record.column_list}. "
            f"Name one with {record.format_mapping('answer', 'NAME')} or `{{correct: NAME}}`."
        )
    id_column = record.find_column(column_names.ID)
    return _QuestionRow(record, record.get_name(id_column) if id_column else None, problem, gold, candidates, is_sample)


def _add_sample(first: _QuestionRow, row: _QuestionRow) -> None:
    if row.gold and first.gold and row.gold != first.gold:
        row.record.fail(
            f"its gold answer is '{row.gold:.40}', but the same problem has '{first.gold:.40}' in "
            f"{first.record.location}. Name its column with {row.record.format_mapping('answer', 'NAME')}."
        )
    first.gold = first.gold or row.gold
    first.candidates += row.candidates


def _merge_samples(rows: list[_QuestionRow]) -> list[_QuestionRow]:
    """Merge the samples of each problem. An id may identify the problem, the row, or the sample in its problem."""
    problems_by_id: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    scopes = []
    for row in rows:
        scopes.append((row.record.part, str(row.record.get("subset") or row.record.get("split"))))
        if row.is_sample and row.id is not None:
            problems_by_id[scopes[-1], row.id].append(" ".join(row.problem.split()))
    ids_count_samples = any(len(set(texts)) > 1 for texts in problems_by_id.values())
    ids_name_problems = not ids_count_samples and any(len(texts) > 1 for texts in problems_by_id.values())

    merged: dict[object, _QuestionRow] = {}
    for index, (row, scope) in enumerate(zip(rows, scopes, strict=True)):
        key = (scope, " ".join(row.problem.split()), row.id if ids_name_problems else None) if row.is_sample else index
        first = merged.setdefault(key, row)
        if first is not row:
            _add_sample(first, row)
        elif row.is_sample and ids_count_samples:
            row.id = None
    return list(merged.values())


def read_questions(
    source: str,
    split: str | None = None,
    columns: Columns | None = None,
    has_policy: bool = False,
    default_split: str = "test",
    allow_images: bool = True,
    **settings: Any,
) -> LoadedSource[Question]:
    """Read the questions of `source`. With `has_policy`, a model writes candidates. `settings` go to ReadOptions."""
    if source in SOURCES:
        if not (generate := SOURCES[source].generate_questions):
            raise PrmbookError(f"{source} has solutions to judge, and no problems that can be solved alone.")
        return LoadedSource(generate(get_partition(split)), images=SOURCES[source].render_images())
    options = ReadOptions(columns or {}, images={} if allow_images else None, **settings)
    files = list_data_files(source, split, default_split, options)
    text_columns = column_names.TEXTS if has_policy else (*column_names.TEXTS, *column_names.AMBIGUOUS_TEXTS)
    rows = _merge_samples([_read_row(record, text_columns) for record in _read_distinct_records(files, options)])
    records = [row.record for row in rows]
    check_no_duplicate_files(records, [(row.problem, tuple(row.candidates)) for row in rows], "problems")
    ids = [row.id or str(row_number) for row_number, row in enumerate(rows, start=1)]
    subsets = infer_subsets(records, ids)

    questions = []
    for row, question_id, subset in zip(rows, make_unique_ids(records, ids, subsets), subsets, strict=True):
        if row.gold is None and (not row.candidates or any(candidate.correct is None for candidate in row.candidates)):
            row.record.count_note("Problems with no gold answer are left out")
        else:
            questions.append(Question(question_id, row.problem, row.gold, subset, tuple(row.candidates)))
    if not questions:
        raise PrmbookError(f"{source} has no usable problem. {' '.join(options.notes)}")
    return LoadedSource(questions, [file.name for file in files], options.notes, options.images or {})


def load_questions(
    source: str, split: str | None = None, columns: Columns | None = None, **settings: Any
) -> list[Question]:
    return read_questions(source, split, columns, **settings).items
