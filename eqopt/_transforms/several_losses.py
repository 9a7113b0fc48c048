"""One gradient from those of several losses, which may pull against each other.

Each method needs only the gradients' lengths and the angles between them.
"""

import abc
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._numerics.random import Seed
from .._numerics.scalars import inner_product
from .._numerics.trees import leaves, quoted
from ..extend import (
    AbstractCountedState,
    AbstractTransform,
    Context,
    InitContext,
    NonNegative,
    Positive,
    Random,
    Updates,
    divide,
    each,
    norm,
    sqrt,
    widen,
)

Vector = Float[Array, " k"]
Matrix = Float[Array, "k k"]


def _column(vector: Vector, like: Array) -> Array:
    """`vector` along the leading axis of `like`."""
    return vector.reshape(-1, *[1] * (like.ndim - 1)).astype(like.real.dtype)


def _peaks(rows: Array) -> Vector:
    return jnp.max(abs(rows), tuple(range(1, rows.ndim)), initial=0)


def _products(rows: Array) -> Matrix:
    return inner_product(rows[:, None], rows[None]).sum(range(2, rows.ndim + 1))


class AbstractCombiner(AbstractTransform[Any]):
    """A stage that gets a gradient for each loss, stacked, and gives one."""

    takes_stacked: ClassVar[bool | None] = True

    @abc.abstractmethod
    def _shares(self, cosines: Matrix, norms: Vector, context: Context) -> Vector:
        """How much of each gradient's unit vector the result has.

        A gradient of zero has zeros for its cosines, even with itself.
        """

    def transform(
        self, grads: Updates, state: Any, context: Context
    ) -> tuple[Updates, Any]:
        if not jax.tree.leaves(grads):
            return grads, state
        self._check(grads, context)
        grads = each(widen, grads)
        # Scaled first, so that no product overflows or vanishes.
        peaks = jnp.stack(list(map(_peaks, jax.tree.leaves(lax.stop_gradient(grads)))))
        peaks = peaks.max(0)
        scaled = each(lambda g: divide(g, _column(peaks, g)), grads)
        products = jnp.stack(list(map(_products, jax.tree.leaves(scaled)))).sum(0)
        sizes = sqrt(jnp.diag(products))
        cosines = divide(products, jnp.outer(sizes, sizes))
        with jax.default_matmul_precision("highest"):
            shares = divide(self._shares(cosines, sizes * peaks, context), sizes)
        return each(lambda g: (_column(shares, g) * g).sum(0), scaled), state

    def _check(self, grads: Updates, context: Context) -> None:
        weights = leaves(context.weights)
        count = jax.tree.leaves(grads)[0].shape[:1]
        for path, grad in leaves(grads).items():
            if not count or grad.shape != (*count, *weights[path].shape):
                raise ValueError(
                    f"{type(self).__name__} needs a gradient for each loss, along a "
                    f"leading axis, but got shape {grad.shape} at {quoted(path)}. Make "
                    "it the first stage, and give `make_step` a loss that returns a "
                    "vector. No later stage can take a gradient of its own."
                )


class PCGradState(AbstractCountedState):
    """`key` is where the random orders come from."""

    key: Random = None


class PCGrad(AbstractCombiner):
    r"""Remove from each loss's gradient its conflicts with the others, and add them.

    For each $i$, starting from $x = g_i$, and for the other $j$ in a random order,

    $$x \leftarrow x - \min(0, x^\top g_j) \, g_j / \|g_j\|^2$$

    Without a conflict the result is the sum. It goes first in a `Chain`, and the loss
    returns a vector. From Yu et al., arXiv 2001.06782.

    Args:
        seed: A PRNG key or an integer seed. A `key` passed to `init` overrides it.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Chain(eqopt.PCGrad(), eqopt.SGD(1.0))
        >>> w = jnp.zeros(2)
        >>> step = eqopt.make_step(lambda w: jnp.stack([w[0], w[1] - w[0]]), opt)
        >>> w, *_ = step(w, opt.init(w))
        >>> print(f"{w[0]:.2f} {w[1]:.2f}")
        -0.50 -1.50
    """

    _: KW_ONLY
    seed: Seed = 0

    def init_state(self, context: InitContext) -> PCGradState:
        return PCGradState()

    def _shares(self, cosines: Matrix, norms: Vector, context: Context) -> Vector:
        def projected(i: Array, x: Vector, key: Array) -> Vector:
            def project(x: Vector, j: Array) -> tuple[Vector, None]:
                conflict = jnp.where(i == j, 0, jnp.minimum(0, cosines[j] @ x))
                return x.at[j].add(-conflict), None

            return lax.scan(project, x, jax.random.permutation(key, len(x)))[0]

        keys = jax.random.split(context.key, len(norms))
        return jax.vmap(projected)(jnp.arange(len(norms)), jnp.diag(norms), keys).sum(0)


class ConFIG(AbstractCombiner):
    r"""Step at the same angle to every loss's gradient, whatever their lengths.

    With their unit vectors as the rows of $U$, and $x$ the unit vector along $U^+ 1$,

    $$g \leftarrow x \sum_i x^\top g_i$$

    It suits the terms of a physics-informed loss, whose scales differ. It goes first in
    a `Chain`, and the loss returns a vector. From Liu et al., arXiv 2408.11104.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Chain(eqopt.ConFIG(), eqopt.SGD(1.0))
        >>> w = jnp.zeros(2)
        >>> step = eqopt.make_step(lambda w: jnp.stack([w[0], 9 * w[1]]), opt)
        >>> w, *_ = step(w, opt.init(w))
        >>> print(f"{w[0]:.2f} {w[1]:.2f}")
        -5.00 -5.00
    """

    def _shares(self, cosines: Matrix, norms: Vector, context: Context) -> Vector:
        cutoff = len(norms) * jnp.finfo(norms.dtype).eps
        x = jnp.linalg.pinv(cosines, cutoff, hermitian=True).sum(1)
        return x * divide(norms @ cosines @ x, x @ cosines @ x)


def _least_above(a: Matrix, floor: Vector) -> Vector:
    """The least of `x @ a @ x` where `x >= floor`, by Murty's principal pivoting."""

    def solve(a: Matrix, is_free: Bool[Array, " k"]) -> tuple[Vector, Vector]:
        """The excess over the floor, and the slope, if only these may leave it."""
        system = jnp.where(jnp.outer(is_free, is_free), a, jnp.diag(~is_free))
        excess = jnp.linalg.solve(system, jnp.where(is_free, -a @ floor, 0))
        return excess, a @ (floor + excess)

    def pivot(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        is_free, _, count = carry
        is_wrong = jnp.where(is_free, *solve(lax.stop_gradient(a), is_free)) < 0
        is_first = is_wrong & (jnp.cumsum(is_wrong) == 1)
        return is_free ^ is_first, is_wrong.any(), count + 1

    # It ends on paper, but rounding can make a constraint that barely holds alternate.
    start = jnp.zeros(len(a), bool), jnp.array(True), jnp.array(0)
    is_free, *_ = lax.while_loop(lambda c: c[1] & (c[2] < 16 * len(a)), pivot, start)
    return floor + solve(a, is_free)[0]


class UPGrad(AbstractCombiner):
    """Project each loss's gradient to where it conflicts with none, and average them.

    So a small step raises no loss, and without a conflict the result is the mean. It
    goes first in a `Chain`, and the loss returns a vector.

    From Quinton and Rey, *Jacobian Descent for Multi-Objective Optimization*, arXiv
    2406.16232.

    Args:
        norm_eps: If the gradients' squared norms add up to less, the result is their
            mean. TorchJD's default is 1e-4.
        reg_eps: Added to the diagonal of their inner products, as a fraction of that
            sum.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Chain(eqopt.UPGrad(), eqopt.SGD(1.0))
        >>> w = jnp.zeros(2)
        >>> step = eqopt.make_step(lambda w: jnp.stack([w[0], w[1] - w[0]]), opt)
        >>> w, *_ = step(w, opt.init(w))
        >>> print(f"{w[0]:.2f} {w[1]:.2f}")
        -0.25 -0.75
    """

    norm_eps: NonNegative = 0.0
    reg_eps: Positive = 1e-4

    def _shares(self, cosines: Matrix, norms: Vector, context: Context) -> Vector:
        total, identity = norm(norms), jnp.eye(len(norms), dtype=norms.dtype)
        ridge = (self.reg_eps * identity).astype(norms.dtype)
        parts = divide(norms, total)
        a = cosines * jnp.outer(parts, parts) + ridge
        shares = jax.vmap(_least_above, (None, 0))(a, identity).mean(0) * parts
        # That ridge swamps a gradient that is far shorter than the rest. So project the
        # result again by angles alone, which changes nothing if it raises no loss.
        shares = total * _least_above(cosines + ridge, shares)
        return jnp.where(total**2 < self.norm_eps, norms / len(norms), shares)
