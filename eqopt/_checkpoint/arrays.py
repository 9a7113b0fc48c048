"""Each array as safetensors can hold it, and back to where it belongs."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from .._numerics.memory import returned
from .header import form_of

# What every safetensors reads into NumPy. Any other dtype is stored as bytes.
_NATIVE = {"bool", "bfloat16", "float16", "float32", "float64"} | {
    f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _key_impl(key: Any) -> Any:
    """`jax.random.key_impl`, also of an abstract key."""
    found = []
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), key)
    return found[0]


def encode(name: str, x: Any) -> np.ndarray:
    if isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer):
        raise TypeError(
            f"`{name or 'tree'}` is abstract and has no values to save. Call `save` on "
            "real arrays, outside `jit`."
        )
    if isinstance(x, jax.Array) and not (
        x.is_fully_addressable or x.is_fully_replicated
    ):
        raise ValueError(
            f"`{name or 'tree'}` is split over several processes; save it with Orbax."
        )
    # safetensors writes the buffer as it lies, whatever the strides.
    data = np.asarray(jax.random.key_data(x) if _is_key(x) else x, order="C")
    return data if data.dtype.name in _NATIVE else data[..., None].view(np.uint8)


def decode(name: str, data: np.ndarray, like: Any) -> Any:
    if _is_key(like):
        return place(
            jax.random.wrap_key_data(jnp.asarray(data), impl=_key_impl(like)), like
        )
    # Some files hold complex64 as itself.
    if like.dtype.name not in _NATIVE and data.dtype == np.uint8:
        data = data.view(like.dtype)[..., 0]
    if (data.dtype, data.shape) != (like.dtype, like.shape):
        raise ValueError(
            f"The file is damaged: `{name}` holds {form_of(data)}, but is recorded as "
            f"{form_of(like)}."
        )
    narrowed = jax.dtypes.canonicalize_dtype(like.dtype)
    if narrowed != like.dtype and not isinstance(like, np.ndarray | np.generic):
        raise ValueError(
            f"`{name}` is {like.dtype}, which JAX would narrow to {narrowed}. Turn on "
            "`jax_enable_x64`, or put a NumPy array in `like`."
        )
    return place(data, like)


def place(x: Any, like: Any) -> Any:
    if isinstance(like, np.ndarray | np.generic):
        return np.asarray(x) if isinstance(like, np.ndarray) else np.asarray(x)[()]
    sharding = like.sharding
    if isinstance(like, jax.Array) and not like.committed:
        sharding = None  # committing it would clash with weights placed elsewhere
    elif isinstance(sharding, NamedSharding) and isinstance(
        sharding.mesh, AbstractMesh
    ):
        mesh = jax.sharding.get_abstract_mesh()  # `eval_shape` drops the devices
        if mesh.empty and any(sharding.spec):
            raise ValueError(
                f"`like` is split as {sharding.spec} over a mesh without devices. Call "
                "`load` under `jax.set_mesh`."
            )
        sharding = None if mesh.empty else sharding.spec
    return returned(jax.device_put(x, sharding), like)
