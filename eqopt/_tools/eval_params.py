from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp

from .._core.arrays import cast_like
from .._core.bridge import OptaxLike, as_optimizer
from .._core.checks import check_state
from .._core.optimizer import AbstractOptimizer, within
from .._core.trees import each, trainable
from .._core.walk import Part
from .._typing import PyTree, checked
from .._wrappers._evaluated import AbstractEvaluated
from .._wrappers.flatten import Flatten, ravel

Model = TypeVar("Model")


def _averages(optimizer: AbstractOptimizer[Any] | None) -> bool:
    return any(isinstance(x, AbstractEvaluated) for x in within(optimizer))


def _evaluated(part: Part, model: PyTree) -> PyTree:
    """The weights to evaluate, with holes where they are the model's own."""
    optimizer, state, params, _ = part
    found = [jax.tree.map(lambda _: None, params)]
    if isinstance(optimizer, Flatten) and _averages(optimizer):
        vector, unravel = ravel(params)
        inner = _evaluated(Part(optimizer.inner, state, vector), vector)
        return found[0] if inner is None else unravel(inner)
    if isinstance(optimizer, AbstractEvaluated):
        own = optimizer._evaluated(state, params)
        if optimizer._averages:
            return own
        found, params = [own], eqx.combine(each(cast_like, own, params), params)
    parts = () if optimizer is None else optimizer._parts(state, params, model)
    inner = (_evaluated(part, model) for part in parts if _averages(part.optimizer))
    return eqx.combine(*inner, *found)


@eqx.filter_jit
def _copies(optimizer: AbstractOptimizer[Any], state: PyTree, model: PyTree) -> PyTree:
    check_state(state, eqx.filter_eval_shape(optimizer.init, model))
    params = trainable(model)
    found = _evaluated(Part(optimizer, state, params), model)
    return each(lambda x, weight: jnp.copy(cast_like(x, weight)), found, params)


@checked
def eval_params(
    opt: AbstractOptimizer[Any] | OptaxLike, state: PyTree, model: Model
) -> Model:
    """The model with the weights to evaluate and export.

    Those are the average under `EMA`, `Average` and `ScheduleFree`, the slow weights
    under `Lookahead`, and the unperturbed ones under `SAM`, wherever in `opt` these
    are. Of several averages, the outermost decides.

    Such leaves have the model's dtypes and buffers of their own, so they outlive the
    donation of `state`. Any other leaf is `model`'s own array.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> average = eqopt.EMA(eqopt.SGD(1.0), 0.5, debias=False)
        >>> opt, w = eqopt.Chain(eqopt.Clip(1.0), average), jnp.zeros(())
        >>> w, state = opt.step(jnp.array(9.0), w, opt.init(w))
        >>> print(w, eqopt.eval_params(opt, state, w))
        -1.0 -0.5
    """
    found = _copies(as_optimizer(opt), state, model)
    return eqx.combine(found, model) if jax.tree.leaves(found) else model
