"""Recognising a loss by its values, at the saved weights, on two known batches.

One is the last batch that was trained on, which a resume often reads again. The other
is made up, with that batch's shapes, so the file need hold none of the training data.
"""

import dataclasses
import math
import re
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..._checkpoint.header import dtype_in, form_of, shape_in
from ..._checkpoint.plain import as_plain
from ..._checkpoint.rebuild import zero_keys
from ..._numerics.arrays import widen
from ..._numerics.packed import Packed, pack
from ..._numerics.trees import trainable
from ..._typing import promoting
from ..carry import Carry
from ..step import Trainer
from .processes import to_host
from .sketch import noise


@jax.jit
def _value(given: Packed, batch: Packed) -> jax.Array:
    trainer, carry = given.unpack()
    # Otherwise an accelerator's products would be too coarse to compare.
    with jax.default_matmul_precision("highest"):
        inputs = trainer.inputs(batch.unpack(), np.uint32(0))
        return widen(trainer._batch_loss(carry, inputs)(carry.model))


def _made_up(form: str, beside: Any) -> Any:
    """Values that suit most inputs: probabilities, labels of 0 or 1, and open masks."""
    shape, dtype = shape_in(form), dtype_in(form)
    if (x := zero_keys(form)) is None:
        pattern = 0.5 + 0.4 * noise(np.arange(251))
        if not jnp.issubdtype(dtype, jnp.inexact):
            pattern = pattern > 0.35
        x = np.resize(pattern.astype(dtype), shape)
    is_placed = isinstance(beside, jax.Array) and beside.committed
    return jax.device_put(x, beside.sharding) if is_placed else x


@promoting
def _moved(carry: Carry) -> Carry:
    moved = jax.tree.map(lambda w: 1.25 * w + 0.125, trainable(carry.model))
    return carry._replace(model=eqx.combine(moved, carry.model))


def _values(
    trainer: Trainer,
    carry: Carry,
    forms: Any,
    last: Packed | None,
    example: Packed | None,
) -> list[float | None]:
    """On the last batch and on the made-up one. `None` is a value that is not known."""

    def real() -> Any:
        return last and _value(pack((trainer, carry)), last)

    def made_up() -> Any:
        if not forms:  # with no batch to vary, look away from a minimum that is shared
            return _value(pack((trainer, _moved(carry))), pack(()))
        texts, frame = pack(forms)
        besides = example.arrays if example else [None] * len(texts)
        arrays = [_made_up(str(x), y) for x, y in zip(texts, besides, strict=True)]
        return _value(pack((trainer, carry)), Packed(arrays, frame))

    def attempt(fn: Any) -> float | None:
        try:
            return None if (value := fn()) is None else float(to_host(value))
        except Exception:  # a loss may reject made-up data, and the run must not suffer
            return None

    carry = carry._replace(state=None)
    return [attempt(real), attempt(made_up)]


def device_kind() -> str:
    return jax.devices()[0].device_kind


def tolerance(device: str, is_narrow: bool) -> float:
    """How far rounding may move a result from what it was on that kind of `device`."""
    return 1e-2 if is_narrow else 1e-5 if device == device_kind() else 1e-3


def probe(trainer: Trainer, carry: Carry, last: Packed) -> dict[str, Any]:
    """What to save. `trainer` must be the one whose trace is current."""
    texts = [np.str_(form_of(x)) for x in last.arrays]
    forms = as_plain(Packed(texts, last.frame).unpack())
    values = _values(trainer, carry, forms, last, last)
    return {"forms": forms, "values": values, "device": device_kind()}


def changed_loss(
    saved: dict[str, Any],
    trainer: Trainer,
    carry: Carry,
    last: Packed | None,
    example: Packed | None,
    first_loss: float,
) -> str | None:
    """In words, how the loss differs from the one that was probed.

    Args:
        saved: From `probe`.
        trainer: With the loss as it is now.
        carry: The saved weights.
        last: The batch that was given to `probe`, if it has been read again.
        example: Any batch, for its sharding.
        first_loss: The run's. Near a minimum, rounding goes by it and not by the value.
    """
    fresh = dataclasses.replace(trainer.loss, version=object())
    trainer = dataclasses.replace(trainer, loss=fresh)
    values = _values(trainer, carry, saved["forms"], last, example)
    for was, now in zip(saved["values"], values, strict=True):
        if was is None or now is None or not math.isfinite(was):
            continue
        first = abs(first_loss) if math.isfinite(first_loss) else 0.0
        size = max(abs(was), math.sqrt(abs(was) * first)) + 1e-6 * first
        if abs(now - was) <= tolerance(saved["device"], False) * size:
            continue
        is_near = abs(now - was) <= tolerance(saved["device"], True) * size
        if not (is_near and _is_narrow(trainer, carry, example, saved["forms"])):
            return f"`loss` gives {now:.7g} where it gave {was:.7g}"
    return None


def _is_narrow(
    trainer: Trainer, carry: Carry, example: Packed | None, forms: Any
) -> bool:
    """Whether the loss computes in 16 bits or fewer."""
    texts, frame = pack(forms)
    batch = example or Packed([_made_up(str(x), None) for x in texts], frame)
    traced = _value.trace(pack((trainer, carry._replace(state=None))), batch)
    return re.search(r":(bf16|f16|f8)", str(traced.jaxpr)) is not None
