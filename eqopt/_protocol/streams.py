"""Stages that take or give several trees of updates, as `Reorder` and `Merge` do."""

import abc
from typing import Any

from .._typing import Params, PyTree


class MultiStream:
    """The mixin of such a stage. Its `params` are a tuple, with one for each stream."""

    @abc.abstractmethod
    def _weights_after(self, params: Params) -> PyTree:
        """The weights that belong to the streams that come out."""

    def _check_outermost(self, params: Params) -> None:
        """Refuse `params` if this cannot stand alone as an optimizer for them."""
        self._weights_after(params)


def weights_after(optimizer: Any, params: Params) -> PyTree:
    """The weights that the updates of any optimizer are for."""
    is_multi = isinstance(optimizer, MultiStream)
    return optimizer._weights_after(params) if is_multi else params
