"""Ways to pick leaves. Each is read against the whole model, whoever holds it."""

import abc
import dataclasses
import reprlib
from typing import Any, Literal, TypeAlias

import equinox as eqx
import jax
import jax.core
import numpy as np
from wadler_lindig import TextDoc

from .._fields.printing import source
from .._numerics.piece import cut
from .._numerics.trees import leaves, quoted
from .._typing import KeyPath, PyTree
from .labels import Constant, Labels
from .layers import Reading, as_reading
from .lining import check_lines_up, lined_up
from .picks import Paths, Picks


class AbstractSelector(abc.ABC):
    """A choice of a model's leaves. Join selectors with `&`, `|` and `~`.

    `selector[index]` picks along the leading axes of its leaves: the layers of a stack
    or the rows of a table. On a list of Modules it picks those Modules, so that one
    recipe serves a model whether it is stacked or not. Inside `WithLayout` the layers
    count as the leading axis, wherever they lie.
    """

    @abc.abstractmethod
    def _picks(self, reading: Reading) -> Picks:
        """The trainable leaves that are chosen."""

    def _roots(self, reading: Reading) -> Paths:
        """The nodes that it names, if it names any."""
        return frozenset()

    @property
    def _reads_layout(self) -> bool:
        """Whether a trace of the loss could change what it picks."""
        return False

    def mask(self, model: PyTree) -> PyTree:
        """A bool for each leaf of `model`, for `eqx.filter` and `eqx.partition`."""
        paths = chosen(self, model)
        return jax.tree.map_with_path(lambda path, _: path in paths, model)

    def __getitem__(self, index: Any) -> "AbstractSelector":
        parts = index if isinstance(index, tuple) else (index,)
        return _Indexed(self, tuple(map(Constant.of_index, parts)))

    __iter__ = None  # or Python would iterate for ever by indexing

    def __and__(self, other: "AbstractSelector") -> "AbstractSelector":
        return _Joined(self, "&", as_mask(other))

    def __or__(self, other: "AbstractSelector") -> "AbstractSelector":
        return _Joined(self, "|", as_mask(other))

    def __invert__(self) -> "AbstractSelector":
        return _Not(self)

    def __lt__(self, other: object) -> bool:
        return repr(self) < repr(other)  # JAX sorts a dict's keys, as in `views`

    def __gt__(self, other: object) -> bool:
        return repr(self) > repr(other)

    def __pdoc__(self, **options: Any) -> TextDoc:
        return TextDoc(repr(self))  # how Equinox prints it inside an optimizer

    def __bool__(self) -> bool:
        raise TypeError("Join selectors with `&`, `|` and `~`, not `and`, `or`, `not`.")


def picked(mask: Any, model: PyTree) -> Picks:
    """The trainable leaves of `model`, or the parts of them, that `mask` picks."""
    reading = as_reading(model)
    # A model without leaves may be the placeholder of `tree_map_params`.
    found = as_mask(mask)._picks(reading) if jax.tree.leaves(reading.model) else {}
    known = {
        path: x for path, x in found.items() if isinstance(x, np.ndarray | np.bool_)
    }
    found |= {path: True for path, x in known.items() if x.all()}
    some = (p for p in found if p not in known or known[p].any())
    return cut({path: reading.as_seen(found[path], path) for path in some})


def chosen(mask: Any, model: PyTree) -> Paths:
    """As `picked`, where only whole leaves will do."""
    picks = picked(mask, model)
    for path in (path for path, pick in picks.items() if pick is not True):
        raise ValueError(
            f"{as_mask(mask)} picks a part of {quoted(path)}, where only whole leaves "
            "will do. To give a part another rate use `Multiply`, or to keep it still, "
            "`Freeze`."
        )
    return frozenset(picks)


def list_items(
    selector: AbstractSelector, reading: Reading
) -> dict[KeyPath, tuple[int, int]]:
    """For a leaf in a list of layers that `selector` names: its layer, of how many.

    Such a list stands for the leading axis that the layers would have if stacked.
    """

    def is_list(node: Any) -> bool:
        is_plain = type(node) in (list, tuple)
        return is_plain and all(isinstance(x, eqx.Module | dict) for x in node)

    roots = selector._roots(reading) if reading.weights else ()
    lists = {root for root in roots if is_list(reading.nodes[root])}
    found = {}
    for path, place in reading.places.items() if lists else ():
        root = next((path[:n] for n in range(len(path)) if path[:n] in lists), None)
        if root is not None and not place.stack:
            found[path] = path[len(root)].idx, len(reading.nodes[root])
    return found


@dataclasses.dataclass(frozen=True, repr=False)
class _Indexed(AbstractSelector):
    inner: AbstractSelector
    index: tuple[Constant, ...]

    def _picks(self, reading: Reading) -> Picks:
        items, found = list_items(self.inner, reading), {}
        index = tuple(part.value for part in self.index)
        for path, pick in self.inner._picks(reading).items():
            own = reading.layers_first(path)
            shape = (items[path][1], *own) if path in items else own
            flags = np.zeros(shape[: len(index)], bool)
            try:
                flags[index] = True
            except IndexError as error:
                raise ValueError(
                    f"{self} does not fit {quoted(path)}, of shape {own}: {error}."
                ) from None
            flags = flags[items[path][0]] if path in items else flags
            found[path] = pick & reading.along_layers(flags, path)
        return found

    def _roots(self, reading: Reading) -> Paths:
        return self.inner._roots(reading)

    @property
    def _reads_layout(self) -> bool:
        return True

    def __repr__(self) -> str:
        inner = f"({self.inner})" if isinstance(self.inner, _Not) else self.inner
        return f"{inner}[{', '.join(map(repr, self.index))}]"


@dataclasses.dataclass(frozen=True, repr=False)
class _Joined(AbstractSelector):
    left: AbstractSelector
    sign: Literal["&", "|"]
    right: AbstractSelector

    def _picks(self, reading: Reading) -> Picks:
        left, right = self.left._picks(reading), self.right._picks(reading)
        if self.sign == "&":
            return {path: x & right[path] for path, x in left.items() if path in right}
        return left | {path: x | left.get(path, False) for path, x in right.items()}

    def _roots(self, reading: Reading) -> Paths:
        return self.left._roots(reading) | self.right._roots(reading)

    @property
    def _reads_layout(self) -> bool:
        return self.left._reads_layout or self.right._reads_layout

    def __repr__(self) -> str:
        return f"({self.left} {self.sign} {self.right})"


@dataclasses.dataclass(frozen=True, repr=False)
class _Not(AbstractSelector):
    inner: AbstractSelector

    def _picks(self, reading: Reading) -> Picks:
        picks = self.inner._picks(reading)
        return {
            path: ~picks[path] if path in picks else True
            for path in reading.weights
            if picks.get(path) is not True
        }

    @property
    def _reads_layout(self) -> bool:
        return self.inner._reads_layout

    def __repr__(self) -> str:
        return f"~{self.inner}"


@dataclasses.dataclass(frozen=True, repr=False)
class _Flags(AbstractSelector):
    labels: Labels

    def _picks(self, reading: Reading) -> Picks:
        found = {}
        for path, flag in self.labels.of(reading).items():
            flag = flag.value if isinstance(flag, Constant) else flag
            if not _is_bools(flag):
                raise ValueError(
                    f"A mask holds bools, but has {reprlib.repr(flag)} for "
                    f"{quoted(path)}."
                )
            shape = reading.weights[path].shape
            check_lines_up("A mask", flag, shape, path)
            if flag is not False:
                found[path] = lined_up(flag, len(shape))
        return found

    def __repr__(self) -> str:
        return source(self.labels.given)


def is_uniform(mask: AbstractSelector) -> bool:
    """Whether `mask` is a bare `True` or `False`, which fits any tree."""
    return mask in (as_mask(True), as_mask(False))


def _is_bools(x: Any) -> bool:
    return isinstance(x, bool) or (eqx.is_array(x) and x.dtype == np.bool_)


def _static(flag: Any) -> bool | Constant:
    is_known = not isinstance(flag, jax.core.Tracer)
    return bool(flag) if is_known and np.ndim(flag) == 0 else Constant.of(flag)


def as_mask(mask: Any) -> AbstractSelector:
    """A selector, a tree of bools or a function giving one, as a hashable selector."""
    if isinstance(mask, AbstractSelector):
        return mask
    entries = leaves(mask)
    wrong = [path for path, x in entries.items() if not _is_bools(x)]
    if entries and not wrong:
        flags = tuple((path, _static(x)) for path, x in entries.items())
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
