"""Optimizers printed as the calls that build them."""

import dataclasses
import inspect
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import wadler_lindig as wl
from jax.tree_util import DictKey, SequenceKey

from .._typing import KeyPath

_MOST_ELEMENTS = 1000  # as for NumPy


def _array(x: Any) -> wl.AbstractDoc | None:
    if isinstance(x, jax.core.Tracer) or x.size > _MOST_ELEMENTS:
        return None
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = source(jax.random.key_data(x))
        return wl.TextDoc(f"jax.random.wrap_key_data({data})")
    values = np.asarray(x)
    if values.dtype == np.float32:  # by way of the shortest digits that identify each
        values = values.astype(str).astype(float)
    module = "jnp" if isinstance(x, jax.Array) else "np"
    return wl.TextDoc(f"{module}.array({source(values.tolist())}, '{x.dtype}')")


def _literal(x: Any) -> wl.AbstractDoc | None:
    """For the values whose usual `repr` is not Python."""
    if isinstance(x, jax.Array | np.ndarray):
        return _array(x)
    if isinstance(x, jax.ShapeDtypeStruct):
        return wl.TextDoc(f"jax.ShapeDtypeStruct({x.shape}, '{x.dtype}')")
    if isinstance(x, np.dtype):
        return wl.TextDoc(repr(x.name))
    if type(x) is float and not math.isfinite(x):
        return wl.TextDoc(f"float('{x}')")
    name = getattr(x, "__name__", "") if callable(x) else ""
    for prefix, module in ("jnp.", jnp), ("eqx.nn.", eqx.nn):
        if name and getattr(module, name, None) is x:
            return wl.TextDoc(prefix + name)
    if name == "<lambda>":
        return wl.TextDoc(name)
    path = getattr(x, "__qualname__", "<")
    return wl.TextDoc(path) if name and "<" not in path else None


def source(x: Any) -> str:
    """`x` as Python on one line, as far as it can be written down."""
    return wl.pformat(x, custom=_literal, width=sys.maxsize)


def tree_of(entries: Mapping[KeyPath, Any]) -> Any:
    """The dicts and lists with these leaves, or a placeholder if they are Modules."""
    if () in entries:
        return entries[()]
    children = {
        key: tree_of({p[1:]: x for p, x in entries.items() if p[0] == key})
        for key in dict.fromkeys(path[0] for path in entries)
    }
    if all(isinstance(key, DictKey) for key in children):
        return {key.key: child for key, child in children.items()}
    if all(isinstance(key, SequenceKey) for key in children):
        size = 1 + max(key.idx for key in children)
        return [children.get(SequenceKey(i)) for i in range(size)]
    return wl.TextDoc("<a tree like the model>")


def _is_default(module: eqx.Module, p: inspect.Parameter, value: Any) -> bool:
    field = {f.name: f for f in dataclasses.fields(module)}.get(p.name)
    convert = field.metadata.get("converter") if field else None
    default = convert(p.default) if convert else p.default
    return type(value) is type(default) and source(value) == source(default)


def call_of(
    module: eqx.Module, name: str, given: Mapping[str, Any], options: dict[str, Any]
) -> wl.AbstractDoc | None:
    """`name(...)`, with the arguments that are `given` or are fields of `module`."""
    parameters = inspect.signature(type(module)).parameters
    if not all(key in given or hasattr(module, key) for key in parameters):
        return None  # a user's own `__init__`, so its fields are printed
    outer = options["custom"]
    options = options | {"custom": lambda x: _literal(x) or outer(x)}

    def arguments() -> Iterator[wl.AbstractDoc]:
        for key, p in parameters.items():
            value = given[key] if key in given else getattr(module, key)
            if p.kind is p.VAR_POSITIONAL:
                yield from (wl.pdoc(x, **options) for x in value)
            elif p.kind is p.VAR_KEYWORD:
                yield from wl.named_objs(value.items(), **options)
            elif p.default is p.empty and p.kind is not p.KEYWORD_ONLY:
                yield wl.pdoc(value, **options)
            elif p.default is p.empty or not _is_default(module, p, value):
                yield from wl.named_objs([(key, value)], **options)

    begin, end = wl.TextDoc(f"{name}("), wl.TextDoc(")")
    return wl.bracketed(begin, list(arguments()), wl.comma, end, options["indent"])
