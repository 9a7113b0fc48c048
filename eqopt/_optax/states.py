"""What eqopt knows of Optax's states, which cannot declare what they hold."""

import re
from typing import Any

import optax

from .._numerics.trees import nodes
from .._typing import OptState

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


def is_private(state: OptState) -> bool:
    """Whether `state` has DP-SGD's, which clips each example's gradient."""
    kind = optax.contrib.DifferentiallyPrivateAggregateState
    return any(isinstance(node, kind) for node in nodes(state).values())
