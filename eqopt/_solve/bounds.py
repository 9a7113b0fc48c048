"""Lower and upper bounds on the parameters."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._numerics.trees import is_none, leaves, nodes, path_names, quoted
from .._typing import KeyPath, PyTree
from .dense import Vector, as_vector


class Box(NamedTuple):
    """A bound of each kind for each parameter, which is infinite where it has none."""

    lower: Vector
    upper: Vector

    def clip(self, w: Vector) -> Vector:
        return jnp.clip(w, self.lower, self.upper)

    def holds(self, w: Vector, step: Vector) -> Bool[Array, " n"]:
        """Which parameters are at a bound that `step` would cross."""
        return (w <= self.lower) & (step <= 0) | (w >= self.upper) & (step >= 0)


def _check_containers(bound: PyTree, weights: PyTree, name: str) -> None:
    """Refuse a bound that goes by position where the model goes by name."""
    parts = nodes(weights)
    for path, x in nodes(bound).items():
        if type(x) in (list, tuple) and isinstance(part := parts.get(path), dict):
            where = f" at {quoted(path)}" if path else ""
            raise TypeError(
                f"The {name} bound is a {type(x).__name__}{where}, but `model` is a "
                f"dict. Give the bound as a dict, with keys from {sorted(part)}."
            )


def _pairs_advice(bounds: Any) -> str:
    """How to rewrite `bounds`, if it has a pair for each parameter."""
    if isinstance(bounds, dict):
        pairs = {
            key: x
            for key, x in bounds.items()
            if isinstance(x, list | tuple) and len(x) == 2
        }
        pairs = pairs or {"width": (0, 1)}
        lower, upper = ({key: x[i] for key, x in pairs.items()} for i in (0, 1))
        return f"To bound parameters by name, write `bounds=({lower}, {upper})`."
    return "For a list of pairs, pass `tuple(zip(*bounds))`."


def _spread(bound: PyTree, weights: PyTree, name: str, default: float) -> PyTree:
    """A bound for each weight. One number may cover a part, and any may be left out."""
    _check_containers(bound, weights, name)
    arrays = {path_names(path) for path in leaves(weights)}
    parts = {path_names(path) for path in nodes(weights)}
    found, _ = jax.tree.flatten_with_path(
        bound,
        lambda path, x: path_names(path) in arrays and isinstance(x, list | tuple),
        is_leaf_takes_path=True,
    )
    for path, _ in found:
        if path_names(path) not in parts:
            raise ValueError(
                f"The {name} bound has {quoted(path)}, which `model` lacks. A bound is "
                "`None`, a number, or a tree like the model."
            )
    given = {path_names(path): x for path, x in found}

    def one(path: KeyPath, weight: Array) -> Array:
        names = path_names(path)
        above = (names[:n] for n in range(len(names) + 1))
        if (x := next((given[key] for key in above if key in given), None)) is None:
            x = complex(default, default) if jnp.iscomplexobj(weight) else default
        elif jnp.iscomplexobj(weight):
            raise TypeError(f"{quoted(path)} is complex, so it can have no bound.")
        elif isinstance(x, list | tuple):
            x = jax.tree.map(lambda y: default if y is None else y, x, is_leaf=is_none)
        x = jnp.asarray(x, weight.dtype)
        pairs = zip(x.shape[::-1], weight.shape[::-1], strict=False)
        if x.ndim > weight.ndim or any(n not in (1, m) for n, m in pairs):
            raise ValueError(
                f"The {name} bound of {quoted(path)} has shape {x.shape}, which does "
                f"not broadcast to {weight.shape}."
            )
        return jnp.broadcast_to(x, weight.shape)

    return jax.tree.map_with_path(one, weights)


def as_box(bounds: Any, weights: PyTree) -> Box | None:
    """The user's `bounds`, or `None` if they bound nothing."""
    if bounds is None:
        return None
    # SciPy's `minimize` takes a list of pairs, which for two parameters would pass.
    is_scipys = isinstance(bounds, list) and any(type(x) is tuple for x in bounds)
    if is_scipys or not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError(
            "`bounds` must be a pair `(lower, upper)`, each of which is `None`, a "
            f"number, or a tree like the model. {_pairs_advice(bounds)}"
        )
    if not jax.tree.leaves(bounds):
        return None
    lower = _spread(bounds[0], weights, "lower", -np.inf)
    upper = _spread(bounds[1], weights, "upper", np.inf)
    message = "A lower bound is above its upper bound, or is NaN"
    for (path, low), high in zip(
        leaves(lower).items(), jax.tree.leaves(upper), strict=True
    ):
        is_sound = jnp.all(low.real <= high.real)
        if not isinstance(is_sound, jax.core.Tracer) and not is_sound:
            raise ValueError(f"{message}, at {quoted(path)}.")
    box = Box(as_vector(lower)[0], as_vector(upper)[0])
    is_sound = jnp.all(box.lower <= box.upper)
    if isinstance(is_sound, jax.core.Tracer):
        return eqx.error_if(box, ~is_sound, f"{message}.")
    return box
