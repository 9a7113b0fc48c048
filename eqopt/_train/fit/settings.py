"""An optimizer's settings, in a form that a later process can compare with its own.

Most are fields. A schedule is known by its values so far, so a run may get a new one
that agrees with the old up to that step. Any other function hides its settings, as an
Optax transformation does, and those show in the constants of the traced step.
"""

import collections
import dataclasses
import functools
import importlib.metadata
import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import (
    ClosedJaxpr,  # pyright: ignore[reportPrivateImportUsage]
    Jaxpr,
    Literal,
)

from ..._fields.checked import hyperparameters
from ..._numerics.arrays import widen
from ..._numerics.trees import nodes, path_names, trainable
from ..._protocol.optimizer import AbstractOptimizer
from ..._protocol.traits import within
from ..._typing import PyTree, promoting
from .sketch import sketch_of

_FUNCTION = "a function"


class Schedule(eqx.Module):
    """Stands in for any schedule."""

    def __call__(self, count: Any) -> Any:
        return jnp.ones_like(count)


def _schedules(opt: AbstractOptimizer[Any]) -> dict[str, Any]:
    return {
        ".".join(("opt", *path_names(path), name)): x
        for path, node in nodes(opt).items()
        if isinstance(node, AbstractOptimizer)
        for name, x in hyperparameters(node).items()
        if callable(x)
    }


@promoting
def schedules_so_far(opt: AbstractOptimizer[Any], steps: int) -> dict[str, Any]:
    """Each schedule's values at some of the counts below `steps`."""
    spread = np.linspace(0, steps - 1, 64), np.geomspace(1, steps, 32) - 1
    counts = np.concatenate(spread).round().astype(np.int32)
    values = {
        name: np.asarray(jax.vmap(schedule)(jnp.asarray(counts)), np.float64)
        for name, schedule in _schedules(opt).items()
    }
    return {"steps": steps, "counts": counts, "values": values}


def changed_schedules(old: dict[str, Any], opt: AbstractOptimizer[Any]) -> list[str]:
    found = []
    for name, now in schedules_so_far(opt, old["steps"])["values"].items():
        was = old["values"].get(name, now)
        is_close = np.isclose(now, was, 1e-4, 1e-6 * abs(was).max(), equal_nan=True)
        found += [
            f"`{name}` is {now[i]:.6g} at step {old['counts'][i]}, and was {was[i]:.6g}"
            for i in np.flatnonzero(~is_close)[:1]
        ]
    return found


def _summary(x: Any) -> float:
    """A number's value, or one number for an array."""
    is_real = any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.integer, jnp.floating))
    is_number = is_real and np.size(x) == 1
    return float(np.asarray(x).item() if is_number else sketch_of([x])[0, 0])


def _fields(x: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each value by its path. A container's own is its class, or its length."""
    inside: dict[Any, Any] = {}
    if isinstance(x, eqx.Module):
        yield name, type(x).__name__
        inside = {f.name: getattr(x, f.name) for f in dataclasses.fields(x)}
    elif isinstance(x, tuple | list | dict):
        yield name, f"of length {len(x)}"
        inside = x if isinstance(x, dict) else dict(enumerate(x))
    elif eqx.is_array(x):
        yield name, _summary(x)
    elif x is None or type(x) in (bool, int, float, str):
        yield name, x
    elif callable(x):
        yield name, _FUNCTION
    for key, value in inside.items():
        yield from _fields(value, f"{name}.{key}")


def _constants(x: Any) -> Iterator[Any]:
    """In a traced program, and those that it calls."""
    if isinstance(x, Literal):
        yield x.val
    elif isinstance(x, tuple | list):
        for part in x:
            yield from _constants(part)
    elif isinstance(x, ClosedJaxpr | Jaxpr):
        closed = isinstance(x, ClosedJaxpr)
        yield from x.consts if closed else ()
        for eqn in (x.jaxpr if closed else x).eqns:
            yield from _constants([*eqn.invars, *eqn.params.values()])


def _traced(
    opt: AbstractOptimizer[Any], model: PyTree, per_example: bool
) -> dict[str, int] | None:
    """How often each constant is used in a step, on arrays that are not sharded."""
    is_stacked = per_example or any(x.takes_stacked for x in within(opt))
    arrays, rest = eqx.partition(model, eqx.is_array)

    def loss(model: PyTree) -> Any:
        return sum(abs(widen(x)).sum() for x in jax.tree.leaves(trainable(model)))

    def step(arrays: PyTree) -> Any:
        model, grad = eqx.combine(arrays, rest), trainable(arrays)
        grads = jax.tree.map(lambda x: jnp.stack([x, x]) if is_stacked else x, grad)
        extra = dict(value=loss(model), grad=grad, value_fn=loss, conjugate=False)
        return trainable(opt.step(grads, model, opt.init(model), **extra))

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)
    try:
        found = _constants(jax.make_jaxpr(step)(shapes))
        values = (_summary(x if eqx.is_array(x) else np.asarray(x)) for x in found)
        return dict(collections.Counter(f"{x:.5g}" for x in values))
    except Exception:  # it needs more than this stand-in for a loss can give
        return None


@functools.cache
def _versions() -> list[str]:
    """Of what decides the constants. eqopt's own may run from a folder."""
    names = "jax", "optax", "eqopt"
    return [x.version for n in names for x in importlib.metadata.distributions(name=n)]


def settings_of(
    opt: AbstractOptimizer[Any], model: PyTree, per_example: bool
) -> dict[str, Any]:
    ids = set(map(id, _schedules(opt).values()))
    opt = jax.tree.map(
        lambda x: Schedule() if id(x) in ids else x, opt, is_leaf=lambda x: id(x) in ids
    )
    fields = dict(_fields(opt, "opt"))
    if _FUNCTION not in fields.values():
        return {"fields": fields, "constants": None}
    return {
        "fields": fields,
        "constants": _traced(opt, model, per_example),
        "versions": _versions(),
        "devices": f"{jax.device_count()} {jax.sharding.get_abstract_mesh().shape}",
    }


def _is_same(old: Any, new: Any) -> bool:
    if all(isinstance(x, int | float) for x in (old, new)):
        return math.isclose(old, new, rel_tol=1e-6) or old != old and new != new
    return old == new


def changed_settings(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """In words. A field that only one side has may be new in this release."""
    found: dict[str, str] = {}
    for name, value in new["fields"].items():
        was = old["fields"].get(name, value)
        is_said = any(name.startswith(f"{outer}.") for outer in found)
        if not is_said and not _is_same(was, value):
            found[name] = f"`{name}` is {value}, and was {was}"
    if found or None in (old["constants"], new["constants"]):
        return list(found.values())
    if old["versions"] != new["versions"]:
        return []
    then, now = (collections.Counter(x["constants"]) for x in (old, new))
    if old["devices"] != new["devices"]:  # which whole numbers and repeats may reflect
        then, now = (
            collections.Counter(x for x in side if not float(x).is_integer())
            for side in (then, now)
        )
    if then == now:
        return []
    gone, added = (", ".join([*x][:4]) or "nothing" for x in (then - now, now - then))
    return [f"a function in the optimizer uses {added} in place of {gone}"]
