"""Gradient descent whose rate is a distance travelled over the gradients seen."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float
from wadler_lindig import AbstractDoc, pdoc

from .._fields.checked import Number, resolve_schedules
from .._numerics.rarely import rarely
from .._numerics.scalars import saturated, scalar, total
from .._typing import PyTree
from ..extend import (
    AbstractChecked,
    AbstractCountedState,
    AbstractTreeRule,
    Context,
    InitContext,
    Mask,
    NonNegative,
    Params,
    Positive,
    Precise,
    Shared,
    Updates,
    abs2,
    divide,
    each,
    mask_field,
    norm,
    sqrt,
    zero_count,
)


def _travelled(
    kept: Params,
    farthest: Array,
    rate: Any,
    context: Context,
    at_first: Callable[[Params], Array] | None = None,
) -> tuple[Params, Array]:
    """The weights that distance is measured from, and the largest distance so far.

    A step is at most `rate * farthest` long. Weights that are well beyond its reach
    were edited, so distance is measured from them, and grows as by a usual step.
    `at_first(weights)` takes the place of `farthest` on the first step.
    """

    def measured(start: Params, farthest: Array) -> tuple[Array, Array]:
        def squared(weights: Params) -> Array:
            return total(lambda w, w0: abs2(w - w0), weights, start)

        distance = sqrt(context._of_weights(squared))
        reach = farthest * (1 + jnp.maximum(rate, 1))
        return jnp.maximum(farthest, distance), (farthest > 0) & (
            distance > 1.5 * reach
        )

    def restarted() -> tuple[Params, Array]:
        weights, known = context.weights, farthest
        if at_first is not None:
            known = jnp.where(context.count == 0, at_first(weights), farthest)
        start = each(jnp.where, is_first, weights, kept)
        distance, is_edited = measured(start, known)
        start = each(lambda w0, w: jnp.where(is_edited, w, w0), start, weights)
        return start, jnp.where(is_edited, known * (1 + context.t**-0.5), distance)

    is_first = each(lambda t: t == 1, context.ages)
    distance, is_edited = measured(kept, farthest)
    return rarely((is_first, is_edited), restarted, (kept, distance))


def _penalized(grads: Updates, context: Context) -> Updates:
    """The gradients with the weight decay added, as an L2 penalty."""

    def add(grad: Array, weight: Array, decay: Any) -> Array:
        return grad if decay is None else grad + decay * weight

    return each(add, grads, context.weights, context.decays)


class InitStep(AbstractChecked):
    """`DoG`'s `init_step`, with its string static and its number a leaf."""

    kind: Literal["distance", "learning_rate", "heuristic"] = eqx.field(static=True)
    value: Positive

    def __pdoc__(self, **options: Any) -> AbstractDoc:
        return pdoc((self.kind, self.value), **options)


def _as_init_step(x: tuple[str, Number] | InitStep) -> InitStep:
    match x:
        case InitStep():
            return x
        case ("distance" | "learning_rate" | "heuristic" as kind, value):
            return InitStep(kind, value)
    raise ValueError(
        'DoG: `init_step` must be a pair of "distance", "learning_rate" or '
        f'"heuristic" and a number, but got {x!r}.'
    )


class DoGState(AbstractCountedState):
    """The starting weights, the largest distance from them, and the gradients' size."""

    init_params: Precise
    max_dist: Shared[Float[Array, ""]]
    sum_sq_norm_grads: Shared[Float[Array, ""]]


class DoG(AbstractTreeRule[DoGState]):
    r"""Distance over gradients: descent that finds its own learning rate.

    $$r \leftarrow \max(r, \|w - w_0\|), \qquad G \leftarrow G + \|g\|^2, \qquad
    u = \frac{r g}{\sqrt{G + \epsilon}}$$

    If the weights are loaded or edited to where no step could have taken them, they
    become $w_0$.

    From Ivgi et al., *DoG is SGD's Best Friend*, arXiv 2302.12022.

    Args:
        learning_rate: A factor on the estimated learning rate.
        init_step: `("distance", r)` starts from that $r$, and `("heuristic", c)` from
            $c (1 + \|w_0\|)$. `("learning_rate", c)` uses $u = c g$ until the weights
            have moved.
        eps: A small $\epsilon$ that prevents division by zero.
        weight_decay: An L2 penalty, which is added to the gradient as in Optax.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.DoG(init_step=("distance", 0.5))
        >>> w = jnp.array(4.0)
        >>> print(opt.step(w, w, opt.init(w))[0])
        3.5
    """

    learning_rate: NonNegative = 1.0
    init_step: InitStep = eqx.field(
        default=("heuristic", 1e-6), converter=_as_init_step
    )
    eps: NonNegative = 1e-8
    weight_decay: NonNegative | None = None
    mask: Mask = mask_field()

    flattenable: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = False

    def init_state(self, context: InitContext) -> DoGState:
        weights = context.weights
        return DoGState(weights, self._first_distance(weights), scalar(0, weights))

    def _first_distance(self, weights: Params) -> Array:
        first = resolve_schedules(self.init_step, zero_count())
        distance = 0 if first.kind == "learning_rate" else first.value
        if first.kind == "heuristic":
            distance = distance * (1 + norm(weights))
        return scalar(distance, weights)

    def direction(
        self, grads: Updates, state: DoGState, context: Context
    ) -> tuple[PyTree, DoGState]:
        grads = _penalized(grads, context)
        first, distance = _travelled(
            state.init_params,
            state.max_dist,
            self.learning_rate,
            context,
            self._first_distance,
        )
        size = norm(grads)
        root = norm([sqrt(state.sum_sq_norm_grads + self.eps), size])
        rate = divide(distance, root)
        if self.init_step.kind == "learning_rate":
            fixed = resolve_schedules(self.init_step, state.count).value
            rate = jnp.where(distance == 0, fixed, rate)
            # The step's length, so that an edit right after it shows as one.
            distance = jnp.where(
                distance == 0, self.learning_rate * rate * size, distance
            )
        seen = saturated(state.sum_sq_norm_grads + size**2)
        steps = context.steps(grads, self.learning_rate * rate, None)
        return steps, DoGState(first, distance, seen)

    def metrics(self, state: DoGState) -> dict[str, ArrayLike]:
        rate = divide(state.max_dist, sqrt(state.sum_sq_norm_grads + self.eps))
        return {"effective_learning_rate": self.learning_rate * rate}


class DoWGState(AbstractCountedState):
    """As `DoGState`, but the distance is squared and the gradients are weighted."""

    init_params: Precise
    weighted_sq_norm_grads: Shared[Float[Array, ""]]
    estim_sq_dist: Shared[Float[Array, ""]]


class DoWG(AbstractTreeRule[DoWGState]):
    r"""`DoG` with each gradient weighted by the distance travelled until then.

    $$r \leftarrow \max(r, \|w - w_0\|), \qquad G \leftarrow G + r^2 \|g\|^2, \qquad
    u = \frac{r^2 g}{\sqrt{G} + \epsilon}$$

    From Khaled et al., *DoWG Unleashed*, arXiv 2305.16284.

    Args:
        learning_rate: A factor on the estimated learning rate.
        init_estim_sq_dist: The initial squared distance $r^2$; by default, `eps`.
        eps: A small $\epsilon$ that prevents division by zero.
        weight_decay: An L2 penalty, which is added to the gradient as in Optax.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.DoWG(init_estim_sq_dist=0.25, eps=0.0)
        >>> w = jnp.array(4.0)
        >>> print(opt.step(w, w, opt.init(w))[0])
        3.5
    """

    learning_rate: NonNegative = 1.0
    init_estim_sq_dist: Positive | None = None
    eps: NonNegative = 1e-4
    weight_decay: NonNegative | None = None
    mask: Mask = mask_field()

    flattenable: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = False

    def init_state(self, context: InitContext) -> DoWGState:
        weights = context.weights
        first = self.eps if self.init_estim_sq_dist is None else self.init_estim_sq_dist
        return DoWGState(weights, scalar(0, weights), scalar(first, weights))

    def direction(
        self, grads: Updates, state: DoWGState, context: Context
    ) -> tuple[PyTree, DoWGState]:
        grads = _penalized(grads, context)
        distance = sqrt(state.estim_sq_dist)
        first, distance = _travelled(
            state.init_params, distance, self.learning_rate, context
        )
        squared = jnp.maximum(state.estim_sq_dist, distance**2)
        size = distance * norm(grads)
        root = norm([sqrt(state.weighted_sq_norm_grads), size])
        rate = self.learning_rate * divide(squared, root + self.eps)
        seen = saturated(state.weighted_sq_norm_grads + size**2)
        return context.steps(grads, rate, None), DoWGState(first, seen, squared)

    def metrics(self, state: DoWGState) -> dict[str, ArrayLike]:
        rate = divide(
            state.estim_sq_dist, sqrt(state.weighted_sq_norm_grads) + self.eps
        )
        return {"effective_learning_rate": self.learning_rate * rate}
