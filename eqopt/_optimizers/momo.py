"""Momentum with a Polyak step on a running linear model of the loss."""

from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._numerics.arithmetic import bounded
from .._numerics.scalars import bounded_total, inner_product, scalar, two_totals
from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractTreeRule,
    Context,
    Decay,
    Hyper,
    InitContext,
    NonNegative,
    Params,
    Shared,
    Updates,
    abs2,
    debias,
    divide,
    dot,
    each,
    ema,
    real_zeros_like,
    zeros_like,
)
from ._formulas import NEGLIGIBLE, divide_by_root

Counted = TypeVar("Counted", bound=AbstractCountedState)


class MomoState(AbstractCountedState):
    """Averages of the gradient, the loss and `<g, w>`; and the loss's lower bound."""

    exp_avg: PyTree
    barf: Shared[Float[Array, ""]]
    gamma: Shared[Float[Array, ""]]
    lb: Shared[Float[Array, ""]]


class MomoAdamState(AbstractCountedState):
    """As `MomoState`, with the average squared gradient."""

    exp_avg: PyTree
    exp_avg_sq: PyTree
    barf: Shared[Float[Array, ""]]
    gamma: Shared[Float[Array, ""]]
    lb: Shared[Float[Array, ""]]


class _AbstractMomo(AbstractTreeRule[Counted]):
    learning_rate: eqx.AbstractVar[Any]
    weight_decay: eqx.AbstractVar[Any]
    lower_bound: eqx.AbstractVar[Any]
    adapt_lower_bound: eqx.AbstractVar[bool]

    flattenable: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = False  # each use does
    # The step solves a problem in which every weight decays alike.
    mask: ClassVar[None] = None

    def _scalars(self, weights: Params) -> list[Array]:
        return [scalar(x, weights) for x in (0, 0, self.lower_bound)]

    def _model_step(
        self,
        grads: Updates,
        mean: PyTree,
        directions: Updates,
        state: MomoState | MomoAdamState,
        context: Context,
        decay: Any,
        mass: Any,
    ) -> tuple[PyTree, list[Array]]:
        """The steps and the scalars. The averages' weights add up to `mass`."""
        agreement = context._of_weights(
            lambda w: bounded_total(inner_product, grads, w)
        )
        weights, rate = context.weights, self.learning_rate
        barf = ema(state.barf, context.objective.value, decay)
        gamma = ema(state.gamma, agreement, decay)

        def apart() -> tuple[Array, Array]:
            """The directions enter no branch, for which a CPU would store them."""
            return context._of_weights(lambda w: dot(mean, w)), dot(mean, directions)

        terms = (each(inner_product, mean, x) for x in (weights, directions))
        here, slope = lax.platform_dependent(
            cpu=apart, default=lambda: two_totals(*terms)
        )
        shrink = 1 + rate * self.weight_decay
        height = shrink * (barf - gamma) + here
        bound = self.lower_bound
        if self.adapt_lower_bound:
            lowered = jnp.maximum(height / (2 * mass * shrink), bound)
            bound = jnp.where(height < shrink * mass * state.lb, lowered, state.lb)
        gap = jnp.maximum(height - shrink * mass * bound, 0)
        tau = divide(gap, jnp.where(slope <= NEGLIGIBLE, 0, slope))
        tau = jnp.minimum(rate / mass, tau)
        if self.adapt_lower_bound:
            reached = (barf + here - gamma - tau * slope / 2) / mass
            bound = jnp.maximum(reached, self.lower_bound)
        share = divide(tau, rate)
        directions = each(lambda u: share * u, directions)
        steps = context.steps(directions, rate, self.weight_decay / shrink)
        return steps, [barf, gamma, scalar(bound, weights)]


class Momo(_AbstractMomo[MomoState]):
    r"""Momentum that stops where a model of the loss meets the loss's lower bound.

    It needs the loss, as the extra argument `value`. With averages $m$ of $g$,
    $\bar f$ of the loss and $\gamma$ of $\langle g, w \rangle$, and no weight decay:

    $$w \leftarrow w - \min\left(\eta,
    \frac{(\bar f + \langle m, w \rangle - \gamma - f_*)_+}{\|m\|^2}\right) m$$

    From Schaipp et al., *MoMo: Momentum Models for Adaptive Learning Rates*,
    arXiv 2305.07583.

    Args:
        learning_rate: The largest learning rate, $\eta$.
        beta: The decay of the averages.
        lower_bound: A lower bound $f_*$ on the loss.
        weight_decay: The weight decay, which applies to every parameter.
        adapt_lower_bound: Whether to estimate $f_*$, from `lower_bound` up.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Momo()
        >>> w = jnp.array(2.0)
        >>> print(opt.step(2 * w, w, opt.init(w), value=w**2)[0])
        1.0
    """

    learning_rate: NonNegative = 1.0
    beta: Decay = 0.9
    lower_bound: Hyper = 0.0
    weight_decay: NonNegative = 0.0
    adapt_lower_bound: bool = eqx.field(default=False, static=True)

    reads_age: ClassVar[bool] = False

    def init_state(self, context: InitContext) -> MomoState:
        weights = context.weights
        return MomoState(jax.tree.map(zeros_like, weights), *self._scalars(weights))

    def direction(
        self, grads: Updates, state: MomoState, context: Context
    ) -> tuple[PyTree, MomoState]:
        decay = jnp.where(state.count == 0, 0, scalar(self.beta, grads))
        mean = each(lambda g, m: ema(m, bounded(g), decay), grads, state.exp_avg)
        steps, scalars = self._model_step(grads, mean, mean, state, context, decay, 1)
        return steps, MomoState(mean, *scalars)


class MomoAdam(_AbstractMomo[MomoAdamState]):
    r"""`Momo` along Adam's direction. It needs the extra argument `value`.

    With $D = \sqrt{v / (1 - \beta_2^t)} + \epsilon$, $\rho = 1 - \beta_1^t$, and no
    weight decay:

    $$w \leftarrow w - \min\left(\frac{\eta}{\rho},
    \frac{(\bar f + \langle m, w \rangle - \gamma - \rho f_*)_+}
    {\langle m, m / D \rangle}\right) \frac{m}{D}$$

    Args:
        learning_rate: The largest learning rate, $\eta$.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        eps: A small $\epsilon$ that prevents division by zero.
        lower_bound: $f_*$, a lower bound on the loss.
        weight_decay: The weight decay, which applies to every parameter.
        adapt_lower_bound: Whether to estimate that bound as training goes.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.MomoAdam(10.0)
        >>> w = jnp.array(2.0)
        >>> print(opt.step(2 * w, w, opt.init(w), value=w**2)[0].round(3))
        1.0
    """

    learning_rate: NonNegative = 1e-2
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    lower_bound: Hyper = 0.0
    weight_decay: NonNegative = 0.0
    adapt_lower_bound: bool = eqx.field(default=False, static=True)

    def init_state(self, context: InitContext) -> MomoAdamState:
        weights = context.weights
        return MomoAdamState(
            jax.tree.map(zeros_like, weights),
            jax.tree.map(real_zeros_like, weights),
            *self._scalars(weights),
        )

    def direction(
        self, grads: Updates, state: MomoAdamState, context: Context
    ) -> tuple[PyTree, MomoAdamState]:
        def direction(m: Array, v: Array, t: Array) -> Array:
            one = jnp.ones_like(t)
            # 1, except for a leaf that joined late and has a bias of its own.
            own = debias(one, self.b1, context.t) / debias(one, self.b1, t)
            return divide_by_root(m, debias(v, self.b2, t) * own**2, self.eps * own)

        clamped = each(bounded, grads)
        mean = each(lambda g, m: ema(m, g, self.b1), clamped, state.exp_avg)
        square = each(lambda g, v: ema(v, abs2(g), self.b2), clamped, state.exp_avg_sq)
        directions = each(direction, mean, square, context.ages)
        mass = 1 - self.b1**context.t
        steps, scalars = self._model_step(
            grads, mean, directions, state, context, self.b1, mass
        )
        return steps, MomoAdamState(mean, square, *scalars)
