"""A small noisy problem that any tree of weights can be trained on."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._numerics.arrays import widen
from .._numerics.trees import trainable
from .._protocol.optimizer import AbstractOptimizer
from .._typing import PyTree

STEPS = range(4)


def holding(dtype: Any) -> contextlib.AbstractContextManager[Any]:
    """A context in which JAX can make arrays of `dtype`."""
    home: Any = jax if jax.__version_info__ >= (0, 8) else jax.experimental
    return home.enable_x64() if dtype is jnp.float64 else contextlib.nullcontext()


def noise(tree: PyTree, seed: int, size: float = 1.0) -> PyTree:
    """Random values for the trainable leaves. Each array starts with a zero."""
    rng = np.random.default_rng(seed)

    def draw(x: Array) -> Array:
        values = size * rng.normal(size=x.shape)
        if jnp.iscomplexobj(x):
            values = values + 1j * size * rng.normal(size=x.shape)
        if x.size > 1:
            values.flat[0] = 0
        return jnp.asarray(np.asarray(values).astype(x.dtype))

    return jax.tree.map(draw, trainable(tree))


def randomized(tree: PyTree, seed: int = 0) -> PyTree:
    return eqx.combine(noise(tree, seed), tree)


def cast(model: PyTree, dtype: Any) -> PyTree:
    """`model` with random weights of `dtype`."""
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, dtype), trainable(model))
    return randomized(eqx.combine(zeros, model))


class Loss(eqx.Module):
    """A distance from `target` whose gradient is at most `scale`."""

    target: PyTree
    scale: Array

    def __call__(self, model: PyTree) -> Array:
        def distance(weight: Array, target: Array) -> Array:
            gap = widen(weight) - widen(target)
            parts = (gap.real, gap.imag) if jnp.iscomplexobj(gap) else (gap,)
            return sum(map(_soft_abs, parts), jnp.float32(0))

        terms = jax.tree.map(distance, trainable(model), self.target)
        return self.scale * sum(jax.tree.leaves(terms), jnp.float32(0))

    def residuals(self, model: PyTree) -> PyTree:
        """The same loss, as half a sum of squares."""

        def roots(weight: Array, target: Array) -> list[Array]:
            gap = widen(weight) - widen(target)
            parts = (gap.real, gap.imag) if jnp.iscomplexobj(gap) else (gap,)
            return [jnp.sqrt(self.scale) * _signed_root(x) for x in parts]

        return jax.tree.map(roots, trainable(model), self.target)


def _log_cosh(x: Array) -> Array:
    return jnp.logaddexp(x, -x) - np.log(2).item()


def _soft_abs(x: Array) -> Array:
    return jnp.sum(_log_cosh(x))


def _signed_root(x: Array) -> Array:
    """The smooth function that is `sqrt(2 * _log_cosh(x))` but for its sign."""
    is_near = abs(x) < 0.2
    far = jnp.sign(x) * jnp.sqrt(2 * _log_cosh(jnp.where(is_near, 1, x)))
    return jnp.where(is_near, x - x**3 / 12 + 3 * x**5 / 160, far)


def batch(model: PyTree, seed: int, scale: float = 1.0, size: float = 0.3) -> Loss:
    return Loss(noise(model, 1000 + seed, size), jnp.asarray(np.float32(scale)))


class Inputs(NamedTuple):
    """What `make_step` would pass to one step."""

    grads: PyTree
    extra: dict[str, Any]

    def with_grads(self, grads: PyTree) -> "Inputs":
        return Inputs(grads, {**self.extra, "grad": grads})


@eqx.filter_jit
def _evaluate(loss: Callable[[PyTree], Array], model: PyTree) -> tuple[Array, PyTree]:
    value, grads = eqx.filter_value_and_grad(loss)(model)
    return value, jax.tree.map(jnp.conj, grads)


def inputs(loss: Callable[[PyTree], Array], model: PyTree) -> Inputs:
    value, grads = _evaluate(loss, model)
    extra = {"value": value, "grad": grads, "value_fn": loss}
    if isinstance(loss, Loss):
        extra["residual_fn"] = loss.residuals
    return Inputs(grads, extra)


def error(model: PyTree) -> float:
    """The loss without noise."""
    return float(_evaluate(batch(model, 0, size=0), model)[0])


def advance(
    opt: AbstractOptimizer[Any], model: PyTree, state: PyTree, loss: Loss
) -> tuple[PyTree, PyTree]:
    grads, extra = inputs(loss, model)
    return opt.step(grads, model, state, conjugate=False, **extra)


def train(
    opt: AbstractOptimizer[Any],
    model: PyTree,
    seeds: Iterable[int],
    state: PyTree = ...,
    scale: float = 1.0,
) -> tuple[PyTree, PyTree]:
    state = opt.init(model) if state is ... else state
    for seed in seeds:
        model, state = advance(opt, model, state, batch(model, seed, scale))
    return model, state
