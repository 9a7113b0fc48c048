"""How `solve` runs `GaussNewton`: Levenberg-Marquardt with a trust region.

The region is a ball in which each parameter is measured by the largest norm that its
column of the Jacobian has had, so its units cancel. A step that gains what the linear
model promised widens the ball, and a poor one narrows it. This is Moré's method, from
*The Levenberg-Marquardt algorithm: implementation and theory*, 1978.

In a narrow valley that bends, a straight step runs into the wall, and the region would
shrink until the solve crawls. So in a long solve, a step that the region has
shortened, and that gains too little, gets a short *correction* from where it landed.
The two are judged as one.

With bounds, a parameter is held while the gradient presses it against one. A parameter
that would cross a bound is stopped, and the step of the others is found again.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from .._numerics.arithmetic import divide
from .._numerics.batched import anywhere
from .bounds import Box
from .dense import Vector, length, product
from .gauss_newton import GaussNewton
from .problem import Problem
from .stopping import (
    Code,
    Point,
    Progress,
    choose,
    first_of,
    newton_along,
    noise,
    probe,
)
from .subproblems import Steps, Subproblem, blank, linearise

_REJECTIONS = 30
_CRAWLING = 20  # evaluations, before which a correction seldom repays its own
_CORRECTION = 1 / 8  # of the step's length


class _State(NamedTuple):
    """What one evaluation hands to the next.

    Attributes:
        scale: The largest norm of each column of the Jacobian.
        trial: Where to evaluate next.
        is_fresh: Whether `trial` is a start, from which the scale is measured anew.
        is_probe: Whether `trial` is a probe, which settles the verdict.
        is_limited: Whether the region has shortened the step to `trial`.
        promised: If `trial` is a correction, the gain that its step promised; else 0.
        was_stopped: Which parameters the last step taken had stopped at a bound.
        is_stopped: The same for the step to `trial`.
    """

    progress: Progress
    linear: Subproblem
    scale: Vector
    radius: Array
    rejections: Int[Array, ""]
    trial: Vector
    is_fresh: Bool[Array, ""]
    is_probe: Bool[Array, ""]
    is_limited: Bool[Array, ""]
    promised: Array
    was_stopped: Bool[Array, " n"]
    is_stopped: Bool[Array, " n"]


class TrustRegion(eqx.Module):
    problem: Problem
    solver: GaussNewton
    rtol: float = eqx.field(static=True)

    def start(self, w: Vector) -> _State:
        progress, no = Progress.before(w), jnp.zeros_like(w, bool)
        return _State(
            progress,
            blank(self.problem, self.solver, w),
            scale=jnp.zeros_like(w),
            radius=jnp.zeros((), w.dtype),
            rejections=jnp.int32(0),
            trial=w,
            is_fresh=jnp.array(True),
            is_probe=jnp.array(False),
            is_limited=jnp.array(False),
            promised=jnp.zeros((), w.dtype),
            was_stopped=no,
            is_stopped=no,
        )

    def advance(self, state: _State) -> _State:
        trial, linear = linearise(self.problem, self.solver, state.trial)
        state = self._judge(state, trial, linear)
        corrects = state.promised > 0
        landed = state._replace(
            progress=state.progress._replace(at=trial),
            linear=linear,
            radius=_CORRECTION * state.radius,
        )
        aim, steps, is_stopped = self._steps(choose(corrects, landed, state))
        corrected = state._replace(trial=jnp.where(jnp.isfinite(aim), aim, trial.w))
        proposed = self._propose(state, trial, aim, steps, is_stopped)
        return choose(corrects, corrected, proposed)

    def _rounding(self, at: Point, linear: Subproblem) -> Array:
        """The error in the residuals that rounding the parameters alone would cause."""
        return self.problem.eps * length(linear.norms * at.w)

    def _judge(self, state: _State, trial: Point, linear: Subproblem) -> _State:
        """Move to `trial` if it is better, and adapt the region."""
        at, step = state.progress.at, trial.w - state.progress.at.w
        promised = -product(at.grad, step)
        promised -= state.linear.squared(self.problem, self.solver, step) / 2
        is_corrected = state.promised > 0
        promised = jnp.where(is_corrected, state.promised, promised)
        gained = at.value - trial.value
        # A gain that is lost in the rounding of the loss still shows in its gradients.
        blur = jnp.sqrt(at.value) * self._rounding(at, state.linear)
        blur = 16 * (blur + self.problem.eps * at.value)
        is_level = (jnp.maximum(abs(gained), promised) <= blur) & ~state.is_limited
        gained = jnp.where(is_level, -product(at.grad + trial.grad, step) / 2, gained)
        ratio = jnp.where(trial.is_finite & (promised > 0), gained / promised, -1)
        is_ordinary = ~state.is_fresh & ~state.is_probe
        corrects = is_ordinary & state.is_limited & ~is_corrected & (ratio < 0.75)
        corrects &= trial.is_finite & (promised > 0)
        corrects &= state.progress.evaluations >= _CRAWLING
        is_step = (ratio > 1e-4) & is_ordinary & ~corrects

        widens = (ratio > 0.75) & state.is_limited
        radius = jnp.where(widens, 2 * state.radius, state.radius)
        taken = jnp.fmin(length(state.scale * step), state.radius)
        radius = jnp.where((ratio < 0.25) & ~corrects, taken / 4, radius)
        scale = jnp.where(is_step, jnp.maximum(state.scale, linear.norms), state.scale)
        # At first the parameters may change by their own size, if they have one.
        size, misfit = length(linear.norms * trial.w), jnp.sqrt(trial.value)
        least = jnp.where(size > 0, self.problem.eps ** (1 / 3), 100) * misfit
        moves = is_step | state.is_fresh
        return state._replace(
            progress=state.progress.after(trial, is_step),
            linear=choose(moves, linear, state.linear),
            scale=jnp.where(state.is_fresh, linear.norms, scale),
            radius=jnp.where(state.is_fresh, jnp.maximum(size, least), radius),
            rejections=jnp.where(moves, 0, state.rejections + ~corrects),
            promised=jnp.where(corrects, promised, 0),
            was_stopped=jnp.where(is_step, state.is_stopped, state.was_stopped),
        )

    def _steps(self, state: _State) -> tuple[Vector, Steps, Array]:
        """The next trial, the steps without bounds, and what a bound has stopped."""
        w, box = state.progress.at.w, self.problem.box
        free = self.problem.free(w, -state.progress.at.grad)
        # Under `vmap`, a fit that has ended must not ask the whole batch for more work.
        radius = jnp.where(state.progress.code == Code.RUNNING, state.radius, jnp.inf)

        def solve(free: Array, moved: Vector) -> Steps:
            units = jnp.where(free, divide(1, state.scale), 0)
            return state.linear.steps(self.problem, self.solver, units, radius, moved)

        steps = solve(free, jnp.zeros_like(w))
        if box is None:
            return w + steps.within, steps, state.is_stopped
        # Models often degenerate on a bound, as with an amplitude of zero. So a
        # parameter goes most of the way, and arrives only if the next step agrees.
        near = Box(*(jnp.where(state.was_stopped, x, w + 0.9 * (x - w)) for x in box))
        aim = w + steps.within
        is_stopped = near.clip(aim) != aim

        def others() -> Vector:
            """Their steps counted on the whole move of those that are stopped."""
            moved = jnp.where(is_stopped, near.clip(aim) - w, 0)
            rest = solve(free & ~is_stopped, moved).within
            return jnp.where(is_stopped, steps.within, rest)

        step = lax.cond(anywhere(is_stopped.any()), others, lambda: steps.within)
        return near.clip(w + step), steps, is_stopped

    def _propose(
        self, state: _State, last: Point, trial: Vector, steps: Steps, is_stopped: Array
    ) -> _State:
        """The next trial, or the verdict."""
        progress, norms, eps = state.progress, state.linear.norms, self.problem.eps
        at = progress.at
        free = self.problem.free(at.w, -at.grad)

        gain = abs(product(at.grad, steps.newton))
        is_done = progress.is_done(steps.newton, self.rtol)
        is_done |= jnp.sqrt(gain) <= self._rounding(at, state.linear)
        is_stuck = jnp.all(trial == at.w) | ~jnp.isfinite(trial).all()
        is_futile = abs(product(at.grad, trial - at.w)) <= eps**1.5 * at.value
        is_stuck |= state.rejections >= jnp.where(is_futile, 1, _REJECTIONS)
        # A column that has shrunk far below its scale is hidden from the steps.
        is_stale = jnp.any(free & (norms > 0) & (norms < eps**0.25 * state.scale))

        # Where the Jacobian is singular, the Gauss-Newton step stays long even at a
        # minimum. The residuals are then at right angles to its columns, or else the
        # parameter of such a column is probed.
        is_oblique = abs(at.grad) > noise(eps) * norms * jnp.sqrt(2 * at.value)
        suspects = jnp.where(free & is_oblique, at.grad, 0)
        is_close = progress.is_close(steps.newton, self.rtol, eps) | ~suspects.any()
        probed = newton_along(last.w - at.w, at.grad, last.grad)
        is_confirmed = state.is_probe & progress.is_close(probed, self.rtol, eps)
        ends = is_done | (is_stuck & is_close)
        restarts = (ends | state.is_probe) & is_stale
        code = first_of(
            (~at.is_finite, Code.NON_FINITE),
            (~norms.any() & (at.value > 0), Code.STALLED),
            (is_confirmed, Code.CONVERGED),
            (restarts, Code.RUNNING),
            (state.is_probe & ~last.is_finite, Code.NON_FINITE),
            (state.is_probe, Code.STALLED),
            (ends, Code.CONVERGED),
        )
        trial = jnp.where(is_stuck, at.w + probe(suspects, progress.peak, eps), trial)
        return state._replace(
            progress=progress._replace(code=code),
            trial=self.problem.clip(jnp.where(restarts, at.w, trial)),
            is_fresh=restarts,
            is_probe=is_stuck & ~restarts,
            is_limited=steps.is_limited,
            is_stopped=is_stopped,
        )
