from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .._fields.checked import is_zero
from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractTreeRule,
    Context,
    Decay,
    InitContext,
    NonNegative,
    Params,
    Positive,
    Precise,
    Shared,
    Size,
    Updates,
    divide,
    each,
    norm,
    zeros_like,
)
from . import jacobians
from .dense import Vector, accuracy, as_vector, in_bytes, measure, product
from .slopes import searched_by

_TRIES = 31
_NUMBERS_A_WEIGHT = 20_000


class GaussNewtonState(AbstractCountedState):
    """The state of `GaussNewton`.

    Attributes:
        direction: The last $u$, before any shortening.
        damping: The $d$ to try next.
        scale: The diagonal of $D$, or `None` if the damping is fixed.
    """

    direction: Precise
    damping: Shared[Float[Array, ""]]
    scale: Precise


class _Trial(NamedTuple):
    """What one damping gives. An idle step is too short to change the loss."""

    number: Array
    damping: Array
    u: Vector
    is_good: Array
    is_idle: Array


def _search(attempt: Callable[[Array], tuple], damping: Array, noise: Array) -> _Trial:
    """Double the damping until its step is good, or a larger one could not be."""

    def goes_on(trial: _Trial) -> Array:
        return ~trial.is_good & ~trial.is_idle & (trial.number < _TRIES)

    def again(last: _Trial) -> _Trial:
        # A solve fails if the damping is lost in the rounding of the matrix.
        least = jnp.where(jnp.isfinite(last.u).all(), 0, noise)
        doubled = jnp.maximum(2 * last.damping, least)
        tried = jnp.where(last.number == 0, damping, doubled)
        return _Trial(last.number + 1, tried, *attempt(tried))

    attempt = jax.jit(attempt)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, damping))
    start = _Trial(jnp.zeros((), int), damping, *blank)
    return lax.stop_gradient(lax.while_loop(goes_on, again, start))


class GaussNewton(AbstractTreeRule[GaussNewtonState]):
    r"""Levenberg-Marquardt, for a loss that is a `SumOfSquares`.

    With the residuals $r$, their Jacobian $J$ and the damping $d$,

    $$u \leftarrow \mu u + (J^\top J + d D^2)^{-1} J^\top (r - \mu J u), \qquad
    w \leftarrow w - \eta u$$

    The system is solved in the space of the weights or of the residuals, whichever is
    smaller. The diagonal $D$ has the largest norm that each column of $J$ has had, so
    the units of the weights and of the residuals do not matter. $d$ starts at 1e-3. It
    doubles until a step lowers the loss, at most 30 times, and is then divided by 3.
    The weights stay if no step does. In `solve`, a trust region sets $d$.

    For residuals that are sampled afresh at each step, SPRING is
    `GaussNewton(1e-3, 0.99, max_norm=0.03)`, and MinSR is that without momentum.

    Use float64, in which a small PDE is solved to 6 or 7 digits; float32 gives 4 or 5.
    Map the residuals over their points with `pointwise`, which makes $J$ far cheaper.
    It reads the extra argument `residual_fn`, which `make_step` passes, and not the
    gradients, so no stage may come before it. Only with a fixed `damping` can its steps
    be differentiated; `solve` has the derivative of the minimum.

    For physics-informed networks see arXiv 2302.13163 and 2505.12149, and for SPRING
    arXiv 2401.10190.

    Args:
        damping: A fixed $d$, with which every step is taken, and then $D = I$. It is
            raised for a step whose system is singular to rounding.
        momentum: $\mu$.
        learning_rate: $\eta$.
        max_norm: A longer step is shortened to this.
        chunk_size: How many rows or columns of $J$ are computed at once.
        max_size: The most weights, unless `matrix_free`. $J$ and its factors may hold
            20,000 times as many numbers, which at the default is 8 GB in float64.
        matrix_free: Whether to solve by conjugate gradients, and never form $J$. The
            residuals must be differentiable in both modes.
        cg_steps: The most iterations of those for one solve.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> t = jnp.linspace(0, 1, 10)
        >>> loss = eqopt.SumOfSquares(lambda k: jnp.exp(-k * t) - jnp.exp(-3 * t))
        >>> k, *_ = eqopt.run(loss, jnp.zeros(()), eqopt.GaussNewton(), steps=8)
        >>> print(f"{k:.4f}")
        3.0000
    """

    damping: NonNegative | None = None
    momentum: Decay = 0.0
    _: KW_ONLY
    learning_rate: NonNegative = 1.0
    max_norm: Positive | None = None
    chunk_size: Size = eqx.field(default=16, static=True)
    max_size: Size = eqx.field(default=50_000, static=True)
    matrix_free: bool = eqx.field(default=False, static=True)
    cg_steps: Size = eqx.field(default=100, static=True)

    flattenable: ClassVar[bool] = True
    evaluates_loss: ClassVar[bool] = True
    reads_residuals: ClassVar[bool] = True

    @property
    def searches(self) -> bool:
        return self.damping is None

    def init_state(self, context: InitContext) -> GaussNewtonState:
        self._check_size(weights := context.weights)
        damping = jnp.asarray(1e-3, f"f{measure(weights)[1]}")
        scale = each(zeros_like, weights) if self.searches else None
        return GaussNewtonState(each(zeros_like, weights), damping, scale)

    def _check_size(self, weights: Params, residuals: int = 0) -> None:
        size, itemsize = measure(weights)
        numbers = size * residuals + 2 * min(size, residuals) ** 2
        if self.matrix_free:
            return
        if size > self.max_size:
            need = f"form a Jacobian of {in_bytes(size * itemsize)} a residual"
        elif numbers > _NUMBERS_A_WEIGHT * self.max_size:
            need = f"need {in_bytes(numbers * itemsize)} with {residuals:,} residuals"
        else:
            return
        raise ValueError(
            f"GaussNewton would {need} for {size:,} weights, which its `max_size` of "
            f"{self.max_size:,} forbids. Raise that, pass `matrix_free=True`, or use "
            "LBFGS."
        )

    def _linearised(self, residuals: jacobians.Map, w: Vector) -> jacobians.Linearised:
        if self.matrix_free:
            return jacobians.matrix_free(residuals, w, self.cg_steps)
        return jacobians.dense(residuals, w, self.chunk_size)

    def direction(
        self, grads: Updates, state: GaussNewtonState, context: Context
    ) -> tuple[PyTree, GaussNewtonState]:
        def moving(tree: PyTree) -> Vector:
            return as_vector(each(lambda _, x: x, grads, tree))[0]

        w, as_tree = as_vector(each(lambda _, w: w, grads, context.weights))
        if not w.size:
            return each(jnp.zeros_like, grads), state

        @jax.jit
        def residuals(w: Vector) -> Array:
            return as_vector(context.objective.residuals(as_tree(w)))[0].astype(w.dtype)

        self._check_size(w, residuals.eval_shape(w).size)
        r, forward, backward, norms, solver = self._linearised(residuals, w)
        scale, units = None, jnp.ones_like(w)
        if self.searches:
            settings = self.learning_rate, self.momentum, self.max_norm
            r, *_ = searched_by("GaussNewton", (r, settings))
            scale = jnp.maximum(moving(state.scale), norms).astype(w.dtype)
            units = divide(1, scale)
        if is_zero(self.momentum):
            kept, solve = 0, solver(r, units)
        else:
            kept = (self.momentum * moving(state.direction)).astype(w.dtype)
            solve = solver(r - forward(kept), units)
        g, loss, info = backward(r), product(r, r) / 2, jnp.finfo(w.dtype)

        def attempt(damping: Array) -> tuple[Array, Array, Array]:
            u = kept + solve(damping)
            if not self.searches:
                return u, jnp.isfinite(u).all(), jnp.array(False)
            step = self._rate(u) * u
            new = residuals(w - step)
            is_idle = abs(product(g, step)) <= info.eps * loss
            return u, product(new, new) / 2 < loss, is_idle | jnp.all(w - step == w)

        curvature = norm(forward(units * divide(units * g, norm(units * g)))) ** 2
        noise = jnp.maximum(lax.stop_gradient(curvature) * info.eps, info.tiny)
        first = jnp.asarray(state.damping if self.searches else self.damping, w.dtype)
        trial = _search(attempt, first, noise)
        damping = jnp.where(trial.number == 1, first, trial.damping)
        if self.searches:
            u = jnp.where(trial.is_good, trial.u, 0)
            # After an idle step there is nothing to gain, unless it was the first try.
            falls = trial.is_good | (trial.is_idle & (trial.number == 1))
            is_exhausted = ~trial.is_idle & jnp.isfinite(trial.u).all()
            damping = jnp.where(is_exhausted, trial.damping, first)
            damping = jnp.where(falls, trial.damping / 3, damping)
            damping = jnp.maximum(damping, jnp.maximum(noise * info.eps, info.tiny))
        else:
            # The loop has no derivative, so one more solve, unused otherwise, gives it.
            u = _with_tangent(trial.u, kept + solve(damping), trial.is_good)
        # Weights that stayed put at a NaN would pass for a minimum.
        u = jnp.where(jnp.isfinite(g).all(), u, jnp.nan)
        new = GaussNewtonState(
            as_tree(u),
            jnp.nan_to_num(damping, nan=1e-3),
            None if scale is None else as_tree(scale),
        )
        return context.steps(new.direction, self._rate(u)), new

    def _rate(self, u: Vector) -> Array:
        rate = jnp.asarray(self.learning_rate, u.dtype)
        if self.max_norm is None:
            return rate
        return rate * self.max_norm / jnp.maximum(rate * norm(u), self.max_norm)

    def metrics(self, state: GaussNewtonState) -> dict[str, ArrayLike]:
        return {"damping": state.damping}

    def remark(self, weights: Params) -> str:
        size, itemsize = measure(weights)
        memory = (
            f"dense, {in_bytes(size * itemsize)} a residual and up to "
            f"{in_bytes(2 * size**2 * itemsize)} more"
        )
        return ("matrix-free" if self.matrix_free else memory) + accuracy(weights)


@jax.custom_jvp
def _with_tangent(u: Array, same: Array, is_good: Array) -> Array:
    """`u` with the derivative of `same`, or zeros unless it `is_good`."""
    return jnp.where(is_good, u, 0)


_with_tangent.defjvps(None, lambda t, _, u, same, good: jnp.where(good, t, 0), None)
