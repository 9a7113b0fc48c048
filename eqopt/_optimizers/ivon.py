from dataclasses import KW_ONLY
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._fields.checked import resolve_schedules
from .._numerics.arithmetic import bounded
from .._numerics.random import Seed, draw, key_data, standard_normal
from .._numerics.scalars import inner_product, saturated
from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractTreeRule,
    Context,
    Decay,
    Fraction,
    InitContext,
    NonNegative,
    Params,
    Positive,
    Precise,
    Random,
    Updates,
    debias,
    each,
    ema,
    real_zeros_like,
    zeros_like,
)


class IVONState(AbstractCountedState):
    """The averages `mu` of the gradient and `hessian` of the curvature."""

    mu: Updates
    hessian: Precise
    key: Random = None


class IVON(AbstractTreeRule[IVONState]):
    r"""Fit a Gaussian posterior, with the weights as its mean, at about Adam's cost.

    Each weight has the variance $\sigma^2 = 1 / (N (h + \lambda))$. The gradient $g$ is
    taken at $w + e$, for a draw $e$ of that variance, and with $f = g e / \sigma^2$,

    $$h \leftarrow \beta_2 h + (1 - \beta_2) f + \frac{(1 - \beta_2)^2 (h - f)^2}
    {2 (h + \lambda)}, \qquad w \leftarrow w - \eta (h_0 + \lambda)
    \frac{\hat m + \lambda w}{h + \lambda}$$

    where $\hat m$ is the debiased average of $g$. The loss is a mean over examples.
    `sample_params` draws a model from the posterior. IVON takes its gradient itself, so
    it needs the extra argument `value_fn`, which `make_step` passes, or `grad_fn`.

    From Shen et al., arXiv 2402.17641.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        ess: $N$, the effective sample size, which is about the number of examples.
        hess_init: The initial value $h_0$ of the Hessian estimate $h$.
        b1: $\beta_1$, the decay of $m$.
        b2: The decay rate $\beta_2$ of $h$. The curvature is learnt over about
            $1 / (1 - \beta_2)$ steps.
        weight_decay: The weight decay $\lambda$. The prior of every weight has the
            precision $N\lambda$.
        seed: A PRNG key or an integer seed. A `key` passed to `init` overrides it.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> def loss(w):
        ...     return 2 * jnp.sum((w - 3) ** 2)
        >>> opt = eqopt.IVON(0.1, ess=100, b2=0.99)
        >>> w, state, _ = eqopt.run(loss, jnp.zeros(1000), opt, steps=1000)
        >>> print(f"{w.mean():.1f} {state.hessian.mean():.0f}")
        3.0 4
    """

    learning_rate: NonNegative
    ess: Positive
    hess_init: Positive = 1.0
    b1: Decay = 0.9
    b2: Fraction = 0.99999
    weight_decay: NonNegative = 1e-4
    _: KW_ONLY
    seed: Seed = 0

    evaluates_loss: ClassVar[bool] = True

    def init_state(self, context: InitContext) -> IVONState:
        weights = context.weights
        hessian = each(lambda w: real_zeros_like(w) + self.hess_init, weights)
        hessian = each(lambda h, w: h.astype(w.real.dtype), hessian, weights)
        return IVONState(each(zeros_like, weights), hessian)

    def direction(
        self, grads: Updates, state: IVONState, context: Context
    ) -> tuple[PyTree, IVONState]:
        def curvature(g: Array, z: Array, sigma: Array, h: Array) -> Array:
            f = inner_product(g, z) / sigma / (2 if jnp.iscomplexobj(g) else 1)
            change = (1 - self.b2) * (f - h)
            # The second term keeps the variance positive.
            return saturated(h + change + change * (change / (h + decay)) / 2)

        def direction(m: Array, h: Array, w: Array, t: Array) -> Array:
            pull = debias(m, self.b1, t) + decay * w
            return (self.hess_init + decay) * pull / (h + decay)

        decay, weights = self.weight_decay, context.weights
        noise, _ = draw(standard_normal, key_data(context.key), grads)
        sigma = each(self._deviation, state.hessian)
        drawn = each(lambda z, s, w: w + s * z, noise, sigma, weights)
        grads = each(bounded, context.objective.gradient(drawn))
        mu = each(lambda g, m: ema(m, g, self.b1), grads, state.mu)
        hessian = each(curvature, grads, noise, sigma, state.hessian)
        directions = each(direction, mu, hessian, weights, context.ages)
        return context.steps(directions, self.learning_rate), IVONState(mu, hessian)

    def _deviation(self, hessian: Array) -> Array:
        return jax.lax.rsqrt(hessian + self.weight_decay) / self.ess**0.5

    def deviations(self, state: IVONState) -> Params:
        return each(resolve_schedules(self, state.count)._deviation, state.hessian)
