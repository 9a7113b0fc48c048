"""All the Python values that a function can read, if that can be told without a trace.

Tracing a small loss takes longer than a thousand steps with it. But a function whose
closure, globals and arguments are as they were would trace as it did. This walk follows
only what it fully understands, and gives up on anything else, which is then traced.
"""

import builtins
import dis
import enum
import functools
import sys
import types
import weakref
from collections.abc import Hashable
from typing import Any

import equinox as eqx
import jax
import jax.core
import numpy as np

# Their functions read nothing but their arguments, and what is in JAX's own cache key.
_PURE = {"abc", "equinox", "eqopt", "functools", "jax", "jaxtyping", "math", "optax"}
_PURE_BUILTINS = set(vars(builtins)) - {
    *("__import__", "eval", "exec", "globals", "id", "input", "open", "vars")
}
_ATOMS = type(None), bool, int, float, complex, str, bytes, range, type(...)
# Of a class, what Python and `dataclasses` keep for themselves.
_BOOKKEEPING = {
    *("__annotations__", "__annotations_cache__", "__annotate_func__", "__dict__"),
    *("__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "__weakref__"),
    *("__repr__", "__replace__", "_abc_impl", "__parameters__"),
}
_LIMIT = 20_000  # values, beyond which a trace is about as quick


class _Unknown(Exception):
    pass


class _Same:
    """Equal for one array, which cannot change. It does not keep the array alive."""

    def __init__(self, x: Any):
        self._id, self._ref = id(x), weakref.ref(x)

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._ref() is other._ref() is not None


def _is_pure(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _PURE


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    names = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            raise _Unknown
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.append(instruction.argval)
    for inner in code.co_consts:
        names += _global_names(inner) if isinstance(inner, types.CodeType) else ()
    return tuple(dict.fromkeys(names))


def _of_function(fn: types.FunctionType) -> list[Any]:
    try:
        found = [cell.cell_contents for cell in fn.__closure__ or ()]
    except ValueError:  # a variable that has no value yet
        raise _Unknown from None
    found += fn.__defaults__, fn.__kwdefaults__, vars(fn)
    if not _is_pure(fn.__globals__.get("__name__")):
        for name in _global_names(fn.__code__):
            if name in fn.__globals__:
                found.append(fn.__globals__[name])
            elif name not in _PURE_BUILTINS:
                raise _Unknown
    return found


def _is_exported(x: Any) -> bool:
    """Whether `x` is a pure library's own object, such as `jax.nn.relu`."""
    module, name = (getattr(x, key, None) for key in ("__module__", "__name__"))
    home = sys.modules.get(str(module)) if _is_pure(module) else None
    return home is not None and vars(home).get(str(name)) is x


def _parts(x: Any) -> tuple[Hashable, Any]:
    """What tells `x` from others, and the values that can be reached through it."""
    if isinstance(x, jax.core.Tracer):
        raise _Unknown
    if isinstance(x, jax.Array):
        return _Same(x), ()
    if isinstance(x, np.ndarray | np.generic):
        if x.size > 4096 or x.dtype == object:
            raise _Unknown
        return (x.dtype, x.shape, x.tobytes()), ()
    if isinstance(x, np.dtype | enum.Enum):
        return x, ()
    if type(x) in (tuple, list, frozenset):
        return (type(x), len(x)), x
    if type(x) is dict:
        return (dict, len(x)), (*x, *x.values())
    if isinstance(x, eqx.Module):
        return len(vars(x)), (type(x), *vars(x).values())
    if isinstance(x, tuple):
        return len(x), (type(x), *x)
    if isinstance(x, types.FunctionType):
        return x.__code__, _of_function(x)
    if isinstance(x, types.MethodType):
        return type(x), (x.__func__, x.__self__)
    if type(x) is functools.partial:
        return type(x), (x.func, x.args, x.keywords)
    if type(x) is property:
        return property, (x.fget,)
    if type(x) in (staticmethod, classmethod):
        return type(x), (x.__func__,)
    if isinstance(x, types.ModuleType) and _is_pure(x.__name__):
        return x, ()
    if isinstance(x, type):
        if _is_pure(x.__module__) or x.__module__ in ("builtins", "typing"):
            return x, ()
        own = (y for name, y in vars(x).items() if name not in _BOOKKEEPING)
        return x, (*x.__bases__, *own)
    if _is_exported(x):
        return id(x), ()
    raise _Unknown


def reach(root: Any) -> Hashable | None:
    """Equal for two roots only if all that they lead to is. `None` if not known."""
    found, seen, stack = [], {}, [root]
    try:
        while stack and len(found) < _LIMIT:
            if type(x := stack.pop()) in _ATOMS:
                found.append(repr(x))
            elif id(x) in seen:
                found.append((seen[id(x)][0],))
            else:
                seen[id(x)] = len(found), x
                mark, inside = _parts(x)
                found.append(mark)
                stack += inside
    except _Unknown:
        return None
    return None if stack else tuple(found)
