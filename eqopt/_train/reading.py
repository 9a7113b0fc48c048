"""Checking how the optimizer reads the model against how the loss uses it."""

from collections.abc import Callable

from jaxtyping import Array

from .._protocol.walk import Child
from .._typing import PyTree


def check_reading(top: Child, model: PyTree, loss: Callable[[PyTree], Array]) -> None:
    """Called once while a training step is traced."""
