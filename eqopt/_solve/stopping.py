"""When a solve ends, and why.

Every test compares like with like: a step with the size of its parameter, and a gain
with the loss. So no test depends on the units of either.

A solve has converged when the step to the minimum of its model of the loss is
negligible. Rounding or noise often ends all progress sooner, and the same test then
decides, with a wider tolerance, between convergence and a stall. Where the model is in
doubt, a *probe* measures the curvature: it evaluates the gradient a little way
downhill. Past a smooth minimum the slope is steeply uphill. On a plateau, at a kink or
with a wrong gradient, it is not.
"""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from .._numerics.arithmetic import divide
from .._typing import PyTree
from .dense import Vector, product


class Code(enum.IntEnum):
    CONVERGED = 0
    STALLED = 1
    NON_FINITE = 2
    UNBOUNDED = 3
    MAX_STEPS = 4
    RUNNING = 5


class Point(NamedTuple):
    w: Vector
    value: Array
    grad: Vector

    @property
    def is_finite(self) -> Bool[Array, ""]:
        return jnp.isfinite(self.value) & jnp.isfinite(self.grad).all()


def choose(pred: Array, new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: jnp.where(pred, x, y), new, old)


def first_of(*cases: tuple[Array, Code | Array]) -> Int[Array, ""]:
    """The code of the first case that holds, or else `RUNNING`."""
    code = jnp.int32(Code.RUNNING)
    for holds, found in reversed(cases):
        code = jnp.where(holds, jnp.int32(found), code)
    return code


class Progress(NamedTuple):
    """How far a solve has come.

    Attributes:
        at: The best point so far.
        first: The loss at the start.
        peak: The largest magnitude that each parameter has had.
    """

    at: Point
    first: Array
    peak: Vector
    steps: Int[Array, ""]
    evaluations: Int[Array, ""]
    code: Int[Array, ""]

    @classmethod
    def before(cls, w: Vector) -> "Progress":
        zero, count = jnp.zeros((), w.dtype), jnp.int32(0)
        return cls(Point(w, zero, w * 0), zero, abs(w), count, count, first_of())

    def after(self, trial: Point, is_step: Array) -> "Progress":
        """After one more evaluation, which is kept if it is a step or the first."""
        is_first = self.evaluations == 0
        at = choose(is_step | is_first, trial, self.at)
        return Progress(
            at,
            jnp.where(is_first, trial.value, self.first),
            jnp.maximum(self.peak, abs(at.w)),
            self.steps + (is_step & ~is_first).astype(jnp.int32),
            self.evaluations + 1,
            self.code,
        )

    def is_done(self, step: Vector, rtol: float) -> Bool[Array, ""]:
        """Whether a Newton `step` from here is too small to be worth taking."""
        # A large constant in the loss, or in a parameter, would pass for convergence.
        has_settled = self._gain(step) <= rtol**2 * (self.first - self.at.value)
        return self._is_within(step, rtol, rtol**2) & has_settled

    def is_close(self, step: Vector, rtol: float, eps: float) -> Bool[Array, ""]:
        """Whether rounding, or a little noise, explains why `step` gains nothing."""
        return self._is_within(
            step, max(rtol, noise(eps)), max(1e-5, 1e3 * eps, rtol**2)
        )

    def _gain(self, step: Vector) -> Array:
        return abs(product(self.at.grad, step)) / 2

    def _is_within(self, step: Vector, of_size: float, of_loss: float) -> Array:
        # A parameter whose best value is zero has no size there, but it had one before.
        size = jnp.maximum(abs(self.at.w), of_size**0.5 * self.peak)
        is_short = jnp.all(abs(step) <= of_size * size)
        return is_short | (self._gain(step) <= of_loss * abs(self.at.value))


def noise(eps: float) -> float:
    """The relative error that a parameter may keep, once no step lowers the loss."""
    return max(1e-5, 1e4 * eps)


def probe(grad: Vector, scale: Vector, eps: float) -> Vector:
    """A short step downhill, with each parameter measured in its own `scale`."""
    pull = grad * scale
    return -min(100 * noise(eps), 0.01) * scale * divide(pull, abs(pull).max())


def newton_along(step: Vector, before: Vector, after: Vector) -> Vector:
    """The step to the minimum along `step`, from the gradients at its two ends.

    It is infinite unless the far end is clearly past a smooth minimum.
    """
    down, up = -product(before, step), product(after, step)
    is_bowl = (up > 10 * down) & (down >= 0) & jnp.isfinite(up)
    return jnp.where(is_bowl, step * (down / (down + up)), jnp.inf)
