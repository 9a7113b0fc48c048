"""Maps from a matrix $U S V^H$ to about $U V^H$."""

import abc
import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact

from ..._core.arrays import widen
from ..._core.fields import AbstractChecked, Size
from ..._core.numerics import divide
from ..._typing import checked
from ._linalg import adjoint, adjoint_times, frobenius, times, times_adjoint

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


def _run(x: Array, quintics: _Quintics) -> Array:
    """Apply these steps to the small Gram matrix, and only their product to `x`."""
    is_wide = x.shape[0] <= x.shape[1]

    def plus(a: float, term: Array, product: Array) -> Array:
        return (a * widen(term) + product).astype(x.dtype)

    def times_x(small: Array) -> Array:
        return times(small, x) if is_wide else times_adjoint(x, small)

    gram = times_adjoint(x, x) if is_wide else adjoint_times(x, x)
    gram, total = gram.astype(x.dtype), None
    for i, (a, b, c) in enumerate(quintics, 1):
        z = plus(b, gram, c * times(gram, gram))
        if len(quintics) == 1:
            return plus(a, x, times_x(z))
        if total is None:
            total = plus(a, jnp.eye(len(z), dtype=x.dtype), widen(z))
        else:
            total = plus(a, total, times(total, z))
        if i < len(quintics):
            half = plus(a, gram, times(gram, z))
            gram = plus(a, half, times(z, half))
    assert total is not None
    return times_x(total).astype(x.dtype)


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
    def __call__(self, x: _Matrices) -> _Matrices:
        """Orthogonalise each matrix in the last two axes."""
        return jnp.vectorize(self._one, signature="(m,n)->(m,n)")(x) if x.size else x

    def _one(self, matrix: Array) -> Array:
        x = widen(matrix)
        x = x * (1 / jnp.maximum(frobenius(x), 1e-7))
        if jnp.iscomplexobj(x) or (self.dtype is None and x.dtype != jnp.float32):
            x = self._iterate(x, x.dtype)
        elif self.dtype is not None:
            x = self._iterate(x, self.dtype)
        else:
            narrow = jnp.float16 if self._is_gram(x, jnp.float16) else jnp.bfloat16
            x = lax.platform_dependent(
                x,
                cpu=functools.partial(self._iterate, dtype=jnp.float32),
                default=functools.partial(self._iterate, dtype=narrow),
            )
        return x.astype(matrix.dtype)

    def _is_gram(self, x: Array, dtype: Any) -> bool:
        is_cheaper = max(x.shape) > 1.5 * min(x.shape)
        is_safe = dtype != jnp.bfloat16 and (dtype != jnp.float16 or self.steps <= 5)
        return is_cheaper and (is_safe if self.gram is None else self.gram)

    def _iterate(self, x: Array, dtype: Any) -> Array:
        # Rounding errors in the Gram matrix grow tenfold a step, so it is formed anew
        # after two steps, and then after every three.
        n, quintics = self.steps, self._quintics()
        starts = [0, *range(2, n, 3)] if self._is_gram(x, dtype) else [*range(n)]
        y = x.astype(dtype)
        for start, end in zip(starts, [*starts[1:], n], strict=True):
            y = _run(y, quintics[start:end])
        return y.astype(x.dtype)


class NewtonSchulz(AbstractIteration):
    r"""Orthogonalise roughly, with the same quintic at every step.

    $$X \leftarrow X / \|X\|_F, \qquad \text{then repeatedly} \quad
    X \leftarrow a X + b (X X^T) X + c (X X^T)^2 X$$

    Keller Jordan's coefficients are steep near zero and do not converge: five steps
    take normalised singular values above 0.002 to between 0.68 and 1.20.

    Args:
        steps: The number of iterations.
        dtype: Of the iterations on real matrices. By default float32 on a CPU, and on
            an accelerator bfloat16, or float16 in the Gram form. Float64 stays so.
        gram: Whether to iterate on $X X^T$ where that is cheaper, which is when one
            side is over 1.5 times the other. By default, wherever it is also stable.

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

    def _quintics(self) -> _Quintics:
        return [_JORDAN] * self.steps


class PolarExpress(AbstractIteration):
    """`NewtonSchulz`, with the same arguments, but the best quintic for each step.

    Five steps take normalised singular values above 0.001 to between 0.84 and 1.13,
    and more steps converge to 1.

    From *The Polar Express: Optimal Matrix Sign Methods and Their Application to the
    Muon Algorithm*, arXiv 2505.16932.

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
    return u @ vh


@_polar.defjvp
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
    def __call__(self, x: _Matrices) -> _Matrices:
        """Orthogonalise each matrix in the last two axes."""
        polar = jnp.vectorize(_polar, signature="(m,n)->(m,n)")
        return polar(widen(x)).astype(x.dtype) if x.size else x
