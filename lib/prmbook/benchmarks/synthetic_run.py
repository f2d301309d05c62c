"""Build a finished run of five arms with random scores, on which to time the commands and the analysis."""

from collections.abc import Sequence
from pathlib import Path
from random import Random

from prmbook.contract import PathFinder
from prmbook.records import PoolStep, Row, ScoreRequest, Solution
from prmbook.runner.arm_stage import ArmStage
from prmbook.runner.pipeline import complete_run
from prmbook.runner.run import Run
from prmbook.runner.study_types import open_run
from prmbook.storage import run_directory
from prmbook.utils import file_io

ARMS = "ABCDE"


def build_synthetic_run(directory: Path, solutions: Sequence[Solution], pool: Sequence[PoolStep], rng: Random) -> Run:
    pool_ids = [step.id for step in pool]

    def draw_step_row() -> Row:
        scores = {name: rng.random() ** 0.04 for name in PathFinder.scoring.scores}
        return {"references": rng.sample(pool_ids, 2), "prompt_tokens": 0} | scores

    file_io.write_rows(directory / "data.jsonl", map(vars, solutions))
    file_io.write_json(directory / "study.yaml", {"data": {"source": "data.jsonl"}, "arms": dict.fromkeys(ARMS)})
    run = open_run(str(directory / "study.yaml"), output_directory=directory / "run")
    for arm in ARMS:
        stage = ArmStage(run, arm)
        with stage.hold_lock():
            stage.store_rows([], "none")
            rows = (ScoreRequest(solution).row([draw_step_row() for _ in solution.steps]) for solution in solutions)
            file_io.write_rows(stage.rows_file, rows)
    complete_run(run)
    return run


def add_pool(directory: Path, pool: Sequence[PoolStep]) -> None:
    """Store `pool` in the run `directory`, so that its report includes the references' text."""
    file_io.write_rows(directory / "index" / "pool.jsonl", map(vars, pool))
    file_io.write_json(directory / "index" / "pool.json", {"format": file_io.FORMAT, "counts": {"drawn": len(pool)}})
    path = directory / run_directory.DESCRIPTION
    file_io.write_json(path, file_io.read_json(path) | {"index": {"pool": "pool.jsonl", "guard": "none"}})
