from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._bases.wrapper import AbstractWrapper, weights_to_evaluate
from .._model.picks import overlaid
from .._numerics.arrays import as_operand, cast_like, keeping_infinite, placed, widen
from .._numerics.memory import fetched
from .._numerics.trees import each, leaves, trainable
from .._optax.bridge import FromOptax, OptaxLike, as_optimizer
from .._optax.states import optax_eval_weights
from .._protocol.checks import check_state
from .._protocol.optimizer import AbstractOptimizer, abstract_state
from .._protocol.slots import slots
from .._protocol.walk import Child
from .._typing import KeyPath, PyTree, checked, promoting
from ..tree import tree_ravel

Model = TypeVar("Model")


def _evaluated(child: Child, model: PyTree, averages: bool) -> dict[KeyPath, Array]:
    """The weights to evaluate, by path, but for those that are the model's own.

    Without `averages`, only detours are undone.
    """
    optimizer, state, params = child[:3]
    model = model if child.model is None else child.model
    if optimizer is None:
        return {}
    if child.hidden:
        seen = overlaid(child.hidden, None, params)
        found = _evaluated(child._replace(params=seen, hidden=None), model, averages)
        tree = jax.tree.map_with_path(lambda path, _: found.get(path), params)
        return leaves(overlaid(child.hidden, params, tree))
    if child.is_flat:
        vector, unravel = tree_ravel(jax.tree.map(widen, params))
        found = _evaluated(Child(optimizer, state, vector), vector, averages)
        return leaves(unravel(cast_like(found[()], vector))) if found else {}
    own = None
    if isinstance(optimizer, AbstractWrapper) and (averages or optimizer.takes_detours):
        own = weights_to_evaluate(optimizer, state, params, model)
    elif (
        averages
        and isinstance(optimizer, FromOptax)
        and (found := optax_eval_weights(state, each(as_operand, params)))
    ):
        return found
    if own is not None and not optimizer.takes_detours:
        return leaves(own)
    # Having undone a detour, an average further in has the last word.
    found = leaves(own)
    params = jax.tree.map_with_path(
        lambda p, w: cast_like(found[p], w) if p in found else w, params
    )
    for inner in optimizer._children(state, params, model):
        found |= {} if inner.is_helper else _evaluated(inner, model, averages)
    return found


def _beside(state: PyTree, params: PyTree) -> PyTree:
    """`state`, sharded as the weights are, which under `ShardState` it is not."""
    weights = leaves(params)
    return jax.tree.structure(state).unflatten(
        placed(x, weights[leaf])
        if leaf in weights and x.shape == weights[leaf].shape
        else x
        for _, x, _, _, leaf in slots(state, params)
    )


@eqx.filter_jit
@promoting
def _copies(
    optimizer: AbstractOptimizer[Any], state: PyTree, model: PyTree, averages: bool
) -> PyTree:
    check_state(state, abstract_state(optimizer, model))
    params = trainable(model)
    top = Child(optimizer, _beside(fetched(state), params), params)
    found = _evaluated(top, model, averages)
    return jax.tree.map_with_path(
        lambda p, w: jnp.copy(keeping_infinite(found[p], w)) if p in found else None,
        params,
    )


def without_detours(opt: AbstractOptimizer[Any], state: PyTree, model: Model) -> Model:
    """The model as it was before an ascent of `SAM`, and not averaged."""
    return eqx.combine(_copies(opt, state, model, averages=False), model)


@checked
def eval_params(
    opt: AbstractOptimizer[Any] | OptaxLike, state: PyTree, model: Model
) -> Model:
    """Return the model with the weights to evaluate and export, such as their EMA.

    These are the averaged weights under `EMA`, `Average` and `ScheduleFree`, the slow
    weights under `Lookahead`, the unperturbed weights under `SAM`, and the
    `eval_weights` of a wrapper of your own, wherever that wrapper is in `opt`. Optax's
    schedule-free and SAM states work too. With several averages, the outermost one is
    used.

    The replaced parameters have the model's dtypes and are copies, so they stay valid
    after `state` is donated. Every other leaf is `model`'s own array.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> average = eqopt.EMA(eqopt.SGD(1.0), decay=0.5, debias=False)
        >>> opt = eqopt.Chain(eqopt.Clip(1.0), average)
        >>> w = jnp.zeros(())
        >>> w, state = opt.step(jnp.array(9.0), w, opt.init(w))
        >>> print(w, eqopt.eval_params(opt, state, w))
        -1.0 -0.5
    """
    found = _copies(as_optimizer(opt), state, model, averages=True)
    return eqx.combine(found, model) if jax.tree.leaves(found) else model
