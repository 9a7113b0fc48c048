"""Putting fresh values into a state, for some layers, rows or elements of a leaf."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from .._model.layout import Layout
from .._model.lining import lined_up
from .slots import Slot
from .state import Role


def _of_layers(pick: Any, layout: Layout | None) -> Array:
    """Whether each layer is picked whole."""
    if layout is None or not layout.stacked:
        return jnp.all(pick)
    whole = jnp.all(pick, range(layout.stacked, pick.ndim))
    return jnp.broadcast_to(whole, layout.stack)


def pick_in(slot: Slot, pick: Any, weight: Array, layout: Layout | None) -> Any:
    """`pick`, which broadcasts against `weight`, made to do so against `slot`.

    A summary, such as a row's mean or a matrix's factor, is picked if all of the
    elements that it stands for are.
    """
    if jnp.ndim(pick) == 0:
        return pick
    shape = jnp.shape(slot.array)
    if shape == weight.shape:  # as a factor of a square matrix is, by chance
        is_matrix = layout is not None and layout.kind == "matrix"
        if slot.declared.role is not Role.SUMMARY or not is_matrix:
            return pick
    elif len(shape) == weight.ndim:
        pooled = [axis for axis, n in enumerate(weight.shape) if shape[axis] != n]
        if all(shape[axis] == 1 for axis in pooled):
            return jnp.all(pick, pooled, keepdims=True)
    pick = _of_layers(pick, layout)
    # The slot's leading axes count the layers, or else its first counts their matrices.
    if shape[: pick.ndim] != pick.shape:
        pick = jnp.repeat(pick, shape[0] // math.prod(pick.shape))
    return lined_up(pick, len(shape))
