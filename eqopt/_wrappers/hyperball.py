from dataclasses import KW_ONLY
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._fields.checked import is_zero
from .._numerics.arithmetic import bounded
from .._numerics.rarely import rarely
from .._numerics.trees import unzip
from ..extend import (
    AbstractState,
    AbstractWrapper,
    Layout,
    OptState,
    Outcome,
    Step,
    Summary,
    Updates,
    Views,
    WrapperContext,
    WrapperInitContext,
    abs2,
    each,
    sqrt,
    views_field,
    widen,
)
from ._steps import direction_to


class HyperballState(AbstractState):
    """The `radius` of each matrix, shaped to broadcast against its leaf.

    It is -1 until the matrix's first step, since weights may be loaded after `init`.
    """

    radius: Summary
    inner_state: OptState


def _norms(x: Array, layout: Layout) -> Array:
    return sqrt(layout.totals(abs2(x)))


@eqx.filter_jit  # so that it is traced once for each shape
def _measured(
    grad: Array | None, weight: Array, radius: Array, layout: Layout
) -> Array:
    """A matrix of zeros with a gradient of zero may be frozen, and so waits."""

    def measure() -> Array:
        size = _norms(weight, layout)
        is_idle = grad is None or layout.totals(abs(widen(grad))) == 0
        return jnp.where((radius < 0) & ~((size == 0) & is_idle), size, radius)

    return rarely(radius < 0, measure, radius)


@eqx.filter_jit
def _on_sphere(step: Step, weight: Array, radius: Array, layout: Layout) -> Step:
    def to_radius(x: Array) -> Array:
        return x * (radius / jnp.maximum(_norms(x, layout), 2.0**-60))

    direction, rate, decay = step
    moved = to_radius(weight - rate * to_radius(bounded(direction, power=2.5)))
    ahead = direction_to(moved, weight, rate)
    decay = None if is_zero(decay) else jnp.where(radius > 0, 0, decay)
    return Step(jnp.where(radius > 0, ahead, direction), rate, decay)


class Hyperball(AbstractWrapper[HyperballState]):
    r"""Keep each matrix at its initial norm $R$, and step by a fraction of that.

    $$Y = W - \eta R \frac{U}{\|U\|_F}, \qquad W \leftarrow R \frac{Y}{\|Y\|_F}$$

    The direction $U$ and the learning rate $\eta$ come from `inner`. A learning rate of
    0.01 or 0.02 is typical. The constraint replaces the weight decay of `inner`.
    Embeddings, vectors, scalars and matrices that start at zero take `inner`'s usual
    step.

    From *Fantastic Pretraining Optimizers and Where to Find Them II: Hyperball
    Optimization*, arXiv 2606.16899.

    Args:
        inner: One of eqopt's optimizers, or a `Chain` or `Route` that ends in them.
        views: How to read parameters as matrices, as for `Muon`. A view of `None` gives
            a parameter the usual step. The views of a matrix optimizer in `inner` apply
            after these.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Hyperball(eqopt.SGD(0.75))
        >>> w = jnp.array([[5.0, 0.0], [0.0, 0.0]])
        >>> grad = jnp.array([[0.0, -1.0], [0.0, 0.0]])
        >>> print(opt.step(grad, w, opt.init(w))[0])
        [[4. 3.]
         [0. 0.]]
    """

    _: KW_ONLY
    views: Views = views_field()

    transposable: ClassVar[bool] = True
    needs_step: ClassVar[bool] = True
    gives_step: ClassVar[bool] = True

    def init_state(
        self, inner_state: OptState, context: WrapperInitContext
    ) -> HyperballState:
        def radius(weight: Array, layout: Layout | None) -> Array | None:
            if layout is None or layout.kind != "matrix":
                return None
            return jnp.full_like(_norms(weight, layout), -1)

        return HyperballState(
            each(radius, context.weights, context.layouts), inner_state
        )

    def wrap(
        self, grads: Updates, state: HyperballState, context: WrapperContext
    ) -> tuple[Outcome, HyperballState]:
        def revise(
            weight: Array, step: Step | None, grad: Any, radius: Any, layout: Layout
        ) -> Any:
            if step is None or radius is None:
                return step, radius
            radius = _measured(grad, weight, radius, layout)
            return _on_sphere(step, weight, radius, layout), radius

        weights, outcome = context.weights, context.run(grads)
        new = each(revise, weights, outcome.steps, grads, state.radius, context.layouts)
        steps, radius = unzip(new, weights)
        return outcome.with_steps(steps), HyperballState(radius, outcome.inner_state)
