"""What the wrappers that read or revise a `Step` share."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._numerics.scalars import scalar
from ..extend import Layout, Step, by_layer


def direction_to(moved: Array, weight: Array, rate: Any) -> Array:
    """What takes `weight` to `moved`, so that wrappers of steps can go outside."""
    return jnp.where(rate == 0, 0, (weight - moved) / jnp.where(rate == 0, 1, rate))


def layer_zeros(weight: Array, layout: Layout | None) -> Array:
    """A zero for the leaf, or for each layer of a stack."""
    return by_layer(lambda w: scalar(0, w), layout)(weight)


def layer_rates(step: Step, like: Array) -> Array:
    """The largest rate in each layer, given such an array of `layer_zeros`."""
    ndim = step.direction.ndim
    rate = lax.broadcast_to_rank(jnp.asarray(step.learning_rate), ndim)
    return jnp.zeros_like(like) + rate.max(range(like.ndim, ndim)).astype(like.dtype)
