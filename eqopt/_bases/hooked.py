"""What the five public bases do alike, so that no author of a subclass has to."""

import dataclasses
import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar, cast, get_origin

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._fields.checked import is_zero, resolve_schedules
from .._model.layers import as_reading
from .._model.layout import Layout
from .._model.masks import chosen, mask_field, masks_of, picked
from .._model.picks import Paths, Picks, overlay
from .._model.views import Views, check_known, layouts
from .._numerics.arrays import cast_like
from .._numerics.random import as_key, key_data
from .._numerics.trees import leaves, without
from .._protocol.optimizer import AbstractOptimizer, Report
from .._protocol.renewal import pick_in
from .._protocol.slots import Slot, slots
from .._protocol.starts import entry_of, paused
from .._protocol.state import (
    AbstractCountedState,
    AbstractState,
    Role,
    age,
    declarations,
    fields_of,
    increment,
    zero_count,
)
from .._protocol.traits import is_stage
from .._protocol.walk import Child
from .._typing import KeyPath, Params, PyTree

State = TypeVar("State")


class AbstractHooked(AbstractOptimizer[State]):
    """An optimizer that is written as public hooks.

    The fields `learning_rate`, `weight_decay`, `mask`, `views` and `seed` are all
    optional, and each takes effect by its name.

    Attributes:
        kinds: If it has `views`, the kinds of `Layout` that it reads as matrices.
    """

    kinds: ClassVar[tuple[str, ...]] = ("matrix",)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        hint = inspect.get_annotations(cls).get("mask", ClassVar[None])
        default = vars(cls).get("mask", dataclasses.MISSING)
        is_plain = not isinstance(default, dataclasses.Field | property)
        if is_plain and get_origin(hint) not in (ClassVar, eqx.AbstractVar):
            cast(Any, cls).mask = mask_field(default)

    def metrics(self, state: State) -> Mapping[str, ArrayLike]:
        """This stage's values for `eqopt.metrics`, beside the rate and step count."""
        return {}

    def remark(self, weights: Params) -> str | None:
        """What `describe` says of this stage beside each of its leaves."""
        return None

    def _optional_field(self, name: str, default: Any = None) -> Any:
        return getattr(self, name, default)

    def _views(self) -> Views:
        return self._optional_field("views", ())

    def _layouts(self, params: Params, model: PyTree) -> dict[KeyPath, Layout]:
        found = layouts(self._views(), params, model)
        if self._optional_field("views") is not None:
            check_known(found, self)
        return found

    def _matrices(self, params: Params, model: PyTree) -> dict[KeyPath, Layout]:
        found = self._layouts(params, model)
        return {path: x for path, x in found.items() if x.kind in self.kinds}

    def _decaying(self, params: Params, model: PyTree) -> Picks:
        """The leaves of `params`, or their parts, that `weight_decay` applies to."""
        if is_zero(self._optional_field("weight_decay")):
            return {}
        mask, reading = self._optional_field("mask"), as_reading(model)
        picks = (
            dict.fromkeys(leaves(params), True)
            if mask is None
            else picked(mask, reading)
        )
        own = leaves(params).keys() - reading.untrainable
        return {path: pick for path, pick in picks.items() if path in own}

    def _mask_members(self, model: PyTree) -> dict[str, Paths]:
        """The leaves that each of its masks picks any of. `None` picks all."""
        masks, decay_mask = masks_of(self).items(), self._optional_field("mask")
        # Only the decay can apply to a part of a leaf.
        return {
            name: frozenset(
                (picked if x is decay_mask else chosen)(True if x is None else x, model)
            )
            for name, x in masks
        }

    def _before_init(self, model: PyTree) -> Self:
        """`self` as its first step sees it. A mask that does not fit fails now."""
        self._mask_members(model)
        return resolve_schedules(self, zero_count())

    def _at_step(self, state: Any) -> Self:
        """`self` with its schedules replaced by their values, if `state` counts."""
        return resolve_schedules(self, state.count) if self._counts(state) else self

    def _counts(self, state: Any) -> bool:
        return isinstance(state, AbstractCountedState) and not self.shares_state

    def _key_data(self, key: Array | None) -> Array:
        key = as_key(key_data(self._optional_field("seed", 0))) if key is None else key
        return jax.random.bits(key, (2,), jnp.uint32)

    def _first_state(self, state: Any, key: Array | None) -> Any:
        """A hook's first state, with what the library fills in."""
        if not isinstance(state, AbstractState):
            raise TypeError(
                f"{type(self).__name__}: a state must be an `AbstractCountedState`, or "
                f"another `AbstractState`, but is a {type(state).__name__}."
            )
        keys = fields_of(state, Role.KEY)
        filled = {name: self._key_data(key) for name in keys if keys[name] is None}
        if isinstance(state, AbstractCountedState):
            filled["count"] = zero_count()
        return dataclasses.replace(state, **filled)

    def _started(self, state: Any, params: Params, model: PyTree) -> Any:
        """`state`, but as `_init` makes it now wherever a weight's age is 0."""
        if not self._counts(state) or not state.start:
            return state
        weights, fresh = leaves(params), leaves(self._init(params, model, None))
        late = {path for path in weights if entry_of(state, path) is not None}
        found = self._layouts(params, model)

        def renewed(slot: Slot) -> Any:
            path, old = slot.leaf, slot.value
            if slot.owner != () or path not in late or slot.path not in fresh:
                return old
            pick = pick_in(slot, age(state, path) == 0, weights[path], found.get(path))
            return cast_like(overlay(pick, cast_like(fresh[slot.path], old), old), old)

        return jax.tree.structure(state).unflatten(map(renewed, slots(state, params)))

    def _next_state(self, new: Any, old: Any, still: Collection[KeyPath] = ()) -> Any:
        """A hook's next state, likewise. The leaves that were `still` do not age."""
        if type(new) is not type(old):
            raise TypeError(
                f"{type(self).__name__} must return a {type(old).__name__} as its next "
                f"state, but returned a {type(new).__name__}."
            )
        keys = fields_of(old, Role.KEY)
        filled = {name: keys[name] for name in keys if getattr(new, name) is None}
        if isinstance(old, AbstractCountedState):
            later = dataclasses.replace(old, count=increment(old.count))
            start = paused(later, old, dict.fromkeys(still, True))
            filled |= {"count": later.count, "start": start, "joined": old.joined}
        return dataclasses.replace(new, **filled)

    def _children(self, state: State, params: Params, model: PyTree) -> Sequence[Child]:
        return helpers(self, state)

    def _report(self, state: Any, params: Params, model: PyTree) -> Report:
        last, found = self, {}
        if self._counts(state):
            count = jnp.maximum(state.count - 1, 0)
            last = self._at_step(dataclasses.replace(state, count=count))
            found["steps"] = state.count
            if eqx.is_array_like(rate := last._optional_field("learning_rate")):
                found["learning_rate"] = rate
        for child in self._children(state, params, model) if is_stage(self) else ():
            params = without(params, leaves(child.params))  # those of a fallback
        remarks = _remarks(self, params, model) if leaves(params) else {}
        return Report(type(self).__name__, {**found, **last.metrics(state)}, remarks)


def helpers(stage: AbstractHooked[Any], state: Any) -> list[Child]:
    """The optimizers whose states `stage` has marked with `state_of`."""
    found = []
    for name, inner in fields_of(state, Role.INNER).items():
        declared = declarations(type(state))[name]
        if declared.optimizer != "inner":
            helper = getattr(stage, declared.optimizer)
            found.append(Child(helper, inner, None, declared.group, is_helper=True))
    return found


def _remarks(
    stage: AbstractHooked[Any], params: Params, model: PyTree
) -> dict[KeyPath, str]:
    has_views = stage._optional_field("views") is not None
    views = stage._matrices(params, model) if has_views else {}
    remarks = {path: [str(layout)] for path, layout in views.items()}
    if not is_zero(stage._optional_field("weight_decay")):
        picks = stage._decaying(params, model)
        for path in (path for path in leaves(params) if picks.get(path) is not True):
            remark = "some decay" if path in picks else "no decay"
            remarks.setdefault(path, []).append(remark)
    if own := stage.remark(params):
        for path in leaves(params):
            remarks.setdefault(path, []).append(own)
    return {path: ", ".join(parts) for path, parts in remarks.items()}
