"""Telling whether a function still computes what it did.

JAX caches a compiled program by the identity of the function, so it goes on using the
old value of a variable that a loss closes over. The loops trace the loss afresh at each
call, which is cheap beside compiling, and add this fingerprint to the cache's key. Even
the trace is spared where `reach` shows that nothing has changed.
"""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import (
    ClosedJaxpr,  # pyright: ignore[reportPrivateImportUsage]
    Jaxpr,
    Literal,
)

from .packed import Packed, pack
from .reach import reach

# The last traces, by all that they could depend on.
_KNOWN: dict[Hashable, tuple[Hashable, int]] = {}


def _of_value(x: Any) -> Hashable:
    if isinstance(x, jax.core.Tracer):
        return object()
    if eqx.is_array(x):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        if isinstance(x, jax.Array) and not x.is_fully_addressable:
            return object()
        data = np.ascontiguousarray(jax.random.key_data(x) if is_key else x)
        return (
            x.dtype,
            x.shape,
            hashlib.blake2b(data.ravel().view(np.uint8).data).digest(),
        )
    if isinstance(x, Jaxpr | ClosedJaxpr):
        return _of_program(x)
    if isinstance(x, tuple | list):
        return tuple(map(_of_value, x))
    return x if isinstance(x, Hashable) else repr(x)


def _of_program(program: Any) -> Hashable:
    jaxpr = program.jaxpr if isinstance(program, ClosedJaxpr) else program
    names = {x: i for i, x in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def name(x: Any) -> Hashable:
        return _of_value(np.asarray(x.val)) if isinstance(x, Literal) else names[x]

    steps = []
    for eqn in jaxpr.eqns:
        params = eqn.params
        if eqn.primitive.name.startswith(("custom_jvp", "custom_vjp")):
            # Each trace makes new closures for the rules, which have been applied.
            params = {"call_jaxpr": params["call_jaxpr"]}
        steps.append(
            (eqn.primitive, *map(name, eqn.invars), *map(_of_value, params.values()))
        )
        names |= {x: (len(steps), i) for i, x in enumerate(eqn.outvars)}
    consts = program.consts if isinstance(program, ClosedJaxpr) else ()
    return tuple(steps), tuple(map(name, jaxpr.outvars)), _of_value(consts)


class Fingerprint:
    """Equal for two traces of `fn(*args)` only if they compute the same."""

    def __init__(self, fn: Callable[..., Any], *args: Any):
        def packed(given: Packed) -> Packed:
            return pack(fn(*given.unpack()))

        arrays, frame = given = pack(args)
        reached = reach((fn, Packed([None] * len(arrays), frame).unpack()))
        known = reached, frame, *map(jax.typeof, arrays)
        if reached is None or (found := _KNOWN.get(known)) is None:
            program, shapes = jax.make_jaxpr(packed, return_shape=True)(given)
            key = _of_program(program), shapes.frame
            found = key, hash(key)
            if reached is not None:
                if len(_KNOWN) >= 64:
                    _KNOWN.clear()
                _KNOWN[known] = found
        self._key, self._hash = found

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._key == other._key
