"""What D-Adaptation and Prodigy share: Adam, scaled by an estimated distance."""

from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._fields.checked import DECAY
from .._numerics.scalars import scalar
from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractTreeRule,
    Params,
    debias,
    real_zeros_like,
    zeros_like,
)

Counted = TypeVar("Counted", bound=AbstractCountedState)


class AbstractDistanceAdam(AbstractTreeRule[Counted]):
    learning_rate: eqx.AbstractVar[Any]
    betas: eqx.AbstractVar[tuple[Any, Any]]
    estim_lr0: eqx.AbstractVar[Any]
    weight_decay_mask: eqx.AbstractVar[Any]

    flattenable: ClassVar[bool] = True

    def __check_init__(self) -> None:
        betas = self.betas if isinstance(self.betas, tuple) else ()  # checked later
        if any(isinstance(b, int | float) and b not in DECAY for b in betas):
            raise ValueError(
                f"{type(self).__name__}: `betas` must each be {DECAY.text}, but got "
                f"{self.betas}."
            )

    @property
    def mask(self) -> Any:
        return self.weight_decay_mask

    def metrics(self, state: Any) -> dict[str, ArrayLike]:
        return {"effective_learning_rate": self.learning_rate * state.estim_lr}

    def _betas(self, count: Array) -> list[Any]:
        return [beta(count) if callable(beta) else beta for beta in self.betas]

    def _rate(self, distance: Array, count: Array, t: Array) -> Array:
        """The learning rate on step `t`, which takes in Adam's bias correction."""
        b1, b2 = self._betas(count)
        rate = debias(distance * self.learning_rate, b1, t)
        return rate / jnp.sqrt(debias(jnp.ones_like(t), b2, t))

    def _fresh(self, weights: Params) -> dict[str, PyTree]:
        return dict(
            exp_avg=jax.tree.map(zeros_like, weights),
            exp_avg_sq=jax.tree.map(real_zeros_like, weights),
            grad_sum=jax.tree.map(zeros_like, weights),
            estim_lr=scalar(self.estim_lr0, weights),
            numerator_weighted=scalar(0, weights),
        )
