"""Gradient accumulation: the stages that hold gradients back, to step with several."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from .._typing import Params, PyTree
from .walk import Child, walk


class Window(NamedTuple):
    """Whether a stage holds gradients that it has not stepped with, and their loss."""

    is_open: Bool[Array, ""]
    value: Float[Array, ""]


@runtime_checkable
class Accumulates(Protocol):
    """A stage that ends its window when it gets the extra argument `flush=True`."""

    def _window(self, state: Any) -> Window | None: ...


def windows(child: Child, model: PyTree) -> list[tuple[Window, Params]]:
    """Each window in `child`, outer ones first, with the weights that it is for."""
    return [
        (window, visit.params)
        for visit in walk(child, model)
        if isinstance(visit.optimizer, Accumulates)
        and (window := visit.optimizer._window(visit.state))
    ]


def any_open(found: list[tuple[Window, Params]]) -> ArrayLike:
    return jnp.stack([window.is_open for window, _ in found]).any() if found else False
