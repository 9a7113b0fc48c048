"""Minimise a loss until it has converged, and say whether it has.

A method makes one evaluation of the loss in each pass of one loop, whether that is a
step, a rejected trial or a part of a line search. Under `vmap` no fit then waits for
another's inner loop, and the batch ends with its slowest fit.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jaxtyping import Array, Int

from .._model.masks import Mask
from .._numerics.trees import each
from .._optax.bridge import OptimizerLike
from .._typing import checked, promoting
from .._wrappers.freeze import Freeze
from . import implicit
from .bounds import as_box
from .dense import Vector
from .gauss_newton import GaussNewton
from .lbfgs import LBFGS
from .loop import to_the_end
from .parameters import Parameters
from .problem import Problem
from .quasi_newton import QuasiNewton
from .solution import ADVICE, HELD, Reason, Solution, failure
from .ssbroyden import SSBroyden
from .stopping import Code
from .sum_of_squares import SumOfSquares
from .trust_region import TrustRegion

Solver: TypeAlias = GaussNewton | LBFGS | SSBroyden
# The fields that still mean something when `solve` chooses the length of each step.
_SETTINGS = {
    "memory_size",
    "variant",
    "max_size",
    "chunk_size",
    "matrix_free",
    "cg_steps",
}


class _Found(NamedTuple):
    w: Vector
    value: Array
    sides: Int[Array, " n"]
    code: Int[Array, ""]
    steps: Int[Array, ""]
    evaluations: Int[Array, ""]


@eqx.filter_custom_jvp
@promoting
def _minimum(
    method: TrustRegion | QuasiNewton, start: Vector, max_steps: Array
) -> _Found:
    problem = method.problem
    start = problem.clip(start)
    end = to_the_end(method, method.start(start), max_steps).progress
    w, value, grad = end.at
    code = jnp.where(end.code == Code.RUNNING, jnp.int32(Code.MAX_STEPS), end.code)
    if not problem.is_squares:
        # Overflow, or the limit on steps, often ends a flight before the loss is -inf.
        has_fled = problem.eps * abs(w).max() > jnp.maximum(abs(start).max(), 1)
        is_unbounded = has_fled & (code != Code.CONVERGED)
        code = jnp.where(is_unbounded, jnp.int32(Code.UNBOUNDED), code)
    sides = jnp.zeros_like(w, jnp.int8)
    if problem.box is not None:
        is_low, is_high = w <= problem.box.lower, w >= problem.box.upper
        sides = jnp.where(is_low, -1, sides)
        sides = jnp.where(is_high & ~(is_low & (grad >= 0)), 1, sides)
    return _Found(w, value, sides, code, end.steps, end.evaluations)


@_minimum.def_jvp
@promoting
def _minimum_jvp(primals: tuple, tangents: tuple) -> tuple[_Found, Any]:
    found = _minimum(*primals)
    problem, change = primals[0].problem, tangents[0].problem
    converged = found.code == Code.CONVERGED
    moved = implicit.tangents(problem, change, found.w, found.sides, converged)
    return found, _Found._make([*moved, None, None, None, None])


_compiled = eqx.filter_jit(_minimum)


def _unwrapped(solver: Any, loss: Any) -> tuple[Solver, Mask]:
    """The solver itself, and the parameters that a `Freeze` around it holds."""
    is_squares, frozen = isinstance(loss, SumOfSquares), False
    if solver is None:
        solver = GaussNewton() if is_squares else LBFGS()
    if isinstance(solver, Freeze):
        solver, frozen = solver.inner, solver.frozen
    name = type(solver).__name__
    if not isinstance(solver, Solver):
        raise TypeError(
            "`solver` must be GaussNewton, LBFGS or SSBroyden, alone or in a Freeze, "
            f"but is {name}. To train with another optimizer, use `run` with `until`."
        )
    if isinstance(solver, GaussNewton) and not is_squares:
        raise TypeError(
            "GaussNewton needs the loss's residuals: pass "
            "`eqopt.SumOfSquares(residuals)`, or use LBFGS."
        )
    plain = type(solver)()
    for field in dataclasses.fields(solver):
        mine, usual = getattr(solver, field.name), getattr(plain, field.name)
        if field.name not in _SETTINGS and not eqx.tree_equal(mine, usual):
            raise ValueError(
                f"`solve` chooses its own steps, and would ignore `{field.name}` of "
                f"{name}. Leave that out, or use `run`."
            )
    return solver, frozen


def _unless_failed(found: _Found) -> _Found:
    def message(code: Code) -> str:
        return f"{failure(code)} To get the result anyway, pass `throw=False`."

    if isinstance(found.code, jax.core.Tracer):
        messages = ["", *map(message, ADVICE)]
        return eqx.branched_error_if(found, found.code > 0, found.code, messages)
    if found.code != Code.CONVERGED:
        raise RuntimeError(message(Code(int(found.code))))
    return found


@checked
def solve(
    loss: Callable[..., Any],
    model: Any,
    solver: OptimizerLike | None = None,
    *,
    args: Any = (),
    bounds: Any = None,
    rtol: float | None = None,
    max_steps: int = 1000,
    throw: bool = True,
) -> Solution:
    """Minimise `loss(model, *args)`, and say whether that has converged.

    It works under `jit` and `vmap`, where each fit has its own verdict. A derivative
    with respect to `args`, `bounds` or what `loss` closes over is that of the minimum
    itself, by the implicit function theorem. It is NaN if the fit has not converged.

    Args:
        loss: A smooth function that draws no random batches, or a `SumOfSquares`.
        model: The first guess. Its floating-point arrays are fitted, and so are Python
            floats outside an `eqx.Module`.
        solver: `GaussNewton`, which is the default for a `SumOfSquares`; `LBFGS`, the
            default otherwise; or `SSBroyden`. To hold a parameter at its guess, pass
            `Freeze(GaussNewton(), select.path("offset"))`.
        args: A tuple of further arguments for `loss`, such as the data.
        bounds: `(lower, upper)`. Each is `None`, a number, or a tree like the model,
            as in `({"rate": 0.0}, None)`. In a tree, one number may stand for a whole
            branch, and `None` or a missing key is no bound. The guess is moved inside
            the bounds, and `loss` is never evaluated outside. `SSBroyden` takes none.
        rtol: The fit has converged when the next step would change each parameter by
            less than `rtol` of its size, or the loss by less than `rtol**2` of its
            value. By default 4e-10 in float64, and 7e-5 in float32.
        max_steps: How often the parameters may move.
        throw: Whether to raise a `RuntimeError` unless the fit converges.

    Returns:
        A result that prints as a report, with the fitted `model`, the loss's `value`,
        `converged`, the counts `steps` and `evaluations`, and a `reason` that equals
        `"converged"`, `"stalled"`, `"non-finite"`, `"unbounded"` or `"max_steps"`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> t = jnp.linspace(0, 1, 10)
        >>> loss = eqopt.SumOfSquares(lambda p, y: p["a"] * jnp.exp(-p["k"] * t) - y)
        >>> y = 2 * jnp.exp(-3 * t)
        >>> fit = eqopt.solve(loss, {"a": 1.0, "k": 1.0}, args=(y,), bounds=(0.0, None))
        >>> print(f"{fit.reason}: {fit.model['a']:.3f} {fit.model['k']:.3f}")
        converged: 2.000 3.000
    """
    if max_steps < 0:
        raise ValueError(f"`max_steps` must be at least 0, but got {max_steps}.")
    if rtol is not None and not 0 <= rtol < 1:
        raise ValueError(f"`rtol` must be in [0, 1), but got {rtol}.")
    inner, frozen = _unwrapped(solver, loss)
    parameters = Parameters(model, frozen)
    box = as_box(bounds, parameters.weights)
    if box is not None and isinstance(inner, SSBroyden):
        raise ValueError("SSBroyden takes no `bounds`. Use LBFGS or GaussNewton.")
    problem = Problem.of(loss, parameters, args, box)
    if isinstance(inner, GaussNewton):
        inner._check_size(parameters.start, problem.fn.size)
    elif isinstance(inner, SSBroyden):
        inner._check_size(parameters.start)
    kind: Any = TrustRegion if isinstance(inner, GaussNewton) else QuasiNewton
    method = kind(problem, inner, problem.eps**0.6 if rtol is None else float(rtol))
    found = _compiled(method, parameters.start, jnp.int32(min(max_steps, 2**31 - 1)))
    found = _unless_failed(found) if throw else found
    sides = each(lambda x: x.real.astype(jnp.int8), parameters.as_tree(found.sides))
    model, sides = parameters.model_at(found.w), parameters.marked(sides, HELD)
    return Solution(
        model, found.value, Reason(found.code), found.steps, found.evaluations, sides
    )
