"""Several runs that take their steps together, under one `vmap`.

Each run has its own row of the trained weights, the layers' state and the optimizer's
state, so nothing passes from one run to another. The frozen weights, the batches and
the keys are shared.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..._numerics.packed import Packed, pack
from ..._numerics.trees import leaves, without
from ..._protocol.optimizer import AbstractOptimizer
from ..._typing import PyTree
from ..carry import Carry
from ..microbatches import Inputs
from ..step import Logs, Stepped, Trainer, read_paths
from .grid import stacked
from .room import bytes_written


@jax.jit  # so that `Runs.of` and the loop share one trace
def _step(trainer: Packed, carry: Packed, inputs: Packed) -> tuple[Packed, Packed]:
    own, old = trainer.unpack(), carry.unpack()
    new = own.step(old, inputs.unpack(), {})
    logs = own.logs(old.state, new)
    kept = {name: logs[name] for name in logs.keys() & {"skipped_in_a_row", "aux"}}
    return pack(new.carry), pack({"loss": logs["loss"]} | kept)


@jax.jit
def _started(trainer: Packed, start: Packed) -> Packed:
    own, carry = trainer.unpack(), start.unpack()
    return pack(carry._replace(state=own.init(carry.model)))


@jax.jit
def _row(rows: Packed, i: int) -> Packed:
    return jax.tree.map(lambda x: x[i], rows)


class Runs(eqx.Module):
    """Stands in for a `Trainer`. Its `Carry` has a row for each run, and no `frozen`.

    Attributes:
        shared: With holes in its optimizer where `varied` has leaves.
        varied: The optimizer's numbers that differ, with a row for each run.
        frozen: The leaves of the model that no run trains.
    """

    shared: Trainer
    varied: PyTree
    frozen: PyTree
    size: int = eqx.field(static=True)

    @staticmethod
    def of(
        trainer: Trainer,
        opts: Sequence[AbstractOptimizer[Any]],
        start: Carry,
        args: tuple[Any, ...],
    ) -> tuple["Runs", int]:
        """A run for each of `opts`, and a bound on the bytes that one run needs."""
        varied, opt = stacked(opts)
        shared, found = dataclasses.replace(trainer, opt=opt), []

        def look(runs: Runs, start: Carry, args: tuple[Any, ...]) -> None:
            one = runs._trainer(jax.tree.map(lambda x: x[0], runs.varied))
            carry = _started(pack(one), pack(start)).unpack()
            one = one.current(carry, lambda args, _: args, args)
            inputs = one.inputs(args, np.uint32(0))
            program = _step.trace(pack(one), pack(carry), pack(inputs)).jaxpr
            trained = read_paths(one.opt, carry.state, carry.model)
            found.extend([one.loss.version, trained, bytes_written(program)])

        eqx.filter_eval_shape(look, Runs(shared, varied, None, len(opts)), start, args)
        version, trained, nbytes = found
        loss = dataclasses.replace(trainer.loss, version=version)
        shared, frozen = Trainer(loss, opt, trainer.key), without(start.model, trained)
        return Runs(shared, varied, frozen, len(opts)), nbytes

    def chunk(self, rows: Sequence[int]) -> "Runs":
        varied = jax.tree.map(lambda x: np.asarray(x)[list(rows)], self.varied)
        return Runs(self.shared, varied, self.frozen, len(rows))

    def _trainer(self, varied: PyTree) -> Trainer:
        return dataclasses.replace(
            self.shared, opt=eqx.combine(varied, self.shared.opt)
        )

    def _whole(self, carry: Carry) -> Carry:
        return carry._replace(model=eqx.combine(carry.model, self.frozen))

    def _own(self, carry: Carry) -> Carry:
        return carry._replace(model=without(carry.model, leaves(self.frozen)))

    def _each(self, fn: Callable[[Trainer, Any], Any], rows: PyTree) -> PyTree:
        """`fn(trainer, row)` for each run."""

        def one(given: Packed) -> Packed:
            varied, row = given.unpack()
            return pack(fn(self._trainer(varied), row))

        return jax.vmap(one, axis_size=self.size)(pack((self.varied, rows))).unpack()

    @eqx.filter_jit
    def init(self, start: Carry) -> Carry:
        def one(trainer: Trainer, _: None) -> Carry:
            return self._own(_started(pack(trainer), pack(start)).unpack())

        return self._each(one, None)

    def member(self, carry: Carry, i: int) -> tuple[Trainer, Carry]:
        """One run. Its numbers stay arrays, so that all runs share what is compiled."""
        varied, carry = _row(pack((self.varied, carry)), i).unpack()
        return self._trainer(varied), self._whole(carry)

    def inputs(self, args: tuple[Any, ...], index: Any) -> Inputs:
        return self.shared.inputs(args, index)

    def current(self, carry: Carry, batch: Any, data: Any) -> "Runs":
        return self  # `Runs.of` has looked at the loss

    def step(self, carry: Carry, inputs: Inputs, extra: dict[str, Any]) -> Stepped:
        """The result's `aux` is each run's logs."""

        def one(trainer: Trainer, own: Carry) -> tuple[Carry, Logs]:
            new, logs = _step(pack(trainer), pack(self._whole(own)), pack(inputs))
            return self._own(new.unpack()), logs.unpack()

        carry, logs = self._each(one, carry)
        return Stepped(carry, logs["loss"], logs, None, None)

    def logs(self, before: PyTree, after: Stepped) -> Logs:
        return {"loss": jnp.nanmin(after.value), "runs": after.aux}
