"""Find out what an optimizer does to each leaf of a model."""

import collections
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax

from .._bases.matrix import Matrices
from .._combinators._groups import AbstractGrouped
from .._combinators.chain import Chain
from .._core.bridge import FromOptax, OptaxLike, as_optimizer
from .._core.fields import hyperparameters, is_zero
from .._core.layout import AbstractViewing
from .._core.masks import chosen
from .._core.optimizer import AbstractOptimizer
from .._core.trees import ancestor, dotted, leaves, trainable
from .._core.walk import Part, Visit, is_frozen, journeys, raw_leaves
from .._precision.writes import AbstractCarefulWrite
from .._typing import KeyPath, PyTree, checked
from .._wrappers.freeze import Freeze
from .._wrappers.masked import Masked
from ..tree._params import map_param_trees
from .description import PLAIN_ROUNDING, RAW_GRADIENT, Description, Row

# These only decide which stages a leaf meets, which the table shows anyway.
_UNNAMED = Chain | Freeze | Masked | AbstractGrouped | Matrices


def _nbytes(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _bytes_by_leaf(top: Part) -> dict[KeyPath | None, int]:
    assert top.optimizer is not None
    weights, found = leaves(top.params), collections.Counter()

    def count(tree: PyTree) -> None:
        for path, x in leaves(tree).items():
            found[ancestor(path, weights)] += _nbytes(x)

    map_param_trees(top.optimizer.init, count, top.state)
    return found


def _remarks(visit: Visit, model: PyTree) -> dict[KeyPath, str]:
    """What one stage does differently to some of its leaves."""
    stage, remarks = visit.optimizer, {}
    if isinstance(stage, AbstractViewing):
        views = stage._views(visit.params, model)
        remarks = {path: str(view) for path, view in views.items()}
    decay = None if stage is None else hyperparameters(stage).get("weight_decay")
    if not is_zero(decay) and (mask := vars(stage).get("mask")) is not None:
        for path in leaves(visit.params).keys() - chosen(mask, model):
            if visit.is_stage or path in remarks:
                remarks[path] = ", ".join(filter(None, (remarks.get(path), "no decay")))
    return remarks


def _stages(
    path: KeyPath, journey: list[Visit], remarks: dict[int, dict[KeyPath, str]]
) -> Iterator[str]:
    shown = ()
    for visit in journey:
        stage = visit.optimizer
        if isinstance(stage, _UNNAMED):
            continue
        name = "Optax" if isinstance(stage, FromOptax) else type(stage).__name__
        name = "frozen" if stage is None else name
        if visit.groups not in (shown, ()):
            name = f"[{'/'.join(visit.groups)}] {name}"
        shown = visit.groups
        remark = remarks[id(visit)].get(path)
        yield f"{name} ({remark})" if remark else name


def _describe(opt: AbstractOptimizer[Any], model: PyTree) -> Description:
    top = Part(opt, opt.init(model), trainable(model))
    met, sizes = journeys(top, model), _bytes_by_leaf(top)
    visits = {id(visit): visit for journey in met.values() for visit in journey}
    remarks = {key: _remarks(visit, model) for key, visit in visits.items()}
    raw, rows = set(raw_leaves(met)), []
    for path, weight in leaves(top.params).items():
        journey, warnings = met[path], [RAW_GRADIENT] if path in raw else []
        is_careful = any(isinstance(v.optimizer, AbstractCarefulWrite) for v in journey)
        if weight.dtype.itemsize < 4 and not is_careful and not is_frozen(journey):
            warnings.append(PLAIN_ROUNDING)
        rows.append(
            Row(
                tuple(dotted((key,)) for key in path),
                weight.shape,
                weight.dtype.name,
                tuple(_stages(path, journey, remarks)),
                sizes[path],
                is_frozen(journey),
                tuple(warnings),
            )
        )
    return Description(tuple(rows), _nbytes(top.params), _nbytes(top.state))


@checked
def describe(opt: AbstractOptimizer[Any] | OptaxLike, model: PyTree) -> Description:
    """A table of the stages that each leaf meets and the bytes of its state.

    Nothing is allocated, and `model` may be abstract, from `eqx.filter_eval_shape`. The
    table flags leaves that would get their raw gradient added, and 16-bit weights that
    would lose small steps. Print the result, or leave it as a notebook cell's value.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> table = eqopt.describe(eqopt.Adam(1e-3), {"w": jnp.ones((10, 10))})
        >>> table.parameters, table.state_bytes
        (100, 804)
    """
    return eqx.filter_eval_shape(lambda m: _describe(as_optimizer(opt), m), model)
