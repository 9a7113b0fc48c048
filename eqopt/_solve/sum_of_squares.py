from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._fields.checked import AbstractChecked
from .._numerics.arithmetic import abs2
from .._numerics.arrays import widen
from .._numerics.trees import leaves, quoted
from .._typing import PyTree, promoting
from .slopes import in_forward_mode


@promoting
def half_square(residuals: PyTree) -> Float[Array, ""]:
    found = leaves(residuals)
    for path, x in found.items():
        if not eqx.is_inexact_array(x):
            raise TypeError(
                "`residuals` must return floating-point arrays, but returned "
                f"{getattr(x, 'dtype', type(x).__name__)} at {quoted(path)}."
            )
    if not found:
        raise TypeError("`residuals` must return an array or a tree of them.")
    return jnp.stack([abs2(widen(x)).sum() for x in found.values()]).sum() / 2


class SumOfSquares(AbstractChecked):
    r"""A loss that is half the sum of the squares of some residuals.

    Any optimizer takes it, and `GaussNewton` reads the residuals themselves. To weigh a
    group of them, multiply it by the square root of its weight.

    Args:
        residuals: `residuals(model, *args, **kwargs)` gives any tree of arrays. With
            `has_aux` or layer state it returns those after that tree, as a loss does;
            only `make_step`, `run` and `fit` can then tell them from the residuals.
        forward: Whether to differentiate in forward mode only, a weight at a time. That
            suits a few real parameters of a long loop, such as Diffrax's with the
            adjoint `ForwardMode`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> loss = eqopt.SumOfSquares(lambda w, y: {"fit": w - y, "prior": 2 * w})
        >>> print(loss(jnp.ones(2), jnp.zeros(2)))
        5.0
    """

    residuals: Callable[..., Any]
    _: KW_ONLY
    forward: bool = eqx.field(default=False, static=True)

    def __call__(self, model: PyTree, /, *args: Any, **kwargs: Any) -> Float[Array, ""]:
        return half_square(self._results(model, *args, **kwargs))

    def _results(self, model: PyTree, /, *args: Any, **kwargs: Any) -> PyTree:
        call = eqx.Partial(self.residuals, model, *args, **kwargs)
        return in_forward_mode(call) if self.forward else call()
