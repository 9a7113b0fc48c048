"""What `solve` returns, and how it prints."""

import itertools
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._numerics.trees import each, leaves, trainable, without
from .._typing import PyTree
from .parameters import elements
from .report import is_known, number, table
from .stopping import Code

_NAMES = "converged", "stalled", "non-finite", "unbounded", "max_steps"
HELD = 2
_NOTES = {-1: "at its lower bound", 0: "", 1: "at its upper bound", HELD: "held"}
ADVICE = {
    Code.STALLED: (
        "no step lowers the loss, yet this is not a minimum. The loss may be flat, "
        "noisy or not smooth here, or its gradient wrong. Try another start or float64."
    ),
    Code.NON_FINITE: (
        "the loss or its gradient is NaN or infinite. Look for NaN in the data, and "
        "give `bounds` that keep the parameters where the model is defined."
    ),
    Code.UNBOUNDED: ("the loss falls without end. Check its sign, or give `bounds`."),
    Code.MAX_STEPS: "it has taken `max_steps` steps. Raise that, or start nearer.",
}


def failure(code: Code) -> str:
    return f"The fit has not converged ({_NAMES[code]}): {ADVICE[code]}"


class Reason(eqx.Module):
    """Why a solve ended. It prints as its name, and equals that under `jit` too."""

    code: Int[Array, "*fits"]

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, Reason):
            return self.code == other.code
        if other not in _NAMES:
            raise ValueError(f"A reason is one of {_NAMES}, and {other!r} is none.")
        return self.code == _NAMES.index(other)

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def __hash__(self) -> int:
        return super().__hash__()

    def __getitem__(self, index: Any) -> "Reason":
        return Reason(self.code[index])

    def __iter__(self) -> Iterator["Reason"]:
        return map(Reason, self.code)

    def __repr__(self) -> str:
        if not is_known(self.code):
            return eqx.tree_pformat(self)
        return str(np.array(_NAMES)[np.asarray(self.code)])


class Solution(eqx.Module):
    """The result of `solve`, which prints as a report.

    Attributes:
        model: The best model found.
        value: Its loss.
        reason: Why the solve ended.
        steps: How often the parameters moved.
        evaluations: How often the loss and its derivative were computed.
    """

    model: PyTree
    value: Float[Array, "*fits"]
    reason: Reason
    steps: Int[Array, "*fits"]
    evaluations: Int[Array, "*fits"]
    _sides: PyTree  # A key of `_NOTES` for each element. Frozen leaves are `None`.

    @property
    def converged(self) -> Bool[Array, "*fits"]:
        return self.reason.code == jnp.int32(Code.CONVERGED)

    def _held(self, weights: PyTree) -> PyTree:
        """For each of `weights`, `True` or bools for the elements that were frozen."""
        sides = leaves(self._sides)
        return jax.tree.map_with_path(
            lambda path, _: sides.get(path, HELD) == HELD, weights
        )

    def __repr__(self) -> str:
        if not (is_known(self.value) and is_known(self.reason.code)):
            return eqx.tree_pformat(self)
        codes = np.asarray(self.reason.code)
        if codes.ndim:
            counts = zip(*np.unique(codes, return_counts=True), strict=True)
            verdicts = ", ".join(f"{n:,} {_NAMES[code]}" for code, n in counts)
            return f"{codes.size:,} fits: {verdicts}."
        effort = f"{self.steps} steps and {self.evaluations} evaluations"
        lines = [f"The loss is {self.value:.6g} after {effort}."]
        lines.insert(
            0, failure(Code(int(codes))) if codes else "The fit has converged."
        )
        weights, sides = jax.device_get((trainable(self.model), self._sides))
        frozen = without(weights, leaves(sides))
        held = each(lambda x: np.broadcast_to(HELD, x.shape), frozen)
        values, notes = leaves(weights), leaves(sides) | leaves(held)
        # Frozen leaves come last, so that a large one does not fill the table.
        rows = (
            (name, number(values[path][i]), _NOTES[notes[path][i]])
            for name, path, i in itertools.chain(elements(sides), elements(held))
        )
        size = sum(x.size for x in values.values())
        return "\n".join(lines + table(("parameter", "value", ""), rows, size))
