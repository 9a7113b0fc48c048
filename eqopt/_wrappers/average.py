"""Running averages of the weights, which leave training as it is."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._bases.leaf import age
from .._core.arrays import cast_like, widen
from .._core.bridge import as_optimizer
from .._core.call import Call
from .._core.fields import Decay, NonNegative, resolve_schedules
from .._core.numerics import debias
from .._core.optimizer import AbstractOptimizer
from .._core.scalars import scalar
from .._core.state import AbstractCountedState, increment, zero_count
from .._core.trees import leaves
from .._core.walk import Part
from .._typing import KeyPath, PyTree
from ._evaluated import AbstractEvaluated, unfrozen


class AverageState(AbstractCountedState):
    """The state of `EMA` and of `Average`. `average` is at least float32."""

    inner_state: Any
    average: PyTree


class _AbstractAverage(AbstractEvaluated[AverageState]):
    @abc.abstractmethod
    def _share(self, t: Array, count: Array) -> ArrayLike:
        """The newest weights' share, on a leaf's step `t` and the run's `count`."""

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> AverageState:
        inner_state = self.inner._init(params, model, key)
        average = jax.tree.map(widen, unfrozen(self.inner, inner_state, params, model))
        return AverageState(inner_state, average, count=zero_count())

    def _apply(
        self, grads: PyTree, state: AverageState, params: PyTree, call: Call
    ) -> tuple[PyTree, AverageState]:
        call.need_params(self)
        rule, count = resolve_schedules(self, state.count), increment(state.count)
        results, inner_state = self.inner._apply(grads, state.inner_state, params, call)
        moved, weights = leaves(results), leaves(call.weights_after(results, params))

        def blend(path: KeyPath, average: Array) -> Array:
            if path not in moved:
                return average
            share = rule._share(scalar(age(state, path), average) + 1, count)
            gap = widen(weights[path]) - average
            return cast_like(average + scalar(share, average) * gap, average)

        average = jax.tree.map_with_path(blend, state.average)
        return results, dataclasses.replace(
            state, inner_state=inner_state, average=average, count=count
        )

    def _evaluated(self, state: AverageState, params: PyTree) -> PyTree:
        return state.average

    def _parts(
        self, state: AverageState, params: PyTree, model: PyTree
    ) -> Sequence[Part]:
        return [Part(self.inner, state.inner_state, params)]


class EMA(_AbstractAverage):
    r"""Keep an exponential moving average of the weights, for `eval_params`.

    $$a \leftarrow a + \frac{1 - \beta}{1 - \beta^t} (w - a)$$

    For a moving average of the updates, see `ScaleByEMA`.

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

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)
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

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)
    start_step: NonNegative = 0

    def _share(self, t: Array, count: Array) -> ArrayLike:
        return 1 / jnp.maximum(1, jnp.minimum(t, count - self.start_step))
