"""The result of tracing a loss, in a form that can be a static field."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
from wadler_lindig import TextDoc

from .._numerics.trees import leaves, only, path_names, quoted, without
from .._typing import KeyPath, PyTree
from .layers import Reading
from .layout import natural_layouts
from .places import unboxed
from .tracing import read_jaxpr
from .uses import Finding


def trace(loss: Callable[[PyTree], Any], reading: Reading) -> dict[KeyPath, Finding]:
    """What `loss(model)` shows of each weight. Its results must all be arrays."""
    model, weights = reading.model, reading.weights
    free, rest = only(model, weights), without(model, weights)
    jaxpr = jax.make_jaxpr(lambda free: loss(eqx.combine(free, rest)))(free)
    return dict(zip(leaves(free), read_jaxpr(jaxpr, len(weights)), strict=True))


def _names(reading: Reading) -> dict[KeyPath, tuple[str, ...]]:
    """Names that are the same for an NNX Module, its `State`, and a dict of that."""
    return {p: path_names(unboxed(p, reading.nodes)) for p in reading.weights}


class _Entry(NamedTuple):
    name: tuple[str, ...]
    ndim: int
    finding: Finding


@dataclasses.dataclass(frozen=True, repr=False)
class TracedLayout:
    """What each array of a model is: the result of `trace_layout`. Print it to see.

    It holds no arrays and no sizes, so it also fits the same model at another width.
    """

    _entries: tuple[_Entry, ...]
    _text: str = dataclasses.field(compare=False)

    @staticmethod
    def _of(loss: Callable[[PyTree], Any], model: PyTree) -> "TracedLayout":
        found = trace(loss, Reading(model))
        reading = Reading(model, traced=found)
        names, layouts = _names(reading), natural_layouts(only(model, found), reading)
        entries = (_Entry(names[p], reading.weights[p].ndim, found[p]) for p in found)
        rows = [
            (".".join(names[p]), str(x.shape), f"{x}, {reading.origin(p)}")
            for p, x in layouts.items()
        ]
        a, b = (max((len(row[i]) for row in rows), default=0) for i in range(2))
        lines = (f"{name:{a}}  {shape:{b}}  {read}" for name, shape, read in rows)
        return TracedLayout(tuple(entries), "\n".join(lines))

    def _findings(self, reading: Reading) -> dict[KeyPath, Finding]:
        """By the paths of a model, each of whose weights the layout must have."""
        entries, found = {x.name: x for x in self._entries}, {}
        for path, name in _names(reading).items():
            entry, weight = entries.get(name), reading.weights[path]
            if entry is None or entry.ndim != weight.ndim:
                like = (
                    f", such as `{'.'.join(self._entries[0].name)}`" if entries else ""
                )
                has = f"{entry.ndim} axes there" if entry else f"other leaves{like}"
                raise ValueError(
                    f"The layout is not that of this model, which has {quoted(path)} "
                    f"of shape {weight.shape}: the traced one had {has}. Give "
                    "`trace_layout` the same tree as the optimizer."
                )
            found[path] = entry.finding
        return found

    def __repr__(self) -> str:
        return self._text

    def __pdoc__(self, **options: Any) -> TextDoc:
        return TextDoc("trace_layout(<a loss and a model>)")
