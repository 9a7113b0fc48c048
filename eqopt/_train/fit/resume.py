"""The file from which `fit` resumes."""

import os
import tempfile
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..._checkpoint.disk import local_path
from ..._checkpoint.file import load, save
from ..._numerics.trees import leaves, trainable, without
from ..._protocol.optimizer import AbstractOptimizer
from ..._typing import PyTree
from ..carry import Carry
from ..flush import flushed
from ..step import read_paths
from .faults import first_not_finite
from .processes import from_all, is_split, to_host
from .stepper import Stepper


class RunFile:
    """A checkpoint that only a sound run replaces. Every process makes each call.

    Attributes:
        step: The step that it holds, or 0.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        every: int,
        has_frozen: bool,
        opt: AbstractOptimizer[Any],
        start: Carry,
    ):
        self.path: Path = local_path(path, "checkpoint")
        self.every: int = every
        self.step: int = 0
        self._opt, self._start, self._omitted = opt, start.joined, set()
        if not has_frozen:
            weights = start.model
            read = read_paths(opt, eqx.filter_eval_shape(opt.init, weights), weights)
            self._omitted = leaves(trainable(weights)).keys() - read

    def _contents(self, carry: Carry, step: int) -> dict[str, Any]:
        model = carry._replace(model=without(carry.model, self._omitted)).joined
        return {"model": model, "state": carry.state, "step": np.array(step, np.int64)}

    def resume(self, state: PyTree) -> tuple[PyTree, PyTree]:
        """The saved model, with holes for what is not saved, and the state to use."""
        run: dict[str, Any] = {"model": None, "state": state}
        if self.path.exists():
            # What was saved had been through JAX, which narrows float64.
            model = jax.tree.map(
                lambda x: jnp.asarray(x) if eqx.is_array(x) else x, self._start
            )
            run = load(self.path, self._contents(Carry.of(model, state), 0))
            self.step = int(run["step"])
        if len(set(steps := from_all(self.step))) > 1:
            raise ValueError(
                f"The processes found steps {steps} in {self.path}. `checkpoint` must "
                "be on a file system that they share."
            )
        return run["model"], run["state"]

    def check_writable(self) -> None:
        try:
            folder = self.path.resolve().parent
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise type(error)(
                f"`checkpoint` is {self.path}, which cannot be written: {error}"
            ) from None

    def save(self, stepper: Stepper) -> None:
        carry, step = stepper.wait(), stepper.done
        if step == self.step:
            return
        if fault := self._fault(carry, stepper.last_extra()):
            raise FloatingPointError(
                f"Stopped at step {step}: {fault}, so {self.path} was left as it was. "
                "Wrap the optimizer in `ApplyIfFinite` to skip bad steps."
            )
        is_writer = jax.process_index() == 0

        def whole(x: Any) -> Any:
            gathered = to_host(x) if is_split(x) else x
            return gathered if is_writer else None

        contents = jax.tree.map(whole, self._contents(carry, step))
        if is_writer:
            save(self.path, contents)
        from_all(step)  # none may end before the file is whole
        self.step = step

    def _fault(self, carry: Carry, extra: Any) -> str | None:
        model = carry.joined
        if fault := first_not_finite(model, model, self._start):
            return fault
        # A state may log a NaN, or hold one that a guard will drop: see what it does.
        if fault := first_not_finite(carry.state, carry.model):
            ended = flushed(self._opt, carry, extra).joined
            if first_not_finite(ended, model, self._start):
                return f"in the optimizer's state, {fault}"
        return None
