"""Ways to pick leaves. Each is read against the whole model, whoever holds it."""

import abc
import dataclasses
import enum
import reprlib
from collections.abc import Callable, Container, Hashable
from typing import Any, TypeAlias

import equinox as eqx
import jax
import numpy as np
from wadler_lindig import TextDoc

from .._typing import KeyPath, PyTree
from .trees import ancestor, leaves, nodes, quoted, trainable

Paths = frozenset[KeyPath]


class AbstractSelector(abc.ABC):
    """A choice of a model's leaves. Join selectors with `&`, `|` and `~`."""

    @abc.abstractmethod
    def _paths(self, model: PyTree) -> Paths:
        """The paths of the trainable leaves that are chosen."""

    def __and__(self, other: "AbstractSelector") -> "AbstractSelector":
        return _Both(self, as_mask(other))

    def __or__(self, other: "AbstractSelector") -> "AbstractSelector":
        return _Either(self, as_mask(other))

    def __invert__(self) -> "AbstractSelector":
        return _Not(self)

    def __lt__(self, other: object) -> bool:
        return repr(self) < repr(other)  # JAX sorts a dict's keys, as in `views`

    def __pdoc__(self, **options: Any) -> TextDoc:
        return TextDoc(repr(self))  # how Equinox prints it inside an optimizer

    def __bool__(self) -> bool:
        raise TypeError("Join selectors with `&`, `|` and `~`, not `and`, `or`, `not`.")


def chosen(mask: Any, model: PyTree) -> Paths:
    """The paths of the trainable leaves of `model` that `mask` picks."""
    # A model without leaves may be the placeholder of `tree_map_params`.
    return as_mask(mask)._paths(model) if jax.tree.leaves(model) else frozenset()


def under(roots: Container[KeyPath], model: PyTree) -> Paths:
    paths = leaves(trainable(model))
    return frozenset(path for path in paths if ancestor(path, roots) is not None)


@dataclasses.dataclass(frozen=True, repr=False)
class _Both(AbstractSelector):
    left: AbstractSelector
    right: AbstractSelector

    def _paths(self, model: PyTree) -> Paths:
        return self.left._paths(model) & self.right._paths(model)

    def __repr__(self) -> str:
        return f"({self.left} & {self.right})"


@dataclasses.dataclass(frozen=True, repr=False)
class _Either(AbstractSelector):
    left: AbstractSelector
    right: AbstractSelector

    def _paths(self, model: PyTree) -> Paths:
        return self.left._paths(model) | self.right._paths(model)

    def __repr__(self) -> str:
        return f"({self.left} | {self.right})"


@dataclasses.dataclass(frozen=True, repr=False)
class _Not(AbstractSelector):
    inner: AbstractSelector

    def _paths(self, model: PyTree) -> Paths:
        return under({()}, model) - self.inner._paths(model)

    def __repr__(self) -> str:
        return f"~{self.inner}"


@dataclasses.dataclass(frozen=True)
class Labels:
    """A label for each leaf: the entries of a prefix tree, or a function giving one."""

    source: tuple[tuple[KeyPath, Hashable], ...] | Callable[[PyTree], PyTree]
    argument: str

    def of(self, model: PyTree) -> dict[KeyPath, Any]:
        """The label of each trainable leaf."""
        if not jax.tree.leaves(model):
            return {}
        params = trainable(model)
        given = self._call(params) if callable(self.source) else dict(self.source)
        known = nodes(model)
        for path in given:
            # The gradients stand in for an absent model, and may have whole holes.
            parent = ancestor(path, known)
            if parent != path and known.get(parent or ()) is not None:
                raise ValueError(
                    f"The {self.argument} has an entry at {quoted(path)}, but the model"
                    " has nothing there. Give it the model's structure, or a prefix."
                )
        roots = {path: ancestor(path, given) for path in leaves(params)}
        labels = {}
        for path, root in roots.items():
            if root is None:
                raise ValueError(
                    f"The {self.argument} has no entry for {quoted(path)}. Give it the "
                    "model's structure, or a prefix."
                )
            labels[path] = given[root]
        return labels

    def _call(self, params: PyTree) -> dict[KeyPath, Any]:
        assert callable(self.source)
        given = leaves(self.source(params))
        for path, label in given.items():
            if isinstance(label, jax.Array):
                raise ValueError(
                    f"The {self.argument} function returned an array for "
                    f"{quoted(path)}. It may look at shapes, but not at values, and "
                    "must return Python values."
                )
        return given


@dataclasses.dataclass(frozen=True, repr=False)
class _Flags(AbstractSelector):
    labels: Labels

    def _paths(self, model: PyTree) -> Paths:
        flags = self.labels.of(model)
        for path, flag in flags.items():
            if not _is_bool(flag):
                raise ValueError(
                    f"A mask holds one bool for each leaf, but has {reprlib.repr(flag)}"
                    f" for {quoted(path)}."
                )
        return frozenset(path for path, flag in flags.items() if flag)

    def __repr__(self) -> str:
        source = self.labels.source
        return f"mask({source!r})" if callable(source) else "mask(<tree of bools>)"


def is_uniform(mask: AbstractSelector) -> bool:
    """Whether `mask` is a bare `True` or `False`, which fits any tree."""
    return mask in (as_mask(True), as_mask(False))


def _is_bool(x: Any) -> bool:
    is_scalar = eqx.is_array(x) and x.shape == ()
    return isinstance(x, bool) or (is_scalar and x.dtype == np.bool_)


def as_mask(mask: Any) -> AbstractSelector:
    """A selector, a tree of bools or a function giving one, as a hashable selector."""
    if isinstance(mask, AbstractSelector):
        return mask
    entries = leaves(mask)
    wrong = [path for path, x in entries.items() if not _is_bool(x)]
    if entries and not wrong:
        flags = tuple((path, bool(x)) for path, x in entries.items())
        return _Flags(Labels(flags, "mask"))
    # A Module that holds weights is a model given by mistake, not a mask function.
    if callable(mask) and not any(map(eqx.is_inexact_array, entries.values())):
        if isinstance(mask, type):
            raise TypeError(f"To pick a class, use select.type({mask.__name__}).")
        return _Flags(Labels(mask, "mask"))
    if isinstance(mask, str):
        raise TypeError(f"To pick leaves by name, use select.path({mask!r}).")
    if wrong:
        raise ValueError(
            "A mask is a selector, a tree of bools or a function giving one, but this "
            f"has {reprlib.repr(entries[wrong[0]])} at {quoted(wrong[0])}."
        )
    return _Flags(Labels((), "mask"))


Mask: TypeAlias = Any
"""A selector, a tree of bools, a function from the weights to one, or `None`."""


def mask_field(default: Mask = None) -> Any:
    """Declare a field that holds a mask. One that is named `mask` needs no declaring.

    It is static, and a mask that does not fit the model fails at `init`.
    """
    return eqx.field(
        default=default,
        static=True,
        metadata={"is_mask": True},
        converter=lambda x: x if x is None else as_mask(x),
    )


def masks_of(module: eqx.Module) -> dict[str, AbstractSelector | None]:
    """The fields of `module` that `mask_field` declared, by name."""
    names = (f.name for f in dataclasses.fields(module) if f.metadata.get("is_mask"))
    return {name: getattr(module, name) for name in names}


def as_labels(labels: Any) -> Labels:
    if isinstance(labels, Labels):
        return labels
    entries = leaves(labels)
    is_tree = entries and all(
        isinstance(x, str | int | enum.Enum) for x in entries.values()
    )
    is_function = callable(labels) and not is_tree
    return Labels(labels if is_function else tuple(entries.items()), "`param_labels`")
