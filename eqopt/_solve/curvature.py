"""What a quasi-Newton solve remembers of the inverse Hessian $H$.

Both forms start from a diagonal $H$, whose square root `scale` is each parameter's
unit, and learn from each step $s$ and the change $y$ in the gradient.
"""

from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._numerics.arithmetic import divide
from .dense import Vector, length, product
from .lbfgs import LBFGS, two_loops
from .ssbroyden import SSBroyden


def _sized(scale: Vector, s: Vector, y: Vector) -> Vector:
    """The multiple of `scale` that has the curvature which `s` and `y` show."""
    return scale * (jnp.sqrt(product(s, y)) / length(scale * y))


class Pairs(NamedTuple):
    """The last steps and changes of `LBFGS`, in a ring, on a diagonal that adapts."""

    s: Float[Array, "memory n"]
    y: Float[Array, "memory n"]
    scale: Vector
    steps: Int[Array, ""]

    @classmethod
    def diagonal(cls, solver: LBFGS, scale: Vector) -> "Pairs":
        empty = jnp.zeros((solver.memory_size, len(scale)), scale.dtype)
        return cls(empty, empty, scale, jnp.int32(0))

    def updated(
        self, solver: LBFGS, s: Vector, y: Vector, grad: Vector, t: Array
    ) -> "Pairs":
        """After the step `s`, which was `t` times $-Hg$ but for the bounds."""
        # Gilbert and Lemaréchal's diagonal: that of the Hessian after a BFGS update.
        scale = _sized(self.scale, s, y)
        kept = 1 - (s / scale / length(s / scale)) ** 2
        diagonal = kept + (y * scale / length(y * scale)) ** 2
        scale *= lax.rsqrt(jnp.maximum(diagonal, jnp.finfo(s.dtype).eps ** 0.5))
        i = self.steps % len(self.s)
        return Pairs(
            self.s.at[i].set(s),
            self.y.at[i].set(y),
            _sized(scale, s, y),
            self.steps + 1,
        )

    def times(self, grad: Vector, free: Array) -> Vector:
        """$Hg$ among the `free` parameters, from the pairs that curve upwards there."""
        s, y = (
            jnp.where(free, x, 0) for x in (self.s / self.scale, self.y * self.scale)
        )
        curvatures = jnp.sum(s * y, 1)
        least = jnp.finfo(s.dtype).eps * length(s.T) * length(y.T)
        rho = divide(1, jnp.where(curvatures > least, curvatures, 0))
        newest = (self.steps - 1) % len(s)
        factor = jnp.where(
            rho[newest] > 0, curvatures[newest] / jnp.sum(y[newest] ** 2), 1
        )
        pull = jnp.where(free, grad * self.scale, 0)
        return self.scale * two_loops(pull, s, y, rho, factor, self.steps)


class Root(NamedTuple):
    """The matrix $R$ of `SSBroyden`, for which $H = R R^T$. It knows no bounds."""

    root: Float[Array, "n n"]

    @classmethod
    def diagonal(cls, solver: SSBroyden, scale: Vector) -> "Root":
        return cls(jnp.diag(scale))

    def updated(
        self, solver: SSBroyden, s: Vector, y: Vector, grad: Vector, t: Array
    ) -> "Root":
        s0 = -t * product(grad, self.root)
        return Root(solver._updated(self.root, product(self.root, s0), s0, y))

    def times(self, grad: Vector, free: Array) -> Vector:
        return product(self.root, product(grad, self.root))


Curvature: TypeAlias = Pairs | Root
