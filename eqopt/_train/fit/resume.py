"""Going on from a checkpoint, once it is known to be of this run."""

import warnings
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp

from ..._checkpoint.header import name_of
from ..._checkpoint.plain import loads
from ..._checkpoint.reading import Misfit, header_at, listed
from ..._checkpoint.rebuild import rebuilt, stand_ins
from ..._numerics.trees import leaves
from ..._surgery.migrate import migrate
from ..._typing import KeyPath
from ..carry import Carry, is_layers
from ..step import Trainer
from .bookmark import Place
from .feed import Feed
from .identity import continued, differences
from .journal import Best, Journal
from .probes import changed_loss
from .processes import bytes_from_all, from_all
from .saver import Saver, stored_model
from .stores import Found, Store, contents


def _refuse(store: Store, lines: list[str], can_go_on: bool = True) -> NoReturn:
    choices = "To go on from it all the same, pass `resume=True`. " if can_go_on else ""
    raise ValueError(
        listed(f"{store} is of another run:", lines)
        + f"\n{choices}To start afresh, name another `checkpoint`, or replace this one "
        "with `resume=False`."
    )


def _check(store: Store, lines: list[str], insists: bool) -> None:
    """Refuse in every process, if one has found a difference."""
    texts = bytes_from_all("\n".join(lines).encode())
    if not insists and any(texts):
        _refuse(store, next(filter(None, texts)).decode().split("\n"))


def _shortened(feed: Feed, step: int, place: Place) -> list[str]:
    if feed.steps is not None and feed.steps < step:
        return [f"`steps` is {feed.steps}, and it has taken {step}"]
    if feed.epochs <= place.epoch:
        return [f"`epochs` is {feed.epochs}, and it has begun {place.epoch + 1}"]
    return []


def _absent(found: Found, start: Carry) -> set[KeyPath]:
    """The paths of the weights that the checkpoint leaves out."""
    prefix = (jax.tree_util.SequenceKey(0),) if is_layers(start.layers) else ()
    names = header_at(found.header, "model")["arrays"]
    return {path for path in leaves(start.model) if name_of(prefix + path) not in names}


def _read(found: Found, saver: Saver, fresh: Carry, note: Any, insists: bool) -> Carry:
    """The saved model, with what it leaves out from `fresh`, and the saved state."""
    absent = saver.omitted
    if note is not None:
        absent = set() if note["has_frozen"] else _absent(found, fresh)
        saver.omitted &= absent  # a weight that has been trained must stay saved
    # What was saved had been through JAX, which narrows float64.
    like = eqx.filter(stored_model(fresh, absent), eqx.is_array)
    like = jax.tree.map(jnp.asarray, like)
    try:
        try:
            tree = found.read(contents(like, fresh.state))
            model, state = tree["model"], tree["state"]
        except Misfit:
            if not insists:
                raise
            model, header = found.read_model(like), header_at(found.header, "state")
            arrays = found.read_state(stand_ins(header, (model, fresh.state)))
            state = migrate(rebuilt(header, arrays, fresh.state), fresh.state)
    except Misfit as error:
        lines = [line.replace("in `like`", "now") for line in error.lines]
        is_the_state = all(line.startswith("`state") for line in lines)
        _refuse(saver.latest, lines, can_go_on=is_the_state and not insists)
    return Carry.of(eqx.combine(model, fresh.joined), state)


def _settle_best(saver: Saver, journal: Journal, step: int) -> None:
    with saver.best.open() as found:
        if found is not None and found.step == journal.best.step:
            saver.kept = journal.best
        elif journal.best.step != step:  # it is gone, and cannot be written again
            journal.best = saver.kept = Best()
            journal.scores.clear()


def resume(
    saver: Saver,
    trainer: Trainer,
    fresh: Carry,
    insists: bool,
    has_callback: bool,
    early_stop: int | None,
) -> tuple[Carry, Journal] | None:
    """The model, the state and the journal to go on from, if there is a checkpoint.

    The feed is then at the first batch that has not been used. Nothing is written.

    Args:
        saver: It is told what its stores hold.
        trainer: The loss and the optimizer, as they are now.
        fresh: What a run without a checkpoint would start from.
        insists: Whether to go on although something differs.
        has_callback: Whether there is still a callback that can have ended the run.
        early_stop: As for `fit`.
    """
    store, feed, bookmark = saver.latest, saver.feed, saver.bookmark
    with store.open() as found:
        step = 0 if found is None else found.step
        if len(set(steps := from_all(step))) > 1:
            raise ValueError(
                f"The processes found steps {steps} in {store}. `checkpoint` must be "
                "on a file system that they share."
            )
        if found is None:
            return None
        if found.note is None:  # so nothing is known against it
            carry = _read(found, saver, fresh, None, insists)
            return carry, _without_note(saver, step)
        note = loads(found.note)
        places, old = note["places"], note["identity"]
        own = jax.process_index() if len(places) == jax.process_count() else 0
        place = Place(**loads(places[own]))
        if len(places) != jax.process_count() and len(set(places)) > 1:
            place = place._replace(state=None)  # of another share of the data
        # What is quick to compare comes first.
        lines = differences(old, saver.identity, saver.start, trainer)
        _check(store, lines + _shortened(feed, step, place), insists)
        carry = _read(found, saver, fresh, note, insists)

    journal = Journal.from_plain(note["journal"])
    journal.is_ended &= has_callback and not insists
    changed = bookmark.return_to(place, step, journal.is_over(early_stop))
    _check(store, [changed] if changed else [], insists)
    if not insists and note["loss"] is not None:
        last = bookmark.batch
        example = last or (None if feed.is_at_limit else feed.peek())
        first = journal.history.losses()[0]
        changed = changed_loss(note["loss"], trainer, carry, last, example, first)
        _check(store, [changed] if changed else [], insists)

    saver.identity, saver.loss = continued(old, saver.identity), note["loss"]
    _settle_best(saver, journal, step)
    saver.revision = step, *journal.revision
    if journal.is_ended and (feed.steps, feed.epochs) != (old["steps"], old["epochs"]):
        warnings.warn(
            f"`fit` takes no step: the callback ended the run in {store} at step "
            f"{step}. To go on, pass `resume=True`.",
            stacklevel=1,
        )
    return carry, journal


def _without_note(saver: Saver, step: int) -> Journal:
    if (found := saver.bookmark.skip(step)) < step:
        warnings.warn(
            f"`fit` takes no step: it resumed at step {step}, and skipped all {found} "
            "batches as used. To go on with new data, `load` the model and the state, "
            "and pass those without a `checkpoint`.",
            stacklevel=1,
        )
    journal = Journal(reported=step, judged=step)
    saver.revision = step, *journal.revision
    return journal


def read_best(saver: Saver, like: Carry) -> Carry:
    """The best model and its state, which may be from before a change of recipe."""
    with saver.best.open() as found:
        if found is None or found.note is None:
            raise FileNotFoundError(f"{saver.best} was removed during the run.")
        return _read(found, saver, like, loads(found.note), insists=True)
