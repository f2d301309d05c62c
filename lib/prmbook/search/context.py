"""Per-problem search state and the model request API. Searches are coroutines, so that requests can be batched."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import nan
from random import Random
from statistics import fmean
from typing import Any, Literal, NamedTuple

from prmbook.contracts import search_prompts
from prmbook.records import Row, append_hint, compute_digest
from prmbook.search.cost_model import CostModel
from prmbook.search.requests import ExecutionResult, GeneratedStep, Request, submit_requests
from prmbook.utils.images import find_image_names

ScoreSource = Literal["prm", "orm", "value", "td_value", "quality", "ppm", "ar_prm", "judge"]
PATH_LEVEL_SOURCES = ("orm", "quality")  # any other source may score only the last step


class Step(NamedTuple):
    text: str
    tokens: int = 0
    log_probability: float = 0  # the mean over its tokens; NaN if the server returns none
    finished: bool = False
    code: str = ""  # the source of a code step, whose `text` ends with the program's output
    failure: str = ""  # as in `ExecutionResult`


StepPath = tuple[Step, ...]


class StepDraw(NamedTuple):
    """The arguments for sampling one step. Equal draws give the same step, so methods share samples."""

    path: StepPath
    sample_index: int = 0
    policy_index: int = 0
    hint: str = ""


class BudgetExhausted(Exception):  # noqa: N818 - the normal end of a search, not an error
    """A request costs more than the remaining budget. A method catches this and returns its best path so far."""


def get_step_texts(path: StepPath) -> tuple[str, ...]:
    return tuple(step.text for step in path)


def is_finished(path: StepPath) -> bool:
    return bool(path) and path[-1].finished


def list_prefixes(path: StepPath) -> list[StepPath]:
    return [path[:length] for length in range(1, len(path) + 1)]


async def _judge_answers(paths: Sequence[StepPath], gold: str = "") -> list[Row]:
    solutions = tuple("\n\n".join(get_step_texts(path)) for path in paths)
    (rows,) = await submit_requests([Request("judge_answers", "", solutions, gold=gold)])
    return rows


@dataclass(slots=True)
class SearchContext:
    """The state of one test-time search. It has no field for the gold answer."""

    problem: str
    budget: int
    max_depth: int = 8
    policy_count: int = 1
    seed: int = 0
    cards: Sequence[tuple[int, Sequence[str]]] = ()  # AStar's thought cards, as (complexity, actions)
    cost_model: CostModel = field(default_factory=CostModel)
    uses_code_steps: bool = False
    policy_tokens: float = 0
    grader_tokens: float = 0
    is_truncated: bool = False  # whether the budget ran out before the method had a finished path
    fired: Counter[str] = field(default_factory=Counter)  # how often each of the method's mechanisms was triggered
    trees: list[Any] = field(default_factory=list)  # the root of each tree, for plots
    _latest_scores: dict[tuple[str, ...], float | None] = field(default_factory=dict)  # of every sampled path
    _cached_prefixes: set[int] = field(default_factory=set)  # the prefix hashes that have been charged
    _generated_lengths: dict[Request, int] = field(default_factory=dict)  # in tokens
    _has_exceeded_budget: bool = False

    def get_tree_rows(self) -> list[Row]:
        """Return the method's first tree as flat rows or, if it has none, the tree of all sampled paths."""
        if self.trees:
            return self.trees[0].to_rows()
        rows: list[Row] = [{"parent": -1, "text": "", "score": None}]
        index_by_path: dict[tuple[str, ...], int] = {(): 0}
        for path, score in self._latest_scores.items():  # a path is inserted after its prefixes
            index_by_path[path] = len(rows)
            rows.append({"parent": index_by_path[path[:-1]], "text": path[-1], "score": score})
        return rows

    @property
    def total_tokens(self) -> float:
        return self.policy_tokens + self.grader_tokens

    @property
    def has_budget(self) -> bool:
        return self.total_tokens < self.budget and not self._has_exceeded_budget

    @property
    def has_images(self) -> bool:
        return bool(find_image_names(self.problem))

    def make_rng(self, *purpose: object) -> Random:
        return Random(compute_digest(self.seed, self.problem, *purpose))

    def _charge_prefill(self, requests: Sequence[Request], decode_cost: float = 0) -> float:
        """Return the cost of the uncached prompt tokens. Raise BudgetExhausted if it plus `decode_cost` is too high."""
        cost, new_prefixes = 0.0, set[int]()
        for request in requests:
            uncached = self.cost_model.get_prefix_hashes(request) - self._cached_prefixes - new_prefixes
            cost += self.cost_model.get_relative_size(request) * len(uncached)
            new_prefixes |= uncached
        if cost + decode_cost > max(self.budget - self.total_tokens, 0) and not self.is_truncated:
            self._has_exceeded_budget = True
            raise BudgetExhausted
        self._cached_prefixes |= new_prefixes
        return cost

    async def _generate_steps(self, requests: list[Request]) -> list[GeneratedStep]:
        new_requests = [request for request in dict.fromkeys(requests) if request not in self._generated_lengths]
        mean_length = fmean(self._generated_lengths.values() or [0])
        decode_cost = mean_length * sum(map(self.cost_model.get_relative_size, new_requests))
        self.policy_tokens += self._charge_prefill(new_requests, decode_cost)
        replies = [GeneratedStep(*reply) for reply in await submit_requests(requests)]  # a stored reply is a plain list
        for request, reply in zip(requests, replies, strict=True):
            if request not in self._generated_lengths:
                self._generated_lengths[request] = reply.tokens
                self.policy_tokens += self.cost_model.get_relative_size(request) * reply.tokens
                extended_request = request._replace(steps=(*request.steps, reply.text))
                self._cached_prefixes |= self.cost_model.get_prefix_hashes(extended_request)
        return replies

    async def _execute_last_steps(self, paths: list[StepPath]) -> list[StepPath]:
        """Run each path's last step after the earlier steps that did not fail, and append its output to its text."""
        requests, executed_paths = [], []
        for *earlier, last in paths:
            requests.append(Request("run", "", (*(step.code for step in earlier if not step.failure), last.text)))
        for (*earlier, last), reply in zip(paths, await submit_requests(requests), strict=True):
            output, failure = ExecutionResult(*reply)
            self.fired[f"code: {failure or 'ran'}"] += 1
            text = search_prompts.append_output(last.text, output)
            executed_paths.append((*earlier, last._replace(text=text, code=last.text, failure=failure)))
        return executed_paths

    async def sample(self, draws: Sequence[StepDraw]) -> list[StepPath]:
        """Return each draw's path, extended by one step."""
        problem = append_hint(self.problem, search_prompts.IN_PYTHON if self.uses_code_steps else "")
        requests, paths = [], []
        for path, sample_index, policy_index, hint in draws:
            requests.append(Request("sample", problem, get_step_texts(path), sample_index, policy_index, hint))
        for draw, reply in zip(draws, await self._generate_steps(requests), strict=True):
            finished = reply.finished or len(draw.path) + 1 >= self.max_depth
            log_probability = nan if reply.log_probability is None else reply.log_probability
            paths.append((*draw.path, Step(reply.text, reply.tokens, log_probability, finished)))
        if self.uses_code_steps:
            paths = await self._execute_last_steps(paths)
        for path in paths:
            self._latest_scores.setdefault(get_step_texts(path), None)
        return paths

    async def complete(self, draws: Sequence[StepDraw]) -> list[StepPath]:
        """Return each draw's path, extended until it is finished."""
        draws = list(draws)
        while unfinished := [index for index, draw in enumerate(draws) if not is_finished(draw.path)]:
            extended_paths = await self.sample([draws[index] for index in unfinished])
            for index, path in zip(unfinished, extended_paths, strict=True):
                draws[index] = draws[index]._replace(path=path)
        return [draw.path for draw in draws]

    async def finish(self, path: StepPath) -> StepPath:
        """Return `path`, completed without guidance and regardless of the budget, since a search must answer."""
        self.is_truncated |= not is_finished(path)
        return (await self.complete([StepDraw(path)]))[0]

    async def generate_reply(self, prompt: str, max_paragraphs: int = 1) -> str:
        """Return the policy's reply to `prompt`, an auxiliary instruction about the problem."""
        paragraphs: tuple[str, ...] = ()
        for _ in range(max_paragraphs):
            (reply,) = await self._generate_steps([Request("sample", self.problem, paragraphs, hint=prompt)])
            paragraphs += (reply.text,)
            if reply.finished:
                break
        return "\n\n".join(paragraphs)

    async def score(
        self, source: ScoreSource, paths: Sequence[StepPath], model_index: int = 0, problem: str = ""
    ) -> list[float]:
        """Return the score, from 0 to 1, of each path's last step. `problem` overrides the text given to the scorer."""
        requests = [Request(source, problem or self.problem, get_step_texts(path), model=model_index) for path in paths]
        self.grader_tokens += self._charge_prefill(requests)
        scores = await submit_requests(requests)
        self._latest_scores.update(zip(map(get_step_texts, paths), scores, strict=True))
        return scores

    async def score_paths(self, source: ScoreSource, paths: Sequence[StepPath]) -> list[float]:
        """Return the score of each whole path: the minimum over its steps, unless `source` is path-level."""
        if source in PATH_LEVEL_SOURCES:
            return await self.score(source, paths)
        prefixes = list(dict.fromkeys(prefix for path in paths for prefix in list_prefixes(path)))
        score_by_prefix = dict(zip(prefixes, await self.score(source, prefixes), strict=True))
        return [min(score_by_prefix[prefix] for prefix in list_prefixes(path)) for path in paths]

    async def retrieve(self, path: StepPath) -> list[str]:
        """Return correct steps of similar problems, the nearest to `path` first."""
        return (await submit_requests([Request("retrieve", self.problem, get_step_texts(path))]))[0]

    async def group_answers(self, paths: Sequence[StepPath]) -> list[int]:
        """Return a group id for each path: equal for equivalent final answers, and -1 for no answer."""
        return [row["group"] for row in await _judge_answers(paths)]


@dataclass(slots=True)
class Annotation:
    """A search context with its gold answer, for generating training labels. No test-time search receives one."""

    context: SearchContext
    gold: str

    async def check_answers(self, paths: Sequence[StepPath]) -> list[bool]:
        return [row["correct"] for row in await _judge_answers(paths, self.gold)]
