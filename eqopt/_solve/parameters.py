"""Which numbers of a model are fitted, and those numbers as one vector."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._model.layers import as_reading
from .._model.masks import Mask, picked
from .._model.picks import overlaid
from .._numerics.arrays import cast_like
from .._numerics.trees import dotted, each, leaves, quoted, trainable, without
from .._typing import KeyPath, PyTree
from .dense import Vector, as_vector


def _as_array(path: KeyPath, x: Any) -> Any:
    """A Python float is a parameter, unless it is a setting inside a Module."""
    if isinstance(x, eqx.nn.State):
        raise TypeError(
            f"`model` has an `eqx.nn.State` at {quoted(path)}, which is no parameter. "
            "Pass it in `args`."
        )
    is_number = eqx.is_array_like(x) and np.ndim(x) == 0
    if is_number and jnp.issubdtype(jnp.result_type(x), jnp.integer):
        raise TypeError(
            f"`model` has an integer at {quoted(path)}, which cannot be fitted. Write "
            "it as a float, such as 1.0. If it is no parameter, pass it in `args`."
        )
    return jnp.asarray(x) if isinstance(x, float | complex) else x


class Parameters:
    """The fitted part of a model.

    Attributes:
        weights: The leaves that are fitted, with `None` in place of all else.
        start: Their values as one real vector.
    """

    def __init__(self, model: PyTree, frozen: Mask = False):
        self._model = jax.tree.map_with_path(
            _as_array, model, is_leaf=lambda x: isinstance(x, eqx.Module | eqx.nn.State)
        )
        picks = picked(frozen, self._model)
        whole = {path for path, pick in picks.items() if pick is True}
        self._parts = {path: picks[path] for path in picks.keys() - whole}
        whole |= as_reading(self._model).untrainable
        self.weights = each(jnp.asarray, without(trainable(self._model), whole))
        for path, x in leaves(self.weights).items():
            if x.dtype.itemsize < 4:
                raise TypeError(
                    f"`model` has {x.dtype} at {quoted(path)}, which is too coarse to "
                    "tell whether a fit has converged. Cast it to float32 or float64."
                )
        self.start, self.as_tree = as_vector(self.weights)
        if not self.start.size:
            raise ValueError(
                "`model` has no floating-point array to fit. In an `eqx.Module`, make "
                "each parameter an array with `jnp.asarray`."
            )

    def model_at(self, w: Vector) -> PyTree:
        weights = each(cast_like, self.as_tree(w), self.weights)
        return eqx.combine(overlaid(self._parts, self.weights, weights), self._model)

    def marked(self, tree: PyTree, mark: int) -> PyTree:
        """`tree`, which is like `weights`, with `mark` for each frozen element."""
        return overlaid(self._parts, each(lambda _: mark, tree), tree)


def elements(weights: PyTree) -> Iterator[tuple[str, KeyPath, tuple[int, ...]]]:
    """The name, leaf and index of each number, in the order of the vector."""
    for path, x in leaves(weights).items():
        for index in np.ndindex(x.shape):
            subscript = str(list(index)) if index else ""
            yield dotted(path) + subscript or "model", path, index
