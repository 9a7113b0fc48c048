"""What every stage of one `update` or `step` is told, and how it answers.

A stage computes a `Step` or an update for each leaf, and hands it to `finish` or
`emit`, which turn it into the form that the stage further out wants.
"""

import dataclasses
import enum
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._model.layers import as_reading
from .._numerics.arrays import (
    keeping_infinite,
    widen,
    working_dtype,
)
from .._numerics.piece import Piece, working_on
from .._numerics.rounding import fold
from .._numerics.trees import each, is_none, leaves, trainable
from .._optax.states import is_private
from .._typing import KeyPath, OptState, Params, PyTree, Updates
from .checks import check_types
from .gate import Gate
from .gradients import check_reduced
from .keys import stage_numbers
from .missed import marked, missed_after
from .objective import Objective, split_extra
from .order import check_order, nest_of
from .shards import check_shards, shard_number
from .starts import Frozen, all_paused, unseen_leaves
from .step import Step, is_step, scale_rate
from .traits import Traits, is_ours
from .walk import Child
from .writing import step_salt, stored


class Want(enum.Enum):
    """The form in which a stage returns each leaf's result. `None` is "untouched"."""

    UPDATES = enum.auto()
    WEIGHTS = enum.auto()  # so that a `cond` further out encloses the write
    STEPS = enum.auto()  # for wrappers that need direction, rate and decay apart


@dataclasses.dataclass(frozen=True)
class Call:
    """What goes with the gradients from stage to stage.

    Attributes:
        want: The form of the result.
        model: The whole model as it is stored, or a `Reading` of it, which masks
            are read against.
        has_params: If false, the weights are stand-ins that only have the right shapes.
        objective: What is known of the loss that the gradients belong to.
        extra: The caller's other keyword arguments.
        gate: What makes the step's branches.
        rates: Factors on some leaves' learning rates, for the stage that applies them.
        decays: Factors on their weight decay, likewise.
        outermost: The optimizer whose `update` or `step` was called.
        numbers: See `stage_numbers`.
        shard: See `shard_number`.
        salt: For rounding 16-bit weights at random, or `None` for the nearest value.
    """

    want: Want
    model: PyTree
    has_params: bool
    objective: Objective
    extra: dict[str, Any]
    gate: Gate = dataclasses.field(default_factory=Gate)
    rates: Mapping[KeyPath, Any] = dataclasses.field(default_factory=dict)
    decays: Mapping[KeyPath, Any] = dataclasses.field(default_factory=dict)
    outermost: Any = None
    numbers: Mapping[int, int] = dataclasses.field(default_factory=dict)
    shard: Array | None = None
    salt: Array | None = None

    @staticmethod
    def first(
        optimizer: Any,
        want: Want,
        model: PyTree,
        extra: Mapping[str, Any],
        *,
        has_params: bool = True,
    ) -> "Call":
        """The call of the outermost optimizer, from the user's extra arguments."""
        objective, rest = split_extra(extra, model)
        return Call(want, model, has_params, objective, rest, outermost=optimizer)

    def run(
        self, grads: Updates, state: OptState, params: Params
    ) -> tuple[PyTree, OptState]:
        """Apply the outermost optimizer, with all that is done once for a step."""
        check_types((grads, params), state)

        # Count the steps that some weights miss, for bias corrections: `starts.py`. An
        # Optax state cannot, so it is marked, and refuses such a weight later.
        unseen = set() if self.has_params else unseen_leaves(state, params)
        missing = (leaves(params).keys() - leaves(grads).keys()) | unseen
        frozen, is_step = self._frozen(state, params), "flush" not in self.extra
        missed = missed_after(state, params, missing, frozen.picks, is_step)
        state = frozen.before_step(frozen.with_room(marked(state, {}), missing))

        # Add what any stage may need to know of the whole recipe.
        opt = self.outermost
        call = dataclasses.replace(
            self._kept_private() if is_private(state) else self,
            numbers=stage_numbers(state),
            shard=shard_number(params),
            salt=step_salt(opt, state, params),
        )

        def apply(grads: Updates) -> tuple[PyTree, OptState]:
            return opt._apply(grads, state, params, call)

        top = Child(opt, state, params)
        results, new = apply(check_shards(top, self.model, grads, apply))
        check_types(results, new)
        check_reduced(opt, grads, params, (results, new), (params, state))
        new = all_paused(new, state, dict.fromkeys(unseen, True))
        return results, marked(frozen.after_step(new), missed)

    def _frozen(self, state: OptState, params: Params) -> Frozen:
        """For the whole model, also if `params` is only a piece of it."""
        if self.outermost.n_in == 1:
            params = trainable(as_reading(self.model).model)
        with working_on(Piece()):
            return Frozen(Child(self.outermost, state, params), self.model)

    def _kept_private(self) -> "Call":
        """Without what else the batch says, which no clipping and no noise covers."""
        why = (
            "that would void the privacy of DP-SGD, whose clipping and noise cover only"
            " the gradients. Use an optimizer that reads nothing else, such as Adam."
        )
        extra = {name: x for name, x in self.extra.items() if name != "aux"}
        objective = self.objective._refusing_all(why)
        return dataclasses.replace(self, objective=objective, extra=extra)

    def infer(self, stage: Traits, trait: str) -> None:
        """Check the order again, now that a hook of `stage` has shown `trait`."""
        if self.outermost is not None and not is_ours(stage):
            nest = nest_of(self.outermost, lambda x: [trait] * (type(x) is type(stage)))
            check_order(*nest.flat())

    def wanting(self, want: Want) -> "Call":
        return dataclasses.replace(self, want=want)

    def about(self, objective: Objective) -> "Call":
        return dataclasses.replace(self, objective=objective)

    def objective_for(self, stage: Traits, params: Params) -> Objective:
        """The objective of a stage that sees only `params`."""
        infer = functools.partial(self.infer, stage)
        return self.objective._seen_by(type(stage).__name__, params, self.extra, infer)

    def need_params(self, stage: object) -> None:
        if not self.has_params:
            raise ValueError(
                f"{type(stage).__name__} needs the weights: call "
                "`update(grads, state, params)` or `step(grads, params, state)`."
            )

    def finish(self, result: Array | Step, weight: Array, index: Any) -> Array | Step:
        """The update or step of leaf `index`, in the form that is wanted."""
        if isinstance(result, Step):
            if self.want is Want.STEPS:
                return result
            result = result.update(weight).astype(working_dtype(weight))
        elif self.want is Want.STEPS:
            raise no_direction()
        if self.want is Want.WEIGHTS:
            return stored(widen(weight) + result, weight, self.salt, index)
        return result

    def multiplied(self, results: PyTree) -> PyTree:
        """A tree of updates or steps, with the factors on the rates applied."""
        if not self.rates:
            return results
        return jax.tree.map_with_path(
            lambda path, x: scale_rate(x, self.rates.get(path)),
            results,
            is_leaf=is_step,
        )

    def emit(self, results: PyTree, params: Params) -> PyTree:
        """A tree of updates or steps, in the form that is wanted."""

        def finish(weight: Array, result: Any, index: int) -> Any:
            return None if result is None else self.finish(result, weight, index)

        return each(finish, params, results, _positions(params))

    def rounded(self, values: Params, params: Params) -> Params:
        """New weights that a stage has computed itself, in the stored dtypes."""
        salt = None if self.salt is None else fold(self.salt, "weights")
        return each(
            lambda x, w, index: stored(x, w, salt, index),
            values,
            params,
            _positions(params),
        )

    def emit_weights(self, weights: Params, params: Params) -> PyTree:
        """A tree of new weights, in the form that is wanted."""
        weights = each(keeping_infinite, weights, params)
        if self.want is Want.WEIGHTS:
            return weights
        updates = each(
            lambda new, old: jnp.where(jnp.isinf(old), 0, widen(new) - widen(old)),
            weights,
            params,
        )
        return self.emit(updates, params)

    def moved(self, results: PyTree, params: Params) -> Params:
        """The new weights that `results`, in the wanted form, stand for."""
        if self.want is Want.WEIGHTS:
            return results
        return self.wanting(Want.WEIGHTS).emit(results, params)


def _positions(params: Params) -> PyTree:
    """Each leaf's index, counting each `None`, so that all stages agree on it."""
    structure = jax.tree.structure(params, is_none)
    return structure.unflatten(range(structure.num_leaves))


def no_direction() -> ValueError:
    return ValueError(
        "This wrapper needs its `inner` optimizer's direction, learning rate and decay "
        "apart, so `inner` must end in one of eqopt's optimizers, such as AdamW. Put "
        "other wrappers, such as MultiSteps, outside it."
    )
