from collections import defaultdict
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from .._model.layers import Reading
from .._model.layout import layout_of
from .._model.masks import picked
from .._model.picks import overlay
from .._numerics.arrays import cast_like
from .._numerics.memory import fetched, returned
from .._numerics.rounding import fold
from .._numerics.trees import dotted, leaves, quoted, trainable
from .._optax.bridge import OptaxLike, as_optimizer
from .._optax.states import late_in_optax, shares_correction
from .._precision.codec import is_quantized, load, store
from .._protocol.checks import check_state
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.renewal import pick_in
from .._protocol.slots import Slot, slots, states_in
from .._protocol.starts import entry_of, new_keys, with_starts
from .._protocol.state import AbstractCountedState, Role
from .._protocol.walk import Child, walk
from .._typing import KeyPath, PyTree, checked, promoting

State = TypeVar("State")


def _renewed(slot: Slot, fresh: Any, pick: Any, reading: Reading) -> Any:
    old, path = slot.value, slot.leaf or ()
    if pick is True:
        return jax.tree.map(cast_like, fresh, old)
    weight = reading.weights[path]
    if slot.declared.role is Role.SUMMARY or old.shape != weight.shape:
        reading = reading.reordered  # a summary has the layers first
        pick, weight = (reading.as_seen(x, path) for x in (pick, weight))
    pick = pick_in(slot, pick, weight, layout_of(path, weight.shape, reading))
    if not is_quantized(old):
        return cast_like(overlay(pick, fresh, old), old)
    values = overlay(pick, load(fresh, jnp.float32), load(old, jnp.float32))
    return store(values, old, fold(0, dotted(slot.path)))


@checked
@promoting
def reset(
    opt: AbstractOptimizer[Any] | OptaxLike, state: State, model: PyTree, mask: Any
) -> State:
    """Reset the state of some parameters, for example after reinitialising them.

    Their moments, and any copies of their weights, become those of `init`, and each
    parameter, layer or row gets its own bias correction. Step counts and other state of
    the whole model are kept, so schedules continue where they were. Optax's Adam and
    similar transformations have one bias correction for all parameters, so `reset`
    raises an error for them.

    It works in `jit`, where `mask` may hold traced arrays. The first call for a
    parameter adds its entry to the state's `start`, and later calls keep the structure.
    So for use in `scan` or `cond`, call it once on the fresh state, with a mask of the
    same shapes. That call changes no value.

    Args:
        opt: An optimizer or an Optax transformation.
        state: The optimizer state.
        model: The model, with its new weights.
        mask: The parameters to reset: a selector, which may be indexed, or any other
            mask.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Adam(0.1)
        >>> w = {"body": jnp.ones(()), "head": jnp.ones(())}
        >>> w, state = opt.step(w, w, opt.init(w))
        >>> state = eqopt.reset(opt, state, w, eqopt.select.path("head"))
        >>> print(state.count, state.mu["body"], state.mu["head"])
        1 0.1 0.0
    """
    optimizer, params = as_optimizer(opt), trainable(model)
    fresh = optimizer.init(model)
    check_state(state, fresh)
    top, weights = Child(optimizer, state, params), leaves(params)
    visits = walk(top, Reading(model))
    # Each leaf is read as the innermost stage that it meets reads it.
    readings = {path: visit.model for visit in visits for path in leaves(visit.params)}
    picks = {
        path: pick
        for reading in set(readings.values())
        for path, pick in picked(mask, reading).items()
        if readings[path] is reading
    }
    for visit in visits:
        if any(
            x.is_flat and picks.keys() & leaves(x.params).keys() for x in visit.children
        ):
            raise ValueError(
                "`reset` cannot tell the leaves apart inside a Flatten. Use a `Route` "
                "with a Flatten for each group, or leave Flatten out."
            )

    news = dict(jax.tree.leaves_with_path(fetched(fresh), is_quantized))
    arrays, renewed = [], defaultdict(set)
    for slot in slots(state, params, is_quantized):
        if slot.leaf is None or slot.leaf not in picks:
            arrays.append(slot.value)
            continue
        about = picks[slot.leaf], readings[slot.leaf]
        new = _renewed(
            slot._replace(value=fetched(slot.value)), news[slot.path], *about
        )
        arrays.append(returned(new, slot.value))
        renewed[slot.owner].add(slot.leaf)
    for owner, node in states_in(state).items():
        for path in renewed[owner] if shares_correction(node) else ():
            raise ValueError(late_in_optax(node, f"{quoted(path)}, if it were reset,"))
    keys = new_keys(weights)

    def start(owner: KeyPath, old: AbstractCountedState) -> dict[str, Any] | None:
        starts = dict(old.start or {})
        for path in renewed[owner]:
            key = entry_of(old, path) or keys[path]
            since = jnp.where(picks[path], old.count, starts.get(key, 0))
            starts[key] = since.astype(old.count.dtype)
        return starts or None

    structure = jax.tree.structure(state, is_quantized)
    return with_starts(structure.unflatten(arrays), start)
