"""Import result files: predictions, step scores, and the outputs of ProcessBench's and PRMBench's scripts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import get_args

from prmbook.analysis.config_diff import has_references
from prmbook.analysis.options import ArmStudyOptions, References
from prmbook.analysis.run_loader import RECORDED_VERDICTS, ArmRows, LoadedResults
from prmbook.config.read_options import ReadOptions
from prmbook.data import cells
from prmbook.data.problem_text import read_problem_text
from prmbook.data.result_files import PROCESSBENCH_FILE, ResultFile, assign_arms
from prmbook.data.row_reader import ABSENT, Record, read_records
from prmbook.data.scores import read_probabilities
from prmbook.data.solutions import (
    DIFFICULTY_ORDERS,
    note_label_anomalies,
    read_solution_files,
    read_step_index,
    read_unchecked_step_index,
)
from prmbook.data.sources import DataFile, get_file_stem, get_part_names
from prmbook.data.subsets import infer_subsets, qualify_id
from prmbook.errors import PrmbookError, suggest_alternative
from prmbook.records import Labels, Row, Solution
from prmbook.scoring import NO_ANSWER

FLAGS = ("math", "consistency", "both", "correctness")
SETTING_COLUMNS = ("model", "precision", "contract")  # columns that record how an arm was made
PRMBENCH_VERDICTS, PRMBENCH_SCORES = "step_level_validity_labels", "step_level_validity_scores"
# The retrieval study's names. Its "no error" refers to stage 1, so only stage 2 flagged that step.
STUDY_COLUMNS = {"id": "uid", "label": "gold_label", "prediction": "predicted_label"}
STUDY_FLAGS = {
    "math error": "math",
    "consistency error": "consistency",
    "math and consistency error": "both",
    "no error": "correctness",
}


def _read_result_records(file: DataFile, read_options: ReadOptions) -> Iterator[Record]:
    for record in read_records(file.path, read_options, file.part, map_if_present=True):
        if record.has(*STUDY_COLUMNS.values()):
            for column, alias in STUDY_COLUMNS.items():
                record.values.setdefault(column, record.values[alias])
            if record.has("predicted_error_type"):
                record.values.setdefault("flagged_by", STUDY_FLAGS.get(str(record.get("predicted_error_type"))))
        if record.has("idx", "scores") and not record.has("step_scores") and record.get("scores") is not None:
            record.values["scores"] = record.get_nested("scores")
        yield record


def _is_prmbench(record: Record) -> bool:
    return record.has("idx") and isinstance(record.get("scores"), dict) and not record.has("step_scores")


def _read_id(record: Record) -> str:
    return record.get_name("idx" if _is_prmbench(record) else "id")


def _has_result(record: Record) -> bool:
    return record.has("prediction") or record.has("step_scores") or _is_prmbench(record)


def _has_solution(record: Record) -> bool:
    return record.has("steps", "problem") or record.has("modified_process")


def _read_scores(record: Record, values: object, n_steps: int | None) -> list[Row]:
    scores = read_probabilities(record, values, "its")
    if n_steps is not None and len(scores) > n_steps:
        record.fail(f"it has {len(scores)} scores for {n_steps} steps.")
    return [{"score": score} for score in scores]


def _read_prmbench_steps(record: Record, uses_threshold: bool) -> list[Row]:
    """Return the recorded verdicts, which PRMBench's scorer uses; or the recorded scores if `uses_threshold`."""
    recorded = record.require("scores")
    if uses_threshold:
        if not recorded.get(PRMBENCH_SCORES):
            record.fail(f"a threshold needs step scores, and it has no scores.{PRMBENCH_SCORES}.")
        return _read_scores(record, recorded[PRMBENCH_SCORES], None)
    verdicts = recorded.get(PRMBENCH_VERDICTS) or []
    if not isinstance(verdicts, list) or any(verdict not in (0, 1) for verdict in verdicts):
        record.fail(f"its verdicts must be a list of true and false, not {verdicts!r:.60}.")
    return [{"verdict": float(verdict)} for verdict in verdicts]


def _read_prmbench_row(record: Record, solution: Solution | None, uses_threshold: bool) -> Row:
    if not solution:
        record.fail("it has no gold labels. Pass PRMBench's data file as well.")
    steps = _read_prmbench_steps(record, uses_threshold)
    if len(steps) != len(solution.steps):
        noun = "scores" if uses_threshold else "verdicts"
        record.fail(f"it has {len(steps)} {noun} for {len(solution.steps)} steps.")
    return {"label": None, "n_steps": len(steps), "steps": steps}


def _read_declaration(records: Sequence[Record], column: str, allowed: Sequence[str]) -> Row:
    """Return the arm's setting in `column`; empty if the file uses that column name for texts or step labels."""
    first = records[0]
    is_mapped = first.has(column) and first.options.get_mapped_columns(column)
    if not is_mapped and not all(record.get(column) in allowed for record in records):
        return {}
    for record in records:
        if record.get(column) is not None and record.get(column) not in allowed:
            record.fail(f"'{column}' must be one of {', '.join(allowed)}, not {record.get(column)!r:.40}.")
        if record.get(column) != first.get(column):
            record.fail(f"its arm mixes two values of '{column}': {first.get(column)} and {record.get(column)}.")
    return {column: first.get(column)} if first.get(column) else {}


def _read_step_count(record: Record, solution: Solution | None) -> int | None:
    counts = [len(solution.steps)] if solution else []
    if record.get("n_steps") is not None:
        counts.append(record.get_integer("n_steps"))
    steps = record.get("steps")
    if isinstance(steps, list) or (isinstance(steps, str) and cells.is_list_of_texts(steps)):
        counts.append(len(record.get_list("steps")))
    if len(set(counts)) > 1:
        record.fail(f"it has {counts[-1]} steps, but the solution has {counts[0]}.")
    return counts[0] if counts else None


def _read_label(record: Record, solution: Solution | None, n_steps: int | None) -> int:
    data_label = solution.label if solution else None
    if data_label is not None and not record.has("label"):
        return data_label
    label = read_step_index(record, "label", n_steps)
    if data_label not in (None, label):
        record.fail(f"it has label {label}, but {data_label} in the data.")
    return label


def _read_critic_prediction(record: Record, n_steps: int | None) -> int:
    """Return the prediction, or `NO_ANSWER` if it is invalid: ProcessBench's script records it unvalidated."""
    if record.get("prediction") is None:
        return NO_ANSWER
    index = read_unchecked_step_index(record, "prediction")
    return index if index >= -1 and (n_steps is None or index < n_steps) else NO_ANSWER


def _should_use_scores(record: Record) -> bool:
    """Return whether `record` has step scores, unless `data.columns` maps only its prediction."""
    get_sources = record.options.get_mapped_columns
    prefers_prediction = record.has("prediction") and get_sources("prediction") and not get_sources("step_scores")
    return record.has("step_scores") and not prefers_prediction


def _read_row(record: Record, solution: Solution | None) -> Row:
    n_steps = _read_step_count(record, solution)
    row: Row = {"label": _read_label(record, solution, n_steps), "n_steps": n_steps}
    if _should_use_scores(record):
        row["steps"] = _read_scores(record, record.get_list("step_scores"), n_steps)
    elif record.has("match", "prediction"):
        row["prediction"] = _read_critic_prediction(record, n_steps)
    else:
        row["prediction"] = read_step_index(record, "prediction", n_steps)
    if isinstance(record.get("problem"), tuple):  # `data.columns` maps several columns
        row["problem"] = read_problem_text(record, "problem")
    elif record.get("problem"):
        row["problem"] = record.get_text("problem")
    if record.has("contaminated"):
        row["contaminated"] = record.parse_flag(record.require("contaminated"), "contaminated")
    if record.has("flagged_by"):
        flagged_by = record.get_name("flagged_by").lower() if record.get("flagged_by") else ""
        if flagged_by not in ("", *FLAGS):
            record.fail(f"unknown flagged_by '{flagged_by}'. {suggest_alternative(flagged_by, FLAGS)}")
        if flagged_by or row.get("prediction") == -1:  # otherwise the flagging stage is unknown
            row["flagged_by"] = flagged_by
    return row


class _Importer:
    def __init__(self, loaded: LoadedResults, read_options: ReadOptions, options: ArmStudyOptions) -> None:
        self.loaded, self.read_options, self.options = loaded, read_options, options
        self.records: dict[str, list[Record]] = defaultdict(list)  # by arm
        self.has_subset_column = False
        self.unmatched_ids: set[str] = set()

    def add_solutions(self, files: Sequence[DataFile]) -> None:
        first = next(_read_result_records(files[0], self.read_options))
        self.has_subset_column |= first.has("subset") or first.has("split")
        for solution in read_solution_files(files, self.read_options, map_if_present=True):
            self.loaded.solutions.setdefault(solution.id, solution)

    def add_record(self, record: Record, name: str) -> None:
        arm = self.loaded.arms.setdefault(name, ArmRows(name, record.path))
        if not arm.is_imported:
            record.fail(f"a run's arm is named '{name}' too. Rename one of them.")
        for key in SETTING_COLUMNS:
            value = None if record.get(key) is None else record.get_name(key)
            if value is not None and arm.settings.setdefault(key, value) != value:
                record.fail(f"arm {name} mixes two values of '{key}': {arm.settings[key]} and {value}.")
        self.records[name].append(record)

    def _resolve_subset(self, record: Record, solution: Solution | None, inferred: str) -> str:
        """Return the subset. A column of the results or the solutions precedes one `inferred` from ids or paths."""
        if not solution or (solution.subset == "all" and not self.has_subset_column):
            return inferred
        is_named = record.get("subset") is not None or record.get("split") is not None
        if is_named and self.has_subset_column and inferred != solution.subset:
            record.fail(f"it is in subset '{inferred}', but in '{solution.subset}' in the data.")
        return inferred if is_named else solution.subset

    def add_rows(self, arm: ArmRows) -> None:
        records, solutions = self.records[arm.name], self.loaded.solutions
        uses_threshold = self.options.is_threshold_requested(arm.name)
        if is_prmbench := _is_prmbench(records[0]):
            arm.manifest["verdicts from"] = PRMBENCH_SCORES if uses_threshold else PRMBENCH_VERDICTS
            if not uses_threshold:
                arm.scoring = RECORDED_VERDICTS
        arm.settings.update(_read_declaration(records, "references", get_args(References)))
        arm.settings.update(_read_declaration(records, "labels", get_args(Labels)))
        if has_references(arm.settings) and "labels" not in arm.settings and isinstance(records[0].get("labels"), str):
            records[0].fail(f"beside 'references', 'labels' must be one of {', '.join(get_args(Labels))} in every row.")
        ids = [_read_id(record) for record in records]
        subsets = infer_subsets(records, ids)
        has_repeated_ids = len(set(zip(subsets, ids, strict=True))) > len(set(ids))
        for record, name, subset in zip(records, ids, subsets, strict=True):
            key = qualify_id(subset, name)
            if not has_repeated_ids and (name in solutions or key not in solutions):
                key = name
            if _is_prmbench(record) != is_prmbench:
                record.fail(f"arm {arm.name} mixes PRMBench's outputs with rows in another layout.")
            if key in arm.rows and is_prmbench:
                continue  # PRMBench repeats five rows, and its loader keeps the first
            if key in arm.rows:
                record.fail(f"arm {arm.name} already has the id '{name}', in {arm.rows[key]['location']}.")
            solution = solutions.get(key)
            if not solution:
                self.unmatched_ids.add(key)
            row = _read_prmbench_row(record, solution, uses_threshold) if is_prmbench else _read_row(record, solution)
            row |= {"id": key, "subset": self._resolve_subset(record, solution, subset)}
            arm.rows[key] = row | {"location": f"{record.path}, {record.location}"}
        note_label_anomalies([row["label"] for row in arm.rows.values()], self.read_options)

    def add_results(self, files: Sequence[DataFile]) -> None:
        result_files = []
        for file in files:
            records = list(_read_result_records(file, self.read_options))
            result_files.append(ResultFile(file, records, [_read_id(record) for record in records]))
        known_subsets = {*DIFFICULTY_ORDERS[0], *(solution.subset for solution in self.loaded.solutions.values())}
        unnamed_files = [file for file in result_files if not file.records[0].has("arm")]
        if self.options.data.files and not unnamed_files:
            raise PrmbookError("--set data.files cannot apply: it is for result files without an 'arm' column.")
        assign_arms(unnamed_files, known_subsets, self.options.data.files)
        for result_file in result_files:
            default_arm = result_file.arm
            for record in result_file.records:
                record.part = result_file.subset or record.part
                self.add_record(record, record.get_name("arm") if record.has("arm") or not default_arm else default_arm)
        for name in self.records:
            self.add_rows(self.loaded.arms[name])


def _check_column_mappings(first_records: Sequence[Record], read_options: ReadOptions) -> None:
    """Raise for a mapped column that no file has. One file suffices: results and solutions have different columns."""
    for source in read_options.mapped_sources if first_records else ():
        if all(first.find_value(source) is ABSENT for first in first_records):
            example = first_records[0]
            raise PrmbookError(f"data.columns: no file has '{source}'. {example.path} has: {example.column_list}.")


def _check_read_options(files: Sequence[DataFile], importer: _Importer) -> None:
    """Raise for a key of `--set data` that none of `files` can use. Rows are read only for keys that are set."""

    def iterate_records() -> Iterator[Record]:
        for file in files:
            yield from _read_result_records(file, importer.read_options)

    def has_list_in_text(record: Record) -> bool:
        texts = [value for value in record.values.values() if isinstance(value, str)]
        return any(cells.is_list(text) or cells.is_list_of_texts(text) for text in texts)

    arms = [importer.loaded.arms[name] for name in importer.records]
    suffixes = [file.path.suffix.lower() for file in files]
    requirements = {
        "sheet": ("a workbook", (suffix == ".xlsx" for suffix in suffixes)),
        "encoding": ("a text file", (suffix not in (".xlsx", ".parquet", ".arrow") for suffix in suffixes)),
        "backslashes": ("a list that is stored as text", map(has_list_in_text, iterate_records())),
        "step_separator": (
            "a solution whose steps are one text",
            (_has_solution(record) and isinstance(record.get("steps"), str) for record in iterate_records()),
        ),
        "labels_from": (
            "a column 'label' or 'prediction'",
            (record.has("label") or record.has("prediction") for record in iterate_records()),
        ),
        "score_scale": (
            "step scores that a threshold applies to",
            (arm.scoring != RECORDED_VERDICTS and any("steps" in row for row in arm.rows.values()) for arm in arms),
        ),
    }
    for key, (requirement, matches) in requirements.items():
        if key in importer.options.data.read_option_keys and not any(matches):
            raise PrmbookError(f"--set data.{key} cannot apply: it needs {requirement}, and these sources have none.")


def _is_summary(record: Record) -> bool:
    is_trace = get_file_stem(record.path.name) == "traces" and not _has_result(record)  # from the retrieval study
    return is_trace or record.has("config", "f1") or record.has("model", "performance")


def _disambiguate_parts(files: Sequence[DataFile]) -> list[DataFile]:
    """Return `files` with distinct part names, if they collide as `gsm8k/test.jsonl` and `math/test.jsonl` do."""
    if len({file.part for file in files}) == len(files):
        return list(files)
    parts = get_part_names([f"{file.path.resolve().parent.name}/{file.path.name}" for file in files])
    return [DataFile(file.path, file.name, part) for file, part in zip(files, parts, strict=True)]


def add_files(
    loaded: LoadedResults, files: Sequence[DataFile], read_options: ReadOptions, options: ArmStudyOptions
) -> None:
    """Add `files` to `loaded`. Solutions are read first, so that each result is validated against its solution."""
    first_records = {}
    for file in files:
        if file.path.stat().st_size or not PROCESSBENCH_FILE.fullmatch(get_file_stem(file.path.name)):
            first_records[file] = next(_read_result_records(file, read_options))
    _check_column_mappings(list(first_records.values()), read_options)
    solution_files, result_files = [], []
    for file, first in first_records.items():
        if _is_summary(first):
            read_options.add_note(f"{file.path.name} is a summary, with no row a solution, and was not used.")
        elif _has_result(first):
            result_files.append(file)
        elif _has_solution(first):
            solution_files.append(file)
        else:
            first.fail(
                f"there is no column 'prediction' or 'step_scores'. The columns are: {first.column_list}. "
                "Name it with `--set data.columns.prediction=NAME` or `--set data.columns.step_scores=NAME`."
            )
    importer = _Importer(loaded, read_options, options)
    if solution_files:
        importer.add_solutions(_disambiguate_parts(solution_files))
    importer.add_results(result_files)
    _check_read_options([*solution_files, *result_files], importer)
    if solution_files and importer.unmatched_ids:
        read_options.add_note(
            f"{len(importer.unmatched_ids):,} results, such as '{min(importer.unmatched_ids)}', have no solution in "
            "the data given, so their step counts are unchecked."
        )
    for file in result_files:
        first = first_records[file]
        if _has_solution(first) and first.has("match") and first.get_name("id") not in loaded.solutions:
            importer.add_solutions([file])  # ProcessBench's output files contain the text, for the browser
