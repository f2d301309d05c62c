"""Build the data for the browser section of each kind of report."""

import base64
import gzip
import json
import sys
from math import exp, inf
from pathlib import Path
from typing import Any

import pandas as pd

from prmbook.analysis.arm_results import ArmResults
from prmbook.analysis.candidate_results import CandidateResults
from prmbook.analysis.search_results import SearchResults
from prmbook.analysis.summaries import StudySummarizer
from prmbook.config.section_settings import ORM
from prmbook.contract import REFERENCE_CHARACTERS, format_judgement
from prmbook.records import Question, Row
from prmbook.search.selectors import aggregate_rewards
from prmbook.storage import run_directory
from prmbook.utils import images

MAX_CHARACTERS = 30_000_000  # of candidates or critiques, in one report
MAX_IMAGE_SIDE = 640  # pixels


def _compress(data: Row) -> str:
    """Return `data` as gzipped JSON in base64. Uncompressed, a full benchmark is too large for one page."""
    return base64.b64encode(gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 6)).decode()


def _serialize_steps(results: ArmResults, arm: str, row: Row, reference_indices: dict[str, int]) -> list[Row]:
    """Return the steps of `row`. Each reference id becomes its value in `reference_indices`, added if new."""
    steps = []
    for step in row.get("steps", ()):
        names = results.arm_set[arm].scoring.scores if results.arm_set.has_scores(arm) else ()
        scores = {name: round(step[name], 4) for name in names}
        indices = [reference_indices.setdefault(key, len(reference_indices)) for key in step.get("references", ())]
        steps.append(scores | {"shown": indices})
    return steps


def _serialize_critiques(row: Row, character_budget: int) -> list[Row]:
    """Return the critiques. The first matches the verdict and has its text; the others only within the budget."""
    critiques: list[Row] = []
    for critique in sorted(row["critiques"], key=lambda critique: critique["index"] != row["prediction"]):
        character_budget -= len(critique["text"])
        text = critique["text"] if character_budget > 0 or not critiques else None
        critiques.append({"text": text, "index": critique["index"], "finished": critique["finished"]})
    return critiques


def build_solution_data(results: ArmResults) -> str:
    """Return every solution's text, with each arm's verdicts, scores and references."""
    loaded, reference_indices, solutions = results.loaded, dict[str, int](), []
    predictions = {arm: results.predictions[arm].to_dict("records") for arm in results.arms}
    character_budget = MAX_CHARACTERS // len(results.ids) // len(results.arms)
    for index, key in enumerate(results.ids):
        solution: Row = {"id": key, "arms": []}
        for arm in results.arms:
            row = loaded.arms[arm].rows[key]
            solution["label"] = row["label"]
            steps = _serialize_steps(results, arm, row, reference_indices)
            verdict = {"first": predictions[arm][index], "steps": steps}
            if "critiques" in row:
                verdict["critiques"] = _serialize_critiques(row, character_budget)
            solution["arms"].append(verdict)
        if source := loaded.solutions.get(key):
            solution |= {"problem": source.problem, "steps": source.steps, "gold": source.gold}
        solutions.append(solution)

    labels = {arm: results.arm_set.get_settings(arm).get("labels", "none") for arm in results.arms}
    styles = sorted(set(labels.values()))
    # Steps of one question are stored together, so that the question is written once.
    questions: dict[str, list[list[object]]] = {}
    for key, index in reference_indices.items():
        if step := loaded.pool.get(key):
            entry = [index, step.step[:REFERENCE_CHARACTERS], [format_judgement(step, style) for style in styles]]
            questions.setdefault(step.question[:REFERENCE_CHARACTERS], []).append(entry)
    arms, summarizer = [], StudySummarizer(results)
    for arm in results.arms:
        metadata = {"name": arm, "label": summarizer.format_label(arm), "style": styles.index(labels[arm])}
        arms.append(metadata | {"rules": loaded.arms[arm].scoring.rules})
    return _compress({"arms": arms, "solutions": solutions, "questions": list(questions.items())})


def _serialize_problem(question: Question, run: Path) -> Row:
    contents = images.read_stored_images([question.problem], run / run_directory.IMAGES)
    urls = [images.to_data_url(content, MAX_IMAGE_SIDE) for content in contents.values()]
    return {"problem": images.strip_image_markers(question.problem), "gold": question.answer, "images": urls}


def _serialize_candidate(row: Any) -> Row:
    graders = {}
    for name, rewards in row.rewards.items():
        rewards = [max(reward, -sys.float_info.max) for reward in rewards]  # JSON has no -inf
        graders[name] = {"rewards": [round(reward, 4) for reward in rewards], "rejects": row.rejects.get(name, False)}
        graders[name]["no_verdict"] = name in row.no_verdict
        if rewards:  # a candidate that is too long for this grader has no score
            graders[name]["score"] = rewards[-1] if name == ORM else exp(aggregate_rewards(rewards)["product"])
    answer = row.answer if isinstance(row.answer, str) else None
    outcome = {"answer": answer, "correct": bool(row.correct), "finished": bool(row.finished)}
    return outcome | {"steps": row.steps, "graders": graders, "count": 0}


def _select_candidates(candidates: list[Row], character_budget: float) -> list[Row]:
    """Return each grader's top candidate, and as many of the others as fit in `character_budget`."""
    top_candidates = []
    for name in candidates[0]["graders"]:
        top_candidates.append(max(candidates, key=lambda entry: entry["graders"][name].get("score", -inf)))
    selected: list[Row] = []
    for candidate in candidates:
        character_budget -= sum(map(len, candidate["steps"]))
        if character_budget > 0 or not selected or any(candidate is top for top in top_candidates):
            selected.append(candidate)
    return selected


def build_candidate_data(results: CandidateResults, table: pd.DataFrame) -> str:
    """Return every problem with its distinct candidates and their rewards."""
    questions, problems = {question.id: question for question in results.questions}, []
    for key, rows in table.groupby("problem", sort=False):
        distinct: dict[tuple[str, ...], Row] = {}
        for row in rows.itertuples():
            if row.steps not in distinct:
                distinct[row.steps] = _serialize_candidate(row)
            distinct[row.steps]["count"] += 1
        candidates = _select_candidates(list(distinct.values()), MAX_CHARACTERS / len(questions))
        metadata = {"id": key} | _serialize_problem(questions[key], results.run)
        problems.append(metadata | {"total": len(rows), "right": int(rows.correct.sum()), "candidates": candidates})
    graders = [name for name in table.rewards.iloc[0] if name not in results.unusable_graders]
    return _compress({"graders": graders, "orm": ORM, "problems": problems})


def build_search_data(results: SearchResults) -> str:
    """Return every search, with its tree and its chosen path."""
    problems = []
    for key, rows in results.rows.groupby("id", sort=False):
        question = results.questions.get(str(key))
        searches = json.loads(rows.drop(columns=["key", "id", "subset"]).to_json(orient="records", double_precision=3))
        metadata = _serialize_problem(question, results.run) if question else {}
        problems.append({"id": key, "searches": searches} | metadata)
    return _compress({"problems": problems})
