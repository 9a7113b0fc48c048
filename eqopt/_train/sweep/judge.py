"""Whether a finished run has diverged, and if not, its score."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from ..._inspect.eval_params import eval_params
from ..._numerics.packed import Packed, pack
from ..carry import Carry
from ..fit.ending import has_open_window
from ..fit.faults import first_not_finite
from ..fit.processes import to_host
from ..fit.reports import one_number
from ..flush import flushed
from ..step import Logs, Trainer
from .data import Data, loss_on

_PATIENCE = 50  # as in `fit`


class Outcome(NamedTuple):
    """The result of one run.

    Attributes:
        losses: The training loss at each step.
        marks: The numbers whose mean is the score, or `None` if the run diverged.
        validation: The result of `validate`.
    """

    losses: np.ndarray
    marks: list[float] | None = None
    validation: Any = None


@jax.jit
def _loss(given: Packed, batch: Packed, index: Array) -> Array:
    trainer, carry = given.unpack()
    return loss_on(trainer, carry, batch.unpack(), index)


def _is_stuck(logs: Logs) -> bool:
    last = logs["loss"][-_PATIENCE:]
    skipped = logs["skipped_in_a_row"][-1] if "skipped_in_a_row" in logs else 0
    return skipped >= len(last) or not np.isfinite(last).any()


@dataclasses.dataclass
class Judge:
    """With `sweep`'s options, and the model that it was given as `start`."""

    start: Carry
    data: Data
    validate: Callable[[Any], Any] | None
    score: Callable[[Any], Any] | None

    def __call__(self, trainer: Trainer, carry: Carry, logs: Logs) -> Outcome:
        opt, losses = trainer.opt, logs["loss"]
        if self.data.feed.has_ended and has_open_window(opt, carry):
            aux = jax.tree.map(lambda x: x[-1], logs.get("aux"))
            carry = flushed(opt, carry, {} if aux is None else {"aux": aux})
        final = Carry(eval_params(opt, carry.state, carry.model), carry.layers, None)
        # Weights of NaN may have a finite score, such as an error rate.
        model, start = final.joined, self.start.joined
        if _is_stuck(logs) or first_not_finite(model, model, start):
            return Outcome(losses)
        if self.validate is None:
            return Outcome(losses, self._recent_losses(trainer, final, len(losses)))
        result = jax.tree.map(lambda x: np.array(to_host(x)), self.validate(model))
        mark = one_number(result if self.score is None else self.score(result))
        if mark is None and self.score is not None:
            raise TypeError("`score` must return one number, which is to be lowered.")
        if mark is None:
            raise ValueError(
                "`sweep` needs one number to lower, and `validate` did not return one. "
                'Say which, as in `score=lambda result: result["loss"]`.'
            )
        return Outcome(losses, [mark], result)

    def _recent_losses(self, trainer: Trainer, final: Carry, steps: int) -> list[float]:
        given, first = pack((trainer, final)), steps - len(self.data.recent)
        found = [
            _loss(given, batch, np.uint32(i))
            for i, batch in enumerate(self.data.recent, first)
        ]
        return [float(to_host(x)) for x in found]


def scores_of(outcomes: Sequence[Outcome]) -> np.ndarray:
    """Infinite for a run that has diverged."""
    scores = np.full(len(outcomes), np.inf)
    if alive := [i for i, x in enumerate(outcomes) if x.marks is not None]:
        marks = np.array([outcomes[i].marks for i in alive])
        # A batch on which no run has a finite loss is bad data, and tells nothing.
        marks = marks[:, np.isfinite(marks).any(0)]
        is_finite = np.isfinite(marks).all(1)
        if marks.size:
            scores[np.array(alive)[is_finite]] = marks[is_finite].mean(1)
    return scores
