"""Fitting what was saved to the tree that is asked for, `like`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, GetAttrKey

from .._numerics.trees import is_none, leaves
from .._precision.codec import is_quantized
from .._precision.quantized import Quantized
from .._protocol.starts import with_starts
from .._protocol.state import AbstractCountedState
from .._typing import KeyPath, PyTree
from .arrays import decode
from .header import (
    Header,
    describe,
    is_number,
    is_stored,
    is_under,
    name_of,
    parse_number,
    shape_in,
)


class Misfit(ValueError):
    """What was saved has other classes or arrays than `like`.

    Attributes:
        lines: Each difference, in words.
    """

    lines: Sequence[str] = ()


class Saved(NamedTuple):
    """A saved tree.

    Attributes:
        source: Where it is, for messages.
        get: Reads one array, by name.
        is_part: Whether what falls in the holes of `like` is to be left out.
    """

    source: str
    header: Header
    get: Callable[[str], np.ndarray]
    is_part: bool = False


def header_at(header: Header, prefix: str) -> Header:
    """The header of the tree at `prefix`."""
    return {
        kind: {
            name.removeprefix(prefix).removeprefix("." if prefix else ""): x
            for name, x in facts.items()
            if is_under(name, prefix)
        }
        for kind, facts in header.items()
    }


def part_of(saved: Saved, prefix: str) -> Saved:
    """The tree at `prefix`."""
    header = header_at(saved.header, prefix)
    if not any(header.values()):
        names = (name for facts in saved.header.values() for name in facts)
        tops = sorted({name.partition(".")[0] for name in names} - {""})
        raise ValueError(
            f"`prefix` is {prefix!r}, but {saved.source} has nothing there. Its paths "
            f"begin with {', '.join(map(repr, tops[:8]))}."
        )

    def get(name: str) -> np.ndarray:
        return saved.get(".".join(filter(None, (prefix, name))))

    return Saved(saved.source, header, get, is_part=True)


def _outside_holes(header: Header, like: PyTree) -> Header:
    holes = {
        name_of(at) for at, x in jax.tree.leaves_with_path(like, is_none) if x is None
    }

    def is_wanted(name: str) -> bool:
        parts = name.split(".")
        return holes.isdisjoint(".".join(parts[: n + 1]) for n in range(len(parts)))

    return {
        kind: {name: x for name, x in facts.items() if is_wanted(name)}
        for kind, facts in header.items()
    }


def as_saved(header: Header, like: PyTree) -> PyTree:
    """`like`, with what a fresh state cannot know of the saved one.

    That is which leaves joined late, and how the compressed arrays are grouped.
    """
    forms = header["arrays"]

    def start(path: KeyPath, state: AbstractCountedState) -> dict[str, Any] | None:
        def entry(key: str) -> Any:
            name = name_of((*path, GetAttrKey("start"), DictKey(key)))
            shape, count = shape_in(forms[name]), state.count
            fresh = (state.start or {}).get(key, count)
            return fresh if shape == fresh.shape else jnp.zeros(shape, count.dtype)

        keys = header["starts"].get(name_of(path))
        return None if keys is None else {key: entry(key) for key in keys}

    def regrouped(path: KeyPath, x: Any) -> Any:
        if not is_quantized(x) or not (layout := header["groups"].get(name_of(path))):
            return x
        shape = shape_in(forms[name_of((*path, GetAttrKey("scales")))])
        scales: Any = x.scales
        if shape != scales.shape:
            scales = jax.ShapeDtypeStruct(shape, scales.dtype)
        return Quantized(x.codes, scales, *layout)

    like = with_starts(like, start)
    return jax.tree.map_with_path(regrouped, like, is_leaf=is_quantized)


def differences(header: Header, like: PyTree) -> list[str]:
    """In words, each class and array of `like` that was saved otherwise, or not."""
    wanted = describe(like)[0]
    return [
        f"`{name or '(root)'}`: {header[kind].get(name, 'nothing')} in the file, "
        f"{wanted[kind].get(name, 'nothing')} in `like`"
        for kind in ("classes", "arrays")
        for name in wanted[kind] | header[kind]
        if header[kind].get(name) != wanted[kind].get(name)
    ] + [
        f"`{name or '(root)'}`: `Flatten` has joined other leaves in `like`"
        for name, leaves in header.get("joined", {}).items()
        if wanted["joined"].get(name, leaves) != leaves
    ]


def listed(title: str, lines: list[str]) -> str:
    """A title, and the first few lines under it."""
    more = [f"and {len(lines) - 5} more"] if len(lines) > 5 else []
    return "\n  ".join([title, *lines[:5], *more])


def _advice(header: Header, like: PyTree) -> str:
    saved = header["arrays"].keys()
    wanted = {name_of(path) for path, x in leaves(like).items() if is_stored(x)}
    holders = {x.partition(".")[0] for x in saved if x.partition(".")[2] in wanted}
    if len(holders) == 1 and saved.isdisjoint(wanted):
        return f"To load only that part of the file, pass `prefix={min(holders)!r}`."
    if saved and saved < wanted:
        return (
            "The file has only some of these arrays, as after `checkpoint_frozen=False`"
            ". Put `None` in `like` for the others, as `eqx.filter` does, and join the "
            "result to the model with `eqx.combine`. For a model or an optimizer that "
            "has changed, load first and then call `eqopt.migrate`."
        )
    return (
        "Build `like` as the saved tree was built. To change the model or the "
        "optimizer, load first and then call `eqopt.migrate`."
    )


def fitted(source: str, header: Header, like: PyTree) -> PyTree:
    """`as_saved`, which must then have the saved classes and arrays."""
    like = as_saved(header, like)
    if found := differences(header, like):
        title = f"{source} does not fit `like`:"
        error = Misfit(f"{listed(title, found)}\n{_advice(header, like)}")
        error.lines = found
        raise error
    return like


def read(saved: Saved, like: PyTree) -> PyTree:
    """`like` with the saved arrays, and the saved numbers where both have one."""
    numbers = saved.header.get("numbers", {})

    def leaf(path: KeyPath, x: Any) -> Any:
        name = name_of(path)
        if is_stored(x):
            return decode(name, saved.get(name), x)
        return parse_number(numbers[name]) if is_number(x) and name in numbers else x

    header = _outside_holes(saved.header, like) if saved.is_part else saved.header
    return jax.tree.map_with_path(leaf, fitted(saved.source, header, like))
