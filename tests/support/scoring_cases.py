"""Solutions, references and assertions that the scoring tests share."""

import tiny
from prmbook.data.synthetic.problems import generate_benchmark, generate_pool

SOLUTIONS = generate_benchmark()[::50]
POOL = generate_pool()


def select_references(solutions):
    references = {}
    for index, solution in enumerate(solutions):
        starts = [index * 7 + step_index // 2 for step_index in range(len(solution.steps))]
        references[solution.id] = [POOL[start : start + 2] for start in starts]
    return references


def assert_rows_close(actual, expected, tolerance=1e-4):
    actual, expected = ({row["id"]: row for row in rows} for rows in (actual, expected))
    assert actual.keys() == expected.keys()
    for key, row in expected.items():
        assert actual[key] == row | {"steps": tiny.approx_steps(row["steps"], tolerance)}
