"""Checkpoints through Orbax's `CheckpointManager`, which is imported only if given.

A step has three items: `model`, the model's arrays in its own structure; `state`, a
list of arrays; and `fit`, JSON with the header that names them all, and the note.
"""

import base64
import contextlib
import json
from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

import equinox as eqx
import jax

from ..._checkpoint.header import describe, is_stored
from ..._checkpoint.reading import fitted, header_at
from ..._typing import PyTree
from .processes import from_all
from .stores import Found, Store, contents


@runtime_checkable
class CheckpointManager(Protocol):
    """What tells Orbax's class, without importing it."""

    def latest_step(self) -> int | None: ...
    def wait_until_finished(self) -> Any: ...


def _ocp() -> Any:
    import orbax.checkpoint

    return orbax.checkpoint


def _item(tree: PyTree) -> PyTree:
    """What Orbax takes: a container, and only arrays that are not empty."""
    tree = eqx.filter(tree, lambda x: is_stored(x) and x.size > 0)
    return {"weights": tree} if is_stored(tree) else tree


class OrbaxStore:
    """A manager's folder. Orbax shards the arrays, and removes old steps."""

    def __init__(self, manager: Any):
        self._manager = manager
        # Orbax writes a step once, so a later note on the same step is kept here.
        self._amended = manager.directory / "amended.json"

    def __str__(self) -> str:
        return str(self._manager.directory)

    def _restore(self, step: int, name: str, like: PyTree) -> PyTree:
        if not jax.tree.leaves(item := _item(like)):
            return like
        args = _ocp().args
        wanted = args.Composite(**{name: args.StandardRestore(item)})
        found = self._manager.restore(step, args=wanted)[name]
        found = found["weights"] if is_stored(like) else found

        def placed(x: Any, old: Any) -> Any:
            # Orbax commits every array, which may clash with those placed elsewhere.
            is_free = isinstance(old, jax.Array) and not old.committed
            return jax.device_put(jax.device_get(x)) if is_free else x

        wanted = item["weights"] if is_stored(like) else item
        return eqx.combine(jax.tree.map(placed, found, wanted), like)

    @contextlib.contextmanager
    def open(self) -> Iterator[Found | None]:
        self.wait()
        if (step := self._manager.latest_step()) is None:
            yield None
            return
        args = _ocp().args
        try:
            own = self._manager.restore(
                step, args=args.Composite(fit=args.JsonRestore())
            )
        except (KeyError, FileNotFoundError) as error:
            raise ValueError(
                f"Step {step} in {self} was not saved by `fit`. To start from it, "
                "restore it, and give `fit` a manager of another folder."
            ) from error
        own = own["fit"]
        if self._amended.exists():
            later = json.loads(self._amended.read_text())
            own = later if later["step"] == step else own
        header = own["header"]

        def check(like: PyTree, prefix: str) -> PyTree:
            return fitted(str(self), header_at(header, prefix), like)

        def read_model(like: PyTree) -> PyTree:
            return self._restore(step, "model", check(like, "model"))

        def read_state(likes: dict[str, Any]) -> dict[str, Any]:
            arrays = self._restore(step, "state", [likes[x] for x in own["order"]])
            return dict(zip(own["order"], arrays, strict=True))

        def read(like: dict[str, Any]) -> dict[str, Any]:
            state = check(like["state"], "state")
            likes = describe(state)[1]
            arrays = iter(map(read_state(likes).get, likes))
            state = jax.tree.map(lambda x: next(arrays) if is_stored(x) else x, state)
            return contents(read_model(like["model"]), state, step)

        note = base64.b64decode(own["note"])
        yield Found(step, header, note, read, read_model, read_state)

    def save(
        self, tree: dict[str, Any], note: bytes, metrics: dict[str, float]
    ) -> None:
        step, arrays = int(tree["step"]), describe(tree["state"])[1]
        own = {
            "step": step,
            "header": describe(tree)[0],
            "order": list(arrays),
            "note": base64.b64encode(note).decode(),
        }
        if step in self._manager.all_steps():
            self.wait()
            if jax.process_index() == 0:
                (draft := self._amended.with_suffix(".draft")).write_text(
                    json.dumps(own)
                )
                draft.replace(self._amended)
            from_all(0)
            return
        if jax.process_index() == 0:
            self._amended.unlink(missing_ok=True)
        args = _ocp().args
        items = {"model": _item(tree["model"]), "state": _item([*arrays.values()])}
        items = {
            k: args.StandardSave(x) for k, x in items.items() if jax.tree.leaves(x)
        }
        everything = args.Composite(**items, fit=args.JsonSave(own))
        self._manager.save(step, args=everything, metrics=metrics, force=True)

    def wait(self) -> None:
        self._manager.wait_until_finished()

    def clear(self) -> None:
        self.wait()
        for step in list(self._manager.all_steps()):
            self._manager.delete(step)

    def make_room(self) -> None:
        self.clear()

    def check_writable(self) -> None:
        """The manager has made its folder."""

    @contextlib.contextmanager
    def for_best(self) -> Iterator[Store]:
        """Apart, so that the rotation of the latest steps does not remove it."""
        ocp = _ocp()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1,
            multiprocessing_options=ocp.options.MultiprocessingOptions(
                barrier_sync_key_prefix="best"
            ),
        )
        folder = self._manager.directory / "best"
        with ocp.CheckpointManager(folder, options=options) as manager:
            yield OrbaxStore(manager)
