import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import equinox as eqx

from .._model.layers import Reading
from .._model.masks import AbstractSelector, as_mask, chosen
from .._numerics.trees import quoted
from ._reader import AbstractReader

State = TypeVar("State")


def _as_axes(axes: Any) -> tuple[tuple[AbstractSelector, int], ...]:
    axes = {axes: 1} if isinstance(axes, AbstractSelector) else axes
    axes = {True: axes} if isinstance(axes, int) else axes
    pairs = tuple(axes.items()) if isinstance(axes, Mapping) else axes
    if not isinstance(pairs, tuple) or not all(
        isinstance(pair, tuple) and type(pair[-1]) is int and pair[-1] >= 0
        for pair in pairs
    ):
        raise TypeError(
            "Stacked: `axes` is a selector, a number of axes, or a dict from selectors "
            "to such numbers."
        )
    return tuple((as_mask(mask), n) for mask, n in pairs)


class Stacked(AbstractReader[State]):
    """Declare which leading axes index stacked (scanned) layers.

    Every stage inside then treats those layers separately. Stacking is detected
    automatically for Equinox's layers, and for any Module that holds one. For other
    arrays, `WithLayout` finds it from the loss. `Stacked` overrides both. The wrapper
    adds no state.

    Args:
        inner: An optimizer or an Optax transformation.
        axes: A selector of the parameters that have one such axis, a number of axes for
            all parameters, or a dict from selectors to numbers, in which the first
            match wins.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Stacked(eqopt.LAMB(0.5), eqopt.select.path("blocks"))
        >>> w = {"blocks": jnp.array([[2.0], [20.0]])}
        >>> print(opt.step(w, w, opt.init(w))[0]["blocks"].ravel().round())
        [ 1. 10.]
    """

    axes: Any = eqx.field(converter=_as_axes, static=True)

    def _read(self, reading: Reading) -> Reading:
        stated = {
            p: n for mask, n in reversed(self.axes) for p in chosen(mask, reading)
        }
        for path, n in stated.items():
            if n > (weight := reading.weights[path]).ndim:
                raise ValueError(
                    f"Stacked: {quoted(path)}, of shape {weight.shape}, does not have "
                    f"{n} axes. Narrow the selector."
                )
        return dataclasses.replace(reading, stated={**reading.stated, **stated})
