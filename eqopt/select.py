"""Selectors: say which parameters of a model an optimizer or a mask applies to.

Use them for weight decay masks, freezing and parameter groups. Selecting a submodule
selects every parameter in it. Join selectors with `&`, `|` and `~`, and index one to
pick some layers of a stack or some rows of a table.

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

from ._fields.printing import source
from ._model.layers import TRACE_IT, Reading
from ._model.masks import AbstractSelector
from ._model.picks import Paths, Picks, under
from ._numerics.trees import dotted, is_none, leaves, nodes
from ._typing import checked

__all__ = [
    "AbstractSelector",
    "embeddings",
    "heads",
    "leaf",
    "matrices",
    "path",
    "type",
    "where",
]


@checked
def path(glob: str, *, required: bool = True) -> AbstractSelector:
    """The nodes whose dotted path, such as `blocks.0.attn.weight`, matches `glob`.

    Args:
        glob: An `fnmatch` pattern, in which `*` also matches dots. Brackets are matched
            literally if some path has them.
        required: Whether to raise an error if nothing matches.
    """
    return _Path(glob, required)


@checked
def type(*classes: builtins.type, required: bool = True) -> AbstractSelector:
    """The nodes that are instances of any of `classes`.

    Args:
        *classes: Usually Modules.
        required: Whether to raise an error if nothing matches. Turn it off in a recipe
            for any model.
    """
    return _Type(classes, required)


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


class _AbstractNodes(AbstractSelector):
    def _picks(self, reading: Reading) -> Picks:
        return under(self._roots(reading), reading)


def _options(required: bool) -> str:
    return "" if required else ", required=False"


@dataclasses.dataclass(frozen=True, repr=False)
class _Path(_AbstractNodes):
    glob: str
    required: bool

    def _roots(self, reading: Reading) -> Paths:
        names = {p: dotted(p) for p in reading.nodes}

        def matching(glob: str) -> Paths:
            return frozenset(p for p in names if fnmatch.fnmatchcase(names[p], glob))

        roots = matching(self.glob.replace("[", "[[]")) or matching(self.glob)
        if self.required and not roots:
            inside = [n for n in names.values() if n.endswith(f".{self.glob}")]
            near = difflib.get_close_matches(
                self.glob, filter(None, names.values()), cutoff=0
            )
            guesses = " or ".join(map(repr, [f"*.{self.glob}"] if inside else near))
            raise _nothing(
                self, f"Did you mean {guesses}?" if near else "It has no paths."
            )
        return roots

    def __repr__(self) -> str:
        return f"select.path({self.glob!r}{_options(self.required)})"


@dataclasses.dataclass(frozen=True, repr=False)
class _Type(_AbstractNodes):
    classes: tuple[builtins.type, ...]
    required: bool

    def _roots(self, reading: Reading) -> Paths:
        parts = reading.nodes
        roots = frozenset(p for p in parts if isinstance(parts[p], self.classes))
        if self.required and not roots:
            modules = (x for x in parts.values() if isinstance(x, eqx.Module))
            names = sorted({builtins.type(module).__name__ for module in modules})
            raise _nothing(self, f"Its Modules are: {', '.join(names) or 'none'}.")
        return roots

    def __repr__(self) -> str:
        names = ", ".join(map(source, self.classes))
        return f"select.type({names}{_options(self.required)})"


@dataclasses.dataclass(frozen=True, repr=False)
class _Where(_AbstractNodes):
    get: Callable[[Any], Any]

    def _parts(self, model: Any) -> list[Any]:
        """What `get` returns, with the lists that it made, such as slices, opened."""
        own = set(map(id, nodes(model).values()))

        def opened(x: Any) -> list[Any]:
            if isinstance(x, list | tuple) and id(x) not in own:
                return [part for item in x for part in opened(item)]
            return [x]

        return opened(self.get(model))

    def _roots(self, reading: Reading) -> Paths:
        mark = object()
        advice = "Its function must return parts of the model that it is given."
        try:
            marked = eqx.tree_at(
                self._parts, reading.model, replace_fn=lambda _: mark, is_leaf=is_none
            )
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            if "_LeafWrapper" in str(error):  # what `tree_at` has in place of an array
                raise _nothing(
                    self,
                    "Its function cannot look into an array. For rows or layers, index "
                    "the selector: `select.where(...)[:4]`. For shapes, use "
                    "`select.leaf`.",
                ) from None
            raise _nothing(self, f"{advice} ({error})") from error
        roots = frozenset(p for p, x in leaves(marked).items() if x is mark)
        if not roots:
            raise _nothing(self, advice)
        return roots

    def __repr__(self) -> str:
        return f"select.where({source(self.get)})"


@dataclasses.dataclass(frozen=True, repr=False)
class _Leaf(AbstractSelector):
    predicate: Callable[[Any], Any]

    def _picks(self, reading: Reading) -> Picks:
        flags = {p: self.predicate(x) for p, x in reading.weights.items()}
        if any(isinstance(flag, jax.Array) for flag in flags.values()):
            raise ValueError(
                "select.leaf's predicate returned an array. It may look at a leaf's "
                "shape and dtype, but not at its values."
            )
        return {p: True for p, flag in flags.items() if flag}

    def __repr__(self) -> str:
        return f"select.leaf({source(self.predicate)})"


class _AbstractKind(AbstractSelector):
    @property
    def _reads_layout(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True, repr=False)
class _Matrices(_AbstractKind):
    def _picks(self, reading: Reading) -> Picks:
        found = {p: True for p, x in reading.places.items() if x.kind != "vector"}
        return found | dict.fromkeys(reading.wide_norms, True)

    def __repr__(self) -> str:
        return "select.matrices"


@dataclasses.dataclass(frozen=True, repr=False)
class _Embeddings(_AbstractKind):
    def _picks(self, reading: Reading) -> Picks:
        return {p: True for p, x in reading.places.items() if x.kind == "embedding"}

    def __repr__(self) -> str:
        return "select.embeddings"


@dataclasses.dataclass(frozen=True, repr=False)
class _Heads(_AbstractKind):
    def _picks(self, reading: Reading) -> Picks:
        if reading.traced is None:
            raise ValueError(
                "select.heads needs a trace, since only the loss shows which matrix is "
                f"a head. Put this around the whole optimizer: {TRACE_IT}."
            )
        return {p: True for p, x in reading.places.items() if x.is_head}

    def __repr__(self) -> str:
        return "select.heads"


matrices: AbstractSelector = _Matrices()
"""The weights of linear layers and convolutions, with embeddings and heads.

A bias or a gain is no matrix, even where stacked layers or attention heads give it
more axes. Of an array that nothing is known about, it picks one with two or more axes
that are longer than 1.
"""

embeddings: AbstractSelector = _Embeddings()
"""The tables whose rows are looked up, also where one is tied to the head."""

heads: AbstractSelector = _Heads()
"""The matrices whose result reaches the loss through no other. Needs `WithLayout`."""
