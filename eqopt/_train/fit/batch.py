"""What a loader gives, as arrays that the loader can no longer change."""

import enum
import inspect
import sys
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from ..._checkpoint.plain import is_tensor
from ..._numerics.packed import Packed, pack
from ..._numerics.trees import quoted
from ..._typing import KeyPath


@runtime_checkable
class _Convertible(Protocol):
    def __array__(self) -> np.ndarray: ...


def _from_torch(x: Any) -> np.ndarray:
    torch = sys.modules["torch"]
    if x.dtype == torch.bfloat16:  # which PyTorch does not know that NumPy can hold
        return x.detach().view(torch.int16).numpy(force=True).view(jnp.bfloat16)
    return x.numpy(force=True)


def _is_constant(x: Any) -> bool:
    """Whether `jit`, which compares such a leaf with `==`, will notice a change."""
    is_by_value = type(x).__hash__ not in (None, object.__hash__)
    return is_by_value or isinstance(x, enum.Enum | type) or inspect.isroutine(x)


def _converted(path: KeyPath, x: Any) -> Any:
    if isinstance(x, jax.Array | np.ndarray | np.generic):
        return x
    if is_tensor(x):
        return _from_torch(x)
    if isinstance(x, Mapping):  # such as a `UserDict`, or a tokenizer's result
        return jax.tree.map_with_path(lambda p, y: _converted(path + p, y), dict(x))
    if isinstance(x, _Convertible):
        return np.asarray(x)
    if _is_constant(x):
        try:
            hash(x)
            return x
        except TypeError:  # a frozen dataclass that holds arrays
            pass
    where = f"has a {type(x).__name__} at {quoted(path)}"
    raise TypeError(
        f"A batch {where if path else f'is a {type(x).__name__}'}, and JAX cannot see "
        "the arrays in that class. Make it a dict, a NamedTuple or an `eqx.Module`."
    )


def as_arguments(batch: Any) -> Packed:
    """The arguments of the loss, after the model."""
    packed = pack((batch,))
    if len(packed.arrays) < len(packed.frame.leaves):
        packed = pack((jax.tree.map_with_path(_converted, batch),))
    # A loader may refill its buffer before the step has read it.
    packed.arrays[:] = [
        np.array(x) if isinstance(x, np.ndarray) else x for x in packed.arrays
    ]
    return packed
