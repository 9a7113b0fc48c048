"""Running averages of the weights, which leave training as it is."""

import abc
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._fields.checked import Steps, is_zero
from .._numerics.dither import dithered_sum
from .._numerics.scalars import scalar
from ..extend import (
    AbstractCountedState,
    AbstractWrapper,
    Decay,
    Fraction,
    Mask,
    OptState,
    Outcome,
    Params,
    Precise,
    Updates,
    WrapperContext,
    WrapperInitContext,
    debias,
    each,
    ema,
    mask_field,
)


class AverageState(AbstractCountedState):
    """The state of `EMA` and of `Average`. `average` is at least float32."""

    inner_state: OptState
    average: Precise


class _AbstractAverage(AbstractWrapper[AverageState]):
    start_step: eqx.AbstractVar[Any]
    debias: eqx.AbstractVar[bool]

    flattenable: ClassVar[bool] = True
    owns_weights: ClassVar[bool] = True
    reads_age: ClassVar[bool] = True

    @abc.abstractmethod
    def _share(self, t: Array) -> ArrayLike:
        """The newest weights' share, on the average's step `t`."""

    def wrap(
        self, grads: Updates, state: AverageState, context: WrapperContext
    ) -> tuple[Outcome, AverageState]:
        def advance(weight: Array, average: Any, t: Array, before: Array) -> Any:
            if average is None:
                return None
            if not self.debias:  # weights may have been loaded since `init`
                average = jnp.where(t == 1, before, average)
            since = jnp.minimum(t, context.t.astype(t.dtype) - self.start_step)
            share = jnp.where(since > 0, self._share(jnp.maximum(since, 1)), 1)
            share = scalar(share, average)
            change = share.astype(average.dtype) * (weight - average)
            return dithered_sum(average, change, state.count)

        outcome = context.run(grads)
        rest = state.average, context.ages, context.weights
        average = each(advance, outcome.weights, *rest)
        return outcome, AverageState(outcome.inner_state, average)


class EMA(_AbstractAverage):
    r"""Keep an exponential moving average of the weights, which `eval_params` returns.

    $$a \leftarrow a + \frac{1 - \beta}{1 - \beta^t} (w - a)$$

    For a moving average of the updates, see `ScaleByEMA`.

    Args:
        inner: An optimizer or an Optax transformation.
        decay: The decay rate $\beta$ of the average.
        debias: Whether to apply bias correction, the division by $1 - \beta^t$. If not,
            the average leans towards the initial weights for the first
            $1 / (1 - \beta)$ steps or so.
        start_step: The step at which averaging starts, and from which $t$ counts. Until
            then the average equals the weights.
        blend: The fraction of the average in the result of `eval_params`. The rest
            comes from the current weights.
        only: The parameters to average; by default all. The others need no copy.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.EMA(eqopt.SGD(1.0), decay=0.75, debias=False)
        >>> w = jnp.zeros(())
        >>> w, state = opt.step(jnp.ones(()), w, opt.init(w))
        >>> print(w, eqopt.eval_params(opt, state, w))
        -1.0 -0.25
    """

    decay: Decay = 0.999
    debias: bool = eqx.field(default=True, static=True)
    _: KW_ONLY
    start_step: Steps = 0
    blend: Fraction = 1.0
    only: Mask = mask_field()

    def _share(self, t: Array) -> ArrayLike:
        return debias(1 - self.decay, self.decay, t) if self.debias else 1 - self.decay

    def init_state(
        self, inner_state: OptState, context: WrapperInitContext
    ) -> AverageState:
        picks = context.is_in(self.only)
        average = each(lambda w, ok: w if ok else None, context.trained, picks)
        return AverageState(inner_state, average)

    def eval_weights(self, state: AverageState, weights: Params) -> Params:
        if is_zero(1 - self.blend):  # so that a run that has diverged keeps its average
            return state.average
        return each(lambda a, w: ema(a, w, self.blend), state.average, weights)


class Average(_AbstractAverage):
    r"""Stochastic weight averaging (SWA): keep the weights' mean for `eval_params`.

    $$a \leftarrow a + \frac{w - a}{\max(1, t - t_0)}$$

    From Izmailov et al., *Averaging Weights Leads to Wider Optima and Better
    Generalization*, arXiv 1803.05407.

    Args:
        inner: An optimizer or an Optax transformation.
        start_step: The step $t_0$ after which averaging starts. Until then the average
            equals the weights.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Average(eqopt.SGD(1.0))
        >>> w = jnp.zeros(())
        >>> state = opt.init(w)
        >>> for _ in range(2):
        ...     w, state = opt.step(jnp.ones(()), w, state)
        >>> print(w, eqopt.eval_params(opt, state, w))
        -2.0 -1.5
    """

    start_step: Steps = 0

    debias: ClassVar[bool] = True

    def _share(self, t: Array) -> ArrayLike:
        return 1 / t

    def init_state(
        self, inner_state: OptState, context: WrapperInitContext
    ) -> AverageState:
        return AverageState(inner_state, context.trained)

    def eval_weights(self, state: AverageState, weights: Params) -> Params:
        return state.average
