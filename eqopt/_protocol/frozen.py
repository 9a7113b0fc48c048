"""Running an optimizer on leaves of which some layers or rows are frozen.

A frozen leaf is `None`, and no stage sees it. A frozen part of a leaf cannot be, so
the stage sees zeros for its weights and gradients, and its result there is dropped.
"""

from typing import Any

import jax

from .._fields.checked import is_zero
from .._model.picks import Picks, overlaid, overlay
from .._typing import KeyPath, OptState, Params, PyTree, Updates
from .call import Call, Want
from .step import Step, is_step


def apply_around(
    hidden: Picks,
    optimizer: Any,
    grads: Updates,
    state: OptState,
    params: Params,
    call: Call,
) -> tuple[PyTree, OptState]:
    """`optimizer._apply`, but for the `hidden` parts of the leaves."""
    if not hidden:
        return optimizer._apply(grads, state, params, call)

    def hide(tree: PyTree) -> PyTree:
        return overlaid(hidden, None, tree)

    def still(path: KeyPath, result: Any) -> Any:
        if path not in hidden:
            return result
        direction, rate, decay = result
        decay = None if is_zero(decay) else overlay(hidden[path], 0, decay)
        return Step(overlay(hidden[path], 0, direction), rate, decay)

    seen = hide(params)
    objective = call.objective_for(optimizer, seen)._through(
        hide, lambda weights: overlaid(hidden, params, weights)
    )
    results, state = optimizer._apply(hide(grads), state, seen, call.about(objective))
    if call.want is Want.STEPS:
        return jax.tree.map_with_path(still, results, is_leaf=is_step), state
    return overlaid(
        hidden, params if call.want is Want.WEIGHTS else None, results
    ), state
