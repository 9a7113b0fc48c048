from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from .._typing import PyTree, checked
from .slopes import at_each


@checked
def pointwise(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.vmap(fn)`, with a Jacobian that is far cheaper for `GaussNewton` to build.

    A Jacobian in general takes a pass over all points for each weight. This one takes
    a single pass, since a point's residuals do not depend on the other points. It is
    stored for any derivative, so for a gradient alone `jax.vmap` is faster.

    Args:
        fn: From one point to a few real residuals, in any tree. It closes over the
            model, and must be differentiable in reverse mode.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> x = jnp.linspace(0, 1, 100)
        >>> def residuals(w):
        ...     return eqopt.pointwise(lambda x, y: jnp.polyval(w, x) - y)(x, 2 * x + 1)
        >>> loss = eqopt.SumOfSquares(residuals)
        >>> w, *_ = eqopt.run(loss, jnp.zeros(2), eqopt.GaussNewton(), steps=3)
        >>> print(w.round(3))
        [2. 1.]
    """

    def mapped(*points: PyTree) -> PyTree:
        first = jax.eval_shape(lambda: jax.tree.map(lambda x: x[0], points))
        return at_each(eqx.filter_closure_convert(fn, *first), points)

    return mapped
