"""Training problems that are disjoint from a search study's, and the searches that label their steps."""

from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any

from tqdm import tqdm

from prmbook import paths
from prmbook.data.answers import Checker
from prmbook.data.containment import ContainmentIndex
from prmbook.data.questions import read_questions
from prmbook.data.synthetic.catalog import SOURCES
from prmbook.engine.checkpoint import Tensors
from prmbook.errors import PrmbookError
from prmbook.records import Question, Row, compute_digest, normalize_text
from prmbook.runner.run import Run
from prmbook.runner.search_models import SearchModels
from prmbook.search.context import Annotation, SearchContext, get_step_texts
from prmbook.search.core import Node
from prmbook.search.requests import Request, run_searches

UNLIMITED_BUDGET = 10**9  # tokens


def draw_training_problems(run: Run, source: str, count: int) -> list[Question]:
    """Return a seeded sample of `count` problems from `source`; by default, from the study's generated train split."""
    study_source = run.study.data.source
    if not source and study_source not in SOURCES:
        raise PrmbookError(f"`source` is empty. Set it to problems with gold answers, other than {study_source}.")
    name = str(paths.resolve_path(source)) if source and paths.resolve_path(source).exists() else source or study_source
    loaded = read_questions(name, "train" if name in SOURCES else None, has_policy=True, default_split="train")
    test_problems = {normalize_text(question.problem) for question in run.questions}
    test_index, usable = ContainmentIndex(question.problem for question in run.questions), {}
    for question in loaded.items:
        is_eligible = question.answer and normalize_text(question.problem) not in test_problems
        if is_eligible and not test_index.find_matches(question.problem):
            usable[question.problem] = question
    if len(usable) < count:
        raise PrmbookError(f"{name} has {len(usable):,} problems that are not the study's, and {count:,} are needed.")
    run.images.update(loaded.images)
    return sorted(usable.values(), key=lambda question: compute_digest(run.study.seed, question.problem))[:count]


class Annotator:
    """A runner of searches with a study's models and no budget. All its searches share one reply cache."""

    def __init__(self, run: Run, heads: Tensors | None = None) -> None:
        self.models = SearchModels(run, Checker(), {} if heads is None else heads)
        self.config, self.seed, self._replies = self.models.config, run.study.seed, dict[Request, Any]()

    def label_problems(self, label: Callable[[Annotation], Coroutine], questions: Iterable[Question]) -> dict[str, Any]:
        """Run `label` on each of `questions`, and return the results by problem text."""
        searches = {}
        for question in questions:
            context = SearchContext(question.problem, UNLIMITED_BUDGET, self.config.max_depth, seed=self.seed)
            context.uses_code_steps = self.config.code
            searches[question.problem] = label(Annotation(context, question.answer or ""))
        completed = run_searches(searches, self.models, self._replies)
        results = dict(tqdm(completed, "annotating", len(searches), mininterval=5))
        return {problem: results[problem] for problem in searches}

    def score_nodes(self, source: str, nodes: Iterable[tuple[str, Node]]) -> list[float]:
        return list(self.models([Request(source, problem, get_step_texts(node.path)) for problem, node in nodes]))


def list_visited_nodes(trees: Mapping[str, Node]) -> list[tuple[str, Node]]:
    return [(problem, node) for problem, root in trees.items() for node in root.iter_descendants() if node.visits]


def build_stepwise_rows(trees: Mapping[str, Node], labels: Mapping[Node, float]) -> list[Row]:
    """Return a row in TRL's stepwise format for each maximal path whose steps all have `labels`."""
    rows = []
    for problem, root in trees.items():
        for node in root.iter_descendants():
            is_maximal = not any(child in labels for child in node.children)
            if is_maximal and all(step in labels for step in node.get_lineage()):
                step_labels = [labels[step] for step in node.get_lineage()]
                rows.append({"prompt": problem, "completions": get_step_texts(node.path), "labels": step_labels})
    return rows
