"""Maps from a matrix $U S V^H$ to about $U V^H$."""

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import Precision
from jaxtyping import Array, Inexact

from ..._fields.checked import AbstractChecked, Size
from ..._numerics.arithmetic import divide
from ..._numerics.arrays import widen
from ..._numerics.norm import norm
from ..._typing import checked, promoting
from ._linalg import FADED, FAST, FULL, adjoint, adjoint_times, times, times_adjoint

_Matrices: TypeAlias = Inexact[Array, "*batch rows columns"]
_Quintics: TypeAlias = Sequence[tuple[float, float, float]]

_JORDAN = (3.4445, -4.7750, 2.0315)
_POLAR_EXPRESS = (
    (8.2051, -22.9019, 16.4607),
    (4.0664, -2.8612, 0.5184),
    (3.9096, -2.8234, 0.5250),
    (3.2856, -2.4153, 0.4853),
    (2.2779, -1.6198, 0.3985),
    (1.8726, -1.2307, 0.3585),
    (1.8564, -1.2132, 0.3568),
    (1.8750, -1.2500, 0.3750),
)


def _run(x: Array, quintics: _Quintics, precision: Precision) -> Array:
    """Apply these steps to the small Gram matrix, and only their product to `x`."""
    is_wide = x.shape[0] <= x.shape[1]
    gram = (times_adjoint if is_wide else adjoint_times)(x, x, precision)
    factors = []
    for a, b, c in quintics:
        if factors:
            gram = times(factors[-1], times(gram, factors[-1], precision), precision)
        # With the identity in it, a factor leaves nothing to add after a product.
        factor = b * widen(gram) + c * widen(times(gram, gram, precision))
        factor += a * jnp.eye(len(gram), dtype=factor.dtype)
        factors.append(factor.astype(x.dtype))
    total = functools.reduce(functools.partial(times, precision=precision), factors)
    return times(total, x, precision) if is_wide else times_adjoint(x, total, precision)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _iterate(
    x: Array, quintics: _Quintics, is_gram: bool, dtype: Any, precision: Precision
) -> Array:
    # Rounding errors in the Gram matrix grow tenfold a step, so it is formed anew after
    # two steps, and then after every three.
    n, y = len(quintics), x.astype(dtype)
    starts = [0, *range(2, n, 3)] if is_gram else [*range(n)]
    for start, end in zip(starts, [*starts[1:], n], strict=True):
        y = _run(y, quintics[start:end], precision)
    return y.astype(x.dtype)


def _unit(x: Array) -> Array:
    return x * (1 / jnp.maximum(norm(x), FADED))


def _dtype_field() -> Any:
    def convert(dtype: Any) -> Any:
        if dtype is not None and not jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
            raise ValueError(f"`dtype` must be a floating-point type, but got {dtype}.")
        return dtype if dtype is None else jnp.dtype(dtype)

    return eqx.field(default=None, static=True, converter=convert)


class AbstractIteration(AbstractChecked):
    """Odd quintics, applied one after another to the singular values."""

    steps: eqx.AbstractVar[int]
    dtype: eqx.AbstractVar[Any]
    gram: eqx.AbstractVar[bool | None]
    equilibrate: eqx.AbstractVar[bool]
    renormalize: eqx.AbstractVar[bool]

    @abc.abstractmethod
    def _quintics(self) -> _Quintics:
        """The coefficients of $s$, $s^3$ and $s^5$ at each step."""

    def __check_init__(self) -> None:
        if self.gram and self.dtype == jnp.bfloat16:
            raise ValueError(
                f"{type(self).__name__}: the Gram form is unstable in bfloat16. Use "
                "`dtype='float16'`, or `gram=False`."
            )

    @checked
    @promoting
    def __call__(self, x: _Matrices) -> _Matrices:
        """Orthogonalise each matrix in the last two axes."""
        return jnp.vectorize(self._one, signature="(m,n)->(m,n)")(x) if x.size else x

    def _one(self, matrix: Array) -> Array:
        x = widen(matrix)
        x = _unit(jax.vmap(_unit)(x) if self.equilibrate else x)

        def form(platform: str) -> Callable[[], Array]:
            dtype = self._dtype(x, platform)
            # A TPU would round float16, like float32, to bfloat16 in a fast product.
            fast = [jnp.bfloat16] if platform == "tpu" else [jnp.bfloat16, jnp.float16]
            precision = FAST if dtype in fast else FULL
            quintics, is_gram = tuple(self._quintics()), self._is_gram(x, dtype)
            return lambda: _iterate(x, quintics, is_gram, dtype, precision)

        x = lax.platform_dependent(
            cpu=form("cpu"), tpu=form("tpu"), default=form("gpu")
        )
        x = _unit(x) * min(x.shape) ** 0.5 if self.renormalize else x
        return x.astype(matrix.dtype)

    def _dtype(self, x: Array, platform: str) -> Any:
        if self.dtype is not None and not jnp.iscomplexobj(x):
            return self.dtype
        if platform == "cpu" or x.dtype != jnp.float32:
            return x.dtype
        wants_gram = platform != "tpu" or self.gram
        is_gram = wants_gram and self._is_gram(x, jnp.float16)
        return jnp.dtype(jnp.float16 if is_gram else jnp.bfloat16)

    def _is_gram(self, x: Array, dtype: Any) -> bool:
        is_cheaper = max(x.shape) > 1.5 * min(x.shape)
        is_safe = dtype != jnp.bfloat16 and (dtype != jnp.float16 or self.steps <= 5)
        return is_cheaper and (is_safe if self.gram is None else self.gram)


class NewtonSchulz(AbstractIteration):
    r"""Orthogonalise roughly, with the same quintic at every step.

    $$X \leftarrow X / \|X\|_F, \qquad \text{then repeatedly} \quad
    X \leftarrow a X + b (X X^T) X + c (X X^T)^2 X$$

    Keller Jordan's coefficients are steep near zero and do not converge: five steps
    take normalised singular values above 0.002 to between 0.68 and 1.20.

    Args:
        steps: The number of iterations.
        dtype: The dtype of the iterations on real matrices. The default is float32 on a
            CPU, and on an accelerator bfloat16, or float16 in the Gram form. A TPU uses
            the Gram form only with `gram=True`. Float64 inputs stay float64.
        gram: Whether to iterate on $X X^T$ where that is cheaper, which is when one
            side is over 1.5 times the other. By default, wherever it is also stable.
        equilibrate: Whether to scale all rows to the same norm first (MuonEq, arXiv
            2603.28254).
        renormalize: Whether to scale the result to the norm that an exact one has,
            $\sqrt{\min(\text{rows}, \text{columns})}$ (Muon+, arXiv 2602.21545).
        coefficients: The quintic's $(a, b, c)$. With `(2, -1.5, 0.5)` the steps
            converge, slowly.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> x = jnp.diag(jnp.array([10.0, 1.0]))
        >>> print(eqopt.NewtonSchulz()(x).diagonal().round(1))
        [0.7 0.7]
    """

    steps: Size = eqx.field(default=5, static=True)
    _: KW_ONLY
    dtype: Any = _dtype_field()
    gram: bool | None = eqx.field(default=None, static=True)
    equilibrate: bool = eqx.field(default=False, static=True)
    renormalize: bool = eqx.field(default=False, static=True)
    coefficients: tuple[float, float, float] = eqx.field(default=_JORDAN, static=True)

    def _quintics(self) -> _Quintics:
        return [self.coefficients] * self.steps


class PolarExpress(AbstractIteration):
    """`NewtonSchulz`, but with the best quintic for each step as its coefficients.

    Five steps take normalised singular values above 0.001 to between 0.84 and 1.13,
    and more steps converge to 1. In the float16 Gram form, which a GPU takes by
    default, rounding may lift a few small singular values to about 1.2.

    From *The Polar Express: Optimal Matrix Sign Methods and Their Application to the
    Muon Algorithm*, arXiv 2505.16932.

    Args:
        steps: The number of iterations.
        dtype: The type that they run in, as for `NewtonSchulz`.
        gram: Whether to iterate on the small side, as for `NewtonSchulz`.
        equilibrate: Whether to scale all rows to the same norm first.
        renormalize: Whether to scale the result to the norm that an exact one has.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> x = jnp.diag(jnp.array([10.0, 1.0]))
        >>> print(eqopt.PolarExpress(8)(x).diagonal().round(3))
        [1. 1.]
    """

    steps: Size = eqx.field(default=5, static=True)
    _: KW_ONLY
    dtype: Any = _dtype_field()
    gram: bool | None = eqx.field(default=None, static=True)
    equilibrate: bool = eqx.field(default=False, static=True)
    renormalize: bool = eqx.field(default=False, static=True)

    def _quintics(self) -> _Quintics:
        last = len(_POLAR_EXPRESS) - 1
        return [_POLAR_EXPRESS[min(step, last)] for step in range(self.steps)]


def _svd(x: Array) -> tuple[Array, Array, Array]:
    """The thin SVD, with zeros for the directions that are only rounding noise."""
    u, s, vh = jnp.linalg.svd(x, full_matrices=False)
    keep = ~(s <= max(x.shape) * 2.0**-23 * s[0])  # a NaN must come through
    return u * keep, s * keep, vh * keep[:, None]


@jax.custom_jvp
def _polar(x: Array) -> Array:
    u, _, vh = _svd(x)
    return times(u, vh)


@_polar.defjvp
@jax.default_matmul_precision("highest")
def _polar_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # Unlike the SVD's own derivative, this one is finite at equal singular values.
    (u, s, vh), (dx,) = _svd(*primals), tangents
    left, right = adjoint(u) @ dx, dx @ adjoint(vh)
    core, inverse = left @ adjoint(vh), divide(1, s)
    turn = (core - adjoint(core)) * divide(1, s + s[:, None])
    tilt = (right - u @ core) * inverse @ vh + u * inverse @ (left - core @ vh)
    return u @ vh, u @ turn @ vh + tilt


class ExactPolar(AbstractChecked):
    r"""Orthogonalise exactly, by a singular value decomposition.

    $$U S V^T \mapsto U V^T$$

    Singular values below $2^{-23} \max(\text{rows}, \text{columns})$ times the largest
    map to zero, so a matrix keeps its rank.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> print(eqopt.ExactPolar()(jnp.diag(jnp.array([10.0, 1.0, 0.0]))).diagonal())
        [1. 1. 0.]
    """

    @checked
    @promoting
    def __call__(self, x: _Matrices) -> _Matrices:
        """Orthogonalise each matrix in the last two axes."""
        polar = jnp.vectorize(_polar, signature="(m,n)->(m,n)")
        return polar(widen(x)).astype(x.dtype) if x.size else x
