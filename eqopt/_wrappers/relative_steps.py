import math
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._fields.checked import is_zero
from .._numerics.rarely import rarely
from .._numerics.scalars import inner_product, saturated
from .._numerics.trees import unzip
from ..extend import (
    AbstractState,
    AbstractWrapper,
    Layout,
    NonNegative,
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
    divide,
    each,
    lined_up,
    sqrt,
    widen,
)
from ._pretrained import is_pretrained
from ._steps import layer_zeros


class RelativeStepsState(AbstractState):
    """A few numbers for each leaf, or for each layer of a stack.

    All are 0 until the leaf's first step, since weights may be loaded after `init`.

    Attributes:
        origin: $c$.
        least_size: The least $s$.
        slopes: The norm of all $d$ so far.
        pretrained: 1 if the weights were found to be trained, and else 0.
    """

    origin: Summary
    least_size: Summary
    slopes: Summary
    pretrained: Summary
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

    size = by_layer(lambda w, c: _rms(w - cast_like(c, w)), layout)(weight, origin)
    excess = by_layer(_rms, layout)(step.direction) / limit
    # A frozen layer of a stack shows only zeros, and is measured once it is unfrozen.
    kept, is_new = (origin, least), (least == 0) & ((size > 0) | (excess > 0))
    origin, least = rarely(is_new, measure, kept)
    factor = jnp.where(is_new, least, jnp.maximum(cast_like(size, least), least))
    factor = lined_up(factor / jnp.maximum(cast_like(excess, factor), 1), weight.ndim)
    direction = step.direction * factor.astype(step.direction.dtype)
    return step._replace(direction=direction), origin, least


@eqx.filter_jit
def _resized(
    step: Step, weight: Array, grad: Array, slopes: Array, layout: Layout, rate: Any
) -> tuple[Step, Array]:
    def shrinkage(weight: Array, grad: Array, slopes: Array) -> tuple[Array, Array]:
        slope = cast_like(saturated(inner_product(grad, weight).sum()), slopes)
        # If a norm layer follows the weight, the slope is rounding noise. This mutes it
        chance = cast_like(_rms(grad) * _rms(weight) * weight.size**0.5, slopes)
        slopes = saturated(jnp.hypot(slopes, slope))
        return jnp.clip(divide(3 * slope, slopes + chance / 3), -1, 1), slopes

    share, slopes = by_layer(shrinkage, layout)(weight, widen(grad), slopes)
    extra = lined_up(rate * share, weight.ndim).astype(weight.dtype) * weight
    direction = step.direction + extra.astype(step.direction.dtype)
    return step._replace(direction=direction), slopes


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
    is a constant, as in `ScaleByParamBlockRms`. A step on a matrix's scale is from
    ScaledAdam, in Yao et al., *Zipformer*, arXiv 2310.11230.

    Args:
        inner: One of eqopt's optimizers, or a `Chain` or `Route` that ends in them. Its
            direction should be of size 1 or so, as Adam's is.
        max_rms: $u$ is scaled down to at most this root mean square. That bounds the
            share by which one step can change a parameter.
        scale_rate: A rate $\rho$ at which each matrix and embedding also grows or
            shrinks as a whole, which mends a poor initial scale. With the slope
            $d = \langle g, w \rangle$, it adds $\rho r w$ to $s u$. Here $r$ is
            $3 d / \sqrt{\sum d^2}$, at most 1 in size, and near 0 for a weight whose
            scale does not matter. The sum is over all steps, as in Adagrad, so $r$
            fades, and a classifier does not grow ever more confident.
        pretrained_factor: If given, it multiplies $\eta$ for a model that is already
            trained. That is judged once, among the parameters that take their first
            step together: most of their matrices of at least 32 × 32 must have a few
            singular values that stand out. `metrics` then has `"pretrained"`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.RelativeSteps(eqopt.SGD(0.25)), jnp.array([400.0, -400.0])
        >>> print(opt.step(jnp.ones(2), w, opt.init(w))[0])
        [ 300. -500.]
    """

    max_rms: Positive = 2.0
    _: KW_ONLY
    scale_rate: NonNegative = 0.0
    pretrained_factor: NonNegative | None = None

    needs_step: ClassVar[bool] = True
    gives_step: ClassVar[bool] = True
    reads_layers: ClassVar[bool] = True

    @property
    def reads_gradients(self) -> bool:
        return not is_zero(self.scale_rate)

    def _views(self) -> Views:
        """None of `inner`'s, since a leaf that a view sets aside has a size too."""
        return ()

    def init_state(
        self, inner_state: OptState, context: WrapperInitContext
    ) -> RelativeStepsState:
        def zeros() -> Summary:
            return each(layer_zeros, context.weights, context.layouts)

        return RelativeStepsState(zeros(), zeros(), zeros(), zeros(), inner_state)

    def _judged(
        self, least: Summary, state: RelativeStepsState, context: WrapperContext
    ) -> Summary:
        """`state.pretrained`, with a verdict on the layers just measured."""

        def is_new(old: Array, new: Array, layout: Layout | None) -> Array | None:
            return None if layout is None else (old == 0) & (new > 0)

        def judge() -> Summary:
            verdict = is_pretrained(context.weights, asked, context.layouts)
            return each(
                lambda old, new: old if new is None else jnp.where(new, verdict, old),
                state.pretrained,
                asked,
            )

        asked = each(is_new, state.least_size, least, context.layouts)
        return rarely(asked, judge, state.pretrained, is_costly=True)

    def wrap(
        self, grads: Updates, state: RelativeStepsState, context: WrapperContext
    ) -> tuple[Outcome, RelativeStepsState]:
        def revise(weight: Array, step: Any, grad: Any, layout: Any, *own: Any) -> Any:
            origin, least, slopes = own
            if step is None or layout is None:
                return step, origin, least, slopes
            step, origin, least = _scaled(
                step, weight, origin, least, layout, self.max_rms
            )
            is_matrix = layout.kind in ("matrix", "embedding")
            if is_matrix and grad is not None and not is_zero(self.scale_rate):
                step, slopes = _resized(
                    step, weight, grad, slopes, layout, self.scale_rate
                )
            return step, origin, least, slopes

        def slowed(is_trained: Array, step: Step | None, factor: Any) -> Step | None:
            if step is None:
                return None
            factor = cast_like(1 + is_trained * (factor - 1), is_trained)
            rate = step.learning_rate * lined_up(factor, step.direction.ndim)
            return step._replace(learning_rate=rate)

        weights, outcome = context.weights, context.run(grads)
        old = state.origin, state.least_size, state.slopes
        new = each(revise, weights, outcome.steps, grads, context.layouts, *old)
        steps, origin, least, slopes = unzip(new, weights, 4)
        pretrained, factor = state.pretrained, self.pretrained_factor
        if factor is not None:
            pretrained = self._judged(least, state, context)
            steps = each(lambda x, step: slowed(x, step, factor), pretrained, steps)
        return outcome.with_steps(steps), RelativeStepsState(
            origin, least, slopes, pretrained, outcome.inner_state
        )

    def metrics(self, state: RelativeStepsState) -> dict[str, ArrayLike]:
        if self.pretrained_factor is None:
            return {}
        verdicts = [x.any() for x in jax.tree.leaves(state.pretrained)]
        return {"pretrained": jnp.array(verdicts, bool).any()}
