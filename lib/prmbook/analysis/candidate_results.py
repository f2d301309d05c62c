"""The results of a best-of-N run, with one row per candidate."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import pandas as pd
from tqdm import tqdm

from prmbook.analysis.options import CandidateOptions, resolve_options
from prmbook.analysis.results import Results
from prmbook.analysis.run_loader import ArmRows, read_arm
from prmbook.analysis.token_usage import count_token_usage, describe_missing_verdicts
from prmbook.config.section_settings import ORM
from prmbook.config.study_config import StudyConfig
from prmbook.data.answers import Checker, get_checker_identity
from prmbook.errors import IncompleteRunError, PrmbookError
from prmbook.records import Candidate, Question, Row, compute_digest
from prmbook.scoring import NO_ANSWER, THRESHOLD
from prmbook.storage import run_directory
from prmbook.utils import file_io

RECORDED_GRADER = "recorded"  # the grader name for step scores that come from the data file


def _compute_answer_key(question: Question) -> str:
    texts = [candidate.text for candidate in question.candidates]
    return compute_digest(question.answer, texts, get_checker_identity())


class CandidateResults(Results):
    kind = "best_of_n"
    study: StudyConfig
    options: CandidateOptions

    def __init__(self, run: Path, overrides: Sequence[str] = ()) -> None:
        super().__init__(run)
        assert self.study.best_of_n
        self.run, self.config = run, self.study.best_of_n
        self.options = resolve_options(CandidateOptions, self.study, overrides)
        self.questions = run_directory.read_questions(run)
        if not all(question.candidates for question in self.questions):
            raise PrmbookError(f"{run} has problems without sampled candidates. Resume it with `prmbook run {run}`.")
        has_answers = any(question.answer for question in self.questions)
        if self.options.best_of_n.recheck and not self.config.recheck and not has_answers:
            raise PrmbookError(f"--set best_of_n.recheck cannot apply: {run} has no gold answers.")
        self.ids = {question.id: [solution.id for solution in question.to_solutions()] for question in self.questions}
        self.arms: dict[str, ArmRows] = {}
        all_ids = [key for ids in self.ids.values() for key in ids]
        for name in self.study.arm_names:
            try:
                self.arms[name] = read_arm(run / "arms" / name, name, all_ids, stop_below=0)
            except IncompleteRunError as error:
                self.notes.append(str(error))
        for name, arm in self.arms.items():
            if note := describe_missing_verdicts(name, count_token_usage(arm.rows.values()), "counts as rejected"):
                self.notes.append(note)

    def count_too_long(self, grader: str) -> int:
        return sum("skipped" in row for row in self.arms[grader].rows.values())

    def count_missing_verdicts(self, grader: str) -> int:
        """Return the number of candidates for which the critic `grader` named neither a step nor -1."""
        return sum(row.get("prediction") == NO_ANSWER for row in self.arms[grader].rows.values())

    @cached_property
    def unusable_graders(self) -> list[str]:
        """The graders without a result for any candidate. They have no selectors."""
        return [
            name
            for name, arm in self.arms.items()
            if self.count_too_long(name) + self.count_missing_verdicts(name) == len(arm.rows)
        ]

    def check_answers(self, store: bool) -> dict[str, list[Row]]:
        """Return the answer checks by problem id. Compute the missing ones, and store them if requested."""
        path = self.run / "candidates" / "answers.jsonl"
        checks = {row["key"]: row["judged"] for row in file_io.read_rows(path, {"key": str, "judged": list})}
        keys = {question.id: _compute_answer_key(question) for question in self.questions}
        unchecked = [question for question in self.questions if keys[question.id] not in checks]

        def run_checks() -> Iterator[Row]:
            with Checker() as checker:
                for question in tqdm(unchecked, "answers", unit="problem", delay=2):
                    key = keys[question.id]
                    checks[key] = checker.judge(question.answer, [candidate.text for candidate in question.candidates])
                    if all(check["status"] != "timed out" for check in checks[key]):  # a faster machine may finish
                        yield {"key": key, "judged": checks[key]}

        if store and unchecked:
            with file_io.hold_lock(path.with_name(".answers.lock")):
                file_io.append_rows(path, run_checks())
        else:
            list(run_checks())
        return {question_id: checks[key] for question_id, key in keys.items()}

    def _get_rewards(self, key: str, candidate: Candidate) -> Row:
        """Return, by grader, each step's reward, its soft variant if any, and whether any step is rejected.

        A grader's rewards are empty if `candidate` is too long for it. `no_verdict` lists the critics without one.
        """
        rewards, soft_rewards, rejects = {}, {}, {}
        no_verdict = [name for name, arm in self.arms.items() if arm.rows[key].get("prediction") == NO_ANSWER]
        for name, arm in self.arms.items():
            steps = arm.rows[key]["steps"]
            rewards[name] = [arm.scoring.get_reward(step) for step in steps]
            rejects[name] = arm.scoring.find_first_error(steps, arm.scoring.first_rule) >= 0 and name not in no_verdict
            if arm.scoring.vetoes:
                soft_rewards[name] = [arm.scoring.get_soft_reward(step) for step in steps]
        if candidate.step_scores is not None:
            rewards[RECORDED_GRADER] = list(candidate.step_scores)
            rejects[RECORDED_GRADER] = min(candidate.step_scores) < THRESHOLD
        if candidate.reward is not None and not self.config.orm:
            rewards[ORM] = [candidate.reward]
        return {"rewards": rewards, "soft_rewards": soft_rewards, "rejects": rejects, "no_verdict": no_verdict}

    def _is_correct(self, flag: bool | None, checked: bool | None) -> bool:
        preferred, fallback = (checked, flag) if self.options.best_of_n.recheck else (flag, checked)
        return bool(fallback if preferred is None else preferred)

    def build_table(self, store_checks: bool = False) -> pd.DataFrame:
        """Return one row per candidate. An unfinished one without an answer has the status `truncated`."""
        checks = self.check_answers(store_checks)
        rows: list[Row] = []
        for question in self.questions:
            ids = self.ids[question.id]
            for key, candidate, check in zip(ids, question.candidates, checks[question.id], strict=True):
                row: Row = {"problem": question.id, "subset": question.subset, "steps": candidate.steps}
                row |= {"finished": candidate.finished, "flag": candidate.correct, "checked": check["correct"]}
                row |= check | self._get_rewards(key, candidate)
                if check["status"] == "unparsed" and not candidate.finished:
                    row["status"] = "truncated"
                rows.append(row | {"correct": self._is_correct(candidate.correct, check["correct"])})
        if len({tuple(row["rewards"]) for row in rows}) > 1:
            raise PrmbookError(f"{self.study.data.source}: only some candidates have recorded scores.")
        return pd.DataFrame(rows)
