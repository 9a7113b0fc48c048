"""A loss as a function of one vector, which is all that a solve needs to know of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self, cast

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax.extend.core import Jaxpr
from jaxtyping import Array

from .._numerics.fingerprint import Fingerprint
from .._typing import PyTree
from .bounds import Box
from .dense import Vector, as_vector, product
from .parameters import Parameters
from .slopes import in_forward_mode
from .sum_of_squares import SumOfSquares, check_residuals


def _check_value(value: Any) -> None:
    is_real = eqx.is_array(value) and jnp.issubdtype(value.dtype, jnp.floating)
    if not is_real or value.shape != ():
        raise TypeError(
            "`loss` must return one real number, but returned "
            f"{eqx.tree_pformat(value)}. Put residuals in an `eqopt.SumOfSquares`."
        )


@dataclasses.dataclass(frozen=True)
class _Program:
    """A trace that equals any other of the same code, and so reuses its compilation."""

    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)
    fingerprint: Fingerprint


class _Traced(eqx.Module):
    """A function of a vector, with the arrays that it closes over as its leaves."""

    constants: list[Any]
    program: _Program = eqx.field(static=True)

    def __init__(self, fn: Callable[[Vector], Array], w: Vector):
        closed = jax.make_jaxpr(fn)(w)
        self.constants = [jnp.asarray(x) for x in closed.consts]
        run = functools.partial(jax.core.eval_jaxpr, closed.jaxpr)
        self.program = _Program(closed.jaxpr, Fingerprint(run, self.constants, w))

    @property
    def size(self) -> int:
        """That of its result."""
        return cast(jax.core.ShapedArray, self.program.jaxpr.outvars[0].aval).size

    def __call__(self, w: Vector) -> Array:
        return jax.core.eval_jaxpr(self.program.jaxpr, self.constants, w)[0]


class Problem(eqx.Module):
    """What is to be minimised. Its leaves are all that the loss closes over.

    Attributes:
        fn: From the parameters to the residuals if `is_squares`, and else to the loss.
        forward: Whether `fn` may be differentiated in forward mode only.
        eps: The rounding error of the coarsest dtype among parameters and results.
    """

    fn: _Traced
    box: Box | None
    is_squares: bool = eqx.field(static=True)
    forward: bool = eqx.field(static=True)
    eps: float = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        loss: Callable[..., Any],
        parameters: Parameters,
        args: Any,
        box: Box | None = None,
    ) -> Self:
        if not isinstance(args, tuple):
            raise TypeError(
                f"`args` must be a tuple, but got {type(args).__name__}. For one "
                "argument `y`, write `args=(y,)`, with the comma."
            )
        is_squares = isinstance(loss, SumOfSquares)
        dtypes = [x.dtype for x in jax.tree.leaves(parameters.weights)]

        def fn(w: Vector) -> Array:
            model = parameters.model_at(w)
            if isinstance(loss, SumOfSquares):
                check_residuals(result := loss.residuals(model, *args))
                flat = as_vector(loss._softened(result))[0]
            else:
                flat = result = loss(model, *args)
                _check_value(result)
            dtypes.extend(x.dtype for x in jax.tree.leaves(result))
            return flat.astype(w.dtype)

        traced = _Traced(fn, parameters.start)
        eps = max(float(jnp.finfo(dtype).eps) for dtype in dtypes)
        return cls(traced, box, is_squares, is_squares and loss.forward, eps)

    def residuals(self, w: Vector) -> Vector:
        return in_forward_mode(eqx.Partial(self.fn, w)) if self.forward else self.fn(w)

    def evaluate(self, w: Vector) -> tuple[Array, Vector]:
        """The loss and its gradient."""
        if self.forward:
            return in_forward_mode(eqx.Partial(_forward_evaluation, self, w))
        return jax.value_and_grad(self._value)(w)

    def clip(self, w: Vector) -> Vector:
        return w if self.box is None else self.box.clip(w)

    def free(self, w: Vector, step: Vector) -> Array:
        """Which parameters may move along `step`."""
        return jnp.ones_like(w, bool) if self.box is None else ~self.box.holds(w, step)

    def _value(self, w: Vector) -> Array:
        result = self.fn(w)
        return product(result, result) / 2 if self.is_squares else result


def _forward_evaluation(problem: Problem, w: Vector) -> PyTree:
    grad, value = jax.jacfwd(lambda w: (problem._value(w),) * 2, has_aux=True)(w)
    return value, grad
