"""Running averages of the weights, which leave training as it is."""

import abc
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._core.scalars import scalar
from ..extend import (
    AbstractCountedState,
    AbstractWrapper,
    Decay,
    NonNegative,
    OptState,
    Outcome,
    Params,
    Precise,
    Updates,
    WrapperContext,
    WrapperInitContext,
    debias,
    each,
)


class AverageState(AbstractCountedState):
    """The state of `EMA` and of `Average`. `average` is at least float32."""

    inner_state: OptState
    average: Precise


class _AbstractAverage(AbstractWrapper[AverageState]):
    flattenable: ClassVar[bool] = True
    owns_weights: ClassVar[bool] = True

    @abc.abstractmethod
    def _share(self, t: Array, count: Array) -> ArrayLike:
        """The newest weights' share, on a leaf's step `t` and the run's `count`."""

    def init_state(
        self, inner_state: OptState, context: WrapperInitContext
    ) -> AverageState:
        return AverageState(inner_state, context.trained)

    def wrap(
        self, grads: Updates, state: AverageState, context: WrapperContext
    ) -> tuple[Outcome, AverageState]:
        def blend(weight: Array, average: Array, t: Array) -> Array:
            share = scalar(self._share(t, context.t.astype(t.dtype)), average)
            return average + share.astype(average.dtype) * (weight - average)

        outcome = context.run(grads)
        average = each(blend, outcome.weights, state.average, context.ages)
        return outcome, AverageState(outcome.inner_state, average)

    def eval_weights(self, state: AverageState, weights: Params) -> Params:
        return state.average


class EMA(_AbstractAverage):
    r"""Keep an exponential moving average of the weights, for `eval_params`.

    $$a \leftarrow a + \frac{1 - \beta}{1 - \beta^t} (w - a)$$

    The average is float32, so it comes no closer to a weight than about
    $6 \cdot 10^{-8} / (1 - \beta)$ of its size. For a moving average of the updates,
    see `ScaleByEMA`.

    Args:
        inner: An optimizer or an Optax transformation.
        decay: $\beta$.
        debias: Whether to divide by $1 - \beta^t$. If not, the average leans towards
            the initial weights for the first $1 / (1 - \beta)$ steps or so.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.EMA(eqopt.SGD(1.0), 0.75, debias=False), jnp.zeros(())
        >>> w, state = opt.step(jnp.ones(()), w, opt.init(w))
        >>> print(w, eqopt.eval_params(opt, state, w))
        -1.0 -0.25
    """

    decay: Decay = 0.999
    debias: bool = eqx.field(default=True, static=True)

    def _share(self, t: Array, count: Array) -> ArrayLike:
        return debias(1 - self.decay, self.decay, t) if self.debias else 1 - self.decay


class Average(_AbstractAverage):
    r"""Keep the mean of the weights after `start_step`, for `eval_params`.

    $$a \leftarrow a + \frac{w - a}{\max(1, t - t_0)}$$

    From Izmailov et al., *Averaging Weights Leads to Wider Optima and Better
    Generalization*, arXiv 1803.05407.

    Args:
        inner: An optimizer or an Optax transformation.
        start_step: $t_0$. Until then the average is the weights.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.Average(eqopt.SGD(1.0)), jnp.zeros(())
        >>> state = opt.init(w)
        >>> for _ in range(2):
        ...     w, state = opt.step(jnp.ones(()), w, state)
        >>> print(w, eqopt.eval_params(opt, state, w))
        -2.0 -1.5
    """

    start_step: NonNegative = 0

    def _share(self, t: Array, count: Array) -> ArrayLike:
        return 1 / jnp.maximum(1, jnp.minimum(t, count - self.start_step))
