import math
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._numerics.rarely import rarely
from .._numerics.trees import unzip
from ..extend import (
    AbstractState,
    AbstractWrapper,
    Layout,
    OptState,
    Outcome,
    Positive,
    Step,
    Summary,
    Updates,
    Views,
    WrapperContext,
    WrapperInitContext,
    abs2,
    by_layer,
    cast_like,
    each,
    lined_up,
    sqrt,
)
from ._steps import layer_zeros


class RelativeStepsState(AbstractState):
    """The `origin` and the `least_size` of each leaf, or of each layer of a stack.

    Both are 0 until the leaf's first step, since weights may be loaded after `init`.
    """

    origin: Summary
    least_size: Summary
    inner_state: OptState


def _rms(x: Array) -> Array:
    return sqrt(abs2(x).mean())


def _first_measures(weight: Array, layout: Layout) -> tuple[Array, Array]:
    """One layer's origin and least size."""
    origin = weight.real.mean() * (weight.size > 1)
    size = jnp.maximum(_rms(weight - origin), 0.1 * abs(origin))
    longest = max(layout.rows, layout.columns)
    usual = 1 / math.sqrt(3 * longest) if layout.kind == "matrix" else 0.1
    return origin, jnp.where(size > 0, size, usual)


@eqx.filter_jit  # so that it is traced once for each shape
def _scaled(
    step: Step, weight: Array, origin: Array, least: Array, layout: Layout, limit: Any
) -> tuple[Step, Array, Array]:
    def measure() -> tuple[Array, ...]:
        new = by_layer(lambda w: _first_measures(w, layout), layout)(weight)
        pairs = zip(new, kept, strict=True)
        return tuple(jnp.where(is_new, cast_like(x, old), old) for x, old in pairs)

    kept, is_new = (origin, least), least == 0
    origin, least = rarely(is_new, measure, kept)
    size = by_layer(lambda w, c: _rms(w - cast_like(c, w)), layout)(weight, origin)
    factor = jnp.maximum(cast_like(size, least), least)
    excess = by_layer(_rms, layout)(step.direction) / limit
    factor = lined_up(factor / jnp.maximum(cast_like(excess, factor), 1), weight.ndim)
    direction = step.direction * factor.astype(step.direction.dtype)
    return step._replace(direction=direction), origin, least


class RelativeSteps(AbstractWrapper[RelativeStepsState]):
    r"""Scale each parameter's step by its size, so that one rate suits all of them.

    $$w \leftarrow w - \eta (s u + \lambda w), \qquad
    s = \max(\operatorname{rms}(w - c), \operatorname{rms}(w_0 - c), |c| / 10)$$

    The direction $u$, the rate $\eta$ and the decay $\lambda$ are those of `inner`.
    $w_0$ is the parameter before its first step, and $c$ is the mean of $w_0$, or 0 for
    a single number. So a gain that starts at 1 moves as a bias that starts at 0 does.
    If $w_0$ is zero, $s$ is at least $1 / \sqrt{3 n}$ for a matrix whose longer side is
    $n$, and otherwise at least 0.1.

    A parameter that is far too small grows exponentially. So does one that only takes
    noisy steps, unless the rate falls with the length of the run or there is decay.

    The idea is from Shazeer and Stern, *Adafactor*, arXiv 1804.04235, whose least size
    is a constant, as in `ScaleByParamBlockRms`.

    Args:
        inner: One of eqopt's optimizers, or a `Chain` or `Route` that ends in them. Its
            direction should be of size 1 or so, as Adam's is.
        max_rms: $u$ is scaled down to at most this root mean square. That bounds the
            share by which one step can change a parameter.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.RelativeSteps(eqopt.SGD(0.25)), jnp.array([400.0, -400.0])
        >>> print(opt.step(jnp.ones(2), w, opt.init(w))[0])
        [ 300. -500.]
    """

    max_rms: Positive = 2.0

    needs_step: ClassVar[bool] = True
    gives_step: ClassVar[bool] = True
    reads_layers: ClassVar[bool] = True

    def _views(self) -> Views:
        """None of `inner`'s, since a leaf that a view sets aside has a size too."""
        return ()

    def init_state(
        self, inner_state: OptState, context: WrapperInitContext
    ) -> RelativeStepsState:
        origin, least = (
            each(layer_zeros, context.weights, context.layouts) for _ in range(2)
        )
        return RelativeStepsState(origin, least, inner_state)

    def wrap(
        self, grads: Updates, state: RelativeStepsState, context: WrapperContext
    ) -> tuple[Outcome, RelativeStepsState]:
        def revise(
            weight: Array, step: Step | None, origin: Any, least: Any, layout: Any
        ) -> Any:
            if step is None or layout is None:
                return step, origin, least
            return _scaled(step, weight, origin, least, layout, self.max_rms)

        weights, outcome = context.weights, context.run(grads)
        old = state.origin, state.least_size
        new = each(revise, weights, outcome.steps, *old, context.layouts)
        steps, origin, least = unzip(new, weights, 3)
        new_state = RelativeStepsState(origin, least, outcome.inner_state)
        return outcome.with_steps(steps), new_state
