"""The piece of a model that an optimizer is being run on, if it is not the whole.

`in_backward` steps one layer at a time, and `rows` a few rows of a table. The stages
run unchanged on those smaller arrays. Three things that they use are about the whole
model, and so look here: masks and factors that differ along a leaf's leading axis, the
random bits of rounding, and the norm of a tree.

Like an axis name in JAX, the piece is ambient, so that it also reaches a user's own
stage. It is no part of `jit`'s cache key: read it outside any function that is cached.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .._typing import KeyPath, PyTree

Measure: TypeAlias = Callable[[PyTree], Array]


@dataclasses.dataclass(frozen=True)
class Piece:
    """What is known of the arrays that the stages are given.

    Attributes:
        indices: For each leaf that is cut, which entries of its leading axis it has.
        layer: If all the leaves are one layer of a stack, the number of that layer.
        pool: `pool(measure, tree)` is `measure` of the whole of which `tree` is a part.
    """

    indices: Mapping[KeyPath, Int[Array, " n"]] = dataclasses.field(
        default_factory=dict
    )
    layer: Any = 0
    pool: Callable[[Measure, PyTree], Array] = lambda measure, tree: measure(tree)


_WHOLE = Piece()
_current = contextvars.ContextVar("piece", default=_WHOLE)


def current_piece() -> Piece:
    return _current.get()


@contextlib.contextmanager
def working_on(piece: Piece) -> Iterator[None]:
    token = _current.set(piece)
    try:
        yield
    finally:
        _current.reset(token)


def cut(table: Mapping[KeyPath, Any]) -> dict[KeyPath, Any]:
    """Values that broadcast against whole leaves, made to fit the current piece."""
    indices = current_piece().indices

    def fitted(path: KeyPath, x: Any) -> Any:
        if path not in indices or np.shape(x)[:1] in ((), (1,)):
            return x
        return jnp.take(jnp.asarray(x), indices[path], axis=0, mode="clip")

    return {path: fitted(path, x) for path, x in table.items()}
