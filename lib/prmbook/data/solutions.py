"""Read, validate and sample the solutions to grade."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from prmbook.config.read_options import Columns, ReadOptions
from prmbook.data import cells
from prmbook.data.pools import MalformedRowCounter, parse_pathfinder
from prmbook.data.problem_text import note_lost_backslashes, read_problem_text
from prmbook.data.row_reader import Record, read_records
from prmbook.data.sources import DataFile, list_data_files
from prmbook.data.steps import STEP_LINE, split_steps
from prmbook.data.subsets import check_no_duplicate_files, infer_subsets, make_unique_ids
from prmbook.data.synthetic import problems
from prmbook.data.synthetic.catalog import SOURCES
from prmbook.errors import PrmbookError, RowError, suggest_alternative
from prmbook.records import Question, Solution, compute_digest

ERROR_TYPES = ("math", "consistency", "both")
# Subsets whose order of difficulty is known.
DIFFICULTY_ORDERS = (("gsm8k", "math", "olympiadbench", "omnimath"), tuple(problems.LEVELS))

NOT_HELD_OUT_NOTE = (
    "These rows are in PathFinder-600K's layout, whose test split is not held out. Its makers split rows at random "
    "and each step makes two rows, so about 95% of the test steps are in the training split too. For a grader "
    "trained on it, such as PathFinder-PRM-7B, the figures show recall of its training data."
)


@dataclass
class LoadedSource[Sampled: (Solution, Question)]:
    """A source's solutions or questions, with the files read, the notes for the report, and any images."""

    items: list[Sampled]
    files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    images: dict[str, bytes] = field(default_factory=dict)


def read_unchecked_step_index(record: Record, column: str) -> int:
    """Return the 0-based step index in `column`, unchecked. In a 1-based file, both 0 and -1 mean no error."""
    value = record.get_integer(column)
    return value if value < 0 else value - record.options.labels_from


def read_step_index(record: Record, column: str, step_count: int | None) -> int:
    index = read_unchecked_step_index(record, column)
    if index < -1 or (step_count is not None and index >= step_count):
        steps = "the steps" if step_count is None else f"the {step_count} steps"
        cause = f"{column} {record.get_integer(column)} is outside {steps}."
        cause += f" Steps count from {record.options.labels_from}, and -1 means no error."
        if index == step_count and not record.options.labels_from:
            cause += f" If this file counts from 1, set {record.options.format_setting('labels_from', '1')}."
        record.fail(cause)
    return index


def note_label_anomalies(labels: Iterable[int | None], options: ReadOptions) -> None:
    distinct = set(labels) - {None}
    if distinct and -1 not in distinct and not options.labels_from:
        options.add_note(
            "No label is -1, so every solution counts as erroneous, and 0 is its first step. If steps count from 1 "
            f"and 0 means no error, set {options.format_setting('labels_from', '1')}."
        )


def _read_steps(record: Record) -> tuple[str, ...]:
    value, options = record.require("steps"), record.options
    steps = record.call_with_location(split_steps, value, True, options)
    if isinstance(value, str) and not options.step_separator and not cells.is_list_of_texts(value):
        setting = options.format_setting("step_separator", '"\\n"')
        if len(steps) == 1:
            record.count_note(f"Some texts have no blank line, and are read as one step; {setting} names another mark")
        elif any(len(STEP_LINE.findall(step)) > 1 for step in steps):
            record.count_note(f"Some steps have several 'Step' lines and no blank line; {setting} splits them")
    return steps


def _read_processbench(record: Record, default_id: str) -> Solution:
    problem, steps = read_problem_text(record, "problem"), _read_steps(record)
    note_lost_backslashes(record, [problem, *steps])
    label = None if record.get("label") is None else read_step_index(record, "label", len(steps))
    error_type = record.get_name("error_type").lower() if record.get("error_type") and label != -1 else None
    if error_type and error_type not in ERROR_TYPES:
        record.fail(f"unknown error_type '{error_type}'. {suggest_alternative(error_type, ERROR_TYPES)}")
    return Solution(record.get_name("id") if record.has("id") else default_id, problem, steps, "", label, error_type)


def _read_prmbench(record: Record) -> Solution:
    # PRMBench has blank steps and out-of-range error numbers, and its scorer accepts both.
    steps = tuple(map(str, record.get_list("modified_process")))
    error_steps = record.get_list("error_steps")
    if not all(isinstance(number, int | float) for number in error_steps):
        record.fail(f"'error_steps' must be a list of numbers, not {error_steps!r:.40}.")
    error_numbers = set(error_steps)
    gold = tuple("error" if index + 1 in error_numbers else "none" for index in range(len(steps)))
    category = record.get_name("classification")
    solution_id = f"{category}_{record.get_name('idx').removeprefix(f'{category}_')}"
    return Solution(solution_id, record.get_text("modified_question"), steps, category, step_labels=gold)


def _read_pathfinder(record: Record) -> Solution:
    """Read a PathFinder-600K row. Only the current step has a gold label."""
    example = parse_pathfinder(record)
    error_types = {(1, 1): "none", (0, 1): "math", (1, 0): "consistency", (0, 0): "both"}
    problem, steps = example.problem, example.steps
    gold = (None, error_types[bool(example.math), bool(example.consistency)])[-len(steps) :]
    return Solution(compute_digest(problem, steps, gold), problem, steps, record.part, step_labels=gold)


def read_solutions(
    source: str, split: str | None = None, columns: Columns | None = None, **settings: Any
) -> LoadedSource[Solution]:
    """Read all solutions of a hub id, file, directory or generated source. `settings` go to ReadOptions."""
    if source in SOURCES:
        if not (generate := SOURCES[source].generate_solutions):
            raise PrmbookError(f"{source} has problems to solve, and no solutions to judge.")
        return LoadedSource(generate(), notes=list(SOURCES[source].notes))
    options = ReadOptions(columns or {}, **settings)
    files = list_data_files(source, split, options=options)
    solutions = read_solution_files(files, options)
    note_label_anomalies([solution.label for solution in solutions], options)
    return LoadedSource(solutions, [file.name for file in files], options.notes)


def load_solutions(
    source: str, split: str | None = None, columns: Columns | None = None, **settings: Any
) -> list[Solution]:
    return read_solutions(source, split, columns, **settings).items


def read_solution_files(
    files: Sequence[DataFile], options: ReadOptions, map_if_present: bool = False
) -> list[Solution]:
    malformed, seen = MalformedRowCounter(), set()
    solutions: list[Solution] = []
    records = []
    for file in files:
        for record in read_records(file.path, options, file.part, map_if_present=map_if_present):
            if record.has("inputs", "labels"):
                try:
                    solution = _read_pathfinder(record)
                    malformed.valid_count += 1
                except RowError as error:
                    malformed.add(error)
                    continue
            elif record.has("modified_process"):
                solution = _read_prmbench(record)
            else:
                solution = _read_processbench(record, str(len(solutions) + 1))
            # PathFinder-600K repeats every step, and PRMBench five rows, by design.
            if not solution.step_labels or solution.id not in seen:
                seen.add(solution.id)
                solutions.append(solution)
                records.append(record)
    malformed.check()
    if malformed.valid_count:
        options.add_note(NOT_HELD_OUT_NOTE)
    if malformed.count:
        options.add_note(malformed.describe("data"))
    return _assign_ids_and_subsets(solutions, records)


def _assign_ids_and_subsets(solutions: Sequence[Solution], records: Sequence[Record]) -> list[Solution]:
    is_labelled = any(solution.label is not None for solution in solutions)
    contents = []
    for solution, record in zip(solutions, records, strict=True):
        if is_labelled and solution.label is None:
            record.fail("'label' is missing, but other rows have one. Use -1 for a solution with no error.")
        contents.append(solution if record.has("id") or solution.step_labels else replace(solution, id=""))
    ids = [solution.id for solution in solutions]
    subsets = infer_subsets(records, ids)
    check_no_duplicate_files(records, contents, "solutions")
    rows = zip(solutions, make_unique_ids(records, ids, subsets), subsets, strict=True)
    return [replace(solution, id=unique_id, subset=solution.subset or subset) for solution, unique_id, subset in rows]


def draw_sample[Sampled: (Solution, Question)](
    solutions: Sequence[Sampled], per_subset: int | None, seed: int = 0
) -> list[Sampled]:
    """Return a seeded sample, stratified by erroneous and correct. A smaller sample is a subset of a larger one."""
    strata: dict[str, dict[bool, list[Sampled]]] = defaultdict(lambda: defaultdict(list))
    for solution in solutions:
        strata[solution.subset][isinstance(solution, Solution) and solution.label == -1].append(solution)
    selected_ids = set()
    for subset in strata.values():
        # Each stratum's members are spread evenly over (0, 1), so every prefix is proportional.
        # One member of each stratum comes first, because F1 needs both.
        sort_keys = []
        for is_clean, members in subset.items():
            shuffled = sorted(members, key=lambda member: compute_digest(seed, member.id))
            for rank, member in enumerate(shuffled):
                sort_keys.append((rank > 0, (rank + 0.5) / len(members), is_clean, member.id))
        selected_ids |= {key[-1] for key in sorted(sort_keys)[:per_subset]}
    return [solution for solution in solutions if solution.id in selected_ids]
