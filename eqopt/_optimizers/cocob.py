from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractRule,
    Leaf,
    Mask,
    NonNegative,
    Precise,
    Sensitive,
    Step,
    divide,
    mask_field,
)
from ._formulas import as_step, capped_sum, componentwise, coupled


class COCOBState(AbstractCountedState):
    r"""In the notation of `COCOB`, and in order: $w_0$, $\theta$, $L$, $G$ and $R$."""

    init_particles: Precise
    cumulative_gradients: PyTree
    scale: Sensitive
    subgradients: PyTree
    reward: Sensitive


class COCOB(AbstractRule[COCOBState]):
    r"""Bet a fraction of each weight's winnings on its gradient, with no learning rate.

    With $c = \eta (g + \lambda w)$, and $L$ starting at `eps`:

    $$L \leftarrow \max(L, |c|), \qquad G \leftarrow G + |c|, \qquad
    R \leftarrow \max(R - c (w - w_0), 0), \qquad \theta \leftarrow \theta - c$$

    $$w \leftarrow w_0 + \frac{\theta}{\max(G + L, \alpha L)} (1 + R / L)$$

    From Orabona and Tommasi, *Training Deep Networks without Learning Rates Through
    Coin Betting*, arXiv 1705.07795.

    Args:
        learning_rate: $\eta$, a factor on the gradient. Leave it at 1.
        alpha: The larger this $\alpha$ is, the smaller the first steps are.
        eps: The initial value of $L$.
        weight_decay: $\lambda$, an L2 penalty.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.COCOB()
    """

    learning_rate: NonNegative = 1.0
    alpha: NonNegative = 100.0
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    flattenable: ClassVar[bool] = True
    reads_age: ClassVar[bool] = False

    def init_leaf(self, param: Array) -> COCOBState:
        scale = componentwise(lambda x: jnp.full_like(x, self.eps), param)
        theta, total, reward = (jnp.zeros_like(param) for _ in range(3))
        return COCOBState(jnp.copy(param), theta, scale, total, reward)

    def _stake(self, state: COCOBState) -> Array:
        limit = jnp.maximum(state.subgradients + state.scale, self.alpha * state.scale)
        fraction = divide(state.cumulative_gradients, limit)
        # It ends in a division, so that XLA stores the stake, and not its two factors.
        return divide(fraction, divide(state.scale, state.scale + state.reward))

    def _bet(self, c: Array, state: COCOBState) -> tuple[Array, COCOBState]:
        # Only the change in the bet is applied, so an edit to the weight survives.
        last = self._stake(state)
        theta = state.cumulative_gradients - c
        scale = jnp.maximum(state.scale, jnp.abs(c))
        total = state.subgradients + jnp.abs(c)
        reward = capped_sum(jnp.maximum(state.reward - c * last, 0))
        state = COCOBState(state.init_particles, theta, scale, total, reward)
        return self._stake(state) - last, state

    def direction(
        self, grad: Array, state: COCOBState, leaf: Leaf
    ) -> tuple[Step, COCOBState]:
        c = (self.learning_rate * coupled(grad, leaf)).astype(grad.dtype)
        update, state = componentwise(self._bet, c, state)
        return as_step(update, self.learning_rate), state
