"""`save` and `load`, and the layout of their file."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from .._typing import PyTree, checked
from . import v1
from .added import read_version_2, with_part_starts
from .arrays import encode
from .disk import local_path, replacing
from .header import KINDS, describe
from .reading import Saved, part_of, read

_Tree = TypeVar("_Tree")

_VERSIONS = "1", "2", "3"
_NOTE = "#note"  # no path has this name, as a key like it would be quoted


def _checksum(data: np.ndarray) -> int:
    return zlib.crc32(data.reshape(-1).view(np.uint8).data)


def _header_checksum(metadata: dict[str, str]) -> str:
    texts = (metadata.get(key, "") for key in ("eqopt_format", *KINDS, "checksums"))
    return str(zlib.crc32("".join(texts).encode()))


def write(path: Path, tree: PyTree, note: bytes | None = None) -> None:
    """`save`, with a `note` beside the tree, which `load` passes over."""
    header, arrays = describe(tree)
    tensors = {name: encode(name, x) for name, x in arrays.items()}
    if note is not None:
        tensors[_NOTE] = np.frombuffer(note, np.uint8)
    header["checksums"] = {name: _checksum(x) for name, x in tensors.items()}
    metadata = {kind: json.dumps(facts) for kind, facts in header.items()}
    metadata["eqopt_format"] = _VERSIONS[-1]
    metadata["header_checksum"] = _header_checksum(metadata)
    with replacing(path) as draft:
        try:
            save_file(tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(
                f"Could not write {path}, which is as it was: {error}"
            ) from None


class OpenFile(NamedTuple):
    """A file that is being read."""

    saved: Saved
    version: str
    has_note: bool

    def read(self, like: PyTree, prefix: str | None = None) -> PyTree:
        saved = self.saved if prefix is None else part_of(self.saved, prefix)
        if self.version == _VERSIONS[-1]:
            return read(saved, like)
        earlier = v1.read if self.version == v1.VERSION else read_version_2
        return with_part_starts(earlier(saved, like), like)

    def note(self) -> bytes | None:
        return self.saved.get(_NOTE).tobytes() if self.has_note else None


def _version(path: Path, metadata: dict[str, str]) -> str:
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
    # The version is not trusted to say whether there are checksums: it may be damaged.
    has_checksums = not metadata.keys().isdisjoint(("checksums", "header_checksum"))
    if has_checksums and metadata["header_checksum"] != _header_checksum(metadata):
        raise ValueError(f"{path} is damaged: its header does not match its checksum.")
    return version


@contextlib.contextmanager
def opened(path: Path) -> Iterator[OpenFile]:
    path.open("rb").close()  # Python's errors name the file and the cause
    try:
        with safe_open(path, framework="np") as file:
            metadata = file.metadata() or {}
            version = _version(path, metadata)
            header = {x: json.loads(metadata[x]) for x in KINDS if x in metadata}
            checksums = json.loads(metadata.get("checksums", "{}"))

            def get(name: str) -> np.ndarray:
                data = file.get_tensor(name)
                if checksums and _checksum(data) != checksums[name]:
                    raise ValueError(
                        f"{path} is damaged: `{name}` does not match its checksum."
                    )
                return data

            yield OpenFile(Saved(str(path), header, get), version, _NOTE in checksums)
    except (SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise ValueError(
            f"{path} is cut short, damaged, or not a checkpoint: {error}"
        ) from None


@checked
def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write the arrays and the Python numbers of `tree` to a safetensors file.

    The file is replaced atomically: after a kill, a power cut or a full disk, `path`
    holds the old checkpoint or the new one. Other leaves, such as functions and
    strings, are not saved.

    Args:
        path: The file to write. Missing directories are made.
        tree: A model, a state, or any tree, such as a tuple of both.

    Examples:
        >>> import eqopt, jax.numpy as jnp, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     eqopt.save(f"{folder}/run.safetensors", {"w": jnp.ones(2)})
    """
    write(local_path(path), tree)


@checked
def load(
    path: str | os.PathLike[str], like: _Tree, *, prefix: str | None = None
) -> _Tree:
    """Read a file written by `save`. No code in the file is run.

    Args:
        path: The file to read.
        like: A tree like the saved one, such as a fresh model and state. It gives the
            structure, the leaves that are not saved, and each array's sharding. Its
            arrays may be abstract, as from `eqx.filter_eval_shape`.
        prefix: The dotted path of the part to read, such as `"model"` in a file from
            `fit`. `like` is then like that part, and where it has `None`, the file's
            arrays are left out.

    Returns:
        `like` with the file's arrays and Python numbers.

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
    with opened(local_path(path)) as file:
        return file.read(like, prefix)
