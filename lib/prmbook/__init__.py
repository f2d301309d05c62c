"""The library under the notebooks. To read it, start with `contract`, `model` and `retriever`.

Throughout the package, an import is `lazy` if it is slow or optional, so that an analysis never imports torch.
"""

lazy from prmbook.grading import grade, grade_many, reward_function
lazy from prmbook.model import load_grader

__all__ = ["grade", "grade_many", "load_grader", "reward_function"]
