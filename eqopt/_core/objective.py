"""The loss, for stages that get it among their extra arguments."""

import inspect
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._typing import PyTree
from .call import Call
from .scalars import scalar


def loss_value(call: Call, stage: object) -> ArrayLike:
    """The extra argument `value`, which `stage` needs."""
    value = call.need_extra(stage, "value")
    if jnp.shape(value) != ():
        raise ValueError(
            f"{type(stage).__name__}: `value` must be a scalar, but has shape "
            f"{jnp.shape(value)}. Take its mean."
        )
    return value


def objective(
    call: Call, stage: object, params: PyTree, name: str = "value_fn"
) -> Callable[[PyTree], Array]:
    """The loss as a function of `params` alone, in at least float32.

    As in Optax, it is passed the other extra arguments that its signature names.
    """
    keywords = list(inspect.signature(call.need_extra(stage, name)).parameters)[1:]
    kwargs = {key: call.extra[key] for key in keywords if key in call.extra}
    fn = call.extra_for(params)[name]
    return lambda weights: scalar(fn(weights, **kwargs), params)
