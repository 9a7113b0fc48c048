"""Taking many small steps in one compiled call, with the results of one at a time.

Batches queue up while they are alike. The compiled loop is told how many there are, so
one program serves every length, and where a run is cut does not change its bits.
"""

import functools
import time
from typing import Any, Generic, Protocol, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ..._numerics.memory import copied
from ..._numerics.packed import Packed, pack
from ..._typing import PyTree
from ..carry import Carry
from ..microbatches import Inputs
from ..step import Logs, Stepped
from .history import History
from .processes import to_host

# A model with its state, or a queue, of more than this gains nothing from a loop.
_MAX_BYTES = 2**22
_MAX_STEPS = 128
_MAX_ARGUMENTS = 512  # each array on a device is one, and many compile slowly
_MAX_SECONDS = 0.2  # for which a signal may have to wait


@jax.jit
def _advance(
    carry: Packed, trainer: Packed, batch: Packed, index: Array
) -> tuple[Packed, Packed]:
    own, old = trainer.unpack(), carry.unpack()
    new = own.step(old, own.inputs(batch.unpack(), index), {})
    return pack(new.carry), pack(own.logs(old.state, new))


_one = jax.jit(_advance, donate_argnums=0)


@functools.partial(jax.jit, donate_argnums=0, static_argnums=5)
def _many(
    carry: Packed, trainer: Packed, queue: Packed, start: Array, n: Array, capacity: int
) -> tuple[Packed, Packed]:
    columns = [jnp.stack(x) if isinstance(x, tuple) else x for x in queue.arrays]

    def step(carry: Packed, i: Array) -> tuple[Packed, Packed]:
        batch = Packed([x[i] for x in columns], queue.frame)
        return _advance(carry, trainer, batch, start + i)

    def body(i: Array, both: tuple[Packed, Packed]) -> tuple[Packed, Packed]:
        carry, logs = step(both[0], i)
        return carry, jax.tree.map(
            lambda rows, x: lax.dynamic_update_index_in_dim(rows, x, i, 0),
            both[1],
            logs,
        )

    blank = jax.tree.map(
        lambda x: lax.broadcast(jnp.zeros_like(x), (capacity,)),
        jax.eval_shape(step, carry, n)[1],
    )
    return lax.fori_loop(jnp.zeros_like(n), n, body, (carry, blank))


@jax.jit
def _convolves(*args: Any) -> Packed:
    return pack("conv_general_dilated" in str(_advance.trace(*args).jaxpr))


def copy_of(tree: PyTree) -> PyTree:
    """`tree` in buffers of its own, which a step may donate or does not destroy."""
    return jax.tree.map(lambda x: copied(x) if eqx.is_array(x) else x, tree)


def _form(x: Any) -> Any:
    return jax.typeof(x) if isinstance(x, jax.Array) else (x.shape, x.dtype)


def _nbytes(packed: Packed) -> int:
    return sum(x.nbytes for x in packed.arrays)


class Trains(Protocol):
    """What a `Stepper` needs of a `Trainer`. A sweep has several runs behind it."""

    def inputs(self, args: tuple[Any, ...], index: Any) -> Inputs: ...
    def current(self, carry: Carry, batch: Any, data: Any) -> Any: ...
    def step(self, carry: Carry, inputs: Inputs, extra: dict[str, Any]) -> Stepped: ...
    def logs(self, before: PyTree, after: Stepped) -> Logs: ...


T = TypeVar("T", bound=Trains)


class Stepper(Generic[T]):
    """Owns a model and its state, which it donates, and steps them on each batch.

    Attributes:
        done: The number of the last step that was asked for.
        trainer: With the loss as it was at the first step.
        is_small: Whether the model and its state are, so that steps can share a call.
    """

    def __init__(
        self, trainer: T, carry: Carry, history: History, done: int, span: int
    ):
        """`span` is how many steps usually pass between calls of `wait`."""
        self.done: int = done
        self.history: History = history
        self.trainer: T = trainer
        self._trainer, self._carry = pack(trainer), pack(carry)
        self.is_small: bool = _nbytes(self._carry) <= _MAX_BYTES
        # Processes would have to agree on the length of each call.
        loops = jax.process_count() == 1 and self.is_small
        # Not 1, for which XLA would compile another body.
        self._longest = min(max(span, 2), _MAX_STEPS) if loops else 1
        self._capacity, self._limit, self._kind = 1, 1, None
        self._queue: list[Packed] = []
        self._unread: tuple[Packed, int] | None = None
        self._last: Packed | None = None

    def add(self, batch: Packed) -> None:
        """Take a step with these arguments of the loss, now or by the next `wait`."""
        kind = batch.frame, [_form(x) for x in batch.arrays]
        if kind != self._kind:
            self._run_queue()
            if self._kind is None:
                carry, args = self._carry.unpack(), batch.unpack()
                self.trainer = self.trainer.current(carry, lambda args, _: args, args)
                self._trainer = pack(self.trainer)
            # Stepped at once, so that a batch which the loss rejects is never queued.
            self._kind, self._capacity, self._limit = kind, self._room(batch), 1
        self._last = batch
        if self._capacity == 1:
            index = np.uint32(self.done)
            self._carry, logs = _one(self._carry, self._trainer, batch, index)
            self.done += 1
            self._read()  # the step before, so that this one hides the loader's time
            self._unread = logs, self.done
            return
        self._queue.append(batch)
        self.done += 1
        if len(self._queue) >= min(self._capacity, self._limit):
            self._run_queue()

    def catch_up(self) -> None:
        """Take all steps that were asked for, and add their rows to the history."""
        self._run_queue()
        self._read()

    def wait(self) -> Carry:
        """The model and the state after all steps, valid until the next is taken."""
        self.catch_up()
        return self._carry.unpack()

    def replace(self, carry: Carry) -> None:
        """Go on from `carry`, which was made from the result of `wait`."""
        self._carry = pack(carry)

    def last_extra(self) -> dict[str, Any]:
        """The last step's `aux`, if it had one, as an extra argument."""
        aux = self.history.last.get("aux")
        aux = jax.tree.map(lambda x: str(x) if isinstance(x, str) else x, aux)
        return {} if aux is None else {"aux": aux}

    def last_gradient(self) -> PyTree:
        """The gradient on the last batch, at the present weights."""
        if self._last is None:
            return None

        @eqx.filter_jit
        def gradient(own: T, carry: Carry, args: Any, index: Any) -> PyTree:
            return own.step(carry, own.inputs(args, index), {}).grad

        index = np.array(self.done - 1, np.uint32)
        return gradient(self.trainer, self.wait(), self._last.unpack(), index)

    def _room(self, batch: Packed) -> int:
        on_device = sum(isinstance(x, jax.Array) for x in batch.arrays)
        by_size = _MAX_BYTES // max(_nbytes(batch), 1)
        room = min(self._longest, by_size, _MAX_ARGUMENTS // max(on_device, 1))
        if room > 1 and jax.default_backend() == "cpu":
            # There XLA's convolutions are ten times slower inside a loop.
            args = self._carry, self._trainer, batch, np.uint32(0)
            return 1 if _convolves.eval_shape(*args).unpack() else room
        return max(room, 1)

    def _run_queue(self) -> None:
        queue, self._queue = self._queue, []
        if not queue:
            return
        self._read()
        began, n, capacity = time.perf_counter(), len(queue), self._capacity
        padded = [batch.arrays for batch in queue + queue[-1:] * (capacity - n)]
        columns = [
            rows if isinstance(rows[0], jax.Array) else np.array(rows)
            for rows in zip(*padded, strict=True)
        ]
        self.done -= n  # until they are known to have been taken
        self._carry, logs = _many(
            self._carry,
            self._trainer,
            Packed(columns, queue[0].frame),
            np.uint32(self.done),
            np.uint32(n),
            capacity,
        )
        rows = [to_host(x)[:n] for x in logs.arrays]
        self.done += n
        self._record(rows, logs, self.done, n)
        self._limit = _MAX_SECONDS * n / (time.perf_counter() - began)

    def _read(self) -> None:
        if self._unread is not None:
            (logs, step), self._unread = self._unread, None
            self._record([to_host(x)[None] for x in logs.arrays], logs, step, 1)

    def _record(self, arrays: list[Any], logs: Packed, step: int, n: int) -> None:
        rows = jax.tree.map(
            lambda x: x if isinstance(x, np.ndarray) else np.full(n, str(x)),
            Packed(arrays, logs.frame).unpack(),
        )
        self.history.extend({"step": np.arange(step - n, step) + 1} | rows)
