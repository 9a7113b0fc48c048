from dataclasses import KW_ONLY
from typing import ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractTreeRule,
    Context,
    InitContext,
    Params,
    Precise,
    Shared,
    Size,
    Updates,
    divide,
    each,
    norm,
    zero_count,
    zeros_like,
)
from .dense import Vector, accuracy, as_vector, in_bytes, measure, product
from .slopes import searched_by

_FIRST_STEP = 0.1
_ZOOM = optax.scale_by_zoom_linesearch(30, initial_guess_strategy="one")


class SSBroydenState(AbstractCountedState):
    """The state of `SSBroyden`.

    Attributes:
        root: A matrix $R$ for which $H = R R^T$.
        value: The loss where the last step ended.
        grad: Its gradient there.
        length: The last step, as a multiple of $-Hg$.
        failures: How many of the latest searches found no lower loss.
    """

    root: Shared[Float[Array, "n n"]]
    value: Shared[Float[Array, ""]]
    grad: Precise
    length: Shared[Float[Array, ""]]
    failures: Shared[Int[Array, ""]]


class SSBroyden(AbstractTreeRule[SSBroydenState]):
    r"""A dense quasi-Newton method, for a small model and a loss without noise.

    A line search along $-Hg$ gives the step $s$ and the change $y$ in the gradient.
    With $z = Hy$ and $v = s / y^\top s - z / y^\top z$,

    $$H \leftarrow \frac{1}{\tau} \left(H - \frac{z z^\top}{y^\top z} + \phi \,
    y^\top z \, v v^\top\right) + \frac{s s^\top}{y^\top s}$$

    $H$ is kept as a square root, so that rounding cannot make it indefinite. It starts
    as the identity. When a search finds no lower loss, $H$ starts again from a step
    along the gradient. If that fails too, the weights stay until the loss changes.

    Use float64, in which a small PDE is solved to 6 or 7 digits; float32 gives 4 or 5.
    The search needs the extra arguments `value`, `grad` and `value_fn`, which
    `make_step` passes. Its steps cannot be differentiated; `solve` has the derivative
    of the minimum.

    From Urbán, Stefanou and Pons, arXiv 2405.04230.

    Args:
        variant: `"broyden"` chooses both $\tau$ and $\phi$ at each step, `"ssbfgs"`
            only $\tau$, and `"bfgs"` has both at 1.
        max_size: The most weights that `init` accepts. $H$ has their number squared,
            which at the default is 800 MB in float64.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> def rosenbrock(w):
        ...     return 100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2
        >>> w, *_ = eqopt.run(rosenbrock, jnp.zeros(2), eqopt.SSBroyden(), steps=50)
        >>> print(f"{w[0]:.3f} {w[1]:.3f}")
        1.000 1.000
    """

    variant: Literal["broyden", "ssbfgs", "bfgs"] = eqx.field(
        default="broyden", static=True
    )
    _: KW_ONLY
    max_size: Size = eqx.field(default=10_000, static=True)

    flattenable: ClassVar[bool] = True
    evaluates_loss: ClassVar[bool] = True
    searches: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = False

    def init_state(self, context: InitContext) -> SSBroydenState:
        self._check_size(weights := context.weights)
        size, itemsize = measure(weights)
        zero = jnp.zeros((), f"f{itemsize}")
        identity, grad = jnp.eye(size, dtype=zero.dtype), each(zeros_like, weights)
        return SSBroydenState(identity, zero, grad, zero, zero_count())

    def _check_size(self, weights: Params) -> None:
        size, itemsize = measure(weights)
        if size > self.max_size:
            raise ValueError(
                f"SSBroyden would keep {in_bytes(size**2 * itemsize)} for {size:,} "
                f"weights, and its `max_size` is {self.max_size:,}. Raise that, freeze "
                "some weights, or use LBFGS or GaussNewton(matrix_free=True)."
            )

    def direction(
        self, grads: Updates, state: SSBroydenState, context: Context
    ) -> tuple[PyTree, SSBroydenState]:
        if not jax.tree.leaves(grads):
            return grads, state
        objective, (w, as_tree) = context.objective, as_vector(context.weights)

        def padded(tree: Updates) -> Vector:
            return as_vector(eqx.combine(tree, each(jnp.zeros_like, state.grad)))[0]

        def moving(vector: Vector) -> Updates:
            return each(lambda _, x: x, grads, as_tree(vector))

        pull = product(padded(grads), state.root)
        whole = product(state.root, pull)
        value, g = objective.value.astype(w.dtype), padded(objective.grad)
        value, g, w, whole = searched_by("SSBroyden", (value, g, w, whole))
        u = padded(moving(whole))
        # The identity knows nothing of the loss's scale, and a long step can land in
        # another basin. The search lengthens one that is too short.
        is_fresh = (state.count == 0) | (state.failures > 0)
        first = jnp.where(is_fresh, divide(_FIRST_STEP, norm(u)), 1)
        # The same search would fail again, and one along zero ends at once.
        is_stuck = (state.failures > 1) & (value == state.value)
        is_stuck &= jnp.all(g == as_vector(state.grad)[0])
        _, found = _ZOOM.update(
            jnp.where(is_stuck, 0, -first * u),
            _ZOOM.init(w),
            w,
            value=value,
            grad=g,
            value_fn=lambda w: objective(moving(w)).astype(w.dtype),
        )
        factor, new_value, new_g = (
            optax.tree.get(found, name) for name in ("learning_rate", "value", "grad")
        )
        # Where rounding has flattened the loss, its gradient still shows progress.
        is_level = (new_value == value) & (norm(new_g) < norm(g))
        is_lower = ((new_value < value) | is_level) & ~is_stuck
        is_lower &= jnp.isfinite(new_value) & jnp.isfinite(new_g).all()

        length = jnp.where(is_lower, first * factor, 0)
        u, new_g = jnp.where(is_lower, u, 0), jnp.where(is_lower, new_g, g)
        # The identity is rescaled if it was too small, or may have caused a failure.
        rescales = is_lower & is_fresh & ((state.failures > 0) | (length > 1))
        unit = jnp.where(rescales, jnp.sqrt(length), 1)
        s, s0 = -length / unit * whole, -length / unit * pull
        root = unit * self._updated(state.root, s, s0, unit * (new_g - g))
        new = SSBroydenState(
            jnp.where(is_lower, root, jnp.eye(len(w))),
            jnp.where(is_lower, new_value, value),
            moving(new_g),
            length,
            jnp.where(is_lower, 0, state.failures + 1),
        )
        # Weights that stayed put at a NaN would pass for a minimum.
        u = jnp.where(jnp.isfinite(g).all() & ~jnp.isnan(value), u, jnp.nan)
        return context.steps(moving(u), length), new

    def _updated(self, root: Array, s: Vector, s0: Vector, y: Vector) -> Array:
        """The next $R$. A vector `x0` is the one that $R$ takes to `x`."""
        z0 = product(y, root)
        z, p, q = product(root, z0), product(z0, s0), product(z0, z0)
        v, v0 = s / p - z / q, s0 / p - z0 / q
        a = q * product(v0, v0)
        phi, tau = self._factors(a, product(s0, s0) / p, q / p, len(s))
        stretch = phi * q / (1 + jnp.sqrt(1 + phi * a))
        lefts = jnp.stack([jnp.sqrt(tau / p) / jnp.sqrt(q) * s - z / q, stretch * v])
        rights = jnp.stack([z0, v0])
        # Without positive curvature there is no such matrix.
        is_sound = (p > 0) & (tau > 0) & jnp.isfinite(lefts * rights).all()
        lefts, rights = jnp.where(is_sound, lefts, 0), jnp.where(is_sound, rights, 0)
        scale = jnp.where(is_sound, lax.rsqrt(tau), 1)
        return scale * sum(map(jnp.outer, lefts, rights), root)

    def _factors(
        self, a: Array, b: Array, h: Array, size: int
    ) -> tuple[ArrayLike, Array]:
        """The paper's phi and tau, from its $a = bh - 1$, $b$ and $h$."""
        c = jnp.ones_like(b) if self.variant == "bfgs" else jnp.minimum(1, 1 / b)
        if self.variant != "broyden" or size == 1:
            return 1, c
        rho = jnp.minimum(1, h * (1 - jnp.sqrt(a / (1 + a))))
        theta = jnp.maximum((rho - 1) / a, jnp.minimum(1 / rho, (1 - b) / b))
        sigma = 1 + a * theta
        e = abs(sigma) ** (1 / (1 - size))
        tau = jnp.where(
            theta <= 0, jnp.minimum(c * e, sigma), c * jnp.minimum(e, 1 / theta)
        )
        # If `s` and `z` are parallel, `a` is zero and every phi gives the same.
        is_apart = a > 16 * jnp.finfo(a.dtype).eps
        return jnp.where(is_apart, (1 - theta) / sigma, 1), jnp.where(is_apart, tau, c)

    def last_evaluation(self, state: SSBroydenState) -> tuple[Array, Updates]:
        return state.value, state.grad

    def metrics(self, state: SSBroydenState) -> dict[str, ArrayLike]:
        return {"effective_learning_rate": state.length, "failures": state.failures}

    def remark(self, weights: Params) -> str:
        size, itemsize = measure(weights)
        return f"dense, {in_bytes(size**2 * itemsize)}{accuracy(weights)}"
