"""Read and validate the files of a run directory, without loading a model or executing a contract."""

from collections.abc import Iterable
from pathlib import Path

from prmbook import serializers
from prmbook.errors import PrmbookError
from prmbook.records import PoolStep, Question, Row, Solution, compute_digest
from prmbook.scoring import Scoring
from prmbook.storage import format_1
from prmbook.utils import file_io
from prmbook.utils.hashes import hash_files

DESCRIPTION, SOLUTIONS, QUESTIONS = "study.json", "solutions.jsonl", "questions.jsonl"
IMAGES = "images"
MANIFEST, SCORES = "manifest.json", "scores.jsonl"
ADAPTER, CURVE, EXAMPLES = "adapter", "curve.jsonl", "examples.jsonl"
SERVED, SERVER_REPLIES = "served.json", "server-replies.jsonl"

SCORE_SHAPE = {"id": str, "subset": str, "label": int | None, "n_steps": int, "steps": list}
REFERENCES_SHAPE = {"id": str, "verbatim": int, "near_copies": int, "steps": list}
SAMPLE_SHAPE = {"problem": str, "number": int, "text": str, "finished": bool}
SEARCH_SHAPE = {"key": str, "method": str, "budget": int, "id": str, "steps": list, "correct": bool}


def contains_run(directory: Path) -> bool:
    return file_io.is_run_description(directory / DESCRIPTION) or format_1.contains_search(directory)


def get_study_kind(directory: Path) -> str:
    if not (directory / DESCRIPTION).exists() and format_1.contains_search(directory):
        return "search"
    study = read_description(directory)["study"]
    for kind in ("search", "training"):
        if study.get(kind):
            return kind
    return "arms" if study.get("best_of_n") is None else "best_of_n"


def read_description(directory: Path) -> Row:
    """Return `study.json`: the study's settings, and the names and digests of the run's files."""
    if not (directory / DESCRIPTION).exists():
        if format_1.contains_search(directory):
            raise PrmbookError(f"{directory} is a format 1 search with no study.json. Run its study file with --out.")
        raise PrmbookError(f"{directory} holds no run. Start one with `prmbook run`.")
    description = file_io.read_json(directory / DESCRIPTION, {"study": dict, "index": dict})
    if description["format"] == 1:
        return description | {"sample": {}, "notes": []}
    return file_io.read_json(directory / DESCRIPTION, {"sample": dict, "notes": list})


def _read_sample_rows(directory: Path, name: str) -> list[Row]:
    path, expected_digest = directory / name, read_description(directory)["sample"].get(name)
    if not path.exists() or hash_files([path]) != expected_digest:
        raise PrmbookError(f"{path} is missing, truncated or changed. `prmbook run {directory}` rewrites it.")
    return file_io.read_rows(path)


def read_solutions(directory: Path) -> list[Solution]:
    description = read_description(directory)
    if description["format"] == 1:
        rows = format_1.read_solution_rows(directory, description["study"])
    else:
        rows = _read_sample_rows(directory, SOLUTIONS)
    return [serializers.SOLUTION.load(row) for row in rows]


def read_questions(directory: Path) -> list[Question]:
    """Return the questions, with their candidates if sampling has finished."""
    description = read_description(directory)
    if description["format"] == 1:
        return format_1.read_questions(directory, description["study"])
    return [serializers.load_question(row) for row in _read_sample_rows(directory, QUESTIONS)]


def read_pool(path: Path) -> list[PoolStep]:
    rows = file_io.read_rows(path, {"question": str, "step": str, "correct": bool})
    expected_count = file_io.read_json(path.with_suffix(".json"), {"counts": dict})["counts"]["drawn"]
    if len(rows) != expected_count:
        raise PrmbookError(f"{path} has {len(rows):,} of its {expected_count:,} steps. Delete it, and run again.")
    return [serializers.POOL_STEP.load(row) for row in rows]


def read_manifest(arm_directory: Path) -> Row:
    manifest = file_io.read_json(arm_directory / MANIFEST, {"settings": dict, "n_solutions": int, "environments": list})
    if manifest["format"] == 1:
        return format_1.upgrade_manifest(manifest, arm_directory / SCORES)
    return file_io.read_json(arm_directory / MANIFEST, {"scoring": dict})


def read_served_models(stage_directory: Path) -> dict[str, Row]:
    """Return, for each served model's name, the `model` that its server reported and the `hosts` that were used."""
    path = stage_directory / SERVED
    return file_io.read_json(path, {"models": dict})["models"] if path.exists() else {}


def read_scores(paths: Iterable[Path], scoring: Scoring) -> dict[str, Row]:
    """Return score rows by solution id. A later row for a solution has more steps, and replaces the earlier one."""
    score_names = scoring.scores

    def find_row_error(row: Row) -> str | None:
        if len(row["steps"]) > row["n_steps"] or not (row["steps"] or "skipped" in row):
            return f"it has {len(row['steps'])} scored steps of {row['n_steps']}"
        for step in row["steps"]:
            for name in score_names:
                score = step.get(name) if isinstance(step, dict) else None
                if not isinstance(score, int | float) or not 0 <= score <= 1:
                    return f"a step's '{name}' is not a probability"
        return None

    return {row["id"]: row for path in paths for row in file_io.read_rows(path, SCORE_SHAPE, find_row_error)}


def compute_search_key(method: str, budget: int, question: Question, code: str) -> str:
    return compute_digest(method, budget, question.id, question.problem, question.answer, code)
