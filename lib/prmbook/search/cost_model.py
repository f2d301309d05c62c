"""The cost of a request: the tokens that its model has not yet computed in this search, times the model's size."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from prmbook.search.requests import Request

PrefixHashes = frozenset[int]  # one for each token, of all the tokens up to it


class ModelCost(NamedTuple):
    """The pricing of the model that answers one kind of request."""

    weights_id: str  # models with the same id share cached prefixes
    relative_size: float  # as a multiple of the first policy's
    tokenize: Callable[[Request], Iterable[Sequence[object]]]  # returns the tokens of each of the request's prompts


def split_into_words(request: Request) -> list[list[str]]:
    return [" ".join([request.problem, request.hint, *request.steps]).split()]


def get_uniform_cost(kind: str, model_index: int) -> ModelCost:
    """Return the default pricing: a separate model of size 1 for each `kind`, with words as tokens."""
    return ModelCost(f"{kind} {model_index}", 1, split_into_words)


class CostModel:
    def __init__(self, get_model_cost: Callable[[str, int], ModelCost] = get_uniform_cost) -> None:
        self.get_model_cost = cache(get_model_cost)
        self._get_cached_hashes = lru_cache(maxsize=2048)(self._hash_prefixes)  # concurrent methods repeat requests

    def _hash_prefixes(self, request: Request) -> PrefixHashes:
        model_cost, hashes = self.get_model_cost(request.kind, request.model), set()
        for tokens in model_cost.tokenize(request):
            prefix_hash = hash(model_cost.weights_id)
            for token in tokens:
                prefix_hash = hash((prefix_hash, token))
                hashes.add(prefix_hash)
        return frozenset(hashes)

    def get_prefix_hashes(self, request: Request) -> PrefixHashes:
        """Return the hashes of `request`, except those of the fixed instruction, which all problems share."""
        placeholder = Request(request.kind, "?", ("?",), model=request.model)
        return self._get_cached_hashes(request._replace(sample_index=0)) - self._get_cached_hashes(placeholder)

    def get_relative_size(self, request: Request) -> float:
        return self.get_model_cost(request.kind, request.model).relative_size
