"""What `fit` does between steps: show, check, validate, and call back.

Each piece of work is entered in the journal once it is done, and is not done twice. So
a resumed run simply begins by reporting on its last step.
"""

import dataclasses
import struct
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..._inspect.eval_params import eval_params
from ..._protocol.traits import within
from ..carry import Carry
from ..step import Logs, Trainer
from .ending import has_open_window, windows_of
from .faults import first_not_finite
from .feed import Feed
from .journal import Best, Journal
from .plateau import is_waiting, judged
from .processes import bytes_from_all, from_all, to_host
from .stepper import Stepper, copy_of


def _is_true(answer: Any) -> bool:
    """A logger that serves as the callback may return anything."""
    if isinstance(answer, jax.Array | np.ndarray | np.bool_):
        return answer.dtype == bool and answer.size == 1 and bool(to_host(answer))
    return answer is True


def one_number(tree: Any) -> float | None:
    """The one number in `tree`, if that is all there is."""
    match [to_host(x) for x in jax.tree.leaves(tree)]:
        case [x] if x.size == 1 and x.dtype.kind not in "OSUc":
            return float(x.item())
        case _:
            return None


@dataclasses.dataclass
class Reports:
    """The reports on one call of `fit`, with that function's options.

    Attributes:
        start: What `fit` was given.
        copies_best: Whether to keep a copy of the best model and its state, in `best`.
        is_over: Whether the callback or early stopping has ended the run.
    """

    stepper: Stepper[Trainer]
    feed: Feed
    journal: Journal
    start: Carry
    show: Callable[[Logs], None]
    callback: Callable[[Any, Any, Logs], Any] | None
    log_every: int
    validate: Callable[[Any], Any] | None
    validate_every: int | None
    score: Callable[[Any], Any] | None
    early_stop: int | None
    patience: int
    copies_best: bool
    best: Carry | None = None
    is_over: bool = False

    def __post_init__(self) -> None:
        self._opt = self.stepper.trainer.opt
        self._accumulates = bool(windows_of(self._opt, self.stepper.wait()))
        self._has_plateau = any(map(is_waiting, within(self._opt)))
        self._has_warned = False
        self.is_over = self.journal.is_over(self.early_stop)

    def after_step(self) -> None:
        done, every = self.stepper.done, self.validate_every
        validates = every is not None and done % every == 0
        if (validates or done % self.log_every == 0) and not self._awaits_flush():
            self._report(validates)

    def after_epoch(self) -> None:
        if self.validate is not None:
            self._report(True)
        elif self._has_plateau:
            self.stepper.catch_up()
            self._judge(self.journal.mean_loss(self.feed.index))

    def at_end(self, final: Carry) -> Carry:
        """Report on the result, without changing how the run may go on."""
        if not self._look():
            return final
        done, journal = self.stepper.done, self.journal
        if fault := first_not_finite(final.joined, final.joined, self.start.joined):
            raise FloatingPointError(
                f"After the last step, {done}, {fault}. Look for inf or NaN in the "
                "data and the loss, or wrap the optimizer in `ApplyIfFinite`."
            )
        if self.validate is not None:
            self._validate(self.validate, final)
        if self._has_plateau and journal.judged != done:
            if done in journal.scores:
                final = judged(self._opt, final, journal.scores[done])
            elif self.validate is None and self.feed.has_ended:
                final = judged(self._opt, final, journal.mean_loss(self.feed.index))
        self._call_back(final)
        return final

    def _awaits_flush(self) -> bool:
        """Whether the data has ended inside a window, so that reports must wait."""
        feed = self.feed
        return (
            self._accumulates
            and feed.may_have_ended
            and has_open_window(self._opt, self.stepper.wait())
            and (feed.has_ended or feed.peek() is None)
        )

    def _report(self, validates: bool) -> None:
        stepper, done, journal = self.stepper, self.stepper.done, self.journal
        if not self._look():
            return
        if validates and self.validate is not None:
            self._validate(self.validate, stepper.wait())
            if self._has_plateau and done in journal.scores:
                self._judge(journal.scores[done])
            if self.copies_best and journal.best.step == done:
                self.best = None  # so that there are never two copies
                self.best = copy_of(stepper.wait())
        journal.is_ended |= self._call_back()
        self.is_over = self.journal.is_over(self.early_stop)

    def _judge(self, score: float) -> None:
        if self.journal.judged != self.stepper.done:
            self.stepper.replace(judged(self._opt, self.stepper.wait(), score))
            self.journal.judged = self.stepper.done

    def _validate(self, validate: Callable[[Any], Any], carry: Carry) -> None:
        done, journal = self.stepper.done, self.journal
        if done not in journal.validations:
            weights = eval_params(self._opt, carry.state, carry.model)
            layers = jax.tree.map(lambda x: x, carry.layers)  # spent once it is set
            result = validate(Carry(weights, layers, None).joined)
            result = jax.tree.map(lambda x: np.array(to_host(x)), result)
            score = self._score(result)
            journal.validations[done] = result
            journal.reported = done - 1  # the callback gets each result
            if score is not None:
                journal.scores[done] = score
                journal.offer(Best(done, score, is_validated=True))

    def _score(self, result: Any) -> float | None:
        """The first process's, so that all decide alike."""
        score = one_number(result if self.score is None else self.score(result))
        if score is not None:
            return struct.unpack("d", bytes_from_all(struct.pack("d", score))[0])[0]
        if self.score is not None:
            raise TypeError("`score` must return one number, which is to be lowered.")
        if self.early_stop is not None or self._has_plateau:
            user = "ReduceOnPlateau" if self.early_stop is None else "`early_stop`"
            raise ValueError(
                f"{user} needs one number to lower, and `validate` did not return one. "
                'Say which, as in `score=lambda result: result["loss"]`.'
            )
        return None

    def _call_back(self, final: Carry | None = None) -> bool:
        """Whether the callback, in any process, ends the run."""
        done, journal = self.stepper.done, self.journal
        if journal.reported == done:
            return False
        answer = None
        if self.callback is not None:
            logs = journal.history.last | {"step": done}
            if done in journal.validations:
                logs["validation"] = journal.validations[done]
            carry = final or self.stepper.wait()
            answer = self.callback(carry.joined, carry.state, logs)
        journal.reported = done
        return any(from_all(_is_true(answer)))

    def _look(self) -> bool:
        """Show and check the last step. Say whether there has been one."""
        self.stepper.catch_up()
        history = self.journal.history
        if not history.last:
            return False
        self.show(history.last)
        if history.last.get("skipped_in_a_row", 0) >= self.patience:
            self._give_up("were all skipped")
        if history.lost >= self.patience:
            self._give_up("all had a loss that was not finite")
        # One step at 0 may end a cycle, and a run may begin with any number.
        since = history.idle_since or 0
        if since > 1 and history.last["steps"] > since and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The learning rate has been 0 since the optimizer's step {since}, and "
                f"`fit` is at step {self.stepper.done}. Is the schedule shorter than "
                "the run?",
                stacklevel=1,
            )
        return True

    def _give_up(self, problem: str) -> None:
        carry = self.stepper.wait()
        if fault := first_not_finite(carry.joined, carry.joined, self.start.joined):
            problem += f". In the model, {fault}"
        elif fault := first_not_finite(self.stepper.last_gradient(), carry.model):
            problem += f". In the last gradient, {fault}"
        raise FloatingPointError(
            f"Stopped at step {self.stepper.done}: the last {self.patience} steps "
            f"{problem}. Look for inf or NaN in the data and the loss, or lower the "
            "learning rate."
        )
