"""Plain data as bytes: what pickle would be used for, but loading runs no code.

The bytes are a line of JSON and then the arrays' memory. In the JSON, whatever JSON
lacks is a list that starts with the name of its kind.
"""

import collections
import functools
import json
import sys
from typing import Any

import jax
import numpy as np

from .._numerics.trees import dotted
from .._typing import PyTree

_ATOMS = type(None), bool, int, float, str


@functools.cache
def record_class(name: str, fields: tuple[str, ...]) -> Any:
    """A named tuple that stands in for a class of which only the names are known."""
    return collections.namedtuple(name, fields, rename=True)


def is_tensor(x: Any) -> bool:
    """Whether `x` is PyTorch's, which cannot be unless the program has imported it."""
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def children(node: Any) -> tuple[dict[str, Any], Any]:
    """What is directly inside a node of a tree, by name, and the node's structure."""
    pairs, structure = jax.tree.flatten_with_path(node, lambda x: x is not node)
    return {dotted(path): child for path, child in pairs}, structure


def as_plain(tree: PyTree) -> Any:
    """`tree`, with named tuples for its classes and text for what `dumps` refuses."""
    if isinstance(tree, np.ndarray | np.generic):
        return tree.astype(str) if tree.dtype == object else tree
    if type(tree) in _ATOMS:
        return tree
    if isinstance(tree, dict):
        return {as_plain(key): as_plain(x) for key, x in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(as_plain, tree))
    if jax.tree_util.all_leaves([tree]):
        return str(tree)
    inside, name = children(tree)[0], type(tree).__name__
    record = record_class(name if name.isidentifier() else "Record", tuple(inside))
    return record(*map(as_plain, inside.values()))


def dumps(data: Any) -> bytes:
    """Numbers, text, bytes, arrays and tensors, in lists, tuples and dicts.

    Raises:
        TypeError: For anything else.
    """
    memory = bytearray()

    def encoded(x: Any) -> Any:
        if type(x) in _ATOMS:
            return x
        if isinstance(x, dict):
            return ["dict", *([encoded(key), encoded(y)] for key, y in x.items())]
        if type(x) in (list, tuple):
            return [type(x).__name__, *map(encoded, x)]
        if isinstance(x, tuple):
            inside = children(x)[0]
            return ["record", type(x).__name__, [*inside], *map(encoded, x)]
        if isinstance(x, bytes):
            return ["bytes", encoded(np.frombuffer(x, np.uint8))]
        if isinstance(x, np.generic):
            return ["scalar", encoded(np.asarray(x))]
        if is_tensor(x):
            return ["tensor", encoded(x.numpy(force=True))]
        if not isinstance(x, np.ndarray) or x.dtype.hasobject or x.dtype.names:
            raise TypeError(f"A {type(x).__name__} is not plain data.")
        start = len(memory)
        memory.extend(x.tobytes())
        return ["array", str(x.dtype), x.shape, start, len(memory)]

    return json.dumps(encoded(data)).encode() + b"\n" + memory


def loads(saved: bytes) -> Any:
    """What `dumps` was given. Tensors are NumPy arrays if PyTorch is not imported."""
    text, _, memory = saved.partition(b"\n")

    def decoded(x: Any) -> Any:
        match x:
            case ["dict", *pairs]:
                return {decoded(key): decoded(y) for key, y in pairs}
            case ["list", *items]:
                return list(map(decoded, items))
            case ["tuple", *items]:
                return tuple(map(decoded, items))
            case ["record", name, fields, *items]:
                return record_class(name, tuple(fields))(*map(decoded, items))
            case ["bytes", array]:
                return decoded(array).tobytes()
            case ["scalar", array]:
                return decoded(array)[()]
            case ["tensor", array]:
                torch = sys.modules.get("torch")
                return torch.from_numpy(decoded(array)) if torch else decoded(array)
            case ["array", dtype, shape, start, end]:
                return np.frombuffer(memory[start:end], dtype).reshape(shape).copy()
            case _:
                return x

    return decoded(json.loads(text))
