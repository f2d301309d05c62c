"""The registry of six baselines and ten published methods. docs/search.md lists the deviations from each paper."""

from typing import NamedTuple

from prmbook.search.baselines import build_beam_search, build_sampling_method, search_dvts, search_greedy
from prmbook.search.core import Method
from prmbook.search.methods import (
    alphamath,
    ar_mcts,
    astar,
    forest_of_thought,
    lats,
    le_mcts,
    mulberry,
    rest_mcts,
    rstar_math,
    ts_llm,
)


class MethodSpec(NamedTuple):
    search: Method
    needs: tuple[str, ...]  # its scorers, and `cards`, `retrieve` or `log-probabilities`
    counter_names: tuple[str, ...] = ()  # its distinguishing mechanisms, as keys of `SearchContext.fired`
    described_image_scorers: tuple[
        str, ...
    ] = ()  # the text-only graders that get a description of the problem's images


_ANSWER_CHOICE = ("a choice among answers",)
METHODS = {
    "majority": MethodSpec(build_sampling_method(graded=False), (), _ANSWER_CHOICE),
    "best_of_n": MethodSpec(build_sampling_method(graded=True), ("prm",), _ANSWER_CHOICE),
    "weighted_best_of_n": MethodSpec(build_sampling_method(graded=True, weighted=True), ("prm",), _ANSWER_CHOICE),
    "greedy": MethodSpec(search_greedy, ("prm",), ("a choice among steps",)),
    "beam": MethodSpec(build_beam_search(), ("prm",), ("several paths kept",)),
    "dvts": MethodSpec(search_dvts, ("prm",), ("a further subtree",)),
    "lats": MethodSpec(lats.search, ("judge", "orm"), ("reflection",)),
    "alphamath": MethodSpec(alphamath.search, ("value", "log-probabilities"), ("backtracking",)),
    "ts_llm": MethodSpec(ts_llm.search, ("td_value", "orm", "log-probabilities"), ("a commitment by visits",)),
    "le_mcts": MethodSpec(le_mcts.search, ("prm",), ("another policy's step", "backtracking")),
    "rest_mcts": MethodSpec(rest_mcts.search, ("quality",), ("a greedy rollout",)),
    "rstar_math": MethodSpec(rstar_math.search, ("ppm",), ("a further rollout",)),
    "forest_of_thought": MethodSpec(
        forest_of_thought.search, ("judge", "retrieve", "log-probabilities"), ("consensus", "self-correction")
    ),
    "mulberry": MethodSpec(mulberry.search, ("judge",), ("a cut at an error", "a negative sibling")),
    "astar": MethodSpec(astar.search, ("cards", "orm"), ("a card's action",), described_image_scorers=("orm",)),
    "ar_mcts": MethodSpec(ar_mcts.search, ("ar_prm", "retrieve"), ("a retrieved insight",)),
}
# Beam search with each score source.
ABLATION = {
    f"beam:{source}": MethodSpec(build_beam_search(source), (source,))
    for source in ("prm", "orm", "value", "ppm", "ar_prm", "judge")
}
