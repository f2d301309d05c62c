"""Audit a stored run for copies of its test problems that the guard did not exclude when the run was stored."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from prmbook.contracts.search_prompts import format_insight
from prmbook.data.containment import ContainmentIndex
from prmbook.records import PoolStep, Row, Solution
from prmbook.storage import run_directory
from prmbook.utils import file_io


def _find_pool_copies(problems: Iterable[str], pool: Iterable[PoolStep]) -> dict[str, set[str]]:
    """Return, for each of `problems`, the questions of `pool` that contain it or that it contains."""
    questions = list(dict.fromkeys(step.question for step in pool))
    index = ContainmentIndex(questions)
    return {problem: {questions[match] for match in index.find_matches(problem)} for problem in set(problems)}


def audit_choices(
    choices: Mapping[str, Row], solutions: Iterable[Solution], pool: Mapping[str, PoolStep]
) -> dict[str, Row]:
    """Return `choices`, after running the containment test on each row that lacks `containment_matches`.

    Such a row keeps its references. Its `near_copies` is raised to cover the matches, so that it counts as
    contaminated, and `is_leaked` records whether one of its references is from a match.
    """
    audited, problems = dict(choices), {}
    for solution in solutions:
        if solution.id in choices and "containment_matches" not in choices[solution.id]:
            problems[solution.id] = solution.problem
    copies = _find_pool_copies(problems.values(), pool.values()) if problems else {}
    for key, problem in problems.items():
        row, reference_ids = choices[key], set[str]()
        for step in row["steps"]:
            reference_ids.update(reference["id"] for reference in (*step["retrieved"], *step["random"]))
        audited[key] = row | {
            "near_copies": max(row["near_copies"], len(copies[problem]) - row["verbatim"]),
            "is_leaked": any(pool[step_id].question in copies[problem] for step_id in reference_ids & pool.keys()),
        }
    return audited


def _find_leaked_references(run: Path, description: Row, pool: Sequence[PoolStep]) -> set[str]:
    file_names = {description["index"]["guard"]}
    for manifest in run.glob(f"arms/*/{run_directory.MANIFEST}"):
        file_names.add(run_directory.read_manifest(manifest.parent).get("references_file"))
    solutions, pool_by_id, leaked_ids = run_directory.read_solutions(run), {step.id: step for step in pool}, set()
    for file_name in filter(None, file_names):
        choices = {
            row["id"]: row for row in file_io.read_rows(run / "index" / file_name, run_directory.REFERENCES_SHAPE)
        }
        audited = audit_choices(choices, solutions, pool_by_id)
        leaked_ids |= {key for key, row in audited.items() if row.get("is_leaked")}
    return leaked_ids


def _find_leaked_insights(run: Path, description: Row, pool: Sequence[PoolStep]) -> set[str]:
    """Return the leaked ids. A reply stores only a step's text, so a text that other questions share is ignored."""
    replies_file = run / "search" / description["search"]["results"].replace("results-", "replies-")
    retrieved: dict[str, set[str]] = {}
    for row in file_io.read_rows(replies_file, {"requests": list, "replies": list}):
        for (kind, problem, *_), reply in zip(row["requests"], row["replies"], strict=True):
            if kind == "retrieve":
                retrieved.setdefault(problem, set()).update(reply)
    if not retrieved:
        return set()
    questions_by_insight: dict[str, set[str]] = {}
    for step in pool:
        questions_by_insight.setdefault(format_insight(step.step), set()).add(step.question)
    copies, leaked_ids = _find_pool_copies(retrieved, pool), set()
    for question in run_directory.read_questions(run):
        for text in retrieved.get(question.problem, set()) & questions_by_insight.keys():
            if questions_by_insight[text] <= copies[question.problem]:
                leaked_ids.add(question.id)
    return leaked_ids


def _find_leaked_examples(run: Path, description: Row) -> set[str]:
    test_items: list[tuple[str, str]] = []
    if run_directory.SOLUTIONS in description["sample"]:
        test_items += [(solution.id, solution.problem) for solution in run_directory.read_solutions(run)]
    if run_directory.QUESTIONS in description["sample"]:
        test_items += [(question.id, question.problem) for question in run_directory.read_questions(run)]
    index, leaked_ids = ContainmentIndex(problem for _, problem in test_items), set[str]()
    rows = file_io.read_rows(run / "training" / run_directory.EXAMPLES, {"problem": str, "held_out": bool})
    for problem in {row["problem"] for row in rows if not row["held_out"]}:
        leaked_ids.update(test_items[match][0] for match in index.find_matches(problem))
    return leaked_ids


def describe_leakage(run: Path) -> list[str]:
    """Return a note if a reference or training example stored in `run` is from a copy of a test problem."""
    description, kind = run_directory.read_description(run), run_directory.get_study_kind(run)
    if kind == "training":
        leaked_ids, location = _find_leaked_examples(run, description), "training examples"
    elif pool_name := description["index"].get("pool"):
        find_leaks = _find_leaked_insights if kind == "search" else _find_leaked_references
        pool = run_directory.read_pool(run / "index" / pool_name)
        leaked_ids, location = find_leaks(run, description, pool), "references"
    else:
        return []
    if not leaked_ids:
        return []
    return [
        f"Leakage in {run.name}: for {len(leaked_ids):,} of its test items, such as '{min(leaked_ids)}', the stored "
        f"{location} include a copy of the problem itself, with text before or after it. The guard now bars such "
        "copies. For figures without them, run the study in a new output directory."
    ]
