"""Derivatives that go through a stored Jacobian, or that are refused."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._numerics.derivatives import without_derivative
from .._numerics.trees import each
from .._typing import PyTree

Thunk: TypeAlias = Callable[[], PyTree]


def _pushed(call: Thunk, tangent: PyTree, jacobian: Any) -> tuple[PyTree, PyTree]:
    """The result of `call` and its tangent, by `jax.jacfwd` or `jax.jacrev`."""

    def twice(inputs: PyTree) -> tuple[PyTree, PyTree]:
        return (result := eqx.combine(inputs, call)()), result

    def term(x: Array, t: Array) -> Array:
        if jnp.iscomplexobj(x) or jnp.iscomplexobj(t):
            raise TypeError(
                "`pointwise` and `forward=True` take only real weights and results."
            )
        return jnp.tensordot(x, t.astype(x.dtype), t.ndim, precision="highest")

    def total(result: Array, slopes: PyTree) -> Array:
        terms = map(term, jax.tree.leaves(slopes), jax.tree.leaves(tangent))
        return functools.reduce(jnp.add, (x.astype(result.dtype) for x in terms))

    slopes, result = jacobian(twice, has_aux=True)(each(lambda _, x: x, tangent, call))
    return result, jax.tree.map(total, result, slopes)


@eqx.filter_custom_jvp
def in_forward_mode(call: Thunk) -> PyTree:
    """`call()`, with a derivative that takes only forward mode, yet transposes."""
    return call()


@in_forward_mode.def_jvp
def _forward_jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[PyTree, PyTree]:
    return _pushed(*primals, *tangents, jax.jacfwd)


@eqx.filter_custom_jvp
def at_each(fn: Callable[..., PyTree], points: tuple[Any, ...]) -> PyTree:
    """`jax.vmap(fn)(*points)`, with one reverse pass for each point's own results."""
    return jax.vmap(fn)(*points)


@at_each.def_jvp
def _at_each_jvp(primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
    (fn, points), (fn_tangent, moves) = primals, tangents

    def one(point: tuple[Any, ...], move: tuple[Any, ...]) -> tuple[PyTree, PyTree]:
        call, tangent = eqx.Partial(fn, *point), eqx.Partial(fn_tangent, *move)
        return _pushed(call, tangent, jax.jacrev)

    return jax.vmap(one)(points, moves)


def searched_by(solver: str, inputs: PyTree) -> PyTree:
    """The `inputs` of a search, which may not be differentiated."""
    error = ValueError(
        f"{solver} searches for each step, so a derivative through its steps would be "
        "wrong. `eqopt.solve` has the derivative of the minimum. If you need none, put "
        "`jax.lax.stop_gradient` on what goes into the run."
    )
    return without_derivative(inputs, error)
