from dataclasses import KW_ONLY
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .._fields.checked import is_zero
from .._numerics.scalars import scalar
from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractTreeRule,
    Context,
    InitContext,
    Mask,
    NonNegative,
    Params,
    Precise,
    Shared,
    Size,
    Summary,
    Updates,
    cast_like,
    divide,
    dot,
    each,
    mask_field,
    norm,
    zeros_like,
)
from .slopes import searched_by
from .stopping import choose

_LEAST_FIRST_STEP = 1e-3
_ZOOM = optax.scale_by_zoom_linesearch(20, initial_guess_strategy="one")


# Optax's closures do not pickle, and these do.
def _zoom_init(params: Params) -> Any:
    return _ZOOM.init(params)


def _zoom_update(*args: Any, **extra: Any) -> Any:
    return _ZOOM.update(*args, **extra)


class LBFGSState(AbstractCountedState):
    """The state of `LBFGS`.

    Attributes:
        params: The previous step's weights.
        updates: The previous step's gradient.
        diff_params_memory: The last changes $s$ in the weights, in a ring on axis 0.
        diff_updates_memory: The changes $y$ in the gradient that went with them.
        weights_memory: The inverse of each pair's inner product.
        linesearch_state: The line search's own, or `None`.
    """

    params: Precise
    updates: Updates
    diff_params_memory: Summary
    diff_updates_memory: Summary
    weights_memory: Shared[Float[Array, " memory_size"]]
    linesearch_state: Any


def two_loops(
    vector: PyTree, s: PyTree, y: PyTree, rho: Array, scale: Any, oldest: Array
) -> PyTree:
    """`vector` times the inverse Hessian that the pairs make of `scale`."""

    def row(memory: PyTree, i: Array) -> PyTree:
        return each(lambda x: lax.dynamic_index_in_dim(x, i, keepdims=False), memory)

    def add(vector: PyTree, factor: Array, other: PyTree) -> PyTree:
        return each(lambda v, x: cast_like(v + factor * x, v), vector, other)

    def backward(vector: PyTree, i: Array) -> tuple[PyTree, Array]:
        alpha = rho[i] * dot(vector, row(s, i))
        return add(vector, -alpha, row(y, i)), alpha

    def forward(vector: PyTree, pair: tuple[Array, Array]) -> tuple[PyTree, None]:
        i, alpha = pair
        return add(vector, alpha - rho[i] * dot(vector, row(y, i)), row(s, i)), None

    order = (oldest + jnp.arange(rho.size)) % rho.size
    vector, alphas = lax.scan(backward, vector, order, reverse=True)
    vector = each(lambda v: cast_like(scale * v, v), vector)
    return lax.scan(forward, vector, (order, alphas))[0]


class LBFGS(AbstractTreeRule[LBFGSState]):
    r"""A quasi-Newton method for losses without noise, with a line search.

    $u = H g$, where the last changes $s$ in the weights and $y$ in the gradient give

    $$H \leftarrow (I - \rho s y^\top) H (I - \rho y s^\top) + \rho s s^\top, \qquad
    \rho = 1 / y^\top s$$

    The line search needs the extra arguments `value`, `grad` and `value_fn`, which
    `make_step` passes. In a loop of your own, `optax.value_and_grad_from_state` reads
    the search's last evaluation from this state. Steps with a line search cannot be
    differentiated; `solve` has the derivative of the minimum, and takes bounds.

    From Liu and Nocedal, *On the limited memory BFGS method for large scale
    optimization*, 1989.

    Args:
        learning_rate: A factor on the direction, before the search.
        memory_size: How many pairs are kept.
        scale_init_precond: Whether $H$ starts at $y^\top s / y^\top y$, or else at 1.
        linesearch: One of Optax's, or `None`. By default it is the zoom search.
        weight_decay: $\lambda$. Each step also takes $\eta \lambda w$ from a weight.
        mask: The leaves that decay; by default all.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.LBFGS(), jnp.zeros(2)
        >>> step = eqopt.make_step(lambda w: jnp.sum((w - 3) ** 2), opt)
        >>> state = opt.init(w)
        >>> for _ in range(3):
        ...     w, state, loss = step(w, state)
        >>> print(f"{w[0]:.3f} {w[1]:.3f}")
        3.000 3.000
    """

    learning_rate: NonNegative | None = None
    memory_size: Size = eqx.field(default=10, static=True)
    scale_init_precond: bool = eqx.field(default=True, static=True)
    linesearch: optax.GradientTransformation | None = eqx.field(
        default=optax.GradientTransformationExtraArgs(_zoom_init, _zoom_update),
        static=True,
    )
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    flattenable: ClassVar[bool] = True

    @property
    def evaluates_loss(self) -> bool:
        return self.linesearch is not None

    @property
    def searches(self) -> bool:
        return self.linesearch is not None

    def last_evaluation(self, state: LBFGSState) -> tuple[Array, Updates] | None:
        search = state.linesearch_state
        # A decay moves the weights on from the point that was searched.
        if search is None or not is_zero(self.weight_decay):
            return None
        value, grad = (optax.tree.get(search, name) for name in ("value", "grad"))
        return None if value is None or grad is None else (value, each(jnp.conj, grad))

    def init_state(self, context: InitContext) -> LBFGSState:
        def memory(weight: Array) -> Array:
            return lax.broadcast(zeros_like(weight), (self.memory_size,))

        weights, search_state = context.weights, None
        if self.linesearch is not None and jax.tree.leaves(weights):
            search_state = context.init(self.linesearch)
            if optax.tree.get(search_state, "learning_rate") is None:
                raise ValueError(
                    "LBFGS: `linesearch` must keep the length that it finds as the "
                    "`learning_rate` of its state, as Optax's line searches do."
                )
        return LBFGSState(
            weights,
            jax.tree.map(zeros_like, weights),
            jax.tree.map(memory, weights),
            jax.tree.map(memory, weights),
            jnp.zeros(self.memory_size, scalar(0, weights).dtype),
            search_state,
        )

    def direction(
        self, grads: Updates, state: LBFGSState, context: Context
    ) -> tuple[PyTree, LBFGSState]:
        is_first, newest = state.count == 0, (state.count - 1) % self.memory_size

        def change(new: Array, old: Array) -> Array:
            return cast_like(jnp.where(is_first, 0, new - old), old)

        def remember(x: Array, memory: Array) -> Array:
            return lax.dynamic_update_index_in_dim(memory, x, newest, 0)

        weights = each(lambda _, w: w, grads, context.weights)
        s, y = each(change, weights, state.params), each(change, grads, state.updates)
        curvature, size = dot(s, y), norm(y)
        # Not `curvature / size / size`, which XLA makes a square that can underflow.
        secant = divide(dot(s, each(lambda x: divide(x, size), y)), size)
        rho = state.weights_memory.at[newest].set(divide(1, curvature))
        s = each(remember, s, state.diff_params_memory)
        y = each(remember, y, state.diff_updates_memory)
        scale = 1
        if self.scale_init_precond:
            slope = norm(grads)
            blind = first = 1 / jnp.maximum(1, slope)
            if self.searches:
                # The search can only lengthen a step that is not lost in rounding.
                first = jnp.maximum(blind, divide(_LEAST_FIRST_STEP, slope))
            # After a step of zero, a scale of zero would stop the run for good.
            scale = jnp.where(curvature == 0, blind, secant)
            scale = jnp.where(is_first, first, scale)
        directions = two_loops(grads, s, y, rho, scale, state.count)

        rate = 1.0 if self.learning_rate is None else self.learning_rate
        search_state = state.linesearch_state
        if search_state is not None:
            search_state = self._search(directions, rate, search_state, context)
            rate = rate * optax.tree.get(search_state, "learning_rate")
        steps = context.steps(directions, rate, self.weight_decay)
        return steps, LBFGSState(weights, grads, s, y, rho, search_state)

    def metrics(self, state: LBFGSState) -> dict[str, ArrayLike]:
        if state.linesearch_state is None:
            return {}
        length = optax.tree.get(state.linesearch_state, "learning_rate")
        rate = 1.0 if self.learning_rate is None else self.learning_rate
        return {"effective_learning_rate": rate * length}

    def _search(
        self, directions: Updates, rate: Any, state: Any, context: Context
    ) -> Any:
        def fill(weight: Array, x: Array | None) -> Array:
            return jnp.zeros_like(weight) if x is None else cast_like(x, weight)

        assert self.linesearch is not None
        objective, weights = context.objective, context.weights
        value, grad = objective.value, each(fill, weights, objective.grad)
        updates = each(fill, weights, each(lambda u: -rate * u, directions))
        updates, weights, value, grad = searched_by(
            "LBFGS", (updates, weights, value, grad)
        )
        _, state = optax.with_extra_args_support(self.linesearch).update(
            updates,
            state,
            weights,
            value=value,
            grad=grad,
            value_fn=lambda w: objective(w),
        )
        if (found := optax.tree.get(state, "value")) is not None:
            # A search that fails takes its last trial, however high the loss is there.
            names = "decrease_error", "curvature_error"
            errors = [optax.tree.get(state, name, 0.0) for name in names]
            is_worse = found > value + jnp.where(sum(errors) > 0, 0, abs(value))
            stays = dict(learning_rate=0, value=value, grad=each(jnp.conj, grad))
            for name, x in stays.items():
                if (tried := optax.tree.get(state, name)) is not None:
                    x = choose(is_worse, x, tried)
                    state = optax.tree.set(state, **{name: each(cast_like, x, tried)})
        if (info := optax.tree.get(state, "info")) is not None:
            # A search that fails reports infinite errors, and a state must be finite.
            state = optax.tree.set(state, info=jax.tree.map(jnp.nan_to_num, info))
        return state
