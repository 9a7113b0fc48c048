from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._fields.checked import POSITIVE, AbstractChecked, Number
from .._numerics.arithmetic import abs2
from .._numerics.arrays import widen
from .._numerics.trees import leaves, quoted
from .._typing import PyTree, promoting
from .slopes import in_forward_mode


def check_residuals(residuals: PyTree) -> None:
    found = leaves(residuals)
    for path, x in found.items():
        if not eqx.is_inexact_array(x):
            raise TypeError(
                "`residuals` must return floating-point arrays, but returned "
                f"{getattr(x, 'dtype', type(x).__name__)} at {quoted(path)}."
            )
    if not found:
        raise TypeError("`residuals` must return an array or a tree of them.")


@promoting
def half_square(residuals: PyTree) -> Float[Array, ""]:
    check_residuals(residuals)
    sums = [abs2(widen(x)).sum() for x in jax.tree.leaves(residuals)]
    return jnp.stack(sums).sum() / 2


def _huber(z: Array) -> Array:
    far = jnp.where(z > 1, z, 1)
    return 2 * jax.lax.rsqrt(far) - 1 / far


def _soft_l1(z: Array) -> Array:
    return 2 / (jnp.sqrt(1 + z) + 1)


def _cauchy(z: Array) -> Array:
    # Near zero the quotient's derivatives cancel, and the series is exact to rounding.
    is_near = z < jnp.finfo(z.dtype).eps ** 0.25
    near, far = jnp.where(is_near, z, 0), jnp.where(is_near, 1, z)
    series = 1 - near * (1 / 2 - near * (1 / 3 - near / 4))
    return jnp.where(is_near, series, jnp.log1p(far) / far)


# rho(z) / z: the share of its square that a residual adds to the loss.
_SHARES = {"huber": _huber, "soft_l1": _soft_l1, "cauchy": _cauchy}


class SumOfSquares(AbstractChecked):
    r"""A loss that is half the sum of the squares of some residuals.

    Any optimizer takes it, and `GaussNewton` reads the residuals themselves. To weigh a
    group of them, multiply it by the square root of its weight.

    With `robust`, a residual $r$ adds $C^2 \rho(r^2 / C^2) / 2$ to the loss, where $C$
    is the `scale`. Outliers then pull less. As in SciPy's `least_squares`:

    | `robust` | $\rho(z)$ | the pull of a far outlier |
    |---|---|---|
    | `"huber"` | $z$ up to 1, then $2 \sqrt z - 1$ | constant |
    | `"soft_l1"` | $2 \sqrt{1 + z} - 2$ | constant |
    | `"cauchy"` | $\log(1 + z)$ | falls to zero, so start near the answer |

    Args:
        residuals: `residuals(model, *args, **kwargs)` gives any tree of arrays. With
            `has_aux` or layer state it returns those after that tree, as a loss does;
            only `make_step`, `run` and `fit` can then tell them from the residuals.
        robust: The name of a robust loss, or `None` for plain squares.
        scale: The size of a residual from which `robust` takes it for an outlier.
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
    robust: Literal["huber", "soft_l1", "cauchy"] | None = eqx.field(
        default=None, static=True
    )
    scale: Annotated[Number, POSITIVE] = 1.0
    forward: bool = eqx.field(default=False, static=True)

    def __call__(self, model: PyTree, /, *args: Any, **kwargs: Any) -> Float[Array, ""]:
        return half_square(self._softened(self._results(model, *args, **kwargs)))

    def _results(self, model: PyTree, /, *args: Any, **kwargs: Any) -> PyTree:
        call = eqx.Partial(self.residuals, model, *args, **kwargs)
        return in_forward_mode(call) if self.forward else call()

    @promoting
    def _softened(self, residuals: PyTree) -> PyTree:
        """Residuals whose plain sum of squares is the robust loss of these."""
        if self.robust is None:
            return residuals
        share = _SHARES[self.robust]

        def soften(r: Array) -> Array:
            return r * jnp.sqrt(share(abs2(r / self.scale))).astype(r.dtype)

        check_residuals(residuals)
        return jax.tree.map(lambda r: soften(widen(r)), residuals)
