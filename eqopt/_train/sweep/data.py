"""The batches of `fit` or of `run`, read alike for each chunk of a sweep's runs."""

import collections
import pickle
from collections.abc import Iterator
from typing import IO, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._numerics.packed import Frame, Packed
from ..._protocol.traits import within
from ..._typing import PyTree
from ..carry import Carry
from ..fit.batch import as_arguments
from ..fit.feed import Feed
from ..loss import BatchLoss
from ..run import _length
from ..step import Trainer

_RECENT = 20


class _Rows:
    """A tree of arrays with a row for each step, as a list of batches."""

    def __init__(self, tree: PyTree):
        self._length = _length(tree, None)
        arrays, self._structure = jax.tree.flatten(tree)
        # A row of a NumPy array costs nothing, and one of a JAX array is a call.
        self._arrays = [x if _holds_keys(x) else np.asarray(x) for x in arrays]

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[PyTree]:
        return map(self._structure.unflatten, zip(*self._arrays, strict=True))


def _has_rows(x: Any) -> bool:
    return eqx.is_array(x) and x.ndim > 0


def _holds_keys(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def loss_on(trainer: Trainer, carry: Carry, args: tuple[Any, ...], index: Any) -> Array:
    """The loss that the step with that number would see."""
    found = BatchLoss(trainer.loss, carry.layers, trainer.inputs(args, index))
    if any(x.takes_stacked for x in within(trainer.opt)):
        found = found.summed(carry.model)
    return found(carry.model)


def as_for_fit(batches: Any, trainer: Trainer, start: Carry) -> Any:
    """`batches` as `fit` takes them.

    `(x, y)` is two arrays of rows to `run`, and two batches to `fit`. A tuple has the
    first meaning and a list the second, unless the loss takes only the other.
    """
    if batches is None or callable(batches):
        return batches
    if type(batches) not in (list, tuple):
        is_tree = eqx.is_array(batches) or not jax.tree_util.all_leaves([batches])
        return _Rows(batches) if is_tree else batches
    lengths = {len(x) if _has_rows(x) else 0 for x in jax.tree.leaves(batches)}
    if len(lengths) != 1 or lengths == {0}:
        return batches

    def fits(reading: Any) -> bool:
        try:
            args = as_arguments(next(iter(reading))).unpack()
            eqx.filter_eval_shape(loss_on, trainer, start, args, 0)
        except Exception:  # a loss fails on a wrong batch in a way of its own
            return False
        return True

    usual, other = (lambda: _Rows(batches)), (lambda: batches)
    if isinstance(batches, list):
        usual, other = other, usual
    reading = usual()
    return reading if fits(reading) or not fits(second := other()) else second


class Data:
    """Each pass gives the same batches, also if their source shuffles or runs out.

    Attributes:
        feed: The source.
        file: Where to keep the first pass for the others, unless it `is_repeatable`.
        recent: The last few batches.
    """

    def __init__(self, feed: Feed):
        self.feed: Feed = feed
        self.file: IO[bytes] | None = None
        self.recent: collections.deque[Packed] = collections.deque(maxlen=_RECENT)
        self._frames: list[Frame] = []

    @property
    def is_repeatable(self) -> bool:
        return isinstance(self.feed.batches, _Rows | list | tuple | None)

    def first(self) -> Packed:
        """The first batch, which the first pass still gives."""
        batch = self.feed.peek()
        # Without one, reading on raises the error that says why.
        return next(self.feed.rest_of_epoch()) if batch is None else batch

    def __iter__(self) -> Iterator[Packed]:
        if self.file is None or not self._frames:
            yield from self._read()
            return
        self.file.seek(0)
        for frame in self._frames:
            yield Packed(pickle.load(self.file), frame)

    def _read(self) -> Iterator[Packed]:
        if (feed := self.feed).done:
            self.recent.clear()
            feed.done = 0
            feed.begin_epoch(0)
        while True:
            for batch in feed.rest_of_epoch():
                feed.advance()
                self.recent.append(batch)
                if self.file is not None:
                    pickle.dump(batch.arrays, self.file)
                    self._frames.append(batch.frame)
                yield batch
            if not feed.has_more_epochs:
                return
            feed.begin_epoch(feed.epoch + 1)
