"""The loss, which travels with its gradients.

All that a stage learns about the loss is about the same data as its gradients. So a
wrapper that changes the gradients translates the objective, or else it is withdrawn.

Take `Chain(ClipByGlobalNorm(1.0), SAM(opt, opaque_mode=True))`. SAM is given a clipped
gradient, and then asks `objective.gradient` for a second one at other weights. The
Chain has handed it `objective.then(clip)`, so the second one is clipped too. `Maximize`
hands down `negated()`, and `MultiSteps` `pooled(...)`. After a change that has no
translation, each part of the objective raises an error that names the wrapper.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._numerics.arrays import keeping_infinite, widen
from .._numerics.scalars import scalar
from .._numerics.trees import each, leaves, only
from .._typing import Params, PyTree, Updates

_LOSSES = ("value_fn", "obj_fn")
_OF_WEIGHTS = ("residual_fn", *_LOSSES)
_NAMES = ("value", "grad", "grad_fn", *_OF_WEIGHTS)


def _same(x: Any) -> Any:
    return x


def _between(
    before: Callable[[Any], Any], fn: Callable[..., Any], after: Callable[[Any], Any]
) -> Callable[..., Any]:
    @functools.wraps(fn, assigned=(), updated=())  # Optax reads the signature
    def composed(weights: Params, *args: Any, **kwargs: Any) -> Any:
        return after(fn(before(weights), *args, **kwargs))

    return composed


def _negated(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.negative, tree)


def _refusing(message: str) -> Callable[..., NoReturn]:
    def refuse(weights: Params, index: int = 0) -> NoReturn:
        raise ValueError(message)

    return refuse


def _inf_to_nan(x: Array) -> Array:
    """NaN for an infinity, which no clip or sign can turn into a number again."""
    return x + 0 * x


@jax.custom_jvp
def _scale_derivative(x: Array, factor: Array) -> Array:
    """`x`, with its derivative multiplied by `factor`."""
    return x


@_scale_derivative.defjvp
def _scale_derivative_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    x, factor = primals
    return x, _inf_to_nan(tangents[0]) * factor.astype(x.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """The loss on the data that a stage's gradients come from.

    `make_step` supplies all of it. In your own training loop it is built from the extra
    arguments of `step` or `update`: `value`, `grad`, `residual_fn`, and `value_fn` or
    `grad_fn`. Asking for a part that is missing raises an error that says why. Call the
    objective on weights to evaluate the loss there.
    """

    _given: Mapping[str, Any]
    _gradient: Callable[[Params, int], Updates] | None = None
    _withdrawal: str | None = None
    _watchers: tuple[Callable[[], None], ...] = ()
    _stage: str = ""
    _params: Params = None
    _extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _infer: Callable[[str], Any] = _same  # `Call.infer`, for the stage that sees it

    def has(self, name: str) -> bool:
        """Whether the extra argument `name`, such as `"value"`, is available here."""
        return name in self._given

    @property
    def value(self) -> Float[Array, ""]:
        """The loss."""
        value = self._part("value")
        if jnp.shape(value) != ():
            raise ValueError(
                f"{self._stage}: `value` must be a scalar, but has shape "
                f"{jnp.shape(value)}. Take its mean."
            )
        return scalar(value, self._params)

    @property
    def grad(self) -> Updates:
        """The loss's own gradient, as it was before any transform."""
        return only(self._part("grad"), leaves(self._params))

    def __call__(self, weights: Params, name: str = "value_fn") -> Float[Array, ""]:
        """The loss at `weights`, where `None` stands for the model's own.

        As in Optax, the function `name` gets the extra arguments that it names.
        """
        self._infer("evaluates_loss")
        return scalar(self._called(name, weights), self._params)

    def residuals(self, weights: Params) -> PyTree:
        """The residuals at `weights`. The loss is half the sum of their squares."""
        self._infer("evaluates_loss")
        self._infer("reads_residuals")
        if not self.has("residual_fn") and self._withdrawal is None:
            raise TypeError(
                f"{self._stage} needs the loss's residuals: train on "
                "`eqopt.SumOfSquares(residuals)`, or pass `residual_fn=...` to "
                "`update` or `step`."
            )
        return self._called("residual_fn", weights)

    def gradient(self, weights: Params, index: int = 0) -> Updates:
        """The gradient at `weights`, with the same loss scale, checks and clipping.

        Args:
            weights: The weights, with `None` for parameters whose gradient is not
                needed.
            index: The gradient's index within this step, which is passed to `grad_fn`.
        """
        self._infer("evaluates_loss")
        for notify in self._watchers:
            notify()
        if self._gradient is not None:
            grads = self._gradient(weights, index)
        elif self.has("grad_fn"):
            grads = self._given["grad_fn"](weights, index)
        else:
            grads = jax.tree.map(jnp.conj, jax.grad(self)(jax.tree.map(widen, weights)))
        grads = only(grads, leaves(weights))
        return jax.tree.map(_inf_to_nan, grads) if self._watchers else grads

    def then(self, transform: Callable[[Updates], Updates]) -> "Objective":
        """The objective for a wrapper that gives `inner` the result of `transform`."""

        def gradient(weights: Params, index: int) -> Updates:
            return transform(self._for_inner(eqx.combine(weights, self._params), index))

        return dataclasses.replace(self._without_residuals(), _gradient=gradient)

    def negated(self) -> "Objective":
        """The objective for a wrapper that gives `inner` the negated gradients."""
        given = dict(self._without_residuals("can only minimise their squares")._given)
        for name in filter(self.has, ("grad_fn", *_LOSSES)):
            given[name] = _between(_same, given[name], _negated)
        if self.has("value"):
            given["value"] = -given["value"]
        if self.has("grad"):
            given["grad"] = _negated(self.grad)
        gradient = self._gradient and _between(_same, self._gradient, _negated)
        return dataclasses.replace(self, _given=given, _gradient=gradient)

    def pooled(self, value: ArrayLike | None, grad: Updates) -> "Objective":
        """The objective for gradients that are accumulated over several calls.

        Args:
            value: The accumulated loss, or `None` if it is not known.
            grad: The accumulated gradient.
        """
        self._infer("pools_batches")
        rest = self._withdrawn("pools the gradients of several batches")
        given = {"value": value, "grad": grad if self.has("grad") else None}
        given = {name: x for name, x in given.items() if x is not None}
        return dataclasses.replace(rest, _given={**rest._given, **given})

    def _for_inner(self, weights: Params, index: int = 0) -> Updates:
        """`gradient`, when it is a stage further in that evaluates the loss."""
        return dataclasses.replace(self, _infer=_same).gradient(weights, index)

    def _part(self, name: str) -> Any:
        if self.has(name):
            return self._given[name]
        if self._withdrawal is not None:
            raise ValueError(f"{self._stage} needs `{name}`, but {self._withdrawal}")
        raise TypeError(
            f"{self._stage} needs the extra argument `{name}`: pass `{name}=...` to "
            "`update` or `step`, or train with `make_step`."
        )

    def _function(self, name: str) -> Callable[..., Any]:
        def notify(weights: Params) -> Params:
            for watcher in self._watchers:
                watcher()
            return weights

        return _between(notify, self._part(name), _same)

    def _called(self, name: str, weights: Params) -> Any:
        fn = self._function(name)
        keywords = list(inspect.signature(fn).parameters)[1:]
        offered = {**self._extra, **self._given}
        return fn(weights, **{key: offered[key] for key in keywords if key in offered})

    def _without_residuals(
        self, why: str = "would ignore what is done to the gradients"
    ) -> "Objective":
        if not self.has("residual_fn"):
            return self
        refuse = _refusing(
            f"A stage inside {self._stage} reads the residuals, but {why}. Put it on "
            "its own."
        )
        return dataclasses.replace(self, _given={**self._given, "residual_fn": refuse})

    def _seen_by(
        self,
        stage: str,
        params: Params,
        extra: Mapping[str, Any],
        infer: Callable[[str], None],
    ) -> "Objective":
        return dataclasses.replace(
            self, _stage=stage, _params=params, _extra=extra, _infer=infer
        )

    def _as_extra(self) -> dict[str, Any]:
        """As Optax's extra arguments."""
        extra = dict(self._given)
        extra |= {name: self._function(name) for name in _OF_WEIGHTS if self.has(name)}
        extra |= {"grad": self.grad} if self.has("grad") else {}
        return extra | ({"grad_fn": self.gradient} if self.has("grad_fn") else {})

    def _withdrawn(self, deed: str) -> "Objective":
        return self._refusing_all(
            f"{self._stage} {deed}, and the loss no longer goes with them. Put "
            f"{self._stage} further in, or leave it out."
        )

    def _refusing_all(self, why: str) -> "Objective":
        """With functions that say why they are gone, for Optax's stages to call too."""
        refuse = _refusing(f"A stage evaluates the loss, but {why}")
        given = {name: refuse for name, x in self._given.items() if callable(x)}
        given.pop("grad", None)  # which is a callable Module if the model is
        return dataclasses.replace(self, _given=given, _gradient=None, _withdrawal=why)

    def _through(
        self, inward: Callable[[PyTree], PyTree], outward: Callable[[PyTree], PyTree]
    ) -> "Objective":
        """For a stage that sees the weights `inward(w)`, which `outward` undoes."""
        given = dict(self._given)
        for name in filter(self.has, _OF_WEIGHTS):
            given[name] = _between(outward, given[name], _same)
        if self.has("grad"):
            given["grad"] = inward(self.grad)
        gradient = _between(outward, self._for_inner, inward)
        return dataclasses.replace(self, _given=given, _gradient=gradient)

    def _watched(self, watcher: Callable[[], None]) -> "Objective":
        """`watcher` is called, while tracing, if a stage evaluates the loss."""
        return dataclasses.replace(self, _watchers=(*self._watchers, watcher))

    def _scaled(self, scale: Array, grads: Updates, unscaled: Updates) -> "Objective":
        """The same loss, whose derivatives are `scale` times as large in the model."""

        def before(weights: Params) -> Params:
            return jax.tree.map(
                lambda w: _scale_derivative(widen(w), 1 / scale), weights
            )

        given = dict(self._given)
        for name in filter(self.has, _LOSSES):
            given[name] = _between(
                before,
                given[name],
                lambda value: _scale_derivative(widen(value), scale),
            )
        if given.get("grad") is grads:  # pooled further out, and so still scaled
            given["grad"] = unscaled
        return dataclasses.replace(self, _given=given)


def split_extra(
    extra: Mapping[str, Any], model: PyTree = None
) -> tuple[Objective, dict[str, Any]]:
    """The objective among a call's extra arguments, and the rest of them.

    Given the `model` that its functions take, they can then be called on any part.
    """

    def whole(part: Params) -> PyTree:
        return eqx.combine(each(keeping_infinite, part, model), model)

    if not isinstance(extra.get("flush", False), bool):
        raise TypeError(
            "`flush` must be Python's True or False, since it decides what is compiled."
            " To flush on a traced condition, call `eqopt.flush` in a `lax.cond`."
        )
    given = {name: extra[name] for name in _NAMES if extra.get(name) is not None}
    rest = {name: x for name, x in extra.items() if name not in given}
    for name in () if model is None else given.keys() & {"grad_fn", *_OF_WEIGHTS}:
        given[name] = _between(whole, given[name], _same)
    return Objective(given), rest
