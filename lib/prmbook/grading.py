"""Grade solutions from Python: one at a time, in a batch, or as a trainer's reward function."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from tqdm import tqdm

from prmbook.backends.protocols import ScoringBackend
from prmbook.data import cells
from prmbook.data.row_reader import clean_text
from prmbook.data.solutions import split_steps
from prmbook.errors import PrmbookError
from prmbook.records import Labels, PoolStep, Row, ScoreRequest, Solution
from prmbook.scoring import THRESHOLD, Scoring

Steps = str | Sequence[str]  # a list, the repr of a list, or one text with blank lines between the steps


@dataclass
class Graded:
    solution: Solution
    steps: list[Row]
    scoring: Scoring
    critiques: Sequence[str] = ()  # a critic's replies
    prediction: int | None = None  # the step index that a critic named

    @property
    def rule(self) -> str:
        return self.scoring.first_rule

    @property
    def first_error(self) -> int:
        """The index of the first rejected step; -1 if the solution passes; -2 if a critic named no step."""
        if self.prediction is not None:
            return self.prediction
        return self.scoring.find_first_error(self.steps, self.rule)

    @property
    def step_rewards(self) -> list[float]:
        return [self.scoring.get_reward(step) for step in self.steps]

    @property
    def reward(self) -> float:
        return min(self.step_rewards)

    def _repr_html_(self) -> str:
        items = []
        for index, (text, step) in enumerate(zip(self.solution.steps, self.steps, strict=False)):
            caption = ", ".join(f"{name} {step[name]:.2f}" for name in self.scoring.scores)
            if index == self.first_error:
                caption += " &mdash; <b>first error</b>"
            colour = f"hsla({120 * self.scoring.get_lowest_score(step, self.rule):.0f}, 70%, 50%, 0.2)"
            style = f"background:{colour};padding:.4em;margin:.2em 0;white-space:pre-wrap"
            items.append(f'<li style="{style}">{escape(text)}<br><small>{caption}</small></li>')
        # These classes stop Jupyter from rendering text between dollar signs as maths.
        content = f'<p>{escape(self.solution.problem)}</p><ol start="0">{"".join(items)}</ol>'
        return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


def _is_list_repr(steps: object) -> bool:
    """Return whether `steps` is a list's repr, complete or truncated, and not prose that starts with a list."""
    if not isinstance(steps, str) or not cells.is_list_of_texts(steps):
        return False
    return steps.rstrip().endswith(("]", ")")) or "]" not in steps


def build_solution(
    grader: ScoringBackend, problem: object, steps: Any, solution_id: str = "solution", lists_in_text: bool = True
) -> Solution:
    """Return a `Solution`, or raise if it is empty or too long for `grader`. `lists_in_text` parses a list's repr."""
    if not isinstance(problem, str):
        raise PrmbookError(f"The problem is empty, or is not text: {problem!r:.40}.")
    if not problem.strip():
        raise PrmbookError("The problem is empty.")
    steps = steps.tolist() if hasattr(steps, "tolist") else steps  # a cell of a data frame may hold an array
    if isinstance(steps, str) and not steps.strip():
        raise PrmbookError("The solution is empty.")
    solution = Solution(solution_id, clean_text(problem), split_steps(steps, lists_in_text and _is_list_repr(steps)))
    if length_error := grader.find_length_error(solution.problem, solution.steps):
        raise PrmbookError(f"The solution is {length_error}.")
    return solution


def _score_requests(grader: ScoringBackend, requests: Sequence[ScoreRequest], progress: bool = False) -> list[Graded]:
    rows = tqdm(grader.score(requests), "grading", len(requests), unit="solution", smoothing=0, disable=not progress)
    row_by_id = {row["id"]: row for row in rows}
    scoring, results = grader.contract.scoring, []
    for request in requests:
        row = row_by_id[request.solution.id]
        critiques = [critique["text"] for critique in row.get("critiques", ())]
        results.append(Graded(request.solution, row["steps"], scoring, critiques, row.get("prediction")))
    return results


def _check_all_scored(results: list[Graded]) -> list[Graded]:
    """Raise for a skipped solution. A server or a critic detects an overlong solution only while scoring it."""
    for index, result in enumerate(results):
        if not result.steps:
            raise PrmbookError(f"At position {index}: The solution is too long for the model's context.")
    return results


def grade(
    grader: ScoringBackend,
    problem: str,
    steps: Steps,
    references: Sequence[Sequence[PoolStep]] | None = None,
    labels: Labels = "tokens",
) -> Graded:
    """Score every step of one solution."""
    request = ScoreRequest(build_solution(grader, problem, steps), references, labels)
    return _check_all_scored(_score_requests(grader, [request]))[0]


def grade_many(
    grader: ScoringBackend,
    problems: str | Iterable[str],
    solutions: Iterable[Steps],
    all_steps: bool = True,
    progress: bool = True,
) -> list[Graded]:
    """Return a `Graded` for each of `solutions`, in order. If `problems` is one string, it applies to all of them.

    Lists, arrays and data-frame columns are paired by position. Every solution is validated before any is scored.
    With `all_steps=False`, scoring stops once a solution's first error is known, as it does in a study.
    """
    if isinstance(solutions, str):
        raise PrmbookError("`solutions` must be a list, not a string. For one solution, use `grade`.")
    solutions = list(solutions)
    problems = [problems] * len(solutions) if isinstance(problems, str) else list(problems)
    if len(problems) != len(solutions):
        raise PrmbookError(f"There are {len(problems)} problems for {len(solutions)} solutions.")
    requests = []
    for index, (problem, steps) in enumerate(zip(problems, solutions, strict=True)):
        try:
            solution = build_solution(grader, problem, steps, str(index))
        except (PrmbookError, UnicodeError) as error:
            raise PrmbookError(f"At position {index}: {error}") from None
        requests.append(ScoreRequest(solution, stop_below=0 if all_steps else THRESHOLD))
    return _check_all_scored(_score_requests(grader, requests, progress))


def _list_turn_texts(chat: str | Sequence[Mapping[str, Any]], role: str) -> list[str]:
    """Return the text of each turn of `role` in `chat`. A plain string counts as one turn."""
    if isinstance(chat, str):
        return [chat]
    texts = []
    for message in chat:
        content = message.get("content") or ""
        if not isinstance(content, str):  # a list of typed parts
            content = "".join(part.get("text") or "" for part in content)
        if message["role"] == role:
            texts.append(content)
    return texts


class RewardFunction:
    """A reward function for TRL's GRPOTrainer. `counts` has the numbers of graded, empty and overlong completions."""

    __name__ = "prm"  # TRL logs the reward under this name

    def __init__(self, grader: ScoringBackend) -> None:
        self.grader = grader
        self.counts: Counter[str] = Counter({"graded": 0, "empty": 0, "too long": 0})

    def __call__(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        log_metric: Callable[[str, float], None] | None = None,
        **_: Any,
    ) -> list[float]:
        scoring = self.grader.contract.scoring
        stop_below = THRESHOLD if scoring.vetoes else 0  # after a veto, no later step can lower the reward
        requests, counts = [], Counter[str]()
        for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            problem = "".join(_list_turn_texts(prompt, "user")[-1:])
            if not problem.strip():  # a data set error, which the lowest reward would hide
                raise PrmbookError(f"Prompt {index} is empty, or has no user turn.")
            text = "\n\n".join(_list_turn_texts(completion, "assistant"))
            try:
                solution = build_solution(self.grader, problem, text, str(index), lists_in_text=False)
                requests.append(ScoreRequest(solution, stop_below=stop_below))
            except PrmbookError:
                counts["too long" if text.strip() else "empty"] += 1
        rewards = [scoring.lowest_reward] * len(completions)
        for graded in _score_requests(self.grader, requests):
            counts["graded" if graded.steps else "too long"] += 1
            if graded.steps:
                rewards[int(graded.solution.id)] = graded.reward
        self.counts.update(counts)
        if log_metric:
            log_metric("prm/empty", counts["empty"] / len(completions))
            log_metric("prm/too_long", counts["too long"] / len(completions))
        return rewards


def reward_function(grader: ScoringBackend) -> RewardFunction:
    """Return a reward function. An empty or overlong completion gets the lowest reward, so that training continues."""
    return RewardFunction(grader)
