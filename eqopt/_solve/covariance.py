"""Error bars for a fit, from the curvature of its loss."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._numerics.arithmetic import divide
from .._numerics.trees import each, leaves, quoted
from .._typing import KeyPath, PyTree, checked, promoting
from .dense import Vector, as_vector, in_bytes, length, product, spectrum
from .jacobians import jacobian
from .parameters import Parameters, elements
from .problem import Problem
from .report import ROWS, is_known, number, table
from .solution import Solution
from .sum_of_squares import SumOfSquares, half_square

Matrix = Float[Array, "n n"]
_CHUNK_SIZE, _MAX_SIZE = 16, 20_000


class Covariance(eqx.Module):
    """The result of `covariance`, which prints as a report.

    Attributes:
        stderr: The standard error of each parameter, in a tree like the model.
        matrix: The covariance of the parameters, in the order of `tree.tree_ravel`.
    """

    stderr: PyTree
    matrix: Float[Array, "*fits n n"]
    _weights: PyTree
    _held: PyTree

    @property
    def undetermined(self) -> list[str]:
        """The names of the parameters that the data do not determine."""
        errors = leaves(jax.device_get(self.stderr))
        return [
            name for name, at, i in elements(self.stderr) if np.isinf(errors[at][i])
        ]

    def __repr__(self) -> str:
        if not is_known(self.matrix) or self.matrix.ndim > 2:
            return eqx.tree_pformat(self)
        columns = jax.device_get((self._weights, self.stderr, self._held))
        values, errors, held = map(leaves, columns)
        rows = (
            (name, *_cells(values[at][i], errors[at][i], held[at][i]))
            for name, at, i in elements(self.stderr)
        )
        lines = table(("parameter", "value", "standard error"), rows, len(self.matrix))
        if names := self.undetermined:
            listed = ", ".join(names[:ROWS]) + ", ..." * (len(names) > ROWS)
            lines.append(f"The data do not determine {listed}.")
        return "\n".join(lines + self._correlations())

    def _correlations(self) -> list[str]:
        matrix = np.asarray(self.matrix, float)
        with np.errstate(all="ignore"):
            errors = np.sqrt(np.diag(matrix))
            matrix = np.triu(np.nan_to_num(matrix / errors / errors[:, None]), 1)
        names = [name for name, *_ in elements(self.stderr)]
        pairs = np.argwhere(abs(matrix) >= 0.5)
        pairs = pairs[np.argsort(-abs(matrix[*pairs.T]), kind="stable")][:5]
        lines = [f"  {names[i]} and {names[j]}: {matrix[i, j]:+.4f}" for i, j in pairs]
        return ["The strongest correlations:", *lines] if lines else []


def _cells(value: Any, error: Any, is_held: Any) -> tuple[str, str]:
    shown = number(value, error)
    if is_held:
        return shown, "held"
    if np.isnan(error):
        return shown, "unknown: the loss is not finite, or not at a minimum"
    if np.isinf(error):
        return shown, "undetermined"
    share = error / abs(value) if value else 0
    return shown, f"{error:.3g}" + f" ({share:.2%})" * bool(share >= 1e-4)


def _involved(vectors: Matrix, among: Array, eps: float) -> Bool[Array, " n"]:
    """Which parameters have a part in some of the columns of `vectors`."""
    return jnp.sum(jnp.where(among, vectors**2, 0), 1) > eps**0.75


def _assembled(
    root: Matrix, is_open: Array, is_unknown: Array
) -> tuple[Vector, Matrix]:
    """The standard errors, and `root` times its transpose."""
    errors = jnp.where(is_open, jnp.inf, length(root.T))
    errors = jnp.where(is_unknown, jnp.nan, errors)
    is_known = jnp.isfinite(errors)
    matrix = jnp.where(is_known & is_known[:, None], product(root, root.T), jnp.nan)
    return errors, jnp.fill_diagonal(matrix, errors**2, inplace=False)


def _variance(loss: SumOfSquares, r: Vector, freedom: Array) -> Array:
    """$s^2$, which for a robust loss is Huber's estimate."""
    pull = jax.grad(lambda r: half_square(loss._softened(r)))
    pulls, slopes = jax.jvp(pull, (r,), (jnp.ones_like(r),))
    return jnp.sum(pulls**2) / freedom / slopes.mean() ** 2


@eqx.filter_jit
@promoting
def _from_residuals(
    problem: Problem, w: Vector, robust: SumOfSquares | None
) -> tuple[Vector, Matrix]:
    r, slopes = jacobian(problem.residuals, w, _CHUNK_SIZE)
    units = divide(1, length(slopes))
    # Square, so that with too few residuals the missing directions are found too.
    factor = jnp.linalg.qr(slopes * units, mode="r")
    factor = jnp.pad(factor, ((0, len(w) - len(factor)), (0, 0)))
    _, s, right = jnp.linalg.svd(factor)
    is_seen = s > 8 * len(w) ** 0.5 * problem.eps * s[0]
    root = units[:, None] * right.T * jnp.where(is_seen, 1 / s, 0)
    is_open = _involved(right.T, ~is_seen, problem.eps)
    if robust is not None:
        freedom = len(r) - is_seen.sum()
        root *= jnp.sqrt(_variance(robust, r, freedom.astype(r.dtype)))
        is_open |= freedom == 0
    return _assembled(root, is_open, ~jnp.isfinite(r).all() | ~jnp.isfinite(s).all())


@eqx.filter_jit
@promoting
def _from_hessian(problem: Problem, w: Vector) -> tuple[Vector, Matrix]:
    grad, hessian = jacobian(lambda w: problem.evaluate(w)[1], w, _CHUNK_SIZE)
    units, values, vectors = spectrum(hessian)
    # Along a flat valley the curvature is zero only at the exact minimum. Nearby it is
    # about the relative distance from there, which the gradient shows.
    distance = abs(grad * units * divide(units, jnp.maximum(abs(w), units))).max()
    least = 4 * len(w) * problem.eps + jnp.minimum(10 * distance, problem.eps**0.4)
    root = units[:, None] * vectors * jnp.where(values > least, values, jnp.inf) ** -0.5
    is_open = _involved(vectors, abs(values) <= least, problem.eps)
    is_saddle = _involved(vectors, values < -least, problem.eps)
    is_finite = jnp.isfinite(values).all() & jnp.isfinite(grad).all()
    return _assembled(root, is_open, is_saddle | ~is_finite)


def _holding(loss: Callable[..., Any], held: PyTree) -> Callable[..., Any]:
    """`loss`, with no derivative for the parameters that are `held`."""
    if isinstance(loss, SumOfSquares):
        return dataclasses.replace(loss, residuals=_holding(loss.residuals, held))
    picks = leaves(held)

    def still(path: KeyPath, x: Any) -> Any:
        if path not in picks:
            return x
        # A whole leaf is not differentiated at all, as its slope may be NaN.
        fixed = jax.lax.stop_gradient(x)
        return fixed if picks[path] is True else jnp.where(picks[path], fixed, x)

    return lambda model, *args: loss(jax.tree.map_with_path(still, model), *args)


@checked
def covariance(
    loss: Callable[..., Any],
    model: Any,
    *,
    args: Any = (),
    absolute: bool = False,
) -> Covariance:
    r"""The standard errors and the covariance of a fitted model's parameters.

    For a `SumOfSquares` it is $s^2 (J^\top J)^{-1}$, as in SciPy's `curve_fit`, where
    $s^2$ is the sum of squares over the degrees of freedom. With `robust`, $s^2$ is
    Huber's estimate, which outliers do not inflate. Any other loss is taken to be a
    negative log likelihood, summed over the data, and it is the inverse Hessian.

    A parameter that the data do not determine has an infinite error, and the others
    keep theirs. Bounds are not considered. It works under `jit` and `vmap`.

    Args:
        loss: The loss that was minimised.
        model: Its minimum, or the result of `solve`. Given that result, the parameters
            that a `Freeze` held in the fit are held here too, with an error of 0.
        args: A tuple of further arguments for `loss`.
        absolute: Whether each residual is already divided by its datum's standard
            deviation, so that $s = 1$. It is refused with `robust`.

    Returns:
        A result that prints as a report. It has `stderr`, a tree like the model; the
        `matrix`, in the order of the flattened leaves, which sorts a dict's keys; and
        the names of those parameters that are `undetermined`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> readings = jnp.array([1.0, 2.0, 3.0, 6.0])
        >>> loss = eqopt.SumOfSquares(lambda p: p["mean"] - readings)
        >>> print(eqopt.covariance(loss, {"mean": 3.0}))
          parameter  value  standard error
          mean       3      1.08 (36.00%)
    """
    if absolute and isinstance(loss, SumOfSquares) and loss.robust is not None:
        raise ValueError(
            f"`absolute=True` would give too small errors with robust={loss.robust!r}: "
            "those depend on the outliers too, and not only on each datum's known "
            "error. Drop `absolute`, and they are estimated from the residuals."
        )
    if isinstance(model, Solution):
        parameters = Parameters(model.model)
        held = model._held(parameters.weights)
        loss = _holding(loss, held)
    else:
        parameters = Parameters(model)
        held = each(lambda _: False, parameters.weights)
    for path, x in leaves(parameters.weights).items():
        if jnp.iscomplexobj(x):
            raise TypeError(
                f"{quoted(path)} is complex. For error bars, make its real and "
                "imaginary parts two parameters."
            )
    w = parameters.start
    if len(w) > _MAX_SIZE:
        raise ValueError(
            f"The covariance of {len(w):,} parameters would take "
            f"{in_bytes(len(w) ** 2 * w.itemsize)}. Pass at most {_MAX_SIZE:,} as "
            "`model`, and the rest in `args`."
        )
    if isinstance(loss, SumOfSquares):
        problem = Problem.of(dataclasses.replace(loss, robust=None), parameters, args)
        # Without the user's function, for which each new closure would compile again.
        robust = SumOfSquares(abs, robust=loss.robust, scale=loss.scale)
        errors, matrix = _from_residuals(problem, w, None if absolute else robust)
    else:
        errors, matrix = _from_hessian(Problem.of(loss, parameters, args), w)
    held = each(
        lambda x, like: jnp.broadcast_to(x, like.shape), held, parameters.weights
    )
    is_held = as_vector(held)[0] > 0
    matrix = jnp.where(is_held[None] | is_held[:, None], 0, matrix)
    stderr = each(
        lambda x, like: x.astype(like.dtype),
        parameters.as_tree(jnp.where(is_held, 0, errors)),
        parameters.weights,
    )
    return Covariance(stderr, matrix, parameters.weights, held)
