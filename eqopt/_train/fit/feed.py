"""Whatever `fit` is given as `batches`, as the arguments of the loss at each step."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from ..._numerics.packed import Packed, pack
from .batch import as_arguments

Batches: TypeAlias = Iterable[Any] | Callable[[int], Any] | None

_END = object()


class Feed:
    """The batches of all epochs. A function, or no batches at all, is one long epoch.

    Attributes:
        length: How many batches an epoch has, or 0 if that is not known.
        total: How many steps the run will take, if that is known.
        done: How many batches have been trained on.
        epoch: Which epoch is being read, from 0.
        index: How many of that epoch's batches have been trained on.
        is_spent: Whether that epoch has been found to have no more.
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
        self.batches, self.epochs, self.steps = batches, epochs, steps
        self.length: int = operator.length_hint(batches)
        known = [n for n in (steps, self.length * epochs or None) if n is not None]
        self.total: int | None = min(known, default=None)
        self.done: int = 0
        self.begin_epoch(0)

    def begin_epoch(self, epoch: int) -> None:
        self.epoch, self.index, self.is_spent = epoch, 0, False
        self._iterator: Iterator[Any] | None = None
        self._ahead: Packed | None = None

    @property
    def iterator(self) -> Iterator[Any]:
        """This epoch's. It is made late, since a loader may shuffle as it is made."""
        if self._iterator is None:
            batches = self.batches
            if isinstance(batches, Iterable):
                self._iterator = iter(batches)
            elif batches is None:
                self._iterator = itertools.repeat(None)
            else:
                self._iterator = (batches(i) for i in itertools.count(self.done))
        return self._iterator

    def read(self) -> Packed | None:
        """This epoch's next batch, if it has one."""
        if self._ahead is not None:
            batch, self._ahead = self._ahead, None
            return batch
        if self.batches is None:
            return pack(())
        raw = _END if self.is_spent else next(self.iterator, _END)
        self.is_spent = raw is _END
        return None if self.is_spent else as_arguments(raw)

    def peek(self) -> Packed | None:
        self._ahead = self.read()
        return self._ahead

    def rest_of_epoch(self) -> Iterator[Packed]:
        """The batches to train on. Call `advance` after each."""
        while not self.is_at_limit and (batch := self.read()) is not None:
            yield batch
        if self.is_spent and self.index == 0:
            raise ValueError(self._why_empty())

    def advance(self) -> None:
        self.done += 1
        self.index += 1

    @property
    def is_at_limit(self) -> bool:
        return self.steps is not None and self.done >= self.steps

    @property
    def has_more_epochs(self) -> bool:
        return not self.is_at_limit and self.epoch + 1 < self.epochs

    @property
    def has_ended(self) -> bool:
        """Whether the last batch of the last epoch is known to have been trained on."""
        is_whole = self.is_spent or 0 < self.length == self.index
        return is_whole and self.epoch + 1 >= self.epochs

    @property
    def may_have_ended(self) -> bool:
        """Whether it has, or only a `peek` can tell."""
        can_end = isinstance(self.batches, Iterable) and self.epoch + 1 >= self.epochs
        return self.has_ended or (can_end and not self.length and not self.is_at_limit)

    def _why_empty(self) -> str:
        if self.epoch == 0:
            return (
                "`batches` gave no batch. An iterator may have been read already, or "
                "`drop_last` may have dropped a dataset that is smaller than a batch."
            )
        return (
            f"`batches` gave no batch in epoch {self.epoch + 1}, after {self.done} "
            "steps. Each `iter(batches)` must start again from the beginning."
        )

    def shortfall(self) -> str | None:
        """What to say if the data ended before `steps`."""
        if not self.has_ended or self.steps is None or self.is_at_limit:
            return None
        return (
            f"`steps` is {self.steps}, but `batches` ended after {self.done}. To go "
            "through them again, raise `epochs`."
        )
