"""What D-Adaptation and Prodigy share: Adam, scaled by an estimated distance."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._bases.leaf import Counted
from .._bases.tree import AbstractGlobal, real_zeros_like
from .._core.arrays import zeros_like
from .._core.fields import DECAY
from .._core.numerics import debias
from .._core.scalars import scalar
from .._typing import PyTree


class AbstractDistanceAdam(AbstractGlobal[Counted]):
    learning_rate: eqx.AbstractVar[Any]
    betas: eqx.AbstractVar[tuple[Any, Any]]
    estim_lr0: eqx.AbstractVar[Any]
    weight_decay_mask: eqx.AbstractVar[Any]

    def __check_init__(self) -> None:
        betas = self.betas if isinstance(self.betas, tuple) else ()  # checked later
        if any(isinstance(b, int | float) and b not in DECAY for b in betas):
            raise ValueError(
                f"{type(self).__name__}: `betas` must each be {DECAY.text}, but got "
                f"{self.betas}."
            )

    @property
    def mask(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.weight_decay_mask

    def _betas(self, count: Array) -> list[Any]:
        return [beta(count) if callable(beta) else beta for beta in self.betas]

    def _rate(self, distance: Array, count: Array, t: Array) -> Array:
        """The learning rate on step `t`, which takes in Adam's bias correction."""
        b1, b2 = self._betas(count)
        rate = debias(distance * self.learning_rate, b1, t)
        return rate / jnp.sqrt(debias(jnp.ones_like(t), b2, t))

    def _fresh(self, weights: PyTree) -> dict[str, PyTree]:
        return dict(
            exp_avg=jax.tree.map(zeros_like, weights),
            exp_avg_sq=jax.tree.map(real_zeros_like, weights),
            grad_sum=jax.tree.map(zeros_like, weights),
            estim_lr=scalar(self.estim_lr0, weights),
            numerator_weighted=scalar(0, weights),
        )
