"""What eqopt knows of Optax's states, which cannot declare what they hold."""

import re
from typing import Any

import jax.numpy as jnp
import optax

from .._numerics.trees import leaves, nodes
from .._typing import KeyPath, OptState, Params

# Those that are not safe to compress. Two come to hold the weights, and the others are
# as their twins here.
_EXACT = {
    "MadgradState",
    "SAMState",
    "ScaleByAdaDeltaState",
    "ScaleByLBFGSState",
    "ScaleByRStdDevState",
    "ScaleByRStdDevWithCountState",
}
# Those whose twins here have a `Sensitive` field.
_SENSITIVE = {
    "COCOBState",
    "DAdaptAdamWState",
    "ProdigyState",
    "ScaleByAmsgradState",
    "ScaleByLionState",
    "ScaleByRpropState",
}

# Those whose steps depend on how many gradients their moments have seen.
_CORRECTED = {
    "DAdaptAdamWState",
    "FactoredState",
    "MomoAdamState",
    "ProdigyState",
    "ScaleByAdamState",
    "ScaleByAdanState",
    "ScaleByAdemamixState",
    "ScaleByAmsgradState",
    "ScaleByBeliefState",
    "ScaleByNovogradState",
    "ScaleByRStdDevWithCountState",
    "ScaleByRmsWithCountState",
    "ScaleBySimplifiedAdEMAMixState",
}


def is_optax_state(node: Any, may_be_nested: bool) -> bool:
    """Whether `node` is a state of Optax's, or of a transformation in its style.

    A model may be a named tuple too, and a state holds trees like the model. So one
    that is not Optax's own counts only if a state `may_be_nested` where it stands.
    """
    is_named = isinstance(node, tuple) and type(node).__name__.endswith("State")
    return is_named and (may_be_nested or type(node).__module__.startswith("optax."))


def holds_a_state(field: str) -> bool:
    """Whether a field of such a state is named as those that hold an inner one are."""
    return re.search("state|inner|opt", field) is not None


def must_stay_exact(node: Any) -> bool:
    return isinstance(node, tuple) and type(node).__name__ in _EXACT


def needs_eight_bits(node: Any) -> bool:
    return isinstance(node, tuple) and type(node).__name__ in _SENSITIVE


def is_private(state: OptState) -> bool:
    """Whether `state` has DP-SGD's, which clips each example's gradient."""
    kind = optax.contrib.DifferentiallyPrivateAggregateState
    return any(isinstance(node, kind) for node in nodes(state).values())


def optax_eval_weights(state: OptState, params: Params) -> dict[KeyPath, Any]:
    """By path, a schedule-free state's average, or the weights before an ascent."""
    weights, found = leaves(params), {}

    def by_weight(tree: Any) -> Any:
        if not leaves(tree).keys() <= weights.keys():
            raise ValueError(
                "`eval_params` cannot tell the weights apart inside an Optax wrapper "
                "such as `flatten`. Use `eqopt.Flatten` in its place."
            )
        return leaves(tree).items()

    for node in nodes(state).values():
        if isinstance(node, optax.contrib.SAMState):
            is_away = node.steps_since_sync > 0
            for path, x in by_weight(node.cache):
                found[path] = jnp.where(is_away, x, weights[path])
        elif isinstance(node, optax.contrib.ScheduleFreeState):
            for path, z in by_weight(node.z):
                found[path] = z + (found.get(path, weights[path]) - z) / node.b1
    return found


def shares_correction(node: Any) -> bool:
    """Whether `node` corrects the bias of all its leaves' moments by one count."""
    return isinstance(node, tuple) and type(node).__name__ in _CORRECTED


def late_in_optax(state: Any, leaf: str) -> str:
    """The refusal of a leaf that would be younger than such a state's count."""
    return (
        f"Optax's {type(state).__name__} has one bias correction for all leaves, so "
        f"{leaf} would take steps of the wrong size. Use eqopt's own optimizer, such "
        "as `eqopt.Adam` for `optax.adam`: `migrate` carries the state over."
    )
