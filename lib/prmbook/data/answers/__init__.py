"""The answer checker: extract a solution's final answer and compare it with another answer."""

from prmbook.data.answers.checker import Checker, get_checker_identity
from prmbook.data.answers.extraction import extract_answer

__all__ = ["Checker", "get_checker_identity", "extract_answer"]
