"""Branches, in the form that suits each platform.

On a CPU a branch is free, and saves the passes over memory that it skips. On an
accelerator it stops fusion and makes the host wait, while a select is free. So there a
guard, whose condition nearly always holds, does its work always and selects the result.
`Gate.cond` traces both forms, and `lax.platform_dependent` keeps one when the program
is lowered.

The hard case is a branch inside a guard, as in `ApplyIfFinite(MultiSteps(adam, 8))`.
The plain way to write it on an accelerator is

    new = cond(is_eighth_call, adam_step, keep)
    return select(is_finite, new, old)

and that select reads and writes all of Adam's state, on seven calls in eight for
nothing. So the gate remembers the condition of the guard that is being traced, and
gives the branch `is_eighth_call & is_finite`. The results of that branch then equal
the old values whenever the guard is shut, and the guard need not select among them.

To know which results those are, the gate records, by the `id` of each result's tracer,
the old value that it falls back to. That record is a weak reference, since the tracer
belongs to a trace that has ended, and JAX's leak checker would report a strong one.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, ArrayLike, Bool

from .._numerics.batched import anywhere
from .._numerics.memory import fetched, is_on_host, returned
from .._typing import PyTree


@custom_vmap
def _if_batched(pred: Bool[Array, ""]) -> Bool[Array, ""]:
    """`pred` under `vmap`, and otherwise a constant that XLA folds away."""
    return jnp.ones_like(pred)


@_if_batched.def_vmap
def _(size: int, is_batched: Any, pred: Array) -> tuple[Array, bool]:
    return pred, True


def _cond_on_host(
    pred: Array, if_true: Callable[[], PyTree], if_false: Callable[[], PyTree]
) -> PyTree:
    """Under `vmap`, `lax.cond` would select among arrays that it has not fetched."""

    def taken() -> PyTree:
        new, select = if_true(), functools.partial(lax.select, _if_batched(pred))
        return returned(jax.tree.map(select, fetched(new), fetched(if_false())), new)

    return lax.cond(anywhere(pred), taken, if_false)


class Gate:
    """Makes the branches of one step, and knows which guard is being traced."""

    def __init__(self) -> None:
        self._is_open: Array | None = None
        # By `id`, an array and what it equals whenever the guard is shut.
        self._held: dict[int, tuple[Array, weakref.ref[Array]]] = {}

    def passed(self, new: PyTree, old: PyTree) -> PyTree:
        """`new`, or `old` if the guard will drop it.

        A branch that reads this, and not `new`, spares XLA from storing both.
        """
        if self._is_open is None:
            return new
        new = jax.tree.map(lambda x, y: _selected(self._is_open, x, y), new, old)
        return self._hold(new, [*map(weakref.ref, jax.tree.leaves(old))])

    def cond(
        self,
        pred: ArrayLike,
        if_true: Callable[[], PyTree],
        if_false: Callable[[PyTree], PyTree],
        usually: bool,
    ) -> PyTree:
        """`if_true()`, or else `if_false(shapes)`, given the shapes of the former.

        With `usually` it is a guard, whose `pred` nearly always holds.
        """
        if not isinstance(pred, jax.core.Tracer):
            return if_true() if pred else if_false(jax.eval_shape(if_true))
        is_taken = jnp.asarray(pred, bool)
        if self._is_open is not None:
            is_taken &= self._is_open
        held, idle = [], []

        @jax.jit  # so that it is traced once for both forms
        def first() -> PyTree:
            with self._inside(is_taken if usually else None):
                new = if_true()
                pairs = (self._held.get(id(x)) for x in jax.tree.leaves(new))
                held[:] = (pair and pair[1] for pair in pairs)
            return new

        def second() -> PyTree:
            with self._inside(None):
                old = jax.tree.map(jnp.asarray, if_false(shapes))
            idle[:] = map(weakref.ref, jax.tree.leaves(old))
            return old

        def branch() -> PyTree:
            # Not by `shapes`, which on JAX 0.10 have no memory space.
            is_offloaded = any(map(is_on_host, work.out_avals))
            cond = _cond_on_host if is_offloaded else lax.cond
            return _varying_with(is_taken, cond(is_taken, first, second))

        def select() -> PyTree:
            # Where the result is dropped its derivative may be NaN. XLA folds these.
            inputs = [_selected(is_taken, x, lax.stop_gradient(x)) for x in work.consts]
            news = jax.core.eval_jaxpr(work.jaxpr, inputs)
            olds, structure = jax.tree.flatten(second())
            return structure.unflatten(
                new if kept and kept() is old else _selected(is_taken, new, old)
                for new, old, kept in zip(news, olds, held, strict=True)
            )

        work, shapes = jax.make_jaxpr(first, return_shape=True)()
        # A dropped step must run no callback, and move nothing from the host.
        if usually and not work.effects and not any(map(is_on_host, work.consts)):
            return self._hold(lax.platform_dependent(cpu=branch, default=select), idle)
        return self._hold(branch(), idle)

    def _hold(self, tree: PyTree, olds: list[weakref.ref[Array]]) -> PyTree:
        if self._is_open is not None:
            for x, old in zip(jax.tree.leaves(tree), olds, strict=True):
                self._held[id(x)] = x, old
        return tree

    @contextlib.contextmanager
    def _inside(self, is_open: Array | None) -> Iterator[None]:
        outside = self._is_open, self._held
        self._is_open, self._held = is_open, {}
        try:
            yield
        finally:
            self._is_open, self._held = outside


def _varying_with(pred: Array, tree: PyTree) -> PyTree:
    """In `shard_map`, JAX 0.7 says so of a select's results, but not of a branch's."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    return jax.tree.map(lambda x: x if is_on_host(x) else lax.select(pred, x, x), tree)


def _selected(pred: Any, x: Any, y: Any) -> Any:
    return x if x is y else lax.select(pred, x, y)
