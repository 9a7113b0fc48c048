"""One training step, as `make_step`, `run` and `fit` trace it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from .._bases.outcome import unscaled
from .._fields.checked import hyperparameters
from .._inspect.loss_scale import find_scale
from .._inspect.metrics import metrics
from .._numerics.arrays import widen
from .._numerics.fingerprint import Fingerprint
from .._numerics.norm import norm
from .._numerics.packed import Packed, pack
from .._numerics.trees import leaves, nodes, trainable
from .._optax.states import is_private
from .._protocol.checks import check_state
from .._protocol.descent import check_minimises
from .._protocol.optimizer import AbstractOptimizer, abstract_state
from .._protocol.traits import within
from .._protocol.walk import Child, is_read, stages_by_leaf, walk
from .._solve.sum_of_squares import SumOfSquares
from .._typing import KeyPath, PyTree, promoting
from .carry import Carry, check_batch_stats, is_layers
from .frugal import frugal_step, with_rows
from .loss import BatchLoss, Evaluation, Loss
from .microbatches import Inputs
from .reading import check_reading
from .skips import check_layers_can_be_kept, keeping_layers, unless_empty

Logs = dict[str, Any]


def read_paths(
    opt: AbstractOptimizer[Any], state: PyTree, model: PyTree
) -> set[KeyPath]:
    """The leaves whose gradients `opt` reads. It never moves the others."""
    met = stages_by_leaf(Child(opt, state, trainable(model)), model)
    return {path for path, journey in met.items() if is_read(journey)}


@runtime_checkable
class Searches(Protocol):
    """A stage whose search has evaluated the loss at the weights that it ended on."""

    def last_evaluation(self, state: Any) -> tuple[Array, PyTree] | None:
        """That loss and its conjugated gradient, if they are known."""


def _recalled(
    top: Child, model: PyTree, repeats: Array, evaluate: Callable[[], Evaluation]
) -> Evaluation:
    """A line search's last evaluation if it was at these weights, or a new one."""
    acting = [
        v
        for v in walk(top, model)
        if v.optimizer and v.optimizer._joins not in ("route", "sequence")
    ]
    # Any other stage may have moved the weights, and so may rounding to 16 bits.
    if len(acting) != 1 or not isinstance(opt := acting[0].optimizer, Searches):
        return evaluate()
    is_rounded = any(w.dtype.itemsize < 4 for w in jax.tree.leaves(acting[0].params))
    if is_rounded or (known := opt.last_evaluation(acting[0].state)) is None:
        return evaluate()
    fresh = jax.jit(evaluate)
    like = fresh.eval_shape()
    if like.extra or leaves(like.grads).keys() != leaves(known[1]).keys():
        return fresh()
    value, grads = known[0].astype(like.value.dtype), known[1]
    old = like._replace(value=value, grads=grads, mean=grads)
    return lax.cond(repeats & jnp.isfinite(value), lambda: old, fresh)


@functools.partial(jax.jit, static_argnums=1)  # so that each recipe is checked once
def _check_packed(given: Packed, per_example: bool) -> None:
    opt, carry = given.unpack()
    carry.check_trainable()
    if is_private(carry.state) and not per_example:
        # Optax's DP-SGD would take a gradient's rows for examples, and say nothing.
        raise ValueError(
            "DP-SGD needs a gradient for each example. Pass `per_example=True`, with a "
            "`loss` that takes one example."
        )
    if carry.layers is not None and any(map(is_layers, nodes(carry.state).values())):
        raise ValueError(
            "`state` was made from the pair `(model, eqx.nn.State)`. Make it from the "
            "model alone: `opt.init(model)`."
        )
    if isinstance(carry.layers, eqx.nn.State):
        check_layers_can_be_kept(opt)
    check_state(carry.state, abstract_state(opt, carry.model))
    top = Child(opt, carry.state, trainable(carry.model))
    check_minimises(top, carry.model)
    check_batch_stats(top, carry.model)


class Stepped(NamedTuple):
    """The result of a step. `grad` is the unscaled gradient of `value`.

    If there are several `losses`, `value` is their sum. With `in_backward` or `rows`,
    `grad` is only a tree that has the gradient's norm.
    """

    carry: Carry
    value: Array
    aux: Any
    grad: PyTree
    losses: Array | None


class Trainer(eqx.Module):
    """A loss and an optimizer. A loop also gives it the `key` for all its steps."""

    loss: Loss
    opt: AbstractOptimizer[Any]
    key: PRNGKeyArray | None = None

    def init(self, model: PyTree) -> PyTree:
        """The first state, for a `Carry`'s `model`."""
        # No step has that number, so the optimizer's noise is apart from the loss's.
        last = np.uint32(2**32 - 1)
        key = None if self.key is None else jax.random.fold_in(self.key, last)
        return self.opt.init(model, key=key)

    def inputs(self, args: tuple[Any, ...], index: Any) -> Inputs:
        """What the loss gets at step `index` of a loop."""
        if self.key is None:
            return args, {}
        return args, {"key": jax.random.fold_in(self.key, index)}

    def current(
        self, carry: Carry, batch: Callable[[Any, Array], tuple[Any, ...]], data: Any
    ) -> "Trainer":
        """With a loss that shares no trace with one that computed something else.

        Args:
            carry: Only its shapes matter.
            batch: `batch(data, index)` gives the loss's arguments at one step.
            data: Only its shapes matter too.
        """

        def evaluate(own: Trainer, carry: Carry, data: Any, index: Array) -> Any:
            found = own._batch_loss(carry, own.inputs(batch(data, index), index))
            settings = [hyperparameters(x).values() for x in within(own.opt)]
            scheduled = [
                promoting(x)(index) for xs in settings for x in xs if callable(x)
            ]
            return found.evaluate(carry.model, own._paths(carry), None), scheduled

        self._check(carry)
        version = Fingerprint(evaluate, self, carry, data, np.int32(0))
        return dataclasses.replace(
            self, loss=dataclasses.replace(self.loss, version=version)
        )

    def _paths(self, carry: Carry) -> set[KeyPath]:
        return read_paths(self.opt, carry.state, carry.model)

    def _batch_loss(self, carry: Carry, inputs: Inputs) -> BatchLoss:
        found = BatchLoss(self.loss, carry.layers, inputs)
        combines = any(x.takes_stacked for x in within(self.opt))
        return (
            found.summed(carry.model)
            if combines and not self.loss.per_example
            else found
        )

    def _check(self, carry: Carry) -> None:
        _check_packed.trace(pack((self.opt, carry)), self.loss.per_example)

    def value_on_rows(self, carry: Carry, inputs: Inputs) -> Array:
        """The loss, which is an error if it looks up a row that `rows` did not give."""
        self._check(carry)
        found = self._batch_loss(carry, inputs)
        found, model, _ = with_rows(found, carry.model, self._paths(carry))
        return found(model)

    def step(
        self,
        carry: Carry,
        inputs: Inputs,
        extra: dict[str, Any],
        repeats: Array | None = None,
    ) -> Stepped:
        """`repeats` is true if the last step was on this loss, and led to `carry`."""
        self._check(carry)
        opt, loss, (model, layers, state) = self.opt, self.loss, carry
        top, batch_loss = (
            Child(opt, state, trainable(model)),
            self._batch_loss(carry, inputs),
        )
        check_reading(top, model, batch_loss)
        scale = find_scale(opt, state)
        stepping = opt if loss.weight is None else unless_empty(opt)
        if loss.in_backward or loss.rows:
            paths = self._paths(carry)
            new, found = frugal_step(batch_loss, stepping, carry, paths, scale, extra)
            new = keeping_layers(opt, carry, new, found)
            grad = found.mean if scale is None else unscaled(found.mean, scale)
            return Stepped(new, found.value, found.aux, grad, None)

        def evaluate() -> Evaluation:
            return batch_loss.evaluate(model, self._paths(carry), scale)

        if repeats is None or loss.has_aux or layers is not None:
            found = evaluate()
        else:
            found = _recalled(top, model, repeats, evaluate)
        grad = found.mean if scale is None else unscaled(found.mean, scale)
        given = found.extra | dict(value=found.value, grad=grad, value_fn=batch_loss)
        if loss.has_aux:
            given["aux"] = found.aux
        if isinstance(loss.fn, SumOfSquares) and not loss.per_example:
            given["residual_fn"] = batch_loss.residuals
        model, state = stepping.step(
            found.grads, model, state, conjugate=False, **given | extra
        )
        new = Carry(model, found.layers, state)
        new = keeping_layers(opt, carry, new, found)
        return Stepped(new, found.value, found.aux, grad, found.losses)

    def logs(self, before: PyTree, after: Stepped) -> Logs:
        """A row of the history, for the step from the state `before`."""
        logs: Logs = {
            "loss": widen(after.value),
            **metrics(self.opt, after.carry.state),
        }
        if after.losses is not None:
            logs["losses"] = after.losses
        norms = [name for name in logs if name.startswith("grad_norm")]
        if norms and "skipped" in logs:
            # The clip did not run, so its state still has the last step's norm.
            is_skipped = logs["skipped"] > metrics(self.opt, before)["skipped"]
            for name in norms:
                old = logs[name]
                new = norm(after.grad) if name == "grad_norm" else jnp.nan
                logs[name] = lax.select(is_skipped, jnp.asarray(new, old.dtype), old)
        if self.loss.has_aux:
            logs["aux"] = jax.tree.map(
                lambda x: jnp.asarray(x) if eqx.is_array_like(x) else x, after.aux
            )
        return logs
