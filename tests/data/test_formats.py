"""File formats as users and their tools save them, lists in cells, and step splitting."""

import csv
import datetime
import json
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from prmbook.config.read_options import ReadOptions
from prmbook.data.candidates import split_candidate_steps
from prmbook.data.cells import parse_cell
from prmbook.data.pools import read_pool
from prmbook.data.questions import load_questions
from prmbook.data.solutions import load_solutions, read_solutions, split_steps
from prmbook.data.sources import list_data_files
from prmbook.errors import PrmbookError
from prmbook.records import PoolStep, Solution
from prmbook.runner.study_types import open_run

TABLE = [["id", "problem", "steps", "label"], ["a", "Où, €5?", "x\n\ny", 1], ["b", "Q", "u\n\nv", -1]]
EXPECTED = [Solution("a", "Où, €5?", ("x", "y"), label=1), Solution("b", "Q", ("u", "v"), label=-1)]
TITLE = [["Steps, by hand; a draft"], ["Exported", "today"], []]


def write_csv(path, rows, encoding="utf-8", delimiter=","):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return str(path)


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return str(path)


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8", ","), ("utf-16", "\t"), ("utf-16-be", ";")])
def test_csv_with_title_rows_loads_in_utf_8_and_utf_16(tmp_path, encoding, delimiter):
    loaded = read_solutions(write_csv(tmp_path / "a.csv", TITLE + TABLE, encoding, delimiter))
    assert loaded.items == EXPECTED
    assert loaded.notes == ["a.csv: the header is row 4, and what is above it is not read."]


def test_code_page_requires_encoding_setting(tmp_path):
    source = write_csv(tmp_path / "a.csv", TABLE, "cp1252")
    with pytest.raises(PrmbookError, match="a.csv is not UTF-8.*`data.encoding: cp1252`"):
        load_solutions(source)
    study = tiny.write_study(tmp_path / "s.yaml", data={"source": source, "encoding": "cp1252"})
    assert open_run(study, output_directory=tmp_path / "out").inputs.solutions == EXPECTED
    assert load_solutions(write_csv(tmp_path / "a.csv", TABLE, "utf-8-sig"), encoding="cp1252") == EXPECTED


def test_workbook_with_several_tables_requires_sheet_setting(tmp_path):
    assert load_solutions(write_workbook(tmp_path / "a.xlsx", about=TITLE, rows=TITLE + TABLE)) == EXPECTED
    source = write_workbook(tmp_path / "a.xlsx", old=TABLE[:2], new=TABLE)
    with pytest.raises(PrmbookError, match="each of old, new.*data.sheet"):
        load_solutions(source)
    assert load_solutions(source, sheet="new") == EXPECTED


@pytest.mark.parametrize(
    ("answer", "cause"),
    [(datetime.date(2020, 3, 4), "row 2: 'answer' holds the date"), ("#NAME?", "B2"), ("x" * 32_767, "truncated at")],
    ids=["date", "error", "full"],
)
def test_date_error_and_truncated_excel_cells_are_rejected(tmp_path, answer, cause):
    with pytest.raises(PrmbookError, match=cause):
        load_questions(write_workbook(tmp_path / "a.xlsx", rows=[["problem", "answer"], ["p", answer]]))


def test_totals_row_is_rejected(tmp_path):
    with pytest.raises(PrmbookError, match="row 4: 'Total' starts a row of totals"):
        load_solutions(write_csv(tmp_path / "a.csv", [*TABLE, ["Total", "2", "2", 0]]))


def test_directory_source_reads_workbooks_and_notes_skipped_files(tmp_path):
    write_csv(tmp_path / "easy.csv", TABLE)
    write_workbook(tmp_path / "hard.xlsx", rows=TABLE[:2])
    (tmp_path / "config.json").write_text('{"steps": 100, "prompt": "Solve."}', encoding="utf-8")
    (tmp_path / "~$hard.xlsx").touch()
    (tmp_path / "old.xls").touch()
    loaded = read_solutions(str(tmp_path))
    expected = [("easy-a", "easy"), ("easy-b", "easy"), ("hard-a", "hard")]
    assert [(solution.id, solution.subset) for solution in loaded.items] == expected
    for note, fragment in zip(loaded.notes, ("old.xls", "config.json", "Ids repeat"), strict=True):
        assert fragment in note


def test_same_table_in_two_formats_is_rejected(tmp_path):
    write_csv(tmp_path / "a.csv", [row[1:] for row in TABLE])
    write_workbook(tmp_path / "a.xlsx", rows=[row[1:] for row in TABLE])
    with pytest.raises(PrmbookError, match="a.csv and a.xlsx hold the same solutions"):
        load_solutions(str(tmp_path))


@pytest.mark.parametrize("label", ["1.00", "1,0", "+1", "1e0", " 1 "])
def test_integer_label_is_parsed_in_any_notation(tmp_path, label):
    assert load_solutions(write_csv(tmp_path / "a.csv", [TABLE[0], ["a", "p", "x\n\ny", label]]))[0].label == 1


def test_labels_from_converts_one_based_labels(tmp_path):
    source = write_csv(tmp_path / "a.csv", [*TABLE[:2], ["b", "Q", "u\n\nv", 0]])
    assert "`data.labels_from: 1`" in read_solutions(source).notes[0]
    loaded = read_solutions(source, labels_from=1)
    assert ([solution.label for solution in loaded.items], loaded.notes) == ([0, -1], [])


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (r'["4 \times 2", "\beta \neq \frac{1}{2}"]', [r"4 \times 2", r"\beta \neq \frac{1}{2}"]),
        (r"['\sqrt{4} \nu', '\right)']", [r"\sqrt{4} \nu", r"\right)"]),
        (r'["x \ne 3"]', [r"x \ne 3"]),
        (r'["a\nthen\tb\nu = 1", "\\frac \ud83d\ude00"]', ["a\nthen\tb\nu = 1", "\\frac 😀"]),
        (r'["From\neq. 1", "So\neq2: y = 1\not\rb"]', ["From\neq. 1", "So\neq2: y = 1\not\rb"]),
        (r"['From\neq. 1']", ["From\neq. 1"]),
        (r'["$x\neq 0$"]', [r"$x\neq 0$"]),
        (r'["\frac and \\frac"]', ["\frac and \\frac"]),
        ("[12345678901234567891]", [12345678901234567891]),
        ("['a' \"it's\"\n 'c']", ["a", "it's", "c"]),
        ("array(['a', 'b'], dtype='<U1')", ["a", "b"]),
        ("[np.str_('a'), np.str_('b')]", ["a", "b"]),
        ("[np.float32(0.5), np.True_, None, tensor(1.)]", [0.5, True, None, 1]),
        ("[array([0.5 , 0.25], dtype=float32) array([1.e-05])]", [[0.5, 0.25], [1e-5]]),
        ("[{'role': 'user', 'n': -1}]", [{"role": "user", "n": -1}]),
    ],
)
def test_parse_cell_reads_printed_lists(cell, expected):
    assert parse_cell(cell, ReadOptions()) == expected


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("['Don't add', 'b']", "quotes and commas"),
        ("['a', 'b'", "truncated"),
        ("['a', 'b'] c", "quotes and commas"),
        ("[“a”, “b”]", "quotes and commas"),
        ("['a' 'b' ... 'y' 'z']", "'...' in place of some values"),
        (r'["2 \times 3\nSo 6"]', "data.backslashes: literal"),
        (r'["so \nu = 3"]', "data.backslashes: literal"),
        ("['a', " + "[" * 9999, "nested over 32"),
    ],
    ids=lambda value: value[:20],
)
def test_split_steps_rejects_malformed_or_ambiguous_list(cell, cause):
    with pytest.raises(PrmbookError, match=re.escape(cause)):
        split_steps(cell)


def test_parse_cell_follows_backslashes_setting_and_rejects_decimal_commas():
    assert parse_cell(r'["so \nu"]', ReadOptions(backslashes="literal")) == [r"so \nu"]
    assert parse_cell(r'["so \nu"]', ReadOptions(backslashes="escapes")) == ["so \nu"]
    with pytest.raises(PrmbookError):
        parse_cell("[0,1 0,0]", ReadOptions())


JSON_PIECES = st.sampled_from([*'\n\t\r\b\f\\"x.', "\neq", "\nu", "\ne 3", "\nabla", "\not", r"\times"])
JSON_TEXTS = st.text() | st.lists(JSON_PIECES).map("".join)
JSON_VALUES = JSON_TEXTS | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False)


@pytest.mark.slow
@given(st.lists(JSON_VALUES | st.dictionaries(JSON_TEXTS, JSON_VALUES, max_size=1), max_size=4), st.booleans())
def test_json_dumps_round_trips(values, ensure_ascii):
    assert parse_cell(json.dumps(values, ensure_ascii=ensure_ascii), ReadOptions()) == values


PIECES = st.sampled_from([*"'\",;[]\n\té😀 x", r"\times", r"\frac{1}{2}", r"\(", r"\\", "$$", "np.str_("])
STEPS = st.lists(st.lists(PIECES, max_size=6).map(lambda pieces: f"A{''.join(pieces)}."), min_size=1, max_size=4)
PRINTERS = [json.dumps, str, lambda steps: str(np.array(steps, object)), lambda steps: str(list(np.array(steps)))]


@given(STEPS, st.sampled_from(PRINTERS), st.sampled_from(",;\t"), st.sampled_from(["utf-8-sig", "utf-16"]))
def test_printed_steps_round_trip_through_csv(tmp_path_factory, steps, printer, delimiter, encoding):
    rows = [["problem", "steps"], ["p", printer(steps)]]
    source = write_csv(tmp_path_factory.getbasetemp() / "trip.csv", rows, encoding, delimiter)
    assert load_solutions(source)[0].steps == tuple(steps)


@pytest.mark.parametrize(
    "steps",
    [
        ["a", "$$\nx\n\n= y\n$$", "b"],
        ["so \\[ x \\\\[2pt]\n\ny \\]", "b"],
        ["\\begin{align*}\n\\begin{cases}x\n\n\\end{cases}\n\n\\end{align*}", "b"],
        ["```python\nx = '$$'\n\ny = 1\n```", "b $$", "```\nc\n\nd\n```"],
        ["$$ unclosed", "a", "$$x$$", "b"],
        ["$$x\n\ny$$", "a", "$$ unclosed", "b"],
        ["\\[ unclosed", "a", "\\[x\\]"],
        ["```python\nunclosed", "a", "```python\nx\n\ny\n```"],
        ["\\begin{align} unclosed", "a"],
        ["$a$$b$", "costs \\$$5$", "$c$$d$"],
    ],
)
def test_blank_line_in_math_or_code_block_does_not_split_step(steps):
    assert split_steps("\n\n".join(steps)) == split_candidate_steps("\n\n".join(steps)) == tuple(steps)


@pytest.mark.parametrize(
    "steps", [["Let us go.\nStep 1: a\nb", "**Step 2:** c"], ["1. a", "2. b"], ["Recall:\n1. a\n2. b"]]
)
def test_numbered_lines_start_steps(steps):
    assert split_steps("\n".join(steps)) == tuple(steps)


def test_single_step_text_adds_note_and_step_separator_splits_it(tmp_path):
    source = tiny.write_rows(tmp_path / "a.jsonl", [{"problem": "p", "steps": "a\n$$\nx\n$$\nb"}])
    assert "data.step_separator" in read_solutions(source).notes[0]
    assert load_solutions(source, step_separator="\n")[0].steps == ("a", "$$\nx\n$$", "b")


def test_read_pool_reads_csv_files(tmp_path):
    rows = [{"prompt": "p", "completions": ["True \\times", "b"], "labels": [True, False]}]
    pd.DataFrame(rows).to_csv(tmp_path / "trl.csv")
    pd.DataFrame(tiny.build_pathfinder_rows("q", ["x"], "c", "<->", "<+>")).to_csv(tmp_path / "typed.csv")
    assert set(read_pool(list_data_files(str(tmp_path)))) == {
        PoolStep("p", "True \\times", True),
        PoolStep("p", "b", False),
        PoolStep("q", "c", False, False, True),
    }


def test_pool_has_separate_read_options_and_notes(tmp_path):
    rows = [*TITLE, ["prompt", "completions", "labels"], ["é", "['a']", "[True]"]]
    pool = {"source": write_csv(tmp_path / "pool.csv", rows, "cp1252")}
    study = tiny.write_study(tmp_path / "s.yaml", pool=pool)
    with pytest.raises(PrmbookError, match="pool.encoding"):
        assert open_run(study, output_directory=tmp_path / "out").index.pool
    index = open_run(study, ["pool.encoding=cp1252"], tmp_path / "out").index
    assert index.pool == [PoolStep("é", "a", True)]
    assert "header is row 4" in index.pool_metadata["notes"][0]
