"""The places where `fit` can keep a checkpoint: a file, or Orbax's folder.

A checkpoint is the tree `{"model": ..., "state": ..., "step": ...}`, and a note with
all else that a resume needs. Every process makes each call.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from ..._checkpoint.arrays import decode
from ..._checkpoint.file import opened, write
from ..._checkpoint.header import Header
from ..._typing import PyTree
from .processes import from_all, is_split, to_host


def contents(model: PyTree, state: PyTree, step: int = 0) -> dict[str, Any]:
    return {"model": model, "state": state, "step": np.array(step, np.int64)}


class Found(NamedTuple):
    """A checkpoint that is being read.

    Attributes:
        note: `None` if `fit` of an earlier release wrote it, or `save` did.
        read: Gives the tree, like the one that it is given, or raises `Misfit`.
        read_model: Likewise for the model alone.
        read_state: Gives the state's arrays by name, each like the one of that name.
    """

    step: int
    header: Header
    note: bytes | None
    read: Callable[[dict[str, Any]], dict[str, Any]]
    read_model: Callable[[PyTree], PyTree]
    read_state: Callable[[dict[str, Any]], dict[str, Any]]


class Store(Protocol):
    """Holds the latest checkpoint. Its `str` says where."""

    def open(self) -> contextlib.AbstractContextManager[Found | None]: ...

    def save(
        self, tree: dict[str, Any], note: bytes, metrics: dict[str, float]
    ) -> None:
        """It may return before the checkpoint is safe, but not before it is copied."""

    def wait(self) -> None:
        """Return once the last checkpoint is safe."""

    def clear(self) -> None: ...

    def make_room(self) -> None:
        """Remove what a `save` of any step would not replace."""

    def check_writable(self) -> None: ...

    def for_best(self) -> contextlib.AbstractContextManager["Store"]:
        """Another store, beside this one."""
        ...


class FileStore:
    """One file, which the first process writes."""

    def __init__(self, path: Path):
        self._path = path

    def __str__(self) -> str:
        return str(self._path)

    @contextlib.contextmanager
    def open(self) -> Iterator[Found | None]:
        if not self._path.exists():
            yield None
            return
        with opened(self._path) as file:
            header, get = file.saved.header, file.saved.get
            if "step" not in header["arrays"]:
                raise ValueError(
                    f"{self} was not written by `fit`. To start from it, `load` it, "
                    "and name another file as the `checkpoint`."
                )

            def read_state(likes: dict[str, Any]) -> dict[str, Any]:
                return {
                    name: decode(name, get(f"state.{name}".rstrip(".")), like)
                    for name, like in likes.items()
                }

            yield Found(
                int(get("step")),
                header,
                file.note(),
                file.read,
                lambda like: file.read(like, "model"),
                read_state,
            )

    def save(
        self, tree: dict[str, Any], note: bytes, metrics: dict[str, float]
    ) -> None:
        is_writer = jax.process_index() == 0

        def whole(x: Any) -> Any:
            gathered = to_host(x) if is_split(x) else x
            return gathered if is_writer else None

        tree = tree if jax.process_count() == 1 else jax.tree.map(whole, tree)
        if is_writer:
            write(self._path, tree, note)
        from_all(0)  # no process may end before the file is whole

    def wait(self) -> None:
        """`save` has waited."""

    def clear(self) -> None:
        if jax.process_index() == 0:
            self._path.unlink(missing_ok=True)

    def make_room(self) -> None:
        """Each `save` replaces the whole file."""

    def check_writable(self) -> None:
        try:
            folder = self._path.resolve().parent
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise type(error)(
                f"`checkpoint` is {self}, which cannot be written: {error}"
            ) from None

    def for_best(self) -> contextlib.AbstractContextManager[Store]:
        # In `lr0.01` there is no extension.
        suffix = self._path.suffix if self._path.suffix[1:].isalpha() else ""
        name = f"{self._path.name.removesuffix(suffix)}.best{suffix}"
        return contextlib.nullcontext(FileStore(self._path.with_name(name)))
