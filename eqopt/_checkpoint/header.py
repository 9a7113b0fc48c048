"""What a file says about its tree: the name and the form of each part."""

import dataclasses
import json
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.tree_util as jtu

from .._precision.codec import is_quantized
from .._protocol.state import AbstractCountedState
from .._typing import KeyPath, PyTree

Header: TypeAlias = dict[str, dict[str, Any]]
"""For each kind of fact, such as `"classes"`, its value by the name of a path."""

KINDS = "classes", "arrays", "numbers", "groups", "starts", "joined"


def name_of(path: KeyPath) -> str:
    def part(key: Any) -> str:
        text = jtu.keystr((key,), simple=True)
        if not isinstance(key, jtu.DictKey):
            return text
        # Quotes tell "a.b" from a nested key, and "0" from 0. safetensors keeps
        # `__metadata__` for itself.
        plain = key.key == text and text.isidentifier() and text != "__metadata__"
        return text if plain else repr(key.key)

    return ".".join(map(part, path))


def is_under(name: str, prefix: str) -> bool:
    return not prefix or f"{name}.".startswith(f"{prefix}.")


def is_stored(leaf: Any) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def is_number(leaf: Any) -> bool:
    return type(leaf) in (bool, int, float, complex)


def parse_number(text: str) -> bool | int | float | complex:
    """The number with this `repr`. JSON has no NaN, and no complex numbers."""
    if text in ("True", "False"):
        return text == "True"
    if text.lstrip("-").isdigit():
        return int(text)
    return complex(text) if "j" in text else float(text)


def form_of(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}"


def shape_in(form: str) -> tuple[int, ...]:
    """From a form such as `"float32[2, 3]"`."""
    return tuple(json.loads(form[form.rindex("[") :]))


def dtype_in(form: str) -> str:
    return form[: form.rindex("[")]


def describe(tree: PyTree) -> tuple[Header, dict[str, Any]]:
    """The header of `tree`, and its arrays by name."""
    header: Header = {kind: {} for kind in KINDS}
    arrays = {}

    def visit(path: KeyPath, node: Any) -> bool:
        if issubclass(cls := type(node), tuple | eqx.Module) and cls is not tuple:
            header["classes"][name_of(path)] = cls.__name__
        if is_quantized(node):
            static = (f for f in dataclasses.fields(node) if f.metadata.get("static"))
            header["groups"][name_of(path)] = [getattr(node, f.name) for f in static]
        elif isinstance(node, AbstractCountedState):
            if node.start is not None:
                header["starts"][name_of(path)] = list(node.start)
            if node.joined is not None:
                header["joined"][name_of(path)] = [[*map(list, x)] for x in node.joined]
        return False

    for path, leaf in jax.tree.leaves_with_path(tree, visit, is_leaf_takes_path=True):
        if is_number(leaf):
            header["numbers"][name_of(path)] = repr(leaf)
        elif is_stored(leaf):
            if (name := name_of(path)) in arrays:
                raise ValueError(
                    f"Two leaves have the path `{name}`. Give their container distinct "
                    "keys."
                )
            arrays[name], header["arrays"][name] = leaf, form_of(leaf)
    return header, arrays
