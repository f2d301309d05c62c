import gzip
import json
import re
from collections import Counter
from itertools import islice

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from prmbook.data import formats
from prmbook.data.pools import draw_pool, read_pool
from prmbook.data.solutions import draw_sample, load_solutions
from prmbook.data.sources import list_data_files
from prmbook.data.synthetic import problems
from prmbook.errors import PrmbookError
from prmbook.records import PoolStep, Solution

ROWS = [
    {"id": 1, "problem": "Café, «deux»?", "steps": ['a, "b"\nc', "d's \\frac{1}{2}"], "label": 1},
    {"id": 2, "problem": "=1+1", "steps": ["[0, 1] is closed"], "label": -1},
]
EXPECTED = [Solution(str(row["id"]), row["problem"], tuple(row["steps"]), "all", row["label"]) for row in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TABLE = pd.DataFrame(ROWS)
AS_TEXT = TABLE.assign(steps=TABLE.steps.str.join("\n\n"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.JSONL", ("\ufeff\n" + LINES.replace("\n", "\r\n\r\n")).encode()),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("a.json", json.dumps(ROWS, indent=2).encode()),
        ("lines.json", LINES.encode()),
        ("a.parquet", TABLE.to_parquet()),
        ("python.csv", TABLE.to_csv().encode()),
        ("numpy.csv", TABLE.assign(steps=TABLE.steps.map(lambda s: pd.Series(s).to_numpy())).to_csv().encode()),
        ("json.csv", TABLE.assign(steps=TABLE.steps.map(json.dumps)).to_csv(index=False).encode()),
        ("excel.csv", AS_TEXT.rename(columns=str.upper).to_csv(sep=";").replace("\n", "\r\n").encode("utf-8-sig")),
        ("hint.csv", b"sep=;\n" + AS_TEXT.astype({"label": float}).to_csv(sep=";", float_format="%e").encode()),
        ("a.tsv", AS_TEXT.drop(columns="id").to_csv(sep="\t", index=False).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_all_file_formats_give_equal_solutions(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert load_solutions(str(tmp_path / name)) == EXPECTED


def test_columns_can_be_mapped_and_labels_are_optional(tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"Question": "p", "My Answer": "a\r\n \r\nb"}])
    assert load_solutions(path, columns={"problem": "question", "steps": "My answer"}) == [
        Solution("1", "p", ("a", "b"))
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"id": 1.0}, "the id '1' is a duplicate of a.jsonl, line 1"),
        ({"label": 1}, "label 1 is outside the 1 steps"),
        ({"label": -2}, "label -2 is outside"),
        ({"label": True}, "'label' must be an integer"),
        ({"label": None}, "'label' is missing, but other rows have one"),
        ({"steps": []}, "at least one step"),
        ({"steps": ["a", " "]}, "step 1 is empty"),
        ({"steps": ["a"] * 2001}, "over the limit of 2,000"),
        ({"steps": ["a" * 100_001]}, "over the limit of 100,000"),
        ({"problem": "\ud800"}, "surrogates"),
        ({"problem": ...}, "there is no column 'problem'"),
        ({"LABEL": 0}, "two columns are named 'label'"),
    ],
)
def test_row_error_names_file_line_and_cause(tmp_path, change, cause):
    row = {key: value for key, value in (ROWS[1] | change).items() if value is not ...}
    with pytest.raises(PrmbookError, match=rf"a\.jsonl, line 2: .*{re.escape(cause)}"):
        load_solutions(tiny.write_rows(tmp_path / "a.jsonl", [ROWS[0], row]))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", LINES.encode()[:-9], "line 2: not valid JSON"),
        ("a.jsonl", LINES.encode("cp1252"), "not UTF-8.*data.encoding: cp1252"),
        ("a.jsonl", b"[" * 100_000, "nested too deeply"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "cannot be read"),
        ("a.jsonl.gz", gzip.compress(b" " * (formats.MAX_ROW_CHARACTERS + 1)), "line 1: over the limit"),
        ("a.csv", b"id,problem,steps\n1,a,b,c\n", "row 2: 4 cells"),
        ("a.parquet", b"not parquet", "not a readable Parquet"),
        ("a.json", b"[]", "has no rows"),
        ("a.xlsx", b"", "not a readable Excel workbook"),
        ("a.jsonl", json.dumps(ROWS, indent=1).encode(), "line 1: .*name the file .json"),
        ("a.jsonl", b'{"label": 0, "label": 1}', "'label' is given twice"),
        ("a.xls", b"", "unknown format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_file_error_names_file_and_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PrmbookError, match=rf"{name}.*{cause}"):
        load_solutions(str(tmp_path / name))


@pytest.mark.parametrize(
    ("ids", "extra", "expected"),
    [
        (["x-1", "y-1"], {"subset": "z"}, ["z", "z"]),
        (["x-1", "y-1"], {}, ["x", "y"]),
        (["q-1", "q-2"], {}, ["one", "two"]),
    ],
)
def test_subset_comes_from_column_id_prefix_or_file_name(tmp_path, ids, extra, expected):
    for name, row_id in zip(("one", "two"), ids, strict=True):
        tiny.write_rows(tmp_path / f"{name}.jsonl", [ROWS[0] | {"id": row_id} | extra])
    assert [solution.subset for solution in load_solutions(str(tmp_path))] == expected


def test_untyped_pools_have_no_error_types_and_drop_conflicting_labels(tmp_path):
    critic = {"instruction": "q", "is_human_response": False}
    rows = [
        {"prompt": "p", "completions": ["a", "b"], "labels": [True, False]},
        {"prompt": "p", "completions": ["b"], "labels": [True]},
        critic | {"next_response": "c", "rating": -1},
        critic | {"next_response": "neutral", "rating": 0},
        critic | {"next_response": "d", "rating": None, "is_human_response": True},
        {"input": "m? Step 1: 1+1 ки\nStep 2: 3 - ки", "label": "m? Step 1: 1+1 +\nStep 2: 3 - -"},
    ]
    pool, counts = draw_pool(read_pool(list_data_files(tiny.write_rows(tmp_path / "a.jsonl", rows))), 10, 0)
    expected = [("p", "a", True), ("q", "c", False), ("q", "d", True), ("m?", "1+1", True), ("m?", "3 -", False)]
    assert set(pool) == {PoolStep(*step) for step in expected}
    assert counts["judged both ways"] == counts["neutral, unrated or blank"] == 1


@given(correct=st.integers(1, 30), wrong=st.integers(1, 30), size=st.integers(2, 40), seed=st.integers(0, 9))
def test_samples_are_nested_stratified_and_order_independent(correct, wrong, size, seed):
    solutions = [Solution(str(n), "p", ("s",), "x", 0 if n < wrong else -1) for n in range(correct + wrong)]
    sample = draw_sample(solutions, size, seed)
    assert len(sample) == min(size, correct + wrong)
    assert set(sample) == set(draw_sample(solutions[::-1], size, seed)) <= set(draw_sample(solutions, size + 3, seed))
    label_counts = Counter(solution.label for solution in sample)
    assert len(label_counts) == 2
    assert abs(label_counts[-1] - len(sample) * correct / (correct + wrong)) <= 1


def test_generated_labels_match_arithmetic_and_problem_text():
    for solution in problems.generate_benchmark():
        value, *operands = map(int, re.findall(r"\d+", solution.problem))
        errors = {}
        for index, (step, operand) in enumerate(zip(solution.steps, operands, strict=True)):
            equation = re.search(r"(\d+) (.) (\d+) = (\d+)", step)
            left, right, result = map(int, equation.group(1, 3, 4))
            if {"+": left + right, "-": left - right, "*": left * right, "/": left / right}[equation[2]] != result:
                errors[index] = "math"
            elif (left, right) != (value, operand):
                errors[index] = "consistency"
            value = result
        assert errors == ({solution.label: solution.error_type} if solution.label >= 0 else {})


def test_training_problems_are_disjoint_from_benchmark_and_pool():
    training = {problem.text for problem in islice(problems.generate_problems("train"), 5000)}
    assert not training & {solution.problem for solution in problems.generate_benchmark()}
    assert not training & {step.question for step in problems.generate_pool()}


@pytest.mark.slow
def test_real_benchmarks_and_pools_load_with_expected_counts(real_data):
    sizes = Counter(solution.subset for solution in load_solutions(str(real_data / "processbench")))
    assert sizes == {"gsm8k": 400, "math": 1000, "olympiadbench": 1000, "omnimath": 1000}
    assert len(load_solutions(str(real_data / "prmbench" / "prmbench.jsonl.gz"))) == 6211
    (train,) = list_data_files(str(real_data / "prm800k"), default_split="train")
    label_counts = Counter(step.correct for step in read_pool([train]) if step)
    assert label_counts == pytest.approx({True: 18_782 + 2_341, False: 19_656}, rel=0.002)
    for name in ("prm800k/raw_sample", "prm800k/phase1_test.trl-converted", "math-shepherd/raw_sample"):
        files = list_data_files(str(real_data / f"{name}.jsonl.gz"))
        judgements = {step.judgement for step in read_pool(files) if step}
        assert judgements == {(True, None, None), (False, None, None)}
