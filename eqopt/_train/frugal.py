"""A training step that never holds the whole gradient: `in_backward`, and `rows`."""

import functools
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array

from .._numerics.piece import Piece
from .._numerics.trees import leaves, only, quoted, trainable
from .._protocol.descent import check_descent
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.walk import Child
from .._solve.sum_of_squares import SumOfSquares
from .._typing import KeyPath, PyTree
from .backward import Backward, step_in_backward
from .carry import Carry
from .layerwise import Layerwise
from .locality import Cutting, check_pieces
from .lookups import on_rows
from .loss import BatchLoss, Evaluation
from .microbatches import weigh
from .pieces import Held, Pieces
from .rows import gathered, row_ids, scattered


def with_rows(
    objective: BatchLoss, model: PyTree, moving: set[KeyPath]
) -> tuple[BatchLoss, PyTree, dict[KeyPath, Array]]:
    """A loss and a model that have only the batch's rows of each table, and the ids."""
    loss, fn = objective.loss, objective.loss.fn
    if not (ids := row_ids(loss.rows, model, moving, objective.inputs[0])):
        return objective, model, ids
    if isinstance(fn, Layerwise) and loss.in_backward:
        root = fn._blocks(model).root
        for path in (path for path in ids if path[: len(root)] == root):
            raise ValueError(
                f"`rows` names {quoted(path)}, which belongs to a layer that is stepped"
                " `in_backward`. Leave one of the two options out."
            )

    def readers(objective: BatchLoss) -> Any:
        fn: Any = objective.loss.fn
        if isinstance(fn, SumOfSquares):
            return fn.residuals
        return (fn.before, fn.after) if loss.in_backward else fn

    wrap = functools.partial(on_rows, tables=only(model, ids), ids=ids)
    seen = jax.tree.map_with_path(
        lambda path, x: gathered(x, ids[path]) if path in ids else x, model
    )
    return eqx.tree_at(readers, objective, replace_fn=wrap), seen, ids


def frugal_step(
    objective: BatchLoss,
    opt: AbstractOptimizer[Any],
    carry: Carry,
    moving: set[KeyPath],
    scale: Array | None,
    extra: dict[str, Any],
) -> tuple[Carry, Evaluation]:
    """One step on the leaves at `moving`, with the loss multiplied by `scale`.

    The gradients that it returns are only a tree with the whole gradient's norm.
    """
    loss, inputs, (model, layers, state) = objective.loss, objective.inputs, carry
    if loss.in_backward and layers is not None:
        raise ValueError(
            "`in_backward` runs each layer again, so it cannot keep an `eqx.nn.State`. "
            "Use layers without one, such as `GroupNorm`."
        )
    check_descent(Child(opt, state, trainable(model)), model)
    objective, seen, ids = with_rows(objective, model, moving)
    if loss.in_backward:
        backward = Backward(objective.loss, seen, inputs, moving, scale)
        share = {} if loss.weight is None else {"weight": weigh(loss.weight, inputs)}
        found = Evaluation(backward.value, None, backward.aux, None, None, share)
    else:
        backward = None
        found = objective.evaluate(seen, moving, scale)

    given = found.extra | {"value": found.value}
    given |= {"aux": found.aux} if loss.has_aux else {}
    pieces = Pieces(opt, model, state, scale, given | extra)
    stacks = backward.stacks if backward else frozenset()
    passes = check_pieces(
        pieces, Cutting(moving, stacks, frozenset(ids), bool(backward))
    )
    held = pieces.held | {
        path: Held(leaves(seen)[path], gathered(pieces.held[path].nodes, ids[path]))
        for path in ids
    }
    if backward:
        held, shared, size = step_in_backward(backward, pieces, held, ids, passes)
        found = found._replace(grads=size, mean=size)
    else:
        grads = [*map(leaves(found.grads).get, held)]
        new, shared = pieces.step([*held], grads, [*held.values()], Piece(ids))
        held = dict(zip(held, new, strict=True))
    for path in ids:
        held[path] = scattered(pieces.held[path], held[path], ids[path])
    model, state = pieces.joined(held, shared)
    return Carry(model, found.layers, state), found
