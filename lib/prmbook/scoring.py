"""Derive a step's verdict and reward from its stored probabilities, without a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from prmbook.records import Row

THRESHOLD = 0.5  # a score below this rejects its step; exactly 0.5 passes
NO_ANSWER = -2  # a critic whose reply named no step of the solution; it matches no label


@dataclass(frozen=True)
class Scoring:
    """The meaning of a contract's scores. It is plain data, so a run stores it and an analysis executes no contract."""

    rules: dict[str, Sequence[str]]  # the scores that can reject a step under each rule; the first rule has all
    gates: Sequence[str]  # one of these below the threshold decides every rule, so scoring can stop at that step
    reward_score: str
    vetoes: Sequence[str] = ()  # one of these below THRESHOLD makes the reward -1

    @property
    def first_rule(self) -> str:
        return next(iter(self.rules))

    @property
    def scores(self) -> Sequence[str]:
        return self.rules[self.first_rule]

    @property
    def lowest_reward(self) -> float:
        return -1.0 if self.vetoes else 0.0

    def get_lowest_score(self, step: Row, rule: str) -> float:
        return min(step[name] for name in self.rules[rule])

    def find_first_error(self, steps: Sequence[Row], rule: str, threshold: float = THRESHOLD) -> int:
        """Return the index of the first step that `rule` rejects, or -1 if there is none."""
        return next((index for index, step in enumerate(steps) if self.get_lowest_score(step, rule) < threshold), -1)

    def should_stop(self, step: Row, threshold: float) -> bool:
        return any(step[name] < threshold for name in self.gates)

    def is_settled(self, row: Row, threshold: float) -> bool:
        """Return whether the score `row` has all the steps that `threshold` needs. Threshold 0 needs every step."""
        if "skipped" in row or len(row["steps"]) == row["n_steps"]:
            return True
        return any(self.should_stop(step, threshold) for step in row["steps"])

    def get_reward(self, step: Row) -> float:
        """Return the reward as the grader's authors define it."""
        is_vetoed = any(step[name] < THRESHOLD for name in self.vetoes)
        return self.lowest_reward if is_vetoed else step[self.reward_score]

    def get_probability(self, step: Row) -> float:
        """Return the reward clipped at 0, for products and weighted votes."""
        return max(self.get_reward(step), 0.0)

    def get_soft_reward(self, step: Row) -> float:
        """Return the probability that every verdict on `step` is good. This is our variant, and has no threshold."""
        return prod(step[name] for name in self.scores)


ONE_SCORE = Scoring(rules={"threshold": ["score"]}, gates=["score"], reward_score="score")
