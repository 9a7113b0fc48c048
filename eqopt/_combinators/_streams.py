"""The stack of update trees that a `Chain` carries. Its top is at index 0."""

from collections.abc import Sequence
from typing import ClassVar, TypeVar

from .._protocol.optimizer import AbstractOptimizer
from .._protocol.streams import MultiStream
from .._typing import Params, PyTree

State = TypeVar("State")


def pack(items: Sequence[PyTree]) -> PyTree:
    """Streams as a stage takes or gives them: bare if one, and otherwise a tuple."""
    return items[0] if len(items) == 1 else tuple(items)


def unpack(streams: PyTree, n: int) -> list[PyTree]:
    # Where only the state is looked at, there are no weights.
    return [streams] * n if n == 1 or streams is None else list(streams)


def supplied(params: Params, n: int) -> int:
    """How many streams a caller's `params` are, for a stage that takes `n`."""
    return n if isinstance(params, tuple) and len(params) == n else 1


def too_few(name: str, needs: int, has: int) -> ValueError:
    return ValueError(
        f"{name} takes {needs} streams, but the stack has only {has}. Make more with "
        "a `Reorder` before it, such as `Reorder((0, 0))`."
    )


class AbstractMultiStream(MultiStream, AbstractOptimizer[State]):
    """A stage that may take or give several streams."""

    flattenable: ClassVar[bool] = True

    def _inputs(self, params: Params) -> list[PyTree]:
        if params is not None and supplied(params, self.n_in) != self.n_in:
            raise too_few(type(self).__name__, self.n_in, 1)
        return unpack(params, self.n_in)
