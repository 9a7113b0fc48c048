"""What a run still owes the model when its steps are over."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ..._inspect.eval_params import without_detours
from ..._numerics.memory import fetched, returned
from ..._numerics.trees import nodes, trainable
from ..._protocol.optimizer import AbstractOptimizer
from ..._protocol.walk import Child
from ..._protocol.windows import Window, windows
from ..._wrappers.sam import SAMState
from ..carry import Carry
from .processes import to_host


def windows_of(opt: AbstractOptimizer[Any], carry: Carry) -> list[Window]:
    top = Child(opt, carry.state, trainable(carry.model))
    return [window for window, _ in windows(top, carry.model)]


def has_open_window(opt: AbstractOptimizer[Any], carry: Carry) -> bool:
    """Whether gradients have been accumulated that no step has applied."""
    return any(to_host(window.is_open).any() for window in windows_of(opt, carry))


def descended(opt: AbstractOptimizer[Any], carry: Carry) -> Carry:
    """`carry` as it was before an ascent that `SAM` has not finished."""

    def is_climbing(x: Any) -> bool:
        return isinstance(x, SAMState) and bool(to_host(x.steps_since_sync).any())

    def rested(x: Any) -> Any:
        if not is_climbing(x):
            return x
        zero = returned(jnp.zeros_like(fetched(x.steps_since_sync)), x.steps_since_sync)
        return dataclasses.replace(x, steps_since_sync=zero)

    if not any(map(is_climbing, nodes(carry.state).values())):
        return carry
    model = without_detours(opt, carry.state, carry.model)
    return Carry(
        model, carry.layers, jax.tree.map(rested, carry.state, is_leaf=is_climbing)
    )
