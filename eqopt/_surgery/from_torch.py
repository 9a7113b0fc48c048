"""A PyTorch optimizer's state dict, as a state that `migrate` can read."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax

from .._protocol.state import AbstractCountedState
from .._typing import OptState, PyTree
from .memories import LeafName, memories

Names: TypeAlias = (
    Mapping[Any, str | None] | Sequence[str | None] | Callable[[Any], str | None]
)

_ADAM, _SGD = {"step", "exp_avg", "exp_avg_sq"}, {"momentum_buffer"}


class TorchAdamState(AbstractCountedState):
    """`exp_avg` and `exp_avg_sq`, under the names that our Adam has for them."""

    mu: PyTree
    nu: PyTree


def is_from_torch(state: Any) -> bool:
    return isinstance(state, Mapping) and state.keys() == {"state", "param_groups"}


def _array(x: Any) -> np.ndarray:
    if eqx.is_array_like(x):
        return np.asarray(x)
    return np.asarray(x.cpu() if x.element_size() >= 4 else x.cpu().float())


def _entries(saved: Mapping[str, Any], names: Names | None) -> dict[str, list[Any]]:
    """What is kept for each parameter, by the path of its leaf."""
    found, groups = defaultdict(list), saved["param_groups"]
    keys = [key for group in groups for key in group["params"]]
    known = [x for group in groups for x in group.get("param_names", group["params"])]
    if isinstance(names, Sequence):
        if len(names) != len(keys):
            raise ValueError(
                f"`names` has {len(names)} paths, but `state` {len(keys)} parameters."
            )
        names = dict(zip(known, names, strict=True))
    for key, name in zip(keys, known, strict=True):
        kept = {k: x for k, x in saved["state"].get(key, {}).items() if x is not None}
        if isinstance(names, Mapping):
            path = names.get(name, names.get(key, ...))
        else:
            path = name if names is None else names(name)
        if kept and not isinstance(path, str | None):
            raise ValueError(
                f"`names` must give the path of PyTorch's parameter {name!r}, such as "
                '"layers.0.weight", or `None` to leave it out.'
            )
        if isinstance(path, str):
            found[path].append(kept)
    return {path: _filled(rows) for path, rows in found.items() if any(rows)}


def _filled(rows: list[Any]) -> list[Any]:
    """With zeros for the layers of a stack that have had no gradient so far."""
    fresh = {
        name: np.zeros(np.shape(x)) for name, x in next(filter(None, rows)).items()
    }
    return [row or fresh for row in rows]


def _check_settings(group: Mapping[str, Any]) -> None:
    """Refuse a `momentum_buffer` that does not mean what our SGD's does."""
    if group.get("dampening"):
        raise ValueError(
            f"`state` is from SGD with `dampening={group['dampening']}`, which eqopt's "
            "SGD lacks. Its equivalent is SGD at the learning rate times `1 - "
            "dampening`: divide each `momentum_buffer` by that factor, set `dampening` "
            "to 0, and migrate again."
        )
    if "ns_steps" in group:
        raise ValueError("`state` is from PyTorch's Muon, which cannot be migrated.")


def _fitted(rows: list[Any], path: str, shape: tuple[int, ...]) -> np.ndarray:
    x = np.stack([_array(row) for row in rows])
    # Equinox keeps a convolution's bias as `(out, 1, 1)`.
    if x.squeeze().shape != tuple(n for n in shape if n != 1) or np.iscomplexobj(x):
        given = x.shape[1:] if len(rows) == 1 else x.shape
        raise ValueError(
            f"`{path}` has shape {shape}, but PyTorch's moments for it are {x.dtype} "
            f"of shape {given}. Convert them as you did the weight."
        )
    return x.reshape(shape)


def _by_layer(ages: list[int], shape: tuple[int, ...]) -> np.ndarray:
    """One age, or else one for each layer, shaped to broadcast against the stack."""
    if len(set(ages)) == 1:
        return np.array(ages[0])
    return np.reshape(ages, np.where(np.cumprod(shape) <= len(ages), shape, 1))


def _nested(arrays: dict[LeafName, Any]) -> PyTree:
    if () in arrays:
        return arrays[()]
    branches = defaultdict(dict)
    for leaf, x in arrays.items():
        branches[leaf[0]][leaf[1:]] = x
    return {key: _nested(branch) for key, branch in branches.items()}


def from_torch(
    saved: Mapping[str, Any], like: OptState, names: Names | None
) -> OptState:
    for group in saved["param_groups"]:
        _check_settings(group)
    entries = _entries(saved, names)
    fields = {name for rows in entries.values() for row in rows for name in row}
    if fields not in (_ADAM, _SGD):
        raise ValueError(
            f"`state` keeps {sorted(fields) or 'nothing'} for its parameters. Only "
            "PyTorch's Adam and AdamW without `amsgrad`, and SGD with momentum, can be "
            "migrated."
        )
    field = "mu" if fields == _ADAM else "trace"
    targets = {
        ".".join(leaf): (leaf, slots.get((field, *leaf)))
        for stage in sorted(memories(like), key=lambda x: hasattr(x.node, field))
        for leaf, slots in stage.leaves.items()
    }
    for path in entries.keys() - targets.keys():
        close = "".join(
            f" Is it `{x}`?" for x in difflib.get_close_matches(path, targets, 1)
        )
        raise ValueError(
            f"`like` keeps nothing for `{path}`.{close} In `names`, give a parameter's "
            "path, or `None` for a parameter that is no longer trained."
        )

    def tree(name: str) -> PyTree:
        arrays = {}
        for path, rows in entries.items():
            leaf, slot = targets[path]
            if slot is not None:  # or the leaf now meets another algorithm
                arrays[leaf] = _fitted([x[name] for x in rows], path, slot.array.shape)
        return _nested(arrays)

    if fields == _SGD:
        return optax.TraceState(tree("momentum_buffer"))
    ages = {path: [int(row["step"]) for row in rows] for path, rows in entries.items()}
    count, start = max(map(max, ages.values())), {}
    for path, own in ages.items():
        leaf, slot = targets[path]
        if slot is not None and min(own) < count:
            start[repr(leaf)] = jnp.int32(count - _by_layer(own, slot.array.shape))
    return TorchAdamState(
        tree("exp_avg"), tree("exp_avg_sq"), count=jnp.int32(count), start=start or None
    )
