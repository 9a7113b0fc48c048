from dataclasses import KW_ONLY
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._numerics.arithmetic import bounded
from .._numerics.scalars import inner_product
from ..extend import (
    AbstractWrapper,
    Fraction,
    Layout,
    NonNegative,
    Outcome,
    Step,
    Updates,
    Views,
    WrapperContext,
    WrapperState,
    abs2,
    each,
    sqrt,
    views_field,
)
from ._steps import direction_to


def _size(squares: Array) -> Array:
    return sqrt(jnp.maximum(squares, 1e-16))


@eqx.filter_jit  # so that it is traced once for each shape
def _braked(
    step: Step, weight: Array, layout: Layout, outward: Any, floor: Any, decay: Any
) -> Step:
    def row_sizes(x: Array) -> Array:
        return _size(layout.row_means(abs2(x)) * layout.columns)

    u, rate = bounded(step.direction, power=2.5), step.learning_rate
    squares = layout.totals(abs2(weight))
    along = layout.totals(inner_product(u, weight)) / jnp.maximum(squares, 1e-12)
    u -= (1 - outward) * jnp.minimum(along, 0) * weight
    u *= jnp.maximum(1, floor * row_sizes(weight) / row_sizes(u))

    inward, size, moved = inner_product(u, weight), _size(squares), weight - rate * u
    radius = jnp.maximum(size - layout.totals(rate * inward) / size, 1e-8)
    moved *= radius / _size(layout.totals(abs2(moved)))
    moved *= jnp.where(inward > 0, 1 - rate * decay, 1)
    return Step(direction_to(moved, weight, rate), rate)


class RadialBrake(AbstractWrapper[WrapperState]):
    r"""Slow the growth of each matrix's norm, in place of weight decay.

    The part of `inner`'s direction $U$ that would lengthen $W$ is multiplied by
    `outward`. Each row of $U$ is then made at least `floor` times as long as that row
    of $W$. Only the radial part of the step changes the norm:

    $$Y = W - \eta U, \qquad W \leftarrow
    \left(\|W\| - \eta \frac{\langle U, W \rangle}{\|W\|}\right) \frac{Y}{\|Y\|}
    \, (1 - \eta \lambda [U W > 0])$$

    Embeddings, vectors and scalars take `inner`'s usual step. A matrix of zeros has a
    norm of $10^{-8}$ after its first step, and grows from the second step on.

    From the records of modded-nanogpt's optimization track.

    Args:
        inner: One of eqopt's optimizers, or a `Chain` or `Route` that ends in them. Its
            weight decay is not applied to the matrices.
        outward: The fraction of the direction's outward (norm-increasing) part to keep.
        floor: The smallest allowed ratio of a row's norm in the direction to its norm
            in the weight.
        cautious_decay: The weight decay $\lambda$, applied only to elements that the
            step moves towards zero.
        views: How to read parameters as matrices, as for `Muon`. A view of `None` gives
            a parameter the usual step. The views of a matrix optimizer in `inner` apply
            after these.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.RadialBrake(eqopt.SGD(1.0))
        >>> w = jnp.array([[4.0, 0.0], [0.0, 4.0]])
        >>> print(opt.step(-w, w, opt.init(w))[0].round())
        [[6. 0.]
         [0. 6.]]
    """

    outward: Fraction = 0.5
    floor: NonNegative = 0.3825
    cautious_decay: NonNegative = 0.025
    _: KW_ONLY
    views: Views = views_field()

    needs_step: ClassVar[bool] = True
    gives_step: ClassVar[bool] = True

    def wrap(
        self, grads: Updates, state: WrapperState, context: WrapperContext
    ) -> tuple[Outcome, WrapperState]:
        def revise(weight: Array, step: Step | None, layout: Layout | None) -> Any:
            if step is None or layout is None or layout.kind != "matrix":
                return step
            settings = self.outward, self.floor, self.cautious_decay
            return _braked(step, weight, layout, *settings)

        weights, outcome = context.weights, context.run(grads)
        steps = each(revise, weights, outcome.steps, context.layouts)
        return outcome.with_steps(steps), state
