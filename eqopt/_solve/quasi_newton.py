"""How `solve` runs `LBFGS` and `SSBroyden`.

With bounds, a parameter is held while the gradient presses it against one, the
quasi-Newton step is taken among the others, and the search follows that step's
projection into the box. See Bertsekas, *Projected Newton methods for optimization
problems with simple constraints*, 1982.

A quasi-Newton method knows the curvature only along its own steps, and may not yet have
moved a parameter whose unit is tiny. So its word is not taken for convergence. When it
sees nothing more to gain, or its search fails, it starts again with a probe, in which
each parameter is measured by its own size. That probe gives the verdict, unless the
search along it finds a lower loss.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from .._numerics.arithmetic import divide
from .curvature import Curvature, Pairs, Root
from .dense import Vector, length, product
from .lbfgs import LBFGS
from .line_search import Search
from .problem import Problem
from .ssbroyden import SSBroyden
from .stopping import Code, Point, Progress, choose, first_of, newton_along, probe

_IDLE_STEPS = 5


class _State(NamedTuple):
    """What one evaluation hands to the next.

    Attributes:
        unit: The scale of each parameter at the last start.
        steepest: The largest magnitude that each element of the gradient has had.
        least: The lowest loss so far.
        idle: How many steps in a row have not lowered that.
        is_fresh: Whether no curvature is known since the last start.
        is_probe: Whether the search is along a probe.
        is_close: Whether that search has shown that a minimum is close.
    """

    progress: Progress
    curvature: Curvature
    direction: Vector
    search: Search
    unit: Vector
    steepest: Vector
    least: Array
    idle: Int[Array, ""]
    is_fresh: Bool[Array, ""]
    is_probe: Bool[Array, ""]
    is_close: Bool[Array, ""]


class QuasiNewton(eqx.Module):
    problem: Problem
    solver: LBFGS | SSBroyden
    rtol: float = eqx.field(static=True)

    def start(self, w: Vector) -> _State:
        zero, zeros, no = jnp.zeros((), w.dtype), jnp.zeros_like(w), jnp.array(False)
        return _State(
            Progress.before(w),
            self._diagonal(zeros + 1),
            direction=zeros,
            search=Search.along(zero, zero),
            unit=zeros + 1,
            steepest=zeros,
            least=zero + jnp.inf,
            idle=jnp.int32(0),
            is_fresh=~no,
            is_probe=no,
            is_close=no,
        )

    def advance(self, state: _State) -> _State:
        problem, before, at = self.problem, state.progress, state.progress.at
        aim = at.w + state.search.t * state.direction
        w = problem.clip(jnp.where(jnp.isnan(aim), at.w, aim))
        trial, step = Point(w, *problem.evaluate(w)), w - at.w
        accepts, search = state.search.after(
            trial.value,
            product(trial.grad, jnp.where(w == aim, state.direction, 0)),
            -product(at.grad, step),
            jnp.any(w != aim),
            problem.eps,
        )
        is_first = before.evaluations == 0
        is_lower = trial.value < state.least - 4 * problem.eps * abs(trial.value)
        accepts &= step.any()
        # Steps that only the gradient vouches for are no reason to go on for ever.
        patience = jnp.where(state.is_probe, 0, _IDLE_STEPS)
        is_idle = accepts & ~is_lower & (state.idle >= patience)
        fails = is_idle | ~accepts & (search.is_exhausted | ~step.any())
        fails, moves = fails & ~is_first, is_first | accepts & ~is_idle

        newton = newton_along(step, at.grad, trial.grad)
        is_close = state.is_close | before.is_close(newton, self.rtol, problem.eps)
        is_confirmed = before.is_done(newton, max(self.rtol, problem.eps**0.5))
        progress = before.after(trial, moves)
        code = first_of(
            (trial.value == -jnp.inf, Code.UNBOUNDED),
            (~progress.at.is_finite, Code.NON_FINITE),
            (~state.is_probe, Code.RUNNING),
            (is_confirmed | fails & is_close, Code.CONVERGED),
            (
                fails & ~jnp.isfinite(search.high.value + search.high.slope),
                Code.NON_FINITE,
            ),
            (fails, Code.STALLED),
        )
        new = state._replace(
            progress=progress._replace(code=code),
            search=search,
            steepest=jnp.maximum(state.steepest, abs(progress.at.grad)),
            least=jnp.where(moves, jnp.minimum(state.least, trial.value), state.least),
            idle=jnp.where(moves, jnp.where(is_lower, 0, state.idle + 1), state.idle),
            is_close=is_close,
        )
        return lax.cond(
            (moves | fails) & (code == Code.RUNNING),
            lambda: self._turn(self._learn(new, at, state.search.t), fails),
            lambda: new,
        )

    def _diagonal(self, scale: Vector) -> Any:
        if isinstance(self.solver, LBFGS):
            return Pairs.diagonal(self.solver, scale)
        return Root.diagonal(self.solver, scale)

    def _learn(self, state: _State, old: Point, t: Array) -> _State:
        """With the curvature along the step from `old`, if that is positive."""
        at = state.progress.at
        s, y = at.w - old.w, at.grad - old.grad
        # The diagonal of which the step after a start was the Newton step.
        pull = jnp.where(self.problem.free(old.w, -old.grad), old.grad * state.unit, 0)
        reach = t * length(state.direction / state.unit)
        first = self._diagonal(state.unit * jnp.sqrt(reach) / jnp.sqrt(length(pull)))
        known = choose(state.is_fresh, first, state.curvature)
        t = jnp.where(state.is_fresh, 1, t)
        is_curved = product(s, y) > self.problem.eps * abs(product(s, old.grad))
        new = known.updated(self.solver, s, y, old.grad, t)
        return state._replace(
            curvature=choose(is_curved, new, known),
            is_fresh=state.is_fresh & ~is_curved,
        )

    def _turn(self, state: _State, has_failed: Array) -> _State:
        """Begin the next search: along the quasi-Newton step, or else along a probe."""
        progress, at = state.progress, state.progress.at
        free = self.problem.free(at.w, -at.grad)
        grad = jnp.where(free, at.grad, 0)
        newton = -state.curvature.times(at.grad, free)
        is_done = ~state.is_fresh & progress.is_done(newton, self.rtol)
        # A parameter that has stayed near zero has no size. The distance over which its
        # steepest slope would have made the whole fall is one.
        fall = jnp.maximum(progress.first - at.value, 0)
        size = jnp.maximum(progress.peak, divide(fall, state.steepest))
        size = jnp.where((size > 0) & jnp.isfinite(size), size, 1)
        is_evident = abs(grad * size).max() <= self.rtol * jnp.minimum(
            fall, abs(at.value)
        )

        is_first = progress.evaluations == 1
        direction = jnp.where(is_first, -divide(grad, length(grad)), newton)
        direction = jnp.where(self.problem.free(at.w, direction), direction, 0)
        slope = product(grad, direction)
        probes = is_done | has_failed | ~((slope < 0) & jnp.isfinite(slope))
        direction = jnp.where(probes, probe(grad, size, self.problem.eps), direction)
        code = first_of((~grad.any() | is_done & is_evident, Code.CONVERGED))
        return state._replace(
            progress=progress._replace(code=code),
            direction=direction,
            search=Search.along(at.value, product(grad, direction)),
            unit=jnp.where(probes, size, state.unit),
            is_fresh=state.is_fresh | probes,
            is_probe=probes,
            is_close=jnp.array(False),
        )
