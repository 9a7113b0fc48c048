"""What every stage of one `update` or `step` is told, and how it answers."""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import Array

from .._typing import PyTree
from .arrays import cast_like, widen, working_dtype
from .fields import is_zero
from .trees import each, leaves, only


class Step(NamedTuple):
    """One leaf's step in its three parts: `-learning_rate * (direction + decay * w)`.

    A rule returns one in place of a direction to use a rate or a decay of its own.
    """

    direction: Array
    learning_rate: Any
    weight_decay: Any = None

    def update(self, weight: Array) -> Array:
        """The change to `weight`."""
        if is_zero(self.weight_decay):
            return -self.learning_rate * self.direction
        decay = self.weight_decay * widen(weight)
        return -self.learning_rate * (self.direction + decay)


def written(update: Array, weight: Array) -> Array:
    """`weight + update`, rounded once."""
    return cast_like(widen(weight) + update, weight)


class Want(enum.Enum):
    """The form in which a stage returns each leaf's result. `None` is "untouched"."""

    UPDATES = enum.auto()
    WEIGHTS = enum.auto()  # so that a `cond` further out encloses the write
    STEPS = enum.auto()  # for wrappers that need direction, rate and decay apart


_OBJECTIVES = ("value_fn", "obj_fn")


@dataclasses.dataclass(frozen=True)
class Call:
    """What does not change as the gradients go from stage to stage.

    Attributes:
        want: The form of the result.
        model: The whole model, which masks are read against.
        has_params: If false, the weights are stand-ins that only have the right shapes.
        extra: The caller's keyword arguments.
    """

    want: Want
    model: PyTree
    has_params: bool
    extra: dict[str, Any]

    def wanting(self, want: Want) -> "Call":
        return dataclasses.replace(self, want=want)

    def need_params(self, stage: object) -> None:
        if not self.has_params:
            raise ValueError(
                f"{type(stage).__name__} needs the weights: call "
                "`update(grads, state, params)` or `step(grads, params, state)`."
            )

    def need_extra(self, stage: object, name: str) -> Any:
        if self.extra.get(name) is None:
            raise TypeError(
                f"{type(stage).__name__} needs the extra argument `{name}`: pass "
                f"`{name}=...` to `update` or `step`, or train with `make_step`."
            )
        return self.extra[name]

    def extra_for(self, params: PyTree) -> dict[str, Any]:
        """The extra arguments as a stage that sees only `params` should get them."""
        return self.through(
            lambda grad: only(grad, leaves(params)),
            lambda part: eqx.combine(each(cast_like, part, self.model), self.model),
        ).extra

    def through(
        self, inward: Callable[[PyTree], PyTree], outward: Callable[[PyTree], PyTree]
    ) -> "Call":
        """Translate `grad` and `value_fn` for a stage that sees the weights changed."""

        def on_part(fn: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(fn, assigned=(), updated=())  # Optax reads the signature
            def wrapped(params: PyTree, *args: Any, **kwargs: Any) -> Any:
                return fn(outward(params), *args, **kwargs)

            return wrapped

        extra = dict(self.extra)
        for name, value in self.extra.items():
            if name == "grad":
                extra[name] = inward(value)
            elif name in _OBJECTIVES and value is not None:
                extra[name] = on_part(value)
            elif name == "grad_fn" and value is not None:
                extra[name] = lambda *args, fn=value: inward(on_part(fn)(*args))
        return dataclasses.replace(self, extra=extra)

    def finish(self, result: Array | Step, weight: Array) -> Array | Step:
        """One leaf's update or step, in the form that is wanted."""
        if isinstance(result, Step):
            if self.want is Want.STEPS:
                return result
            result = result.update(weight).astype(working_dtype(weight))
        elif self.want is Want.STEPS:
            raise no_direction()
        return written(result, weight) if self.want is Want.WEIGHTS else result

    def emit(self, results: PyTree, params: PyTree) -> PyTree:
        """A tree of updates or steps, in the form that is wanted."""
        return each(lambda w, x: x if x is None else self.finish(x, w), params, results)

    def emit_weights(self, weights: PyTree, params: PyTree) -> PyTree:
        """A tree of new weights, in the form that is wanted."""
        weights = each(cast_like, weights, params)
        if self.want is Want.WEIGHTS:
            return weights
        updates = each(lambda new, old: widen(new) - widen(old), weights, params)
        return self.emit(updates, params)

    def weights_after(self, results: PyTree, params: PyTree) -> PyTree:
        """All of `params` once `results`, in the wanted form, have been applied."""
        if self.want is not Want.WEIGHTS:
            results = self.wanting(Want.WEIGHTS).emit(results, params)
        return eqx.combine(results, params)


def no_direction() -> ValueError:
    return ValueError(
        "This wrapper needs its `inner` optimizer's direction, learning rate and decay "
        "apart, so `inner` must end in one of eqopt's optimizers, such as AdamW. Put "
        "other wrappers, such as MultiSteps, outside it."
    )


def split_key(key: Array | None, n: int) -> list[Array | None]:
    return [None] * n if key is None else list(jax.random.split(key, n))


def merge(*results: PyTree) -> PyTree:
    """Join the results for disjoint parts of a model."""
    return eqx.combine(*results, is_leaf=lambda x: isinstance(x, Step))
