"""The shapes that an optimizer produces."""

from typing import Protocol, runtime_checkable

import equinox as eqx

from .._typing import PyTree, checked


@runtime_checkable
class _Optimizer(Protocol):
    def _carry(self, params: PyTree) -> PyTree: ...


@checked
def output_shape(opt: _Optimizer, params: PyTree) -> PyTree:
    """The shapes and dtypes of `opt`'s updates for `params`, with nothing computed.

    Args:
        opt: An optimizer, or any stage of a `Chain`.
        params: A model, whose arrays may be `jax.ShapeDtypeStruct`s; a tuple of them
            for a stage that takes several streams.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> shapes = eqopt.tree.output_shape(eqopt.Reorder((0, 0)), jnp.ones(3))
        >>> [x.shape for x in shapes]
        [(3,), (3,)]
    """
    return eqx.filter_eval_shape(
        lambda model: opt._carry(eqx.filter(model, eqx.is_inexact_array)), params
    )
