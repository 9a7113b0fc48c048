"""Storing a float32 result in a 16-bit weight.

A step is often under half the spacing of bfloat16's values, so rounding to the nearest
one would drop it, and training would stall. Unless a wrapper says otherwise, a weight
is rounded up or down at random, and is right on average.

That takes no state: the random bits are a hash of the step's number, the leaf's
position and the element's index. It happens where a stage writes the weight, and so
inside any branch that skips the step.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._numerics.arrays import cast_like, checksum, is_narrow, placed
from .._numerics.rounding import fold, round_randomly
from .._typing import OptState, Params
from .state import AbstractCountedState
from .walk import Child, walk


def _counts(optimizer: Any, state: OptState) -> list[Array]:
    """The step counts, but for a guard's, so that a skipped step changes no bit."""
    found = []
    for stage, own, *_ in walk(Child(optimizer, state, None), None):
        if stage is None or stage.guards:
            continue
        if isinstance(own, AbstractCountedState):
            found.append(own.count)
        elif stage.descends is None:  # Optax's
            scalars = (x for x in jax.tree.leaves(own) if x.ndim == 0)
            found += [x for x in scalars if x.dtype == jnp.int32]
    return found


def step_salt(optimizer: Any, state: OptState, params: Params) -> Array | None:
    """What makes this step's random bits differ from the last's, if it needs any."""
    if not any(map(is_narrow, jax.tree.leaves(params))):
        return None
    counts = _counts(optimizer, state)
    # A stateless rule, such as `optax.sgd`, shows that it has stepped only in those.
    number = functools.reduce(jnp.maximum, counts) if counts else checksum(params)
    return fold(number, "write")


def stored(value: Array, weight: Array, salt: Array | None, index: Any) -> Array:
    """`value` in the dtype of `weight`, which is leaf `index` of its tree."""
    if salt is None or not is_narrow(weight) or jnp.result_type(value) == weight.dtype:
        return cast_like(value, weight)
    if weight.dtype.itemsize != 2:
        raise ValueError(
            f"A weight of {weight.dtype} is too coarse to train. Keep it in bfloat16 "
            "and cast it in the forward pass, `Freeze` it, or wrap the optimizer in "
            "`RoundToNearest`."
        )
    value = placed(jnp.real(value).astype(jnp.float32), weight)
    return cast_like(round_randomly(value, weight.dtype, fold(salt, index)), weight)
