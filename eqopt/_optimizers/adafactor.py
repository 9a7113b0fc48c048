import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._numerics.norm import clip_to
from .._transforms.block import rms
from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractLeafTransform,
    AbstractLeafwise,
    AbstractRule,
    Fraction,
    Hyper,
    Index,
    Leaf,
    Mask,
    NonNegative,
    Positive,
    Step,
    Summary,
    abs2,
    ema,
    mask_field,
    sqrt,
    zeros_like,
)
from ._formulas import as_step, rsqrt


class AdafactorState(AbstractCountedState):
    """The average squared gradient: `v_row` and `v_col` if factored, otherwise `v`.

    `ema` is the momentum. Fields that a parameter does not need are `None`.
    """

    v_row: Summary
    v_col: Summary
    v: PyTree
    ema: PyTree


def _power_decay(step: Array, exponent: Any) -> Array:
    return 1 - (step + 1).astype(jnp.float32) ** -exponent


def _mean(x: Array, axis: int) -> Array:
    """The mean of values whose sum may overflow."""
    n = max(*x.shape, 1)  # the same for both axes, so that they share one scaled copy
    return jnp.sum(x * (1 / n), axis, keepdims=True) * (n / max(x.shape[axis], 1))


class AbstractFactored(AbstractLeafwise[AdafactorState]):
    factored: eqx.AbstractVar[bool]
    min_dim_size_to_factor: eqx.AbstractVar[int]
    decay_rate: eqx.AbstractVar[Any]

    def _axes(self, x: Array) -> tuple[int, int] | None:
        """The longest axis and the next, if `x` is factored over them."""
        if not self.factored or x.ndim < 2:
            return None
        *_, short, long = sorted(range(x.ndim), key=lambda axis: x.shape[axis])
        return (long, short) if x.shape[short] >= self.min_dim_size_to_factor else None

    def _fresh(self, param: Array, momentum: Array | None) -> AdafactorState:
        zeros = zeros_like(param).real
        if (axes := self._axes(param)) is None:
            return AdafactorState(None, None, zeros, momentum)
        return AdafactorState(zeros.sum(axes[0]), zeros.sum(axes[1]), None, momentum)

    def _rescale(
        self,
        grad: Array,
        state: AdafactorState,
        age: Array,
        decay_fn: Callable[..., Any],
        eps: Any,
    ) -> tuple[Array, AdafactorState]:
        def decay(axis: int | None = None) -> Any:
            steps = (
                age if axis is None or not age.ndim else age.max(axis, keepdims=True)
            )
            return decay_fn(jnp.maximum(steps, 0).astype(jnp.int32), self.decay_rate)

        def blended(old: Array, axis: int) -> Array:
            return ema(
                jnp.expand_dims(old, axis), _mean(squares, axis) + eps, decay(axis)
            )

        squares = abs2(grad)
        if (axes := self._axes(grad)) is None:
            v = ema(state.v, squares + eps, decay())
            return grad * rsqrt(v), AdafactorState(None, None, v, state.ema)
        long, short = axes
        row, col = blended(state.v_row, long), blended(state.v_col, short)
        u = grad * (rsqrt(row) * sqrt(_mean(row, short))) * rsqrt(col)
        return u, AdafactorState(row.squeeze(long), col.squeeze(short), None, state.ema)


class Adafactor(AbstractFactored, AbstractRule[AdafactorState]):
    r"""Keep a large matrix's second moment as one row and one column.

    With $\beta = 1 - t^{-d}$ for the `decay_rate` $d$:

    $$r_i \leftarrow \beta r_i + (1 - \beta) \operatorname{mean}_j
    (|g_{ij}|^2 + \epsilon), \qquad c_j \text{ likewise}, \qquad
    u_{ij} = \frac{g_{ij}}{\sqrt{r_i c_j / \operatorname{mean}(r)}}$$

    From Shazeer and Stern, *Adafactor: Adaptive Learning Rates with Sublinear Memory
    Cost*, arXiv 1804.04235.

    Args:
        learning_rate: The learning rate, a number or a schedule. `None` means 1.
        min_dim_size_to_factor: A parameter is factored over its two longest axes if
            both are at least this long. Other parameters keep a full second moment.
        decay_rate: The exponent $d$. The larger it is, the sooner the decay $\beta$ of
            the second moment approaches 1.
        decay_offset: Subtracted from $t$, to restart the decay when fine-tuning.
        multiply_by_parameter_scale: Scale $u$ by the weight's root mean square, or at
            least 0.001, so that the learning rate is relative to the weight's size.
        clipping_threshold: The largest root mean square of $u$.
        momentum: The decay of an average of the steps.
        weight_decay_rate: The fraction of the weight removed at each step. The
            learning rate does not multiply it.
        eps: $\epsilon$, added to each square.
        factored: If false, every parameter keeps a full second moment.
        weight_decay_mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> state = eqopt.Adafactor(0.01).init(jnp.ones((128, 512)))
        >>> state.v_row.shape, state.v_col.shape
        ((128,), (512,))
    """

    learning_rate: NonNegative | None = None
    min_dim_size_to_factor: Index = eqx.field(default=128, static=True)
    decay_rate: NonNegative = 0.8
    decay_offset: Hyper = 0
    multiply_by_parameter_scale: bool = eqx.field(default=True, static=True)
    clipping_threshold: Positive | None = 1.0
    momentum: Fraction | None = None
    _: KW_ONLY
    weight_decay_rate: NonNegative | None = None
    eps: NonNegative = 1e-30
    factored: bool = eqx.field(default=True, static=True)
    weight_decay_mask: Mask = mask_field()

    @property
    def weight_decay(self) -> Any:
        return self.weight_decay_rate

    @property
    def mask(self) -> Mask:
        return self.weight_decay_mask

    def init_leaf(self, param: Array) -> AdafactorState:
        return self._fresh(
            param, None if self.momentum is None else jnp.zeros_like(param)
        )

    def direction(
        self, grad: Array, state: AdafactorState, leaf: Leaf
    ) -> tuple[Step, AdafactorState]:
        age = leaf.t - 1 - self.decay_offset
        u, state = self._rescale(grad, state, age, _power_decay, self.eps)
        if self.clipping_threshold is not None:
            u = clip_to(u, rms(u), self.clipping_threshold)
        if self.multiply_by_parameter_scale:
            u = u * jnp.maximum(leaf._of_param(rms), 1e-3)
        rate = 1.0 if self.learning_rate is None else self.learning_rate
        descent = rate * u
        if self.momentum is not None:
            descent = ema(state.ema, descent, self.momentum)
            state = dataclasses.replace(state, ema=descent)
        return as_step(-descent, rate, leaf.weight_decay), state


class ScaleByFactoredRms(AbstractFactored, AbstractLeafTransform[AdafactorState]):
    """The direction of `Adafactor` before its clipping, as a stage of a `Chain`.

    Args:
        factored: If false, every parameter keeps a full second moment.
        decay_rate: The exponent $d$. The larger it is, the sooner the decay $\beta$ of
            the second moment approaches 1.
        step_offset: Subtracted from the step, to restart the decay.
        min_dim_size_to_factor: A parameter is factored only if two of its axes are at
            least this long.
        epsilon: Added to each square.
        decay_rate_fn: The decay of the averages, from `step - step_offset`, which
            starts at 0, and `decay_rate`.

    Examples:
        >>> import eqopt
        >>> stages = eqopt.ScaleByFactoredRms(), eqopt.ClipByBlockRms(1.0)
        >>> opt = eqopt.Chain(*stages, eqopt.ScaleByLearningRate(1e-3))
    """

    factored: bool = eqx.field(default=True, static=True)
    decay_rate: NonNegative = 0.8
    step_offset: Hyper = 0
    min_dim_size_to_factor: Index = eqx.field(default=128, static=True)
    epsilon: NonNegative = 1e-30
    decay_rate_fn: Callable[[Array, Any], ArrayLike] = eqx.field(
        default=_power_decay, static=True
    )

    def init_leaf(self, param: Array) -> AdafactorState:
        return self._fresh(param, None)

    def direction(
        self, grad: Array, state: AdafactorState, leaf: Leaf
    ) -> tuple[Array, AdafactorState]:
        age = leaf.t - 1 - self.step_offset
        return self._rescale(grad, state, age, self.decay_rate_fn, self.epsilon)
