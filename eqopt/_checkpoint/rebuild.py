"""A saved state, without the optimizer that made it, in a form that `migrate` reads.

`migrate` goes by the classes of states and by the names in paths, and a header has
both. Any other node, such as a layer of the model, comes back as a dict or a tuple.
"""

import ast
import dataclasses
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .._numerics.trees import nodes
from .._precision.quantized import Quantized
from .._protocol.state import AbstractState
from .._typing import PyTree
from .header import Header, dtype_in, shape_in
from .plain import record_class

# One part of a name: quoted, or up to the next dot.
_PART = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^.]+""")
_KEYS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}


def zero_keys(form: str) -> jax.Array | None:
    """An array of this form, if that is of random keys."""
    if (impl := _KEYS.get(dtype_in(form))) is None:
        return None
    return jnp.broadcast_to(jax.random.key(0, impl=impl), shape_in(form))


def stand_ins(header: Header, neighbours: PyTree) -> dict[str, Any]:
    """By name, something like each array: placed as a neighbour of its shape is."""
    placed = {
        x.shape: x.sharding
        for x in jax.tree.leaves(neighbours)
        if isinstance(x, jax.Array) and x.committed
    }

    def stand_in(form: str) -> Any:
        shape, dtype = shape_in(form), dtype_in(form)
        if (keys := zero_keys(form)) is not None:
            return keys
        if shape in placed:
            return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=placed[shape])
        return np.empty(shape, dtype)

    return {name: stand_in(form) for name, form in header["arrays"].items()}


def _state_classes(like: PyTree) -> dict[str, Any]:
    """Those that are loaded. A state of any other class has nowhere to migrate to."""
    found = [AbstractState]
    for cls in found:
        found += cls.__subclasses__()
    others = *vars(optax).values(), *vars(optax.contrib).values()
    found += [
        cls
        for cls in (*others, *map(type, nodes(like).values()))
        if isinstance(cls, type) and issubclass(cls, tuple | AbstractState)
    ]
    return {cls.__name__: cls for cls in found if cls is not tuple}


def rebuilt(header: Header, arrays: dict[str, Any], like: PyTree) -> PyTree:
    """The state that has these `arrays`, for `migrate(..., like)`."""
    classes, root = _state_classes(like), {}
    for name in arrays:
        node = root
        for part in _PART.findall(name):
            node = node.setdefault(part, {})

    def built(name: str, node: dict[str, Any]) -> Any:
        if name in arrays:
            return arrays[name]
        parts = {key: built(f"{name}.{key}".lstrip("."), x) for key, x in node.items()}
        kind = header["classes"].get(name, "")
        if kind == Quantized.__name__:
            return Quantized(parts["codes"], parts["scales"], *header["groups"][name])
        if (cls := classes.get(kind)) and issubclass(cls, AbstractState):
            if joined := header.get("joined", {}).get(name):
                parts["joined"] = tuple(tuple(map(tuple, x)) for x in joined)
            return cls(**{f.name: parts.get(f.name) for f in dataclasses.fields(cls)})
        if cls:
            return cls(*map(parts.get, cls._fields))
        if kind.endswith("State") and all(map(str.isidentifier, parts)):
            return record_class(kind, tuple(parts))(*parts.values())
        if parts and all(map(str.isdigit, parts)):
            return tuple(parts.get(str(i)) for i in range(max(map(int, parts)) + 1))
        return {
            ast.literal_eval(k) if k[0] in "'\"" else k: x for k, x in parts.items()
        }

    return built("", root)
