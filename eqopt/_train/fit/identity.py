"""What makes a run the one that it is, apart from its loss and its data."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..._numerics.trees import leaves, quoted
from ..carry import Carry
from ..step import Trainer
from .feed import Feed
from .probes import device_kind, tolerance
from .processes import to_host
from .settings import changed_schedules, changed_settings, settings_of
from .sketch import agreeing, sketch_of


def _arrays(carry: Carry) -> dict[Any, Any]:
    return {path: x for path, x in leaves(carry.joined).items() if eqx.is_array(x)}


def weights_sketch(carry: Carry) -> np.ndarray:
    return sketch_of(list(_arrays(carry).values()))


def identity_of(trainer: Trainer, start: Carry, feed: Feed) -> dict[str, Any]:
    """As plain data. The saver fills in `schedules`, and `weights` to resume from."""
    key = trainer.key
    return {
        "starts": [weights_sketch(start)],
        "weights": {},
        "schedules": None,
        "settings": settings_of(trainer.opt, start.model, trainer.loss.per_example),
        "key": None if key is None else to_host(jax.random.key_data(key)).tolist(),
        "has_rows": bool(trainer.loss.rows),
        "steps": feed.steps,
        "epochs": feed.epochs,
        "device": device_kind(),
    }


def _changed_start(
    old: dict[str, Any], new: dict[str, Any], start: Carry
) -> str | None:
    arrays, (sketch,) = _arrays(start), new["starts"]
    rtol = [tolerance(old["device"], x.dtype.itemsize < 4) for x in arrays.values()]
    matches = [
        agreeing(known, sketch, np.array(rtol))
        for known in (*old["starts"], *old["weights"].values())
    ]
    if any(match.all() for match in matches):
        return None
    path, *_ = [p for p, ok in zip(arrays, matches[0], strict=False) if not ok] or [()]
    where = f", as at {quoted(path)}" if path else ""
    return f"`model` has neither the run's first weights nor its saved ones{where}"


def differences(
    old: dict[str, Any], new: dict[str, Any], start: Carry, trainer: Trainer
) -> list[str]:
    """In words, what is not as it was."""
    found = [
        _changed_start(old, new, start),
        *changed_settings(old["settings"], new["settings"]),
        *changed_schedules(old["schedules"], trainer.opt),
        None if old["key"] == new["key"] else "`key` is another",
        None if old["has_rows"] == new["has_rows"] else "`rows` is given in one only",
    ]
    return [line for line in found if line]


def continued(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """The identity of a resumed run, which any of the calls so far may resume again."""
    (sketch,) = new["starts"]
    is_known = any(agreeing(x, sketch).all() for x in old["starts"])
    starts = (
        old["starts"]
        if is_known
        else [old["starts"][0], *old["starts"][1:][-8:], sketch]
    )
    return new | {
        "starts": starts,
        "weights": old["weights"],
        "schedules": old["schedules"],
    }
