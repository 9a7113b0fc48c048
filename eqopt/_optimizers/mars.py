import dataclasses
from dataclasses import KW_ONLY
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from .._bases.leaf import AbstractLeafwise, Leaf
from .._core.call import Call
from .._core.fields import Decay, NonNegative, resolve_schedules
from .._core.masks import Mask, chosen, mask_field
from .._core.norm import clip_to, norm
from .._core.state import AbstractCountedState
from .._core.tail import Tail
from .._core.trees import only
from .._typing import PyTree
from ..select import matrices
from .adam import adam


class MARSState(AbstractCountedState):
    """Adam's `mu` and `nu`, and each matrix's last gradient, `previous_gradient`."""

    mu: PyTree
    nu: PyTree
    previous_gradient: PyTree


class MARS(AbstractLeafwise[MARSState]):
    r"""`AdamW` on a clipped gradient whose variance is reduced by the one before.

    $$c = g_t + \gamma \frac{\beta_1}{1 - \beta_1} (g_t - g_{t-1}), \qquad
    u = \operatorname{adam}\left(\frac{c}{\max(1, \|c\|)}\right), \qquad g_0 = 0$$

    The norm is per leaf, so the steps depend on the scale of the loss. Leaves outside
    `select.matrices` take plain Adam's direction.

    This is the one-gradient variant from Yuan et al., *MARS: Unleashing the Power of
    Variance Reduction for Training Large Models*, arXiv 2411.10438.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.MARS(3e-3, weight_decay=0.1)
    """

    learning_rate: NonNegative
    b1: Decay = 0.95
    b2: Decay = 0.99
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    gamma: NonNegative = 0.025
    _: KW_ONLY
    mask: Mask = mask_field()

    _descends: ClassVar[bool | None] = True

    def init_leaf(self, param: Array) -> MARSState:
        return MARSState(*map(jnp.zeros_like, (param, param.real, param)))

    def direction(
        self, grad: Array, state: MARSState, leaf: Leaf
    ) -> tuple[Array, MARSState]:
        c, previous = grad, state.previous_gradient
        if previous is not None:
            c = grad + self.gamma * self.b1 / (1 - self.b1) * (grad - previous)
            c, previous = clip_to(c, norm(c), 1.0), grad
        u, mu, nu = adam(c, state, leaf.t, self.b1, self.b2, self.eps)
        return u, MARSState(mu, nu, previous)

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> MARSState:
        Tail.of(self, params, model)  # a mask that does not fit fails now
        state = self._init_leaves(params)
        previous = only(state.previous_gradient, chosen(matrices, model))
        return dataclasses.replace(state, previous_gradient=previous)

    def _apply(
        self, grads: PyTree, state: MARSState, params: PyTree, call: Call
    ) -> tuple[PyTree, MARSState]:
        rule = resolve_schedules(self, state.count)
        return rule._apply_leaves(
            grads, state, params, call, Tail.during(call, rule, params)
        )
