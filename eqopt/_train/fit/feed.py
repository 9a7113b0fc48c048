"""Whatever `fit` is given as `batches`, as the arguments of the loss at each step."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import equinox as eqx
import jax
import numpy as np

Batches: TypeAlias = Iterable[Any] | Callable[[int], Any] | None


def _as_array(x: Any) -> Any:
    """A PyTorch tensor, say, as a NumPy array."""
    is_foreign = not eqx.is_array(x) and hasattr(x, "__array__")
    return np.asarray(x) if is_foreign else x


class Feed:
    """The batches of all epochs.

    Attributes:
        total: How many steps the run will take, if that is known.
        has_ended: Whether the last batch of the last epoch has been given.
    """

    def __init__(self, batches: Batches, epochs: int, steps: int | None):
        if steps is not None and steps < 0:
            raise ValueError(f"`steps` must be at least 0, but got {steps}.")
        if isinstance(batches, Mapping):
            raise TypeError(
                "`batches` is a dict. For one batch, pass `[batch] * steps`."
            )
        if not isinstance(batches, Iterable):
            what = "left out" if batches is None else "a function"
            if steps is None or epochs > 1:
                raise ValueError(
                    f"`batches` is {what}, so `steps` must say when to stop, and there "
                    "are no `epochs`."
                )
        elif isinstance(batches, Iterator) and epochs > 1:
            raise TypeError(
                f"`epochs` is {epochs}, but `batches` is an iterator, which can be read"
                " only once. Pass a list, or a loader that starts again."
            )
        self._batches, self._epochs, self._steps = batches, epochs, steps
        self._length = operator.length_hint(batches) * epochs or None
        known = [n for n in (steps, self._length) if n is not None]
        self.total: int | None = min(known, default=None)
        self.has_ended: bool = False
        self._count = 0

    def epochs(self, start: int) -> Iterator[Iterator[tuple[Any, ...]]]:
        """The steps from `start` of each epoch. Read one to its end before the next."""
        batches, steps = self._batches, self._steps
        if not isinstance(batches, Iterable):
            numbers = range(start, steps or 0)
            yield (() if batches is None else _arguments(batches(i)) for i in numbers)
            return
        for _ in range(self._epochs):
            if self._count != steps:
                yield self._epoch(batches, start)
        self.has_ended = self._count != steps or self._count == self._length

    def _epoch(self, batches: Iterable[Any], start: int) -> Iterator[tuple[Any, ...]]:
        # Used batches are read again, so that a loader that shuffles is as it was.
        left = None if self._steps is None else self._steps - self._count
        for batch in itertools.islice(batches, left):
            self._count += 1
            if self._count > start:
                yield _arguments(batch)

    def shortfall(self, start: int) -> str | None:
        """What to say if the data ended before the step `start`, or before `steps`."""
        if self.has_ended and self._count < start:
            return (
                f"`fit` took no step: it resumed at step {start}, and skipped all "
                f"{self._count} batches as used. To go on with new data, `load` the "
                "model and the state, and pass those without a `checkpoint`."
            )
        if not self.has_ended or self._steps in (None, self._count):
            return None
        return (
            f"`steps` is {self._steps}, but `batches` ended after {self._count}. To go "
            "through them again, raise `epochs`."
        )


def _arguments(batch: Any) -> tuple[Any, ...]:
    return (jax.tree.map(_as_array, batch),)
