from typing import Any, Protocol, TypeVar, runtime_checkable

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray

from .._numerics.arrays import cast_like, widen
from .._numerics.random import draw, key_data, standard_normal
from .._numerics.trees import each, leaves, only, trainable
from .._optax.bridge import OptimizerLike, as_optimizer
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.walk import Child, kept_frozen, walk
from .._typing import PyTree, checked, promoting
from .eval_params import eval_params

Model = TypeVar("Model")


@runtime_checkable
class HasPosterior(Protocol):
    """A stage such as IVON, which keeps a standard deviation for each weight."""

    def deviations(self, state: Any) -> PyTree: ...


@eqx.filter_jit
@promoting
def _drawn(
    opt: AbstractOptimizer[Any], state: PyTree, model: PyTree, key: Array
) -> PyTree:
    means, sigmas = eval_params(opt, state, model), {}
    visits = walk(Child(opt, state, trainable(model)), model)
    for stage, own, *_ in visits:
        if isinstance(stage, HasPosterior):
            sigmas |= leaves(stage.deviations(own))
    if not sigmas:
        raise ValueError(
            "`opt` keeps no posterior to draw from. Train with an optimizer that does, "
            "such as IVON. Under SGLD, the weights are themselves the draws."
        )
    means = only(means, sigmas)
    noise, _ = draw(standard_normal, key_data(key), each(widen, means))
    drawn = jax.tree.map_with_path(
        lambda path, w, z: cast_like(w + sigmas[path] * z, w), means, noise
    )
    return kept_frozen(drawn, means, visits)


@checked
def sample_params(
    opt: OptimizerLike, state: PyTree, model: Model, *, key: PRNGKeyArray
) -> Model:
    """Sample a model from the posterior fitted by `IVON`, anywhere in `opt`.

    The draw is centred on `eval_params`. Weights that are frozen, or that another
    optimizer trains, get no noise. For many draws, use `eqx.filter_vmap` over keys.

    Args:
        opt: The optimizer that trained `model`.
        state: The optimizer state.
        model: The trained model.
        key: The PRNG key for the sample.

    Examples:
        >>> import jax, jax.numpy as jnp, eqopt
        >>> opt = eqopt.IVON(0.1, ess=100)
        >>> w = jnp.zeros(10_000)
        >>> drawn = eqopt.sample_params(opt, opt.init(w), w, key=jax.random.key(0))
        >>> print(f"{drawn.std():.2f}")
        0.10
    """
    opt = as_optimizer(opt)
    return eqx.combine(_drawn(opt, state, model, key), eval_params(opt, state, model))
