"""Find out what an optimizer does to each leaf of a model."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._model.layers import Reading
from .._numerics.trees import dotted, leaves, trainable
from .._optax.bridge import OptaxLike, as_optimizer
from .._protocol.descent import raw_leaves
from .._protocol.optimizer import AbstractOptimizer, Report
from .._protocol.slots import slots
from .._protocol.walk import Child, Visit, is_frozen, stages_by_leaf
from .._typing import KeyPath, PyTree, checked
from .description import NOT_TRAINABLE, RAW_GRADIENT, Description, Row


def _nbytes(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _bytes_by_leaf(top: Child) -> dict[KeyPath | None, int]:
    found = collections.Counter()
    for slot in slots(top.state, top.params):
        found[slot.leaf] += _nbytes(slot.value)
    return found


def _report(visit: Visit) -> Report:
    if (stage := visit.optimizer) is None:
        return Report("frozen")
    return stage._report(visit.state, visit.params, visit.model)


def _frozen_share(path: KeyPath, passed: list[Visit]) -> float:
    picks = (visit.hidden.get(path, False) for visit in passed if visit.hidden)
    return float(np.mean(functools.reduce(np.logical_or, picks, is_frozen(passed))))


def _stages(passed: list[Visit], reports: dict[int, Report]) -> Iterator[str]:
    shown = ()
    for visit in passed:
        stage = visit.optimizer
        if stage is not None and stage._joins in ("route", "sequence"):
            continue
        name = reports[id(visit)].title
        if visit.groups not in (shown, ()):
            name = f"[{'/'.join(visit.groups)}] {name}"
        shown = visit.groups
        yield name


def _describe(opt: AbstractOptimizer[Any], model: PyTree) -> Description:
    top = Child(opt, opt.init(model), trainable(model))
    reading = Reading(model)
    met, sizes = stages_by_leaf(top, reading), _bytes_by_leaf(top)
    visits = {id(visit): visit for own in met.values() for visit in own}
    reports = {key: _report(visit) for key, visit in visits.items()}
    raw, rows = set(raw_leaves(met)), []
    for path, weight in leaves(top.params).items():
        passed, warnings = met[path], [RAW_GRADIENT] if path in raw else []
        if path in reading.untrainable and not is_frozen(passed):
            warnings.append(NOT_TRAINABLE)
        inner = passed[-1].model
        place = inner.places[path]
        rows.append(
            Row(
                tuple(dotted((key,)) for key in path),
                inner.layers_first(path),
                len(place.stack),
                "head" if place.is_head else place.kind,
                inner.origin(path),
                weight.dtype.name,
                tuple(_stages(passed, reports)),
                tuple(filter(None, (reports[id(v)].remarks.get(path) for v in passed))),
                sizes[path],
                _frozen_share(path, passed),
                tuple(warnings),
            )
        )
    return Description(tuple(rows), _nbytes(top.params), _nbytes(top.state))


@checked
def describe(opt: AbstractOptimizer[Any] | OptaxLike, model: PyTree) -> Description:
    """Return a table of each parameter's stages, and of the memory of their state.

    Nothing is allocated, and `model` may be abstract, from `eqx.filter_eval_shape`. The
    table flags parameters to which the raw gradient would be added. It ends with each
    parameter's layout, and where that layout comes from. Print the result, or leave it
    as a notebook cell's value.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> table = eqopt.describe(eqopt.Adam(1e-3), {"w": jnp.ones((10, 10))})
        >>> table.parameters, table.state_bytes
        (100, 804)
    """
    return eqx.filter_eval_shape(lambda m: _describe(as_optimizer(opt), m), model)
