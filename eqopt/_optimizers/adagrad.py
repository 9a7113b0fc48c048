from dataclasses import KW_ONLY
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractLeafTransform,
    AbstractLeafwise,
    AbstractRule,
    Leaf,
    Mask,
    NonNegative,
    abs2,
    mask_field,
)
from ._formulas import capped_sum, rsqrt


class AdagradState(AbstractCountedState):
    """`sum_of_squares` adds up every squared gradient so far."""

    sum_of_squares: PyTree


class AbstractAdagrad(AbstractLeafwise[AdagradState]):
    initial_accumulator_value: eqx.AbstractVar[Any]
    eps: eqx.AbstractVar[Any]

    flattenable: ClassVar[bool] = True
    reads_age: ClassVar[bool] = False

    def init_leaf(self, param: Array) -> AdagradState:
        return AdagradState(jnp.full_like(param.real, self.initial_accumulator_value))

    def direction(
        self, grad: Array, state: AdagradState, leaf: Leaf
    ) -> tuple[Array, AdagradState]:
        total = state.sum_of_squares + abs2(grad)
        return grad * rsqrt(total, self.eps), AdagradState(capped_sum(total))


class Adagrad(AbstractAdagrad, AbstractRule[AdagradState]):
    r"""Divide the gradient by the root of the sum of all its squares so far.

    $$s \leftarrow s + |g|^2, \qquad u = \frac{g}{\sqrt{s + \epsilon}}$$

    From Duchi et al., *Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization*, 2011.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        initial_accumulator_value: Where the sum of squares starts.
        eps: A small $\epsilon$ that prevents division by zero.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Adagrad(0.1)
    """

    learning_rate: NonNegative
    initial_accumulator_value: NonNegative = 0.1
    eps: NonNegative = 1e-7
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    scales_like: ClassVar[str | None] = "adam"


class ScaleByRss(AbstractAdagrad, AbstractLeafTransform[AdagradState]):
    r"""The direction of `Adagrad`, as a stage of a `Chain`.

    Args:
        initial_accumulator_value: Where the sum of squares starts.
        eps: A small $\epsilon$ that prevents division by zero.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Chain(eqopt.ScaleByRss(), eqopt.ScaleByLearningRate(1e-3))
    """

    initial_accumulator_value: NonNegative = 0.1
    eps: NonNegative = 1e-7
