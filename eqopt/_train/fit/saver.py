"""Writing a run's checkpoints: the latest, and the best."""

import dataclasses
from typing import Any

import jax

from ..._checkpoint.plain import dumps
from ..._numerics.trees import leaves, trainable, without
from ..._typing import KeyPath, PyTree
from ..carry import Carry
from ..flush import flushed
from ..step import Trainer, read_paths
from .bookmark import Bookmark
from .faults import first_not_finite
from .feed import Feed
from .identity import weights_sketch
from .journal import Best, Journal
from .probes import probe
from .processes import bytes_from_all
from .settings import schedules_so_far
from .stepper import Stepper
from .stores import Store, contents


def frozen_paths(trainer: Trainer, carry: Carry) -> set[KeyPath]:
    read = read_paths(trainer.opt, carry.state, carry.model)
    return leaves(trainable(carry.model)).keys() - read


def stored_model(carry: Carry, omitted: set[KeyPath]) -> PyTree:
    return carry._replace(model=without(carry.model, omitted)).joined


@dataclasses.dataclass
class Saver:
    """Only a sound run replaces a checkpoint. Every process makes each call.

    Attributes:
        start: What `fit` was given.
        omitted: The paths of the frozen weights that are not saved.
        replaces: Whether the stores still hold another run's checkpoints.
        loss: What the last checkpoint says of the loss.
        revision: The step and the journal's revision that `latest` holds.
        kept: The journal's best, as of the checkpoint that `best` holds.
    """

    latest: Store
    best: Store
    every: int
    start: Carry
    feed: Feed
    bookmark: Bookmark
    identity: dict[str, Any]
    omitted: set[KeyPath]
    replaces: bool = False
    loss: dict[str, Any] | None = None
    revision: tuple[Any, ...] = (0,)
    kept: Best = Best()

    def prepare(self, stepper: Stepper[Trainer]) -> None:
        """Compile what a save runs. After SIGTERM there may be no time for that."""
        if not stepper.is_small and self.bookmark.batch is not None:
            probe(stepper.trainer, stepper.wait(), self.bookmark.batch)

    def offer_loss(self, stepper: Stepper[Trainer], journal: Journal) -> None:
        """Let the mean training loss since the last regular save compete for best."""
        stepper.catch_up()
        step = stepper.done
        journal.offer(Best(step, journal.mean_loss((step - 1) % self.every + 1)))

    def save(
        self, stepper: Stepper[Trainer], journal: Journal, final: Carry | None = None
    ) -> None:
        """Write what is new.

        Args:
            stepper: Its model and state are the latest. They are saved with any window
                still open, so that a run with more data goes on inside the window.
            journal: The run's.
            final: At the end, what `fit` returns for those, and has validated.
        """
        carry, step = stepper.wait(), stepper.done
        final = carry if final is None else final
        revision, weights = (step, *journal.revision), self.identity["weights"]
        is_moved = any(
            x is not y for x, y in zip(*map(_weights, (carry, final)), strict=True)
        )
        is_new = revision != self.revision or (is_moved and "returned" not in weights)
        is_best = journal.best.step == step and journal.best != self.kept
        if not journal.history.last or not (is_new or is_best):
            return
        self._check_sound(stepper, carry)

        if step != self.revision[0]:
            weights.pop("returned", None)
            weights["saved"] = weights_sketch(carry)
            # A state that was given to `fit` may have counted further than the run.
            count = max(step, int(journal.history.last.get("steps", 0)))
            self.identity["schedules"] = schedules_so_far(stepper.trainer.opt, count)
            if (last := self.bookmark.batch) is not None:
                self.loss = probe(stepper.trainer, carry, last)
        if is_moved:
            weights["returned"] = weights_sketch(final)
        if is_best:
            weights["best"] = weights["returned" if is_moved else "saved"]
        note = {
            "identity": self.identity,
            "loss": self.loss,
            "places": bytes_from_all(dumps(self.bookmark.place()._asdict())),
            "journal": journal.as_plain(),
            "has_frozen": not self.omitted,
        }
        note, metrics = dumps(note), journal.metrics(step)

        def write(store: Store, carry: Carry) -> None:
            tree = contents(stored_model(carry, self.omitted), carry.state, step)
            store.save(tree, note, metrics)

        if self.replaces:
            self.best.clear()
            self.latest.make_room()
            self.replaces = False
        # After a kill between the two, a resume writes the best from the latest.
        if is_new:
            write(self.latest, carry)
            self.revision = revision
        if is_best:
            write(self.best, final)
            self.kept = journal.best

    def wait(self) -> None:
        self.latest.wait()
        self.best.wait()

    def _check_sound(self, stepper: Stepper[Trainer], carry: Carry) -> None:
        model, start = carry.joined, self.start.joined
        fault = first_not_finite(model, model, start)
        # A state may log a NaN, or hold one that a guard will drop: see what it does.
        if not fault and (inner := first_not_finite(carry.state, carry.model)):
            ended = flushed(stepper.trainer.opt, carry, stepper.last_extra())
            if first_not_finite(ended.joined, model, start):
                fault = f"in the optimizer's state, {inner}"
        if fault:
            raise FloatingPointError(
                f"Stopped at step {stepper.done}: {fault}, so {self.latest} was left "
                "as it was. Wrap the optimizer in `ApplyIfFinite` to skip bad steps."
            )


def _weights(carry: Carry) -> list[Any]:
    return jax.tree.leaves(carry.model)
