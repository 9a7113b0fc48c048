"""Whether an optimizer gives the same step piece by piece, and if not, why.

The evidence is its own jaxpr. It is traced on abstract arrays in which the leaves that
will be cut have one entry more than the model's, and each result is followed back to
its inputs. Only a `norm` or an `all_finite` of a whole tree may look across pieces:
those are taken beforehand, and the trace also tells in which order.

A matrix optimizer joins its matrices to work on them together, which would hide that it
keeps them apart. So its layouts are read instead, and its fallback is traced for it.
"""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from .._bases.matrix import AbstractMatrixRule
from .._numerics.dependence import NOISE, Dependence, Walk
from .._numerics.memory import is_on_host
from .._numerics.piece import Measure, Piece
from .._numerics.trees import leaves, quoted
from .._optax.bridge import FromOptax
from .._precision.writes import AbstractWriteState
from .._protocol.slots import slots, states_in
from .._protocol.walk import Child, Visit, walk
from .._typing import KeyPath, PyTree, promoting
from .pieces import BothSides, Held, Pieces


class Cutting(NamedTuple):
    """How a step is to be cut into pieces.

    Attributes:
        moving: The leaves that have a gradient.
        stacks: The leaves that are stepped one layer at a time.
        tables: Those of which only some rows are stepped.
        by_leaf: Whether the leaves are stepped apart, as with `in_backward`.
    """

    moving: Container[KeyPath]
    stacks: frozenset[KeyPath]
    tables: frozenset[KeyPath]
    by_leaf: bool


class _Input(NamedTuple):
    path: KeyPath
    is_gradient: bool


class _Refusal(Exception):
    """What a stage does that pieces cannot, and the leaf that shows it."""

    def __init__(self, deed: str, path: KeyPath | None = None):
        self.deed, self.path = deed, path


def _across(path: KeyPath, cutting: Cutting) -> _Refusal:
    if path in cutting.tables:
        return _Refusal(f"reads all rows of {quoted(path)} together", path)
    return _Refusal(
        f"reads all layers of {quoted(path)} together (if it is to treat each layer "
        "apart, say so with `Stacked` or `WithLayout`)",
        path,
    )


def _abstract(pieces: Pieces, path: KeyPath, cutting: Cutting) -> Held:
    """With an entry too many, so that a constant which is not cut does not fit."""
    n = len(pieces.held[path].weight) if path in cutting.stacks | cutting.tables else 0

    def shaped(x: Any) -> jax.ShapeDtypeStruct:
        if n and (not x.shape or x.shape[0] % n):
            raise _across(path, cutting)
        shape = (x.shape[0] // n * (n + 1), *x.shape[1:]) if n else x.shape
        return jax.ShapeDtypeStruct(shape, x.dtype)

    return jax.tree.map(shaped, pieces.held[path])


def _check(found: Dependence, path: KeyPath | None, cutting: Cutting) -> None:
    """Refuse a result for the leaf at `path`, or for none, that pieces would change."""
    read = {x.path for x in found.labels if isinstance(x, _Input)}
    cut = sorted(read & (cutting.stacks | cutting.tables), key=quoted)
    if cutting.by_leaf and read - {path}:
        raise _Refusal("needs the whole gradient at once")
    if cut and (found.is_mixed or found.axis != 0 or cut != [path]):
        raise _across(cut[0], cutting)
    if NOISE in found.labels and (cutting.by_leaf or path in cutting.tables):
        raise _Refusal("draws its noise for all the weights at once", path)


def _traced(pieces: Pieces, cutting: Cutting) -> list[int]:
    """For each sum over the tree, how many passes must come before it is known."""
    paths, marks = [*pieces.held], []
    held = [_abstract(pieces, path, cutting) for path in paths]
    grads = [
        own.weight if path in cutting.moving else None
        for path, own in zip(paths, held, strict=True)
    ]

    def pool(measure: Measure, tree: PyTree) -> Array:
        if not pieces.is_like_weights(tree):
            return measure(tree)
        marks.append(name := f"sum {len(marks)}")
        return measure(jax.tree.map(lambda x: checkpoint_name(x, name), tree))

    def step(grads: list[Any], held: list[Held]) -> PyTree:
        indices = {
            path: jnp.arange(len(own.weight))
            for path, own in zip(paths, held, strict=True)
            if path in cutting.stacks | cutting.tables
        }
        return pieces.step(paths, grads, held, Piece(indices, 0, pool), BothSides)

    def start(where: KeyPath) -> Dependence:
        path = paths[where[1].idx]
        axis = 0 if path in cutting.stacks | cutting.tables else None
        return Dependence(frozenset([_Input(path, where[0].idx == 0)]), axis)

    jaxpr, shapes = jax.make_jaxpr(step, return_shape=True)(grads, held)
    follow = Walk(marks)
    results = follow(jaxpr, [*map(start, leaves((grads, held)))])
    for where, found in zip(leaves(shapes), results, strict=True):
        _check(found, paths[where[1].idx] if where[0].idx == 0 else None, cutting)

    passes: dict[Any, int] = {}
    for name in marks:
        for found in follow.marked[name]:
            inputs = [x for x in found.labels if isinstance(x, _Input)]
            _check(found, inputs[0].path if inputs else None, cutting)
            # The rows that are left out count as zeros, which only a gradient's are.
            for x in (x for x in inputs if x.path in cutting.tables):
                if not x.is_gradient:
                    raise _across(x.path, cutting)
        labels = (label for found in follow.marked[name] for label in found.labels)
        passes[name] = 1 + max((passes.get(x, 0) for x in labels), default=0)
    return [*passes.values()]


def _declared(visit: Visit, cutting: Cutting) -> Iterator[_Refusal]:
    """What a stage says of itself, or what its trace would not show."""
    stage, own = visit.optimizer, leaves(visit.params)
    if stage is None:
        return
    if stage.evaluates_loss:
        yield _Refusal("evaluates the loss at weights of its own")
    if stage.takes_stacked:
        yield _Refusal("needs the whole gradient of each loss")
    if stage._joins == "vector" and (cutting.by_leaf or cutting.tables & own.keys()):
        yield _Refusal("joins all the leaves into one vector")
    if stage.reads_aux and cutting.stacks & own.keys():
        yield _Refusal("reads `aux` for all layers together")
    if isinstance(stage, FromOptax) and visit.children:
        yield _Refusal("hides the model from the eqopt optimizer inside it")
    if isinstance(stage, AbstractMatrixRule):
        for path, layout in stage._matrices(visit.params, visit.model).items():
            is_spanned = 0 in layout.out_axes + layout.in_axes
            if is_spanned and path in cutting.stacks | cutting.tables:
                yield _across(path, cutting)


def _check_tables(pieces: Pieces, cutting: Cutting) -> None:
    """A wrapper's average, copy or sum of a row changes on steps without that row."""
    owners = states_in(pieces.state)
    for slot in slots(pieces.state, pieces.params):
        if slot.leaf is None or slot.leaf not in cutting.tables:
            continue
        owner = owners.get(slot.owner or ())
        is_wrapper = len(states_in(owner)) > 1
        if is_on_host(slot.value):
            name, deed = "Offload", "moves"
        elif is_wrapper and not isinstance(owner, AbstractWriteState):
            name, deed = type(owner).__name__.removesuffix("State"), "has to visit"
        else:
            continue
        refusal = _Refusal(f"{deed} every row of {quoted(slot.leaf)}", slot.leaf)
        raise _error(name, refusal, cutting)


def _without_matrices(opt: Any) -> Any:
    def is_matrix(x: Any) -> bool:
        return isinstance(x, AbstractMatrixRule)

    return jax.tree.map(
        lambda x: _without_matrices(x._fallback()) if is_matrix(x) else x,
        opt,
        is_leaf=is_matrix,
    )


@promoting
def _passes(pieces: Pieces, part: Visit, cutting: Cutting) -> list[int]:
    """`_traced`, for one part of the optimizer."""
    opt, found = _without_matrices(part.optimizer), []

    def look(params: PyTree) -> None:
        state = opt._init(params, part.model, None)
        own = Pieces(opt, params, state, pieces.scale, pieces.extra, part.model)
        found.extend(_traced(own, cutting))

    jax.eval_shape(look, part.params)
    return found


def _error(name: str, refusal: _Refusal, cutting: Cutting) -> ValueError:
    if refusal.path in cutting.tables or not cutting.by_leaf:
        option, instead = "`rows` steps only some rows", "`rows`"
        advice = "Give the table an elementwise optimizer, such as Adam, with `Route`"
    else:
        option, instead = "`in_backward` steps one layer at a time", "`in_backward`"
        advice = "Use an optimizer that works leaf by leaf, such as AdamW or Muon"
    if name == FromOptax.__name__:
        name = "A transformation of Optax's"
        advice = "Use eqopt's own stages, such as `ClipByGlobalNorm`, in a `Chain`"
    return ValueError(
        f"{option}, but {name} {refusal.deed}. {advice}, or leave {instead} out."
    )


def check_pieces(pieces: Pieces, cutting: Cutting) -> list[int]:
    """Refuse an optimizer whose step `cutting` would change.

    Returns:
        For each sum over the whole tree, in the order in which the stages ask for them,
        the pass over the pieces that can take it, counted from 1.
    """
    visits = walk(Child(pieces.opt, pieces.state, pieces.params), pieces.model)
    for visit in visits:
        for refusal in _declared(visit, cutting):
            raise _error(type(visit.optimizer).__name__, refusal, cutting)
    _check_tables(pieces, cutting)
    try:
        return _passes(pieces, visits[0], cutting)
    except _Refusal as refusal:
        name, reason = type(pieces.opt).__name__, refusal
    for visit in (x for x in reversed(visits[1:]) if x.optimizer):
        try:
            _passes(pieces, visit, cutting)
        except _Refusal as refusal:  # the innermost part that fails is to blame
            name, reason = type(visit.optimizer).__name__, refusal
            break
    raise _error(name, reason, cutting)
