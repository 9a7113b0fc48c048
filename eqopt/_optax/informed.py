"""Handing a model's layouts through an Optax chain, to an optimizer inside it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
from jaxtyping import Array

from .._model.layers import Reading, as_reading
from .._model.places import Place
from .._protocol.call import Call
from .._protocol.optimizer import AbstractAround, AbstractOptimizer
from .._protocol.walk import Child
from .._typing import KeyPath, Params, PyTree, Updates


class _Informed(AbstractAround[Any]):
    """`update` is compiled, so what it is to know must be among its static fields."""

    inner: AbstractOptimizer[Any]
    places: tuple[tuple[KeyPath, Place], ...] = eqx.field(static=True)
    is_traced: bool = eqx.field(static=True)

    shares_state: ClassVar[bool] = True
    _joins: ClassVar[str | None] = "route"

    def _read(self, model: PyTree) -> Reading:
        traced = {} if self.is_traced else None
        return Reading(
            as_reading(model).model, traced=traced, settled=dict(self.places)
        )

    def _init(self, params: Params, model: PyTree, key: Array | None) -> Any:
        return self.inner._init(params, self._read(model), key)

    def _apply(
        self, grads: Updates, state: Any, params: Params, call: Call
    ) -> tuple[PyTree, Any]:
        call = dataclasses.replace(call, model=self._read(call.model))
        return self.inner._apply(grads, state, params, call)

    def _children(self, state: Any, params: Params, model: PyTree) -> Sequence[Child]:
        return [Child(self.inner, state, params, model=self._read(model))]


def informed(guest: AbstractOptimizer[Any], model: PyTree) -> AbstractOptimizer[Any]:
    """`guest`, knowing what `Stacked` or `WithLayout` have told its host of `model`."""
    if not isinstance(model, Reading) or not (model.stated or model.traced is not None):
        return guest
    # A model that is one array cannot be told from what `optax.flatten` makes.
    places = tuple((path, x) for path, x in model.seen_places.items() if path)
    return _Informed(guest, places, model.traced is not None)
