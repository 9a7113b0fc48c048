"""The shapes that an optimizer produces."""

from typing import Any

import equinox as eqx

from .._protocol.optimizer import AbstractOptimizer
from .._protocol.streams import weights_after
from .._typing import PyTree, checked


@checked
def output_shape(opt: AbstractOptimizer[Any], params: PyTree) -> PyTree:
    """The shapes and dtypes of `opt`'s updates for `params`, with nothing computed.

    Args:
        opt: An optimizer, or any stage of a `Chain`.
        params: A model, whose arrays may be `jax.ShapeDtypeStruct`s; a tuple of models
            for a stage that takes several streams.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> shapes = eqopt.tree.output_shape(eqopt.Reorder((0, 0)), jnp.ones(3))
        >>> [x.shape for x in shapes]
        [(3,), (3,)]
    """
    return eqx.filter_eval_shape(
        lambda model: weights_after(opt, eqx.filter(model, eqx.is_inexact_array)),
        params,
    )
