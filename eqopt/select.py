"""Selectors: say which leaves of a model an optimizer or a mask applies to.

Selecting a submodule selects every leaf under it. Join selectors with `&`, `|` and `~`.

Examples:
    >>> import equinox as eqx, eqopt
    >>> from eqopt import select
    >>> decayed = select.type(eqx.nn.Linear) & select.matrices & ~select.path("head")
    >>> opt = eqopt.AdamW(1e-3, weight_decay=0.1, mask=decayed)
"""

import builtins
import dataclasses
import difflib
import fnmatch
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from ._core import layers
from ._core.masks import AbstractSelector, Paths, under
from ._core.trees import dotted, is_none, leaves, nodes, trainable
from ._typing import PyTree, checked

__all__ = ["AbstractSelector", "leaf", "matrices", "path", "type", "where"]


@checked
def path(glob: str) -> AbstractSelector:
    """The nodes whose dotted path, such as `blocks.0.attn.weight`, matches `glob`.

    The pattern is `fnmatch`'s, so `*` also crosses dots. No match is an error.
    """
    return _Path(glob)


@checked
def type(*classes: builtins.type) -> AbstractSelector:
    """The nodes that are instances of any of `classes`. No match is an error."""
    return _Type(classes)


@checked
def where(get: Callable[[Any], Any]) -> AbstractSelector:
    """The node or nodes that `get(model)` returns, as in `eqx.tree_at`."""
    return _Where(get)


@checked
def leaf(predicate: Callable[[Any], Any]) -> AbstractSelector:
    """The arrays for which `predicate`, which may read shape and dtype, is true."""
    return _Leaf(predicate)


def _nothing(selector: AbstractSelector, advice: str) -> ValueError:
    return ValueError(f"{selector} finds nothing in the model. {advice}")


@dataclasses.dataclass(frozen=True, repr=False)
class _Path(AbstractSelector):
    glob: str

    def _paths(self, model: PyTree) -> Paths:
        names = {p: dotted(p) for p in nodes(model)}
        roots = {p for p, name in names.items() if fnmatch.fnmatchcase(name, self.glob)}
        if not roots:
            inside = [n for n in names.values() if n.endswith(f".{self.glob}")]
            near = difflib.get_close_matches(self.glob, names.values(), cutoff=0)
            guesses = [f"*.{self.glob}"] if inside else near
            raise _nothing(self, f"Did you mean {' or '.join(map(repr, guesses))}?")
        return under(roots, model)

    def __repr__(self) -> str:
        return f"select.path({self.glob!r})"


@dataclasses.dataclass(frozen=True, repr=False)
class _Type(AbstractSelector):
    classes: tuple[builtins.type, ...]

    def _paths(self, model: PyTree) -> Paths:
        parts = nodes(model)
        roots = {p for p, node in parts.items() if isinstance(node, self.classes)}
        if not roots:
            modules = (x for x in parts.values() if isinstance(x, eqx.Module))
            names = sorted({builtins.type(module).__name__ for module in modules})
            raise _nothing(self, f"Its Modules are: {', '.join(names) or 'none'}.")
        return under(roots, model)

    def __repr__(self) -> str:
        return f"select.type({', '.join(cls.__name__ for cls in self.classes)})"


@dataclasses.dataclass(frozen=True, repr=False)
class _Where(AbstractSelector):
    get: Callable[[Any], Any]

    def _paths(self, model: PyTree) -> Paths:
        mark = object()
        advice = "Its function must return parts of the model that it is given."
        try:
            marked = eqx.tree_at(
                self.get, model, replace_fn=lambda _: mark, is_leaf=is_none
            )
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise _nothing(self, f"{advice} ({error})") from error
        roots = {p for p, x in leaves(marked).items() if x is mark}
        if not roots:
            raise _nothing(self, advice)
        return under(roots, model)

    def __repr__(self) -> str:
        return "select.where(...)"


@dataclasses.dataclass(frozen=True, repr=False)
class _Leaf(AbstractSelector):
    predicate: Callable[[Any], Any]

    def _paths(self, model: PyTree) -> Paths:
        flags = {p: self.predicate(x) for p, x in leaves(trainable(model)).items()}
        if any(isinstance(flag, jax.Array) for flag in flags.values()):
            raise ValueError(
                "select.leaf's predicate returned an array. It may look at a leaf's "
                "shape and dtype, but not at its values."
            )
        return frozenset(p for p, flag in flags.items() if flag)

    def __repr__(self) -> str:
        return "select.leaf(...)"


@dataclasses.dataclass(frozen=True, repr=False)
class _Matrices(AbstractSelector):
    def _paths(self, model: PyTree) -> Paths:
        return layers.matrices(model)

    def __repr__(self) -> str:
        return "select.matrices"


matrices: AbstractSelector = _Matrices()
"""The leaves with two or more axes, not counting those that stack Equinox layers.

A convolution's bias, whose extra axes only broadcast, is not a matrix.
"""
