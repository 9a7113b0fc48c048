"""All that a run has found out, apart from its weights. A checkpoint holds it too."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._checkpoint.plain import as_plain
from ..step import Logs
from .history import History, joined


class Best(NamedTuple):
    """The best model so far. A score is of `validate`, or else a mean training loss."""

    step: int = 0
    score: float = math.inf
    is_validated: bool = False


@dataclasses.dataclass
class Journal:
    """The results so far, and how far the work between two steps has come.

    With the second, a run that crashed between two steps does just what was left.

    Attributes:
        validations: The results of `validate`, by step.
        scores: Their scores, where they have one.
        reported: The last step for which the callback has returned.
        judged: The last step at which `ReduceOnPlateau` was given a value.
        is_ended: Whether the callback has ended the run.
    """

    history: History = dataclasses.field(default_factory=History)
    validations: dict[int, Any] = dataclasses.field(default_factory=dict)
    scores: dict[int, float] = dataclasses.field(default_factory=dict)
    best: Best = Best()
    reported: int = 0
    judged: int = 0
    is_ended: bool = False

    @property
    def revision(self) -> tuple[Any, ...]:
        """Changes with anything that is found out after a step."""
        marks = self.reported, self.judged, self.is_ended
        return len(self.validations), len(self.scores), self.best, *marks

    def is_over(self, early_stop: int | None) -> bool:
        """Whether the callback, or that many scores with no new best, ended the run."""
        if self.is_ended or early_stop is None:
            return self.is_ended
        best = self.best.step if self.best.is_validated else 0
        return sum(step > best for step in self.scores) >= early_stop

    def offer(self, new: Best) -> bool:
        """Take `new` if it is the best. Any validation counts for more than a loss."""
        old = self.best
        is_better = (not new.is_validated, new.score) < (
            not old.is_validated,
            old.score,
        )
        if is_better := is_better and new.score < math.inf:
            self.best = new
        return is_better

    def mean_loss(self, n: int) -> float:
        """Of the last `n` steps, without those that a guard would have skipped."""
        losses = self.history.losses()[-n:]
        finite = losses[np.isfinite(losses)]
        return float(finite.mean()) if finite.size else math.nan

    def metrics(self, step: int) -> dict[str, float]:
        """For whoever chooses among checkpoints: the numbers known at that step."""
        result = self.validations.get(step)
        named = result if isinstance(result, dict) else {}
        found = {"loss": self.history.last.get("loss"), "score": self.scores.get(step)}
        return {
            str(name): float(x)
            for name, x in (found | named).items()
            if isinstance(x, float | np.ndarray | np.generic)
            and np.ndim(x) == 0
            and np.asarray(x).dtype.kind in "iuf"
        }

    def logs(self, has_validation: bool) -> Logs:
        """The history as `fit` returns it."""
        logs = self.history.arrays()
        if has_validation or self.validations:
            rows = jax.tree.map(lambda x: x[None], list(self.validations.values()))
            logs["validation"] = joined([(1, x) for x in rows]) if rows else np.zeros(0)
            logs["validation_step"] = np.array(list(self.validations), int)
        return logs

    def as_plain(self) -> dict[str, Any]:
        return as_plain(vars(self) | {"history": self.history.stretches()})

    @staticmethod
    def from_plain(saved: dict[str, Any]) -> "Journal":
        history = History()
        for rows in saved["history"]:
            history.extend(rows)
        return Journal(**saved | {"history": history, "best": Best(*saved["best"])})
