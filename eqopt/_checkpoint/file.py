"""Checkpoints: one safetensors file, keyed by leaf path."""

import functools
import glob
import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from .._numerics.memory import returned
from .._numerics.trees import is_none
from .._precision import codec
from .._precision.codec import is_quantized
from .._protocol.starts import with_starts
from .._protocol.state import AbstractCountedState, AbstractState
from .._typing import PyTree, checked
from .compressed import as_saved
from .v1.fields import upgrading
from .v1.layouts import Rereading

_Tree = TypeVar("_Tree")

_VERSIONS = "1", "2"
# What every safetensors reads into NumPy. Any other dtype is stored as bytes.
_NATIVE = {"bool", "bfloat16", "float16", "float32", "float64"} | {
    f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}


def _name(path: jtu.KeyPath) -> str:
    def part(key: Any) -> str:
        text = jtu.keystr((key,), simple=True)
        if not isinstance(key, jtu.DictKey):
            return text
        # Quotes tell "a.b" from a nested key, and "0" from 0. safetensors keeps
        # `__metadata__` for itself.
        plain = key.key == text and text.isidentifier() and text != "__metadata__"
        return text if plain else repr(key.key)

    return ".".join(map(part, path))


def _is_stored(leaf: Any) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def _arrays(tree: PyTree) -> dict[str, Any]:
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if _is_stored(leaf):
            if (name := _name(path)) in arrays:
                raise ValueError(
                    f"Two leaves have the path `{name}`. Give their container distinct "
                    "keys."
                )
            arrays[name] = leaf
    return arrays


def _is_record(node: Any) -> bool:
    is_subtuple = isinstance(node, tuple) and type(node) is not tuple
    return is_subtuple or isinstance(node, eqx.Module)


def _records(tree: PyTree, root: jtu.KeyPath = ()) -> dict[str, Any]:
    """The Modules and named tuples in `tree`, by path, outermost first."""
    records = {_name(root): tree} if _is_record(tree) else {}
    children = jax.tree.leaves_with_path(
        tree, lambda x: x is not tree and _is_record(x)
    )
    for path, child in children:
        if path and _is_record(child):
            records |= _records(child, root + path)
    return records


def _form(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}"


def _header(tree: PyTree) -> dict[str, dict[str, Any]]:
    records = _records(tree)
    return {
        "classes": {name: type(node).__name__ for name, node in records.items()},
        "arrays": {name: _form(x) for name, x in _arrays(tree).items()},
        "groups": {
            name: [node.axis, node.group_size]
            for name, node in records.items()
            if is_quantized(node)
        },
        "starts": {
            name: list(node.start)
            for name, node in records.items()
            if isinstance(node, AbstractCountedState) and node.start is not None
        },
    }


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _key_impl(key: Any) -> Any:
    """`jax.random.key_impl`, also of an abstract key."""
    found = []
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), key)
    return found[0]


def _encode(name: str, x: Any) -> np.ndarray:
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


def _decode(name: str, data: np.ndarray, like: Any) -> Any:
    if _is_key(like):
        return _place(
            jax.random.wrap_key_data(jnp.asarray(data), impl=_key_impl(like)), like
        )
    # Some files hold complex64 as itself.
    if like.dtype.name not in _NATIVE and data.dtype == np.uint8:
        data = data.view(like.dtype)[..., 0]
    if (data.dtype, data.shape) != (like.dtype, like.shape):
        raise ValueError(
            f"The file is damaged: `{name}` holds {_form(data)}, but is recorded as "
            f"{_form(like)}."
        )
    narrowed = jax.dtypes.canonicalize_dtype(like.dtype)
    if narrowed != like.dtype and not isinstance(like, np.ndarray | np.generic):
        raise ValueError(
            f"`{name}` is {like.dtype}, which JAX would narrow to {narrowed}. Turn on "
            "`jax_enable_x64`, or put a NumPy array in `like`."
        )
    return _place(data, like)


def _place(x: Any, like: Any) -> Any:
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


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def local_path(path: str | os.PathLike[str], argument: str = "path") -> Path:
    # `Path` turns `gs://bucket` into `gs:/bucket`. One letter is a drive on Windows.
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+:/", os.fspath(path)):
        raise ValueError(
            f"`{argument}` must be a local file, but is {os.fspath(path)}. For a "
            "bucket, use Orbax, or mount it."
        )
    return Path(path)


@checked
def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write the arrays of `tree` to a safetensors file.

    The file is replaced atomically: after a kill, a power cut or a full disk, `path`
    holds the old checkpoint or the new one. Leaves that are not arrays are not saved,
    so keep a step number as an array.

    Args:
        path: The file to write. Missing directories are made.
        tree: A model, a state, or any tree, such as a tuple of both.

    Examples:
        >>> import eqopt, jax.numpy as jnp, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     eqopt.save(f"{folder}/run.safetensors", {"w": jnp.ones(2)})
    """
    target = local_path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"`path` must name a file, but {path} is a directory.")
    tensors = {name: _encode(name, x) for name, x in _arrays(tree).items()}
    metadata = {name: json.dumps(part) for name, part in _header(tree).items()}
    has_state = any(isinstance(x, AbstractState) for x in _records(tree).values())
    metadata["eqopt_format"] = "2" if has_state else "1"

    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name}.saving-"
    for stale in target.parent.glob(glob.escape(prefix) + "*"):  # left by a kill
        shutil.rmtree(stale, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode
        try:
            save_file(tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(
                f"Could not write {path}, which is as it was: {error}"
            ) from None
        _sync(draft)
        draft.chmod(mode)  # safetensors ignores the umask
        draft.replace(target)
    if os.name == "posix":  # elsewhere a directory cannot be opened
        _sync(target.parent)


def _shape(text: str) -> tuple[int, ...]:
    """From the header's `"float32[2, 3]"`."""
    return tuple(json.loads(text[text.rindex("[") :]))


def _with_starts(like: PyTree, saved: dict[str, Any]) -> PyTree:
    """`like` with the `start` entries of the file, which a fresh state lacks."""

    def start(path: jtu.KeyPath, state: AbstractCountedState) -> dict[str, Any] | None:
        def entry(key: str) -> Any:
            name = _name((*path, jtu.GetAttrKey("start"), jtu.DictKey(key)))
            shape, count = _shape(saved["arrays"][name]), state.count
            return count if shape == count.shape else jnp.zeros(shape, count.dtype)

        keys = saved["starts"].get(_name(path))
        return None if keys is None else {key: entry(key) for key in keys}

    return with_starts(like, start)


def _differences(saved: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    return [
        f"`{name or '(root)'}`: {saved.get(name, 'nothing')} in the file, "
        f"{wanted.get(name, 'nothing')} in `like`"
        for name in wanted | saved
        if saved.get(name) != wanted.get(name)
    ]


def _read_header(path: Path, metadata: dict[str, str]) -> dict[str, dict[str, Any]]:
    version = metadata.get("eqopt_format")
    if version is None:
        raise ValueError(
            f"{path} was not written by `eqopt.save`. Read it with `safetensors`."
        )
    if version not in _VERSIONS:
        raise ValueError(
            f"{path} has format version {version}, but this eqopt reads up to "
            f"{_VERSIONS[-1]}. Upgrade eqopt."
        )
    names = ["classes", "arrays", "starts", *metadata.keys() & {"groups"}]
    return {name: json.loads(metadata[name]) for name in names}


def _is_under(name: str, prefix: str) -> bool:
    return not prefix or f"{name}.".startswith(f"{prefix}.")


def _part(
    path: Path, saved: dict[str, dict[str, Any]], prefix: str, like: PyTree
) -> dict[str, dict[str, Any]]:
    """The header of the tree at `prefix`, without what falls in the holes of `like`."""
    if not any(_is_under(name, prefix) for name in saved["arrays"] | saved["classes"]):
        tops = sorted({name.partition(".")[0] for name in saved["arrays"]})
        raise ValueError(
            f"`prefix` is {prefix!r}, but {path} has nothing there. Its paths begin "
            f"with {', '.join(map(repr, tops[:8]))}."
        )
    holes = {
        _name(at) for at, x in jax.tree.leaves_with_path(like, is_none) if x is None
    }

    def is_wanted(name: str) -> bool:
        parts = name.split(".")
        return holes.isdisjoint(".".join(parts[: n + 1]) for n in range(len(parts)))

    def inside(entries: dict[str, Any]) -> dict[str, Any]:
        found = {
            name.removeprefix(prefix).removeprefix("." if prefix else ""): x
            for name, x in entries.items()
            if _is_under(name, prefix)
        }
        return {name: x for name, x in found.items() if is_wanted(name)}

    return {kind: inside(entries) for kind, entries in saved.items()}


def _read(
    path: Path, get: Callable[[str], np.ndarray], saved: dict[str, Any], like: PyTree
) -> PyTree:
    def tensor(keys: jtu.KeyPath) -> np.ndarray | None:
        return get(_name(keys)) if _name(keys) in saved["arrays"] else None

    def groups(keys: jtu.KeyPath) -> list[int] | None:
        return saved["groups"].get(_name(keys))

    stored = as_saved(like, groups if "groups" in saved else None, tensor)
    wanted = _header(stored)
    differences = _differences(saved["classes"], wanted["classes"])
    differences += _differences(saved["arrays"], wanted["arrays"])
    if differences:
        shown, more = differences[:5], len(differences) - 5
        shown += [f"and {more} more"] if more > 0 else []
        raise ValueError(
            "\n  ".join([f"{path} does not fit `like`:", *shown])
            + "\nBuild `like` as the saved tree was built. To change the model or the "
            "optimizer, load first and then call `eqopt.migrate`."
        )

    def read(keys: jtu.KeyPath, x: Any) -> Any:
        return _decode(_name(keys), get(_name(keys)), x) if _is_stored(x) else x

    def widened(old: Any, form: Any, x: Any) -> Any:
        is_done = form is old or is_quantized(old)
        return x if is_done else _place(codec.load(x, old.dtype), old)

    found = jax.tree.map_with_path(read, stored)
    return jax.tree.map(widened, like, stored, found, is_leaf=is_quantized)


def _reread(
    path: Path, get: Callable[[str], np.ndarray], saved: dict[str, Any], like: PyTree
) -> tuple[Callable[[str], np.ndarray], dict[str, Any]]:
    """`get` and the header, for the states of version 1 as they are laid out now."""
    shapes = {name: _shape(text) for name, text in saved["arrays"].items()}
    (found := Rereading(shapes, saved["classes"], get, _name)).fit(like)
    if afresh := sorted(found.afresh):
        warnings.warn(
            f"`{'`, `'.join(afresh)}` are read differently since {path} was saved, so "
            "their state starts afresh. To keep the old reading of a bare array, state "
            "that it has no stacked axes, with `Stacked(opt, {selector: 0})`.",
            stacklevel=1,
        )
    arrays = saved["arrays"] | {
        name: None if x is None else f"{x.dtype}{list(x.shape)}"
        for name, x in found.arrays.items()
    }
    starts = {
        name: [*{*saved["starts"].get(name, ()), *found.starts.get(name, ())}]
        for name in saved["starts"] | found.starts
    }
    header = {"arrays": {name: x for name, x in arrays.items() if x}, "starts": starts}

    def converted(name: str) -> np.ndarray:
        return found.arrays[name] if name in found.arrays else get(name)

    return converted, saved | header


@checked
def load(
    path: str | os.PathLike[str], like: _Tree, *, prefix: str | None = None
) -> _Tree:
    """Read a file written by `save`. No code in the file is run.

    Args:
        path: The file to read.
        like: A tree like the saved one, such as a fresh model and state. It gives the
            structure, the leaves that are not arrays, and each array's placement. Its
            arrays may be abstract, as from `eqx.filter_eval_shape`.
        prefix: The dotted path of the part to read, such as `"model"` in a file from
            `fit`. `like` is then like that part, and where it has `None`, the file's
            arrays are left out.

    Returns:
        `like` with the file's arrays.

    Raises:
        ValueError: If the file is damaged or has a newer format, or if its classes,
            paths, shapes or dtypes are not those of `like`.

    Examples:
        >>> import eqopt, jax.numpy as jnp, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     eqopt.save(f"{folder}/run.safetensors", {"w": jnp.ones(2)})
        ...     tree = eqopt.load(f"{folder}/run.safetensors", {"w": jnp.zeros(2)})
        >>> tree["w"].tolist()
        [1.0, 1.0]
    """
    path = local_path(path)
    path.open("rb").close()  # Python's errors name the file and the cause
    try:
        with safe_open(path, framework="np") as file:
            metadata = file.metadata() or {}
            saved = _read_header(path, metadata)
            saved = saved if prefix is None else _part(path, saved, prefix, like)

            def get(name: str) -> np.ndarray:
                return file.get_tensor(".".join(filter(None, (prefix, name))))

            if metadata["eqopt_format"] != "1":
                return _read(path, get, saved, _with_starts(like, saved))
            converted, saved = _reread(path, get, saved, like)
            read = functools.partial(_read, path, converted, saved)

            def is_saved(field: jtu.KeyPath) -> bool:
                return any(_is_under(key, _name(field)) for key in saved["arrays"])

            return upgrading(_with_starts(like, saved), is_saved, read, _place)
    except (SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise ValueError(
            f"{path} is cut short, damaged, or not a checkpoint: {error}"
        ) from None
