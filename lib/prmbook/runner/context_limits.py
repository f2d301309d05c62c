"""Decide whether to recompute a stored result that a model's context length determined."""

import sys
from functools import cache

from prmbook.backends.deployments import get_deployment
from prmbook.config.model_settings import ModelSettings
from prmbook.errors import PrmbookError

UNRECORDED = 0  # the context length of a result that was stored without one


@cache
def _warn_once(message: str) -> None:
    print(message, file=sys.stderr)


class ContextLimits:
    """The models' current context lengths. Each is read once, when first needed, so create one per operation."""

    def __init__(self) -> None:
        self.get_length = cache(lambda settings: get_deployment(settings).read_context_length())  # None if unreported
        self.should_retry = cache(self._should_retry)

    def _should_retry(self, settings: ModelSettings, stored_length: int | None) -> bool:
        """Return whether the context length now exceeds `stored_length`, or either is unknown."""
        if stored_length == UNRECORDED:
            return True
        try:
            length = self.get_length(settings)
        except PrmbookError as error:
            _warn_once(f"Results that the context length of {settings.model} decided are not retried. {error}")
            return False
        return length is None or stored_length is None or length > stored_length
