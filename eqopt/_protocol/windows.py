"""The stages that hold gradients back, to step with several together."""

import jax.numpy as jnp
from jaxtyping import ArrayLike

from .._typing import Params, PyTree
from .node import Child, Window
from .walk import walk


def windows(part: Child, model: PyTree) -> list[tuple[Window, Params]]:
    """Each window in `part`, outer ones first, with the weights that it is for."""
    return [
        (window, visit.params)
        for visit in walk(part, model)
        if visit.optimizer and (window := visit.optimizer._window(visit.state))
    ]


def any_open(found: list[tuple[Window, Params]]) -> ArrayLike:
    return jnp.stack([window.is_open for window, _ in found]).any() if found else False
