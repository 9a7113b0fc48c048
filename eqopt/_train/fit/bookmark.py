"""Where a run is in its data, and getting a new process back to that place.

A loader that has a state of its own is given that state back. Any other is read again
up to the place, and a sketch tells whether it gave the same batches as before.
"""

import collections
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..._checkpoint.header import is_number
from ..._checkpoint.plain import dumps, loads
from ..._numerics.packed import Packed
from .batch import as_arguments
from .feed import Feed
from .loader_state import LoaderState
from .sketch import Sketch, agreeing, sketch_of

_CURE = (
    "Seed the loader with a generator of its own, or use one that has a state, such as "
    "torchdata's `StatefulDataLoader` or Grain's"
)


def _values(batch: Packed) -> list[Any]:
    numbers = [x for x in batch.frame.leaves if x is not None and is_number(x)]
    return batch.arrays + numbers


def _is(batch: Packed, sketch: np.ndarray) -> bool:
    return bool(agreeing(sketch, sketch_of(_values(batch))).all())


class Place(NamedTuple):
    """Where the last batch that was trained on lies.

    Attributes:
        used: How many batches of its epoch were used.
        length: How many an epoch has, or 0 if that is not known.
        is_whole: Whether that was all of them.
        so_far: The sketch of those batches.
        first: For a function, that of its first batch.
        last: That of the last batch.
        state: The loader's own, if it has one that is plain data.
        state_used: How many batches of the epoch were used when that was taken.
        earlier: The state before that one, if it is of this epoch, with its count.
    """

    epoch: int
    used: int
    length: int
    is_whole: bool
    so_far: np.ndarray
    first: np.ndarray
    last: np.ndarray
    state: bytes | None
    state_used: int
    earlier: tuple[bytes, int] | None = None


class Bookmark:
    """Follows a feed, so that it can always say where the last used batch was.

    Attributes:
        batch: That batch, if this process has seen it.
    """

    def __init__(self, feed: Feed):
        self.batch: Packed | None = None
        self._feed, self._sketch = feed, Sketch()
        none = sketch_of([])
        self._place = Place(0, 0, 0, False, none, none, none, None, 0)
        self._index, self._due = 0, 0.0
        self._loader: LoaderState | None = None

    def note(self, batch: Packed) -> None:
        """Call this after each `advance` of the feed."""
        feed = self._feed
        if feed.index == 1:
            self._sketch, self._due = Sketch(), 0.0
            is_function = not isinstance(feed.batches, Iterable)
            first = sketch_of(_values(batch) if is_function else [])
            self._place = self._place._replace(
                epoch=feed.epoch, is_whole=False, first=first, state=None
            )
        if feed.index == 1 or not self._index:
            self._loader = LoaderState.of(feed)
        self.batch, self._index = batch, feed.index
        self._sketch.add(_values(batch))
        # Now, since a loader that goes on to raise an error has then moved on.
        if self._loader is not None and time.perf_counter() >= self._due:
            self._take_state(self._loader)

    def _take_state(self, loader: LoaderState) -> None:
        began, old = time.thread_time(), self._place
        try:
            state = dumps(loader.get())
        except Exception:  # it has none after all, and will be read again
            state = self._loader = None
        earlier = None if old.state is None else (old.state, old.state_used)
        self._place = old._replace(state=state, state_used=self._index, earlier=earlier)
        # A state that takes over 2 ms to get is taken less often, to cost about 5%.
        self._due = time.perf_counter() + 20 * (time.thread_time() - began - 0.002)

    def place(self) -> Place:
        feed, place = self._feed, self._place
        if not self._index or self.batch is None:
            return place
        return place._replace(
            used=self._index,
            length=feed.length,
            is_whole=feed.epoch > place.epoch or feed.is_spent,
            so_far=self._sketch.totals(),
            last=sketch_of(_values(self.batch)),
        )

    def return_to(self, place: Place, step: int, is_over: bool) -> str | None:
        """Move the feed to `place`. If the data is not what it was, say how.

        Args:
            place: From the checkpoint.
            step: How many batches were used in all.
            is_over: Whether the run has been ended before the end of its data.
        """
        feed, batches = self._feed, self._feed.batches
        self._place, self._sketch = place, Sketch(place.so_far)
        if batches is None:
            difference = "`batches` is left out" if place.so_far.size else None
        elif not isinstance(batches, Iterable):
            difference = self._ask_again(batches, place, step)
        elif place.length == feed.length and self._restore(
            place, place.state, place.state_used
        ):
            is_at_end = place.is_whole and place.epoch + 1 == feed.epochs
            is_finished = is_over or is_at_end or step == feed.total
            self.batch = None  # if one was read, it is not known to be what it was
            difference = self._read_last_again(place) if is_finished else None
        else:
            difference = self._replay(place)
        feed.done, feed.epoch, feed.index = step, place.epoch, place.used
        return difference

    def skip(self, step: int) -> int:
        """Move past `step` batches of which nothing is known. Say how many it found."""
        feed = self._feed
        while isinstance(feed.batches, Iterable) and feed.done < step:
            if (batch := feed.read()) is not None:
                feed.advance()
                self.note(batch)
            elif feed.index and feed.epoch + 1 < feed.epochs:
                feed.begin_epoch(feed.epoch + 1)
            else:
                break
        found = feed.done if isinstance(feed.batches, Iterable) else step
        feed.index += step - feed.done
        feed.done = step
        return found

    def _restore(self, place: Place, state: bytes | None, used: int) -> bool:
        """Give the loader a state from after `used` batches, and read on to `place`."""
        feed = self._feed
        feed.begin_epoch(0)
        if state is None or (loader := LoaderState.of(feed)) is None:
            return False
        if not loader.set(loads(state)):
            return False
        for _ in range(place.used - used):
            self.batch = feed.read()
        return True

    def _read_last_again(self, place: Place) -> str | None:
        """Or a finished run's weights would be returned for any data of that length."""
        if place.earlier is None:
            return None
        found = []
        while len(found) < 2 and self._restore(place, *place.earlier) and self.batch:
            found.append(sketch_of(_values(self.batch)))
            if agreeing(place.last, found[-1]).all():
                return None
        self.batch = None
        # Random augmentation differs each time. A worker's starts again from its seed,
        # and is told by an array that it leaves alone, such as the labels.
        is_steady = len(found) == 2 and agreeing(*found).all()
        has_workers = bool(loads(place.earlier[0])["workers"])
        if not is_steady or (has_workers and agreeing(place.last, found[0]).any()):
            return None
        return "the last batch that was used is now another"

    def _ask_again(
        self, fn: Callable[[int], Any], place: Place, step: int
    ) -> str | None:
        """For a function of the step, which may also draw from a stream of its own."""
        batch = as_arguments(fn(0))
        self._place = place._replace(first=sketch_of(_values(batch)))
        if not place.first.size:  # the run began with other `batches`, or format
            batch = as_arguments(fn(step - 1))
        elif not _is(batch, place.first):
            # If the function never repeats itself, its new draws are as good as any.
            is_repeated = _is(as_arguments(fn(0)), self._place.first)
            return "`batches(0)` is another batch" if is_repeated else None
        elif step > 1 and not _is(batch := as_arguments(fn(step - 1)), place.last):
            for i in range(2, step):  # so that a seeded stream gets to where it was
                batch = as_arguments(fn(i))
        if not _is(batch, place.last):
            return f"`batches({step - 1})` is another batch"
        self.batch = batch
        return None

    def _read(self, sketch: Sketch, limit: int | None = None) -> int:
        """Add up to `limit` batches of this epoch to `sketch`, and count them."""
        n = 0
        while n != limit and (batch := self._feed.read()) is not None:
            sketch.add(_values(batch))
            self.batch, n = batch, n + 1
        return n

    def _replay(self, place: Place) -> str | None:
        feed = self._feed
        sketch = self._sketch = Sketch()
        for epoch in range(place.epoch):  # so that a seeded loader shuffles as it did
            collections.deque(feed.iterator, maxlen=0)
            feed.begin_epoch(epoch + 1)
        n = self._read(sketch, place.used)
        if agreeing(place.so_far, sketch.totals()).all():
            # In the first epoch, a run may go on into batches that were appended.
            if place.epoch and 0 < place.length != feed.length > 0:
                return f"an epoch has {feed.length} batches, and had {place.length}"
            return None

        was_whole = place.is_whole or place.used == place.length
        if was_whole or (n == place.used and feed.peek() is None):
            difference = self._compare_epochs(place, n + self._read(sketch), sketch)
        else:
            difference = (
                f"the first {place.used} batches of epoch {place.epoch + 1} are not "
                f"those that were used, so examples would be repeated or lost. {_CURE}"
            )
        self.batch = None
        return difference

    def _compare_epochs(self, place: Place, n: int, sketch: Sketch) -> str | None:
        """Between two epochs, a loader may differ as it does from epoch to epoch."""
        feed, found = self._feed, sketch.totals()
        is_same = agreeing(place.so_far, found, in_order=False).all()
        if n == place.used and is_same:
            return None
        is_count_steady = is_content_steady = True
        if not isinstance(feed.batches, Iterator):
            feed.begin_epoch(place.epoch)
            is_count_steady = self._read(again := Sketch()) == n
            is_content_steady = agreeing(found, again.totals(), in_order=False).all()
        if n != place.used and is_count_steady:
            return f"an epoch has {n} batches, and had {place.used}"
        if is_content_steady and not is_same:
            return "`batches` holds other examples"
        return None
