"""One training step, as `make_step`, `run` and `fit` trace it."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from .._bases.outcome import unscaled
from .._inspect.loss_scale import find_scale
from .._inspect.metrics import metrics
from .._numerics.arrays import widen
from .._numerics.norm import norm
from .._numerics.trees import leaves, nodes, trainable
from .._protocol.checks import check_state
from .._protocol.node import Child, within
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.walk import is_read, stages_by_leaf, walk
from .._solve.sum_of_squares import SumOfSquares
from .._typing import KeyPath, PyTree
from .loss import BatchLoss, Evaluation, Loss
from .microbatches import Inputs, is_layers

Logs = dict[str, Any]


def split_pair(model: PyTree) -> tuple[PyTree, eqx.nn.State | None]:
    """The weights, and the layers' state if `model` is from `make_with_state`."""
    is_pair = type(model) is tuple and len(model) == 2 and is_layers(model[1])
    return model if is_pair else (model, None)


def join_pair(weights: PyTree, layers: eqx.nn.State | None) -> PyTree:
    return weights if layers is None else (weights, layers)


def read_paths(
    opt: AbstractOptimizer[Any], state: PyTree, model: PyTree
) -> set[KeyPath]:
    """The leaves whose gradients `opt` reads. It never moves the others."""
    met = stages_by_leaf(Child(opt, state, trainable(model)), model)
    return {path for path, journey in met.items() if is_read(journey)}


def check_trainable(model: PyTree) -> None:
    if not jax.tree.leaves(trainable(model)):
        raise ValueError(
            "Nothing is trainable: `model` has no floating-point array. Make Python "
            "numbers arrays with `jnp.asarray`, and a class an `eqx.Module`."
        )


def _check_private(state: PyTree) -> None:
    """Optax's DP-SGD would take a gradient's rows for examples, and say nothing."""
    private = optax.contrib.DifferentiallyPrivateAggregateState
    if any(isinstance(node, private) for node in nodes(state).values()):
        raise ValueError(
            "DP-SGD needs a gradient for each example. Pass `per_example=True`, with a "
            "`loss` that takes one example."
        )


def _fits(opt: AbstractOptimizer[Any], state: PyTree, model: PyTree) -> bool:
    try:
        check_state(state, eqx.filter_eval_shape(opt.init, model))
    except ValueError:
        return False
    return True


def _accepts(fn: Any, n_args: int, kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(fn).bind(*[None] * n_args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


def _recalled(
    top: Child, model: PyTree, repeats: Array, evaluate: Callable[[], Evaluation]
) -> Evaluation:
    """A line search's last evaluation if it was at these weights, or a new one."""
    acting = [
        v for v in walk(top, model) if v.optimizer and not v.optimizer._only_routes
    ]
    # Any other stage may have moved the weights, and so may rounding to 16 bits.
    if len(acting) != 1 or (opt := acting[0].optimizer) is None:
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


class Stepped(NamedTuple):
    """The result of a step. `grad` is the unscaled gradient of `value`.

    If there are several `losses`, `value` is their sum.
    """

    model: PyTree
    state: PyTree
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
        # No step has that number, so the optimizer's noise is apart from the loss's.
        last = np.uint32(2**32 - 1)
        key = None if self.key is None else jax.random.fold_in(self.key, last)
        return self.opt.init(split_pair(model)[0], key=key)

    def inputs(self, args: tuple[Any, ...], index: Any) -> Inputs:
        """What the loss gets at step `index` of a loop."""
        if self.key is None:
            return args, {}
        return args, {"key": jax.random.fold_in(self.key, index)}

    def step(
        self,
        model: PyTree,
        state: PyTree,
        inputs: Inputs,
        extra: dict[str, Any],
        repeats: Array | None = None,
    ) -> Stepped:
        """`repeats` is true if the last step was on this loss, and ended at `model`."""
        opt, (weights, layers), (args, kwargs) = self.opt, split_pair(model), inputs
        check_trainable(weights)
        if not self.loss.per_example:
            _check_private(state)

        # A state may be made from the whole pair, and a loss may take the pair whole.
        is_whole = layers is not None and not _fits(opt, state, weights)
        is_whole = is_whole and _fits(opt, state, model)
        trained, loss = model if is_whole else weights, self.loss
        check_state(state, eqx.filter_eval_shape(opt.init, trained))
        takes_pair = layers is not None and (
            _accepts(loss.fn, len(args) + 1, kwargs)
            and not _accepts(loss.fn, len(args) + 2, kwargs)
        )
        if is_whole or takes_pair:

            def where(x: Loss) -> Any:
                return x.fn.residuals if isinstance(x.fn, SumOfSquares) else x.fn

            def fn(trained: PyTree, *args: Any, **kwargs: Any) -> Any:
                seen = trained[0] if is_whole else trained
                if takes_pair:
                    seen = seen, jax.tree.map(lambda x: x, layers)
                return where(self.loss)(seen, *args, **kwargs)

            loss = eqx.tree_at(where, loss, fn)
        paths = read_paths(opt, state, trained)
        if is_whole:
            paths = {path for path in paths if path[0].idx == 0}

        objective = BatchLoss(loss, None if takes_pair else layers, inputs)
        if not loss.per_example and any(x.takes_stacked for x in within(opt)):
            objective = objective.summed(trained)
        scale = find_scale(opt, state)
        if repeats is None or loss.has_aux or layers is not None:
            found = objective.evaluate(trained, paths, scale)
        else:
            found = _recalled(
                Child(opt, state, trainable(trained)),
                trained,
                repeats,
                lambda: objective.evaluate(trained, paths, scale),
            )
        grad = found.mean if scale is None else unscaled(found.mean, scale)
        given = found.extra | dict(value=found.value, grad=grad, value_fn=objective)
        if loss.has_aux:
            given["aux"] = found.aux
        if isinstance(loss.fn, SumOfSquares) and not loss.per_example:
            given["residual_fn"] = objective.residuals
        trained, state = opt.step(found.grads, trained, state, **given | extra)
        weights = trained[0] if is_whole else trained
        model = join_pair(weights, layers if takes_pair else found.layers)
        return Stepped(model, state, found.value, found.aux, grad, found.losses)

    def logs(self, before: PyTree, after: Stepped) -> Logs:
        """A row of the history, for the step from the state `before`."""
        logs: Logs = {"loss": widen(after.value), **metrics(self.opt, after.state)}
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
