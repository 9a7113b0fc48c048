"""Tracing a loss, and checking an optimizer's reading of the model against that.

With no trace a bare `(16, 64)` is taken for a matrix of 16 outputs, which is wrong for
`x @ w`, for an embedding and for a stack of biases. A training loop has the loss, so it
can find that out. It asks each stage what it takes from the reading, once as the
optimizer stands and once with the trace, and refuses if an answer differs.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._bases.hooked import AbstractHooked
from .._bases.leaf import Leaf
from .._bases.rule import AbstractLeafwise
from .._combinators.mup import Orthogonalizes
from .._fields.checked import is_zero
from .._model.layers import TRACE_IT, Reading
from .._model.layout import Layout, layout_of
from .._model.masks import AbstractSelector, picked
from .._model.traced import TracedLayout, trace
from .._numerics.dependence import Dependence, Walk
from .._numerics.trees import leaves, quoted
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.state import CountState, zero_count
from .._protocol.traits import is_ours, within
from .._protocol.walk import Child, Visit, unfrozen, walk
from .._typing import KeyPath, Params, PyTree, checked
from .carry import Carry, Variables

_Answers = Mapping[KeyPath, Hashable]


@checked
def trace_layout(
    loss: Callable[..., Any], model: PyTree, /, *args: Any, **kwargs: Any
) -> TracedLayout:
    """Find out what each array of a model is, from how the loss uses it.

    The result is for `WithLayout`. It says which axes of a weight are inputs, outputs
    and layers, and which weights are embeddings and heads. Nothing is computed, so the
    model and the arguments may be abstract, as from `jax.eval_shape`.

    Args:
        loss: Called as `loss(model, *args, **kwargs)`. Of a tuple that it returns, the
            first element is the loss.
        model: The model, as the optimizer gets it. For a pair `(model, eqx.nn.State)`,
            `loss` gets the state as its last positional argument.
        *args: A batch, of any size.
        **kwargs: The loss's keyword arguments, such as `key`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> w = {"table": jnp.ones((9, 4)), "w": jnp.ones((4, 6)), "b": jnp.ones(6)}
        >>> def loss(w, tokens):
        ...     return jnp.sum(w["table"][tokens] @ w["w"] + w["b"])
        >>> eqopt.trace_layout(loss, w, jnp.arange(3))
        b      (6,)    vector of 6, from the trace
        table  (9, 4)  embedding of 9x4, from the trace
        w      (4, 6)  head of 6x4, from the trace
    """

    def read(carry: Carry, args: Any, kwargs: Any) -> TracedLayout:
        def value(model: PyTree) -> Any:
            if isinstance(layers := carry.layers, Variables):
                result, _ = layers.call(loss, model, *args, **kwargs)
            else:
                result = loss(model, *args, *[layers] * (layers is not None), **kwargs)
            return result[0] if isinstance(result, tuple) else result

        carry.check_trainable()
        return TracedLayout._of(value, carry.model)

    return eqx.filter_eval_shape(read, Carry.of(model), args, kwargs)


@runtime_checkable
class ReadsAxes(Protocol):
    """A stage that has a use of its own for the reading, as `MuP` has."""

    def _reads(self, state: Any, params: Params, model: PyTree) -> _Answers:
        """For each leaf, all that the stage's step takes from the reading."""
        ...


def _selectors(x: Any) -> Iterator[AbstractSelector]:
    """Those in a field of a stage that a trace could change."""
    if isinstance(x, AbstractSelector):
        yield from [x] * x._reads_layout
    elif isinstance(x, tuple):
        yield from (found for part in x for found in _selectors(part))
    elif isinstance(x, eqx.Module) and not isinstance(x, AbstractOptimizer):
        yield from _selectors(tuple(vars(x).values()))


def _masks(stage: AbstractOptimizer[Any]) -> list[AbstractSelector]:
    fields = {x.name: getattr(stage, x.name) for x in dataclasses.fields(stage)}
    if "weight_decay" in fields and is_zero(fields["weight_decay"]):
        fields.pop("mask", None)
    return [*_selectors(tuple(fields.values()))]


def _has_views(stage: AbstractOptimizer[Any] | None) -> bool:
    is_hooked = isinstance(stage, AbstractHooked)
    return is_hooked and stage._optional_field("views") is not None


def _reads_layout(stage: AbstractOptimizer[Any]) -> bool:
    has_own = isinstance(stage, ReadsAxes) or _has_views(stage)
    return has_own or _reads_layers(stage) or bool(_masks(stage))


def _reads_layers(stage: AbstractOptimizer[Any]) -> bool:
    """A user's rule may be elementwise and not say so, but then its jaxpr does."""
    if stage.flattenable or is_ours(stage) or not isinstance(stage, AbstractLeafwise):
        return stage.reads_layers
    rule = stage._at_step(CountState(count=zero_count()))

    def direction(grad: Array, state: Any, weight: Array) -> Any:
        leaf = Leaf(jnp.ones(()), jnp.int32(0), None, lambda: weight)
        return rule.direction(grad, state, leaf)

    try:
        weight = jnp.zeros(7)
        given = weight, rule.init_leaf(weight), weight
        jaxpr = jax.make_jaxpr(direction)(*given)
    except Exception:  # it needs more of the step, so there is no telling
        return True
    starts = [
        Dependence(axis=0 if jnp.ndim(x) else None) for x in jax.tree.leaves(given)
    ]
    return any(x.is_mixed for x in Walk()(jaxpr, starts))


def _as_matrices(stage: AbstractHooked[Any], layout: Layout) -> Hashable:
    """What of a layout matters to a stage that has `views`."""
    if layout.kind not in stage.kinds:
        return None
    rows, columns = (
        frozenset(axis for axis in axes if layout.shape[axis] > 1)
        for axes in (layout.out_axes, layout.in_axes)
    )
    is_either_way = stage.transposable and layout.split == 1 and not layout.shares
    if is_either_way and isinstance(stage, Orthogonalizes):
        sizes = layout.rows, layout.columns
        is_either_way = (
            len({stage._spectral_norm(*x) for x in (sizes, sizes[::-1])}) < 2
        )
    return layout.kind, frozenset((rows, columns)) if is_either_way else (rows, columns)


def _answers(visit: Visit) -> Iterator[tuple[str, _Answers]]:
    """Each part of a stage that uses the reading, with what it takes from it."""
    stage, reading, paths = visit.optimizer, visit.model, leaves(visit.params)
    if stage is None:
        return
    name = type(stage).__name__
    for mask in _masks(stage):
        picks = {p: np.asarray(x) for p, x in picked(mask, reading).items()}
        yield f"{name}'s {mask}", {p: (x.shape, x.tobytes()) for p, x in picks.items()}
    if isinstance(stage, ReadsAxes):
        yield name, stage._reads(visit.state, visit.params, reading)
    if isinstance(stage, AbstractHooked) and _has_views(stage):
        found = stage._layouts(visit.params, reading).items()
        yield name, {path: _as_matrices(stage, layout) for path, layout in found}
    if _reads_layers(stage):
        stacks = {p: (reading.places[p].stack, paths[p].shape) for p in paths}
        yield name, {p: (*(i for i in s if n[i] > 1),) for p, (s, n) in stacks.items()}


def _in_words(visit: Visit, path: KeyPath) -> str:
    reading = visit.model
    layout = layout_of(path, reading.weights[path].shape, reading)
    sides = f" with its inputs along {list(layout.in_axes)}" * (layout.kind == "matrix")
    return f"`{layout}`{sides}"


def check_reading(top: Child, model: PyTree, loss: Callable[[PyTree], Array]) -> None:
    """Refuse a reading that the trace contradicts, if that changes the step."""
    if not any(map(_reads_layout, within(top.optimizer))):
        return
    usual = Reading(model)
    found = {path: x for path, x in trace(loss, usual).items() if x.is_sure}
    # A loss such as `sum((w - target) ** 2)` is no network, and shows nothing.
    if not any(x.place and x.place.kind != "vector" for x in found.values()):
        return
    traced = Reading(model, traced=found, is_final=True)
    olds, news = walk(top, usual), walk(top, traced)
    moving = {p for x in (olds, news) for p in leaves(unfrozen(top.params, x))}
    for old, new in zip(olds, news, strict=False):
        both = leaves(old.params).keys() & leaves(new.params).keys() & moving
        paths = [p for p in found if p in both and usual.weights[p].size]
        for (name, was), (_, now) in zip(_answers(old), _answers(new), strict=True):
            for path in (p for p in paths if was.get(p) != now.get(p)):
                # The head of one output is taken for a vector, and ends up as a head.
                is_head = traced.places[path].is_head and _has_views(old.optimizer)
                if not (is_head and was.get(path, 0) is None):
                    raise _misread(name, old, new, path)


def _misread(name: str, old: Visit, new: Visit, path: KeyPath) -> ValueError:
    advice = (
        f"Put this around the whole optimizer: {TRACE_IT}."
        if old.model.traced is None
        else "Give `WithLayout` a layout that was traced from this loss."
    )
    return ValueError(
        f"{name} would take a wrong step for {quoted(path)}, of shape "
        f"{old.model.weights[path].shape}. It is read as {_in_words(old, path)}, but "
        f"the loss uses it as {_in_words(new, path)}. {advice}"
    )
