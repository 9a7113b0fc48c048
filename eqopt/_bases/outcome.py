"""How a wrapper runs `inner`, and what it may then do with the result."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from .._numerics.arrays import cast_like, placed, widen
from .._numerics.memory import fetched, returned
from .._numerics.norm import all_finite
from .._numerics.trees import each, leaves
from .._protocol.call import Want, no_direction
from .._protocol.exact import read_exactly, write_exactly
from .._protocol.objective import Objective
from .._protocol.slots import slots
from .._protocol.starts import all_paused
from .._protocol.step import merge
from .._protocol.walk import Child, kept_frozen, unfrozen, walk
from .._typing import OptState, Params, PyTree, Updates
from .context import Context, InitContext

Own = TypeVar("Own")


@dataclasses.dataclass(frozen=True, eq=False)
class Outcome:
    """What a wrapper does to the weights, and the state that `inner` is left in.

    A wrapper gets an `Outcome` from its context, and returns it, changed or not. No
    weight is written until then, so that a step stays one pass over memory.

    Attributes:
        inner_state: `inner`'s next state.
    """

    inner_state: OptState
    _results: PyTree
    _form: Want
    _context: "WrapperContext"

    @property
    def weights(self) -> Params:
        """The weights after the step, with `None` for those that are not updated.

        They are at least float32, and are the values that will be stored: already
        rounded for a 16-bit weight, unless `inner` keeps more, as `MasterWeights` does.
        """
        context = self._context
        context._call.need_params(context._stage)
        context._infer("owns_weights")
        moved = context._call.wanting(self._form).moved(self._results, context._params)
        return read_exactly(
            moved, context._inner_with(self.inner_state), context._model
        )

    @property
    def steps(self) -> PyTree:
        """A `Step` or `None` for each parameter. The wrapper must set `needs_step`.

        A `Step` is a tuple, so give `each` the gradients first and the steps after.
        """
        if self._form is not Want.STEPS:
            name = type(self._context._stage).__name__
            raise TypeError(
                f"{name} reads `steps`, so it must set `needs_step = True`."
            )
        return self._results

    def with_steps(self, steps: PyTree) -> "Outcome":
        """Return this outcome with other `Step`s, or plain updates, instead."""
        return dataclasses.replace(self, _results=steps, _form=Want.STEPS)

    def with_weights(self, weights: Params, *, restart: bool = False) -> "Outcome":
        """Return this outcome with `weights` as the new weights.

        Where `weights` has `None`, the outcome is unchanged. A rounding wrapper in
        `inner`, such as `MasterWeights`, stores the new values.

        Args:
            weights: The new weights, in full precision.
            restart: Whether to reset the state of `inner` as well.
        """
        context, state = self._context, self.inner_state
        call, params = context._call, context._params
        context._infer("owns_weights")
        weights = kept_frozen(weights, params, walk(context._inner, context._model))
        if restart:
            start = eqx.combine(each(cast_like, weights, params), params)
            state = context.restarted(context._inner.optimizer, state, start)
        stored, state = write_exactly(weights, context._inner_with(state), call)
        results = merge(call.emit_weights(stored, params), self._finished())
        return Outcome(state, results, call.want, context)

    def _revised(self, revise: Callable[[PyTree], PyTree]) -> "Outcome":
        """With `revise` applied to the results, in the form that was asked for."""
        results, context = revise(self._finished()), self._context
        return Outcome(self.inner_state, results, context._call.want, context)

    def _finished(self) -> PyTree:
        """The results in the form that the wrapper was asked for."""
        call, params = self._context._call, self._context._params
        if self._form is Want.STEPS:
            return call.emit(self._results, params)
        return self._results


@dataclasses.dataclass(frozen=True, eq=False)
class WrapperInitContext(InitContext):
    """The context of a wrapper's `init_state`: an `InitContext`, with `trained`."""

    _inner: Child

    @property
    def trained(self) -> Params:
        """`weights` without those that `inner` freezes, which need no copy."""
        return unfrozen(self.weights, walk(self._inner, self._model))


@dataclasses.dataclass(frozen=True, eq=False)
class WrapperContext(Context):
    """The context of a wrapper's `wrap`: a `Context`, with methods to run `inner`."""

    _inner: Any
    _form: Want

    @property
    def weights(self) -> Params:
        """The weights in full precision, through any rounding wrapper in `inner`."""
        self._call.need_params(self._stage)
        return read_exactly(self._params, self._inner, self._model)

    @property
    def trains(self) -> PyTree:
        """For each parameter, a Python bool: false if `inner` freezes it."""
        free = leaves(unfrozen(self._params, walk(self._inner, self._model)))
        return jax.tree.map_with_path(lambda path, _: path in free, self._params)

    def run(
        self,
        grads: Updates,
        *,
        objective: Objective | None = None,
        weights: Params = None,
        where: PyTree = None,
    ) -> Outcome:
        """Run `inner` once.

        Args:
            grads: The gradients to give `inner`.
            objective: The loss that `grads` belong to. If you change the gradients,
                also pass `objective=`. Otherwise an inner optimizer that needs the
                loss, such as `LBFGS`, raises an error. With unchanged gradients, the
                default is the context's objective.
            weights: The weights to step from; by default, the model's.
            where: A scalar bool for some of the parameters. Where it is false, the
                parameter and its state are unchanged, as if its gradient were `None`.
        """
        old, own = leaves(self._grads), self.objective
        if any(x is not old.get(path) for path, x in leaves(grads).items()):
            self._infer("changes_gradients")
            if objective is None:
                objective = own._withdrawn("changes the gradients")
            elif objective._given is own._given:
                objective = objective._without_residuals()
        objective = objective or own
        call, state = self._call.about(objective), self._inner.state
        if self._inner.model is not None:
            call = dataclasses.replace(call, model=self._inner.model)
        apply, params = self._inner.optimizer._apply, self._inner.params
        if weights is None:
            results, new = apply(grads, state, params, call.wanting(self._form))
            outcome = Outcome(new, results, self._form, self)
        else:
            self._infer("owns_weights")
            start, state = write_exactly(weights, self._inner, call)
            whole = eqx.combine(start, params)
            moved, new = apply(grads, state, whole, call.wanting(Want.WEIGHTS))
            results = call.emit_weights(eqx.combine(moved, start), params)
            outcome = Outcome(new, results, call.want, self)
        return self._undone(outcome, leaves(where)) if leaves(where) else outcome

    def skip(self) -> Outcome:
        """The outcome of not running `inner`: no weight or state changes."""
        holes = jax.tree.map(lambda _: None, self._params)
        return Outcome(self._inner.state, holes, self._call.want, self)

    def cond(
        self,
        pred: ArrayLike,
        if_true: Callable[[], tuple[Outcome, Own]],
        if_false: Callable[[], tuple[Outcome, Own]],
        *,
        usually: bool = False,
    ) -> tuple[Outcome, Own]:
        """Choose between two outcomes, each with a pytree of the wrapper's own values.

        The weights are written inside the branch, so a skipped step touches no memory.
        `if_false` can update only the parameters that `if_true` updates.

        Args:
            pred: A scalar bool.
            if_true: A function that returns an outcome and a pytree of arrays.
            if_false: The same for the other case. Its arrays must have the same shapes.
            usually: Whether `pred` nearly always holds. An accelerator then runs both
                sides and selects, which is cheaper there than a branch.
        """
        if self._call.want is Want.STEPS:
            raise no_direction()

        def packed(outcome: Outcome, own: Own) -> tuple[PyTree, OptState, Own]:
            results = each(placed, outcome._finished(), self._params)
            return results, outcome.inner_state, own

        def filled(shape: Any, weight: Array, result: Array | None) -> Array:
            idle = self._idle(weight, shape.dtype)
            return idle if result is None else cast_like(result, idle)

        def second(first: Any) -> tuple[PyTree, OptState, Own]:
            results, state, own = packed(*if_false())
            # The first has holes for the leaves frozen further in.
            return each(filled, first[0], self._params, results), state, own

        results, state, own = self._call.gate.cond(
            pred, lambda: packed(*if_true()), second, usually
        )
        return Outcome(state, results, self._call.want, self), own

    def run_if(self, pred: ArrayLike, grads: Updates) -> Outcome:
        """`run(grads)` if `pred`, which is one bool, and otherwise `skip()`."""
        return self._unless_skipped(pred, lambda: self.run(grads), usually=False)

    def run_if_finite(
        self, *, scale: Float[Array, ""] | None = None, anyway: ArrayLike = False
    ) -> tuple[Outcome, Bool[Array, ""]]:
        """Run `inner` if the gradients are finite, and say whether they were.

        Also checked are any gradient that `inner` computes itself, the loss, and any
        other number among the extra arguments.

        Args:
            scale: The loss scale. The gradients are divided by it.
            anyway: Whether to run `inner` even if the gradients are not finite.
        """
        self._infer("guards")
        grads, evaluations = self._grads, []
        objective = self.objective._watched(lambda: evaluations.append(None))

        def take() -> Outcome:
            if scale is None:
                return self.run(grads, objective=objective)
            plain = unscaled(grads, scale)
            return self.run(plain, objective=objective._scaled(scale, grads, plain))

        finite = all_finite(grads) & self._has_sound_numbers()
        outcome = self._unless_skipped(finite | anyway, take)
        if evaluations:  # a gradient that was not finite has left a NaN behind
            arrays = jax.tree.leaves((outcome._results, fetched(outcome.inner_state)))
            spoilt = [jnp.isnan(x).any() for x in arrays if eqx.is_inexact_array(x)]
            finite &= ~jnp.array(spoilt, bool).any()
            return self._unless_skipped(finite | anyway, lambda: outcome), finite
        return outcome, finite

    def _has_sound_numbers(self) -> Any:
        """Whether the loss and `weight` are finite, and no other scalar is NaN."""
        given = self._call.extra | dict(self.objective._given)
        is_sound = True
        for name, x in given.items():
            if name not in ("aux", "grad") and eqx.is_inexact_array(x) and x.ndim == 0:
                is_sound &= jnp.isfinite(x) if name in ("value", "weight") else x == x
        return is_sound

    def _unless_skipped(
        self, pred: ArrayLike, take: Callable[[], Outcome], usually: bool = True
    ) -> Outcome:
        sides = lambda: (take(), None), lambda: (self.skip(), None)
        return self.cond(pred, *sides, usually=usually)[0]

    def _unless_dropped(self, new: PyTree, old: PyTree) -> PyTree:
        """`new`, or `old` if a guard further out drops this step. See `Gate.passed`."""
        return each(self._call.gate.passed, new, old)

    def _infer(self, trait: str) -> None:
        self._call.infer(self._stage, trait)

    def _moved(self, grads: Updates, **inner: Any) -> "WrapperContext":
        """With the gradients, and `inner`'s `state` or `params`, lying elsewhere."""
        return dataclasses.replace(
            self, _grads=grads, _inner=self._inner._replace(**inner)
        )

    def _inner_with(self, inner_state: OptState) -> Child:
        return self._inner._replace(state=inner_state)

    def _idle(self, weight: Array, dtype: Any) -> Array:
        """The result that leaves `weight` as it is."""
        is_weight = self._call.want is Want.WEIGHTS
        return weight if is_weight else jnp.zeros_like(weight, dtype)

    def _undone(self, outcome: Outcome, flags: dict[Any, Array]) -> Outcome:
        """`outcome`, but for the leaves whose flag is false."""
        weights, state = leaves(self._params), self._inner.state

        def result(path: Any, x: Array) -> Array:
            if path not in flags:
                return x
            return jnp.where(flags[path], x, self._idle(weights[path], x.dtype))

        news = jax.tree.leaves(fetched(outcome.inner_state))
        arrays = (
            jnp.where(flags[old.leaf], new, old.value) if old.leaf in flags else new
            for old, new in zip(slots(fetched(state), self._params), news, strict=True)
        )
        results = jax.tree.map_with_path(result, outcome._finished())
        new = jax.tree.structure(state).unflatten(arrays)
        still = {path: ~flag for path, flag in flags.items()}
        state = returned(all_paused(new, fetched(state), still), state)
        return Outcome(state, results, self._call.want, self)


def unscaled(grads: Updates, scale: Float[Array, ""]) -> Updates:
    return jax.tree.map(lambda g: widen(g) / scale.astype(widen(g).dtype), grads)
