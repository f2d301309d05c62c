"""Simulate studies with known F1, to validate intervals and verdicts."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.stats import norm

Accuracies = tuple[float, float]  # an arm's accuracy on erroneous and on clean solutions
SUBSET_COUNT, CLEAN_SHARE = 4, 0.4
NOISE_STD = 0.7  # of a solution's difficulty around its problem's, and of an arm's around the solution's


def compute_true_f1(arm: Accuracies) -> float:
    return 200 * arm[0] * arm[1] / sum(arm)


def simulate_study(
    rng: np.random.Generator, arms: Sequence[Accuracies], per_subset: int
) -> tuple[pd.DataFrame, NDArray[np.bool_]]:
    """Return solutions and each arm's hits. Half of the problems have two solutions; arms share their difficulty."""
    problem_count = 2 * per_subset // 3
    index_in_subset = np.arange(per_subset) % problem_count
    problem = (index_in_subset + problem_count * np.arange(SUBSET_COUNT)[:, None]).ravel()
    is_clean = np.concatenate([rng.permutation(per_subset) < CLEAN_SHARE * per_subset for _ in range(SUBSET_COUNT)])
    difficulty = rng.normal(0, 1, SUBSET_COUNT * problem_count)[problem] + rng.normal(0, NOISE_STD, len(problem))
    arm_difficulty = difficulty[:, None] + rng.normal(0, NOISE_STD, (len(problem), len(arms)))
    accuracy = np.array(arms).T[is_clean.astype(int)]
    solutions = pd.DataFrame({"subset": problem // problem_count, "problem": problem, "label": -is_clean.astype(int)})
    return solutions, arm_difficulty < np.sqrt(1 + 2 * NOISE_STD**2) * norm.ppf(accuracy)
