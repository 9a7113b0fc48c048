"""What each result of a traced function depends on, found without running it.

Each input is given a label, and may be given an axis to follow. The walk carries both
through the jaxpr. Labels are joined at every operation. An axis survives only the
operations that are known to keep its entries apart, so an unknown one errs towards
"mixed". That is how eqopt knows that a stage, even a user's or Optax's, can be run on
one layer or on some rows.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any

from jax.extend.core import Literal

from .programs import opened

NOISE = "noise"
"""The label of an array of random numbers."""

_NAMES = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh
    bitcast_convert_type cbrt ceil clamp complex conj convert_element_type copy
    cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow
    is_finite le log log1p logistic lt max mesh_cast min mul name ne neg nextafter
    not or pmax pmin pow psum psum_invariant pvary real reduce_precision rem
    reshard round rsqrt select_n sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square
    stop_gradient sub tan tanh xor
"""
_ELEMENTWISE = frozenset(_NAMES.split())
_EACH_APART = "optimization_barrier", "device_put"
_CALLS = "jit", "closed_call", "remat2"
_CUSTOM = "custom_jvp_call", "custom_vjp_call"


@dataclasses.dataclass(frozen=True)
class Dependence:
    """What one array depends on.

    Attributes:
        labels: Those of the inputs that reach it.
        axis: Its axis whose `i`th share depends only on entry `i` of the axes that are
            followed, or `None` if no such input reaches it.
        is_mixed: Whether there is no such axis, though such an input does reach it.
    """

    labels: frozenset[Hashable] = frozenset()
    axis: int | None = None
    is_mixed: bool = False


def _joined(parts: Iterable[Dependence]) -> Dependence:
    parts = list(parts)
    axes = {x.axis for x in parts} - {None}
    is_mixed = len(axes) > 1 or any(x.is_mixed for x in parts)
    labels = frozenset().union(*(x.labels for x in parts))
    return Dependence(labels, None if is_mixed else next(iter(axes), None), is_mixed)


def _moved(eqn: Any, operand: int, axis: int) -> int | None:
    """Where an operand's axis lies in the results, or `None` if it is mixed."""
    name, params = eqn.primitive.name, eqn.params
    old, new = eqn.invars[operand].aval.shape, eqn.outvars[0].aval.shape
    if name in _ELEMENTWISE:
        return axis
    if name == "broadcast_in_dim":
        return params["broadcast_dimensions"][axis]
    if name == "transpose":
        return params["permutation"].index(axis)
    if name.startswith(("reduce", "arg")) or name == "squeeze":
        gone = params.get("axes", params.get("dimensions", range(len(old))))
        return None if axis in gone else axis - sum(i < axis for i in gone)
    if name == "reshape" and params["dimensions"] is None:
        starts = (i for i in range(len(new)) if new[i] > 1)
        at = {math.prod(new[:i]): i for i in starts}.get(math.prod(old[:axis]))
        return at if at is not None and new[at] % old[axis] == 0 else None
    if name == "stack":
        return axis + (params["axis"] <= axis)
    if name == "unstack":
        return None if axis == params["axis"] else axis - (params["axis"] < axis)
    if name in ("concatenate", "slice", "split", "dynamic_slice"):
        return axis if new[axis] == old[axis] else None
    if name == "pad":
        return None if any(params["padding_config"][axis]) else axis
    if name == "dot_general":
        summed, batch = params["dimension_numbers"]
        if axis in batch[operand] or axis in summed[operand]:
            return batch[operand].index(axis) if axis in batch[operand] else None
        free = [
            (side, i)
            for side, x in enumerate(eqn.invars)
            for i in range(x.aval.ndim)
            if i not in (*summed[side], *batch[side])
        ]
        return len(batch[0]) + free.index((operand, axis))
    return None


class Walk:
    """Follows inputs through jaxprs.

    Args:
        marks: Names given to `checkpoint_name`. An array with such a name depends on
            that label alone, and what it did depend on is kept in `marked`.
        for_gradients: Whether to count what only a custom derivative may read.
    """

    def __init__(self, marks: Container[str] = (), for_gradients: bool = False):
        self.marks, self._calls = marks, _CALLS if for_gradients else _CALLS + _CUSTOM
        self.marked: dict[str, list[Dependence]] = defaultdict(list)

    def __call__(self, jaxpr: Any, inputs: Sequence[Dependence]) -> list[Dependence]:
        """The dependence of each result, given that of each input."""
        jaxpr = opened(jaxpr)
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(x: Any) -> Dependence:
            return (
                Dependence() if isinstance(x, Literal) else known.get(x, Dependence())
            )

        for eqn in jaxpr.eqns:
            results = self._through(eqn, [*map(read, eqn.invars)])
            known.update(zip(eqn.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _through(self, eqn: Any, inputs: list[Dependence]) -> list[Dependence]:
        name, params = eqn.primitive.name, eqn.params
        if name in _EACH_APART:
            return inputs
        if name in self._calls:
            return self(params.get("jaxpr") or params["call_jaxpr"], inputs)
        if name == "cond":
            sides = (self(branch, inputs[1:]) for branch in params["branches"])
            return [_joined((inputs[0], *xs)) for xs in zip(*sides, strict=True)]
        if name == "name" and params["name"] in self.marks:
            self.marked[params["name"]] += inputs
            return [Dependence(frozenset([params["name"]]))]
        if name == "custom_vmap_call" and eqn.outvars[0].aval.dtype == bool:
            # This is `anywhere`, which picks the cheaper of two ways to one result.
            return [Dependence()]

        def moved(operand: int, x: Dependence) -> Dependence:
            if x.axis is None or not eqn.outvars:
                return x
            axis = _moved(eqn, operand, x.axis)
            return Dependence(x.labels, axis, axis is None)

        parts = [moved(i, x) for i, x in enumerate(inputs)]
        if name == "random_bits" and eqn.outvars[0].aval.shape:
            parts.append(Dependence(frozenset([NOISE])))
        return [_joined(parts)] * len(eqn.outvars)
