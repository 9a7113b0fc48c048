"""What `fit` does between steps: show, check, validate, and call back."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ..._inspect.eval_params import eval_params
from ..._protocol.optimizer import AbstractOptimizer
from ..._typing import PyTree
from ..carry import Carry
from ..step import Logs
from .faults import first_not_finite
from .processes import from_all, to_host
from .stepper import Stepper


@contextlib.contextmanager
def progress_bar(
    start: int, total: int | None, is_shown: bool
) -> Iterator[Callable[[Logs], None]]:
    if not is_shown or jax.process_index() > 0:
        yield lambda logs: None
        return
    from rich import progress  # slow to import

    columns = (
        progress.BarColumn(20),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(*columns) as bar:
        task = bar.add_task("", total=total, completed=start)

        def show(logs: Logs) -> None:
            text = "  ".join(
                f"{name} {float(x):.4g}"
                for name, x in logs.items()
                if name not in ("step", "steps", "aux")
                and not name.startswith("monitor/")
                and np.ndim(x) == 0
            )
            bar.update(task, completed=int(logs["step"]), description=text)

        yield show


@dataclasses.dataclass
class Reports:
    """The reports on one call of `fit`. Each says whether the callback ended it.

    Attributes:
        start: The model that `fit` was given.
    """

    stepper: Stepper
    opt: AbstractOptimizer[Any]
    start: PyTree
    show: Callable[[Logs], None]
    callback: Callable[[Any, Any, Logs], Any] | None
    log_every: int
    validate: Callable[[Any], Any] | None
    validate_every: int | None
    patience: int
    _shown: int = 0
    _results: dict[int, Any] = dataclasses.field(default_factory=dict)

    def after_step(self) -> bool:
        done, every = self.stepper.done, self.validate_every
        validates = every is not None and done % every == 0
        is_due = validates or done % self.log_every == 0
        return is_due and self._report(self.stepper.wait(), validates)

    def between_epochs(self) -> bool:
        return self.validate is not None and self._report(self.stepper.wait(), True)

    def at_end(self, carry: Carry) -> None:
        self._report(carry, True)

    def validations(self) -> Logs:
        """The history's entries for the results of `validate`."""
        if self.validate is None:
            return {}
        rows = self._results.values()
        results = jax.tree.map(lambda *x: np.stack(x), *rows) if rows else np.zeros(0)
        steps = np.array(list(self._results), int)
        return {"validation": results, "validation_step": steps}

    def _report(self, carry: Carry, validates: bool) -> bool:
        done, logs = self.stepper.done, dict(self.stepper.history.last)
        validate = self.validate if validates and done not in self._results else None
        if not logs or (self._shown == done and validate is None):
            return False
        self._shown = logs["step"] = done
        self.show(logs)
        self._check_progress(carry)
        if validate is not None:
            weights = eval_params(self.opt, carry.state, carry.model)
            layers = jax.tree.map(lambda x: x, carry.layers)  # spent once it is set
            result = validate(Carry(weights, layers, None).joined)
            result = jax.tree.map(lambda x: np.array(to_host(x)), result)
            logs["validation"] = self._results[done] = result
        # A logger that serves as the callback may return anything.
        answer = (
            None
            if self.callback is None
            else self.callback(carry.joined, carry.state, logs)
        )
        ends = isinstance(answer, bool | np.bool_ | jax.Array) and bool(answer)
        return any(from_all(ends))

    def _check_progress(self, carry: Carry) -> None:
        stepper, patience = self.stepper, self.patience
        if stepper.history.last.get("skipped_in_a_row", 0) >= patience:
            problem = "were all skipped"
        elif stepper.history.lost >= patience:
            problem = "all had a loss that was not finite"
        else:
            return
        if fault := first_not_finite(carry.joined, carry.joined, self.start):
            problem += f". In the model, {fault}"
        elif fault := first_not_finite(stepper.last_gradient(), carry.model):
            problem += f". In the last gradient, {fault}"
        raise FloatingPointError(
            f"Stopped at step {stepper.done}: the last {patience} steps {problem}. Look"
            " for inf or NaN in the data and the loss, or lower the learning rate."
        )
