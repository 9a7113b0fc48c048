"""The user's loss, and its value and gradient on one batch."""

import dataclasses
import inspect
from collections.abc import Callable, Container, Hashable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._numerics.arrays import cast_like, widen, working_dtype, zeros_like
from .._numerics.norm import all_finite, norm
from .._numerics.packed import Packed, pack
from .._numerics.trees import each, only, trainable, without
from .._solve.sum_of_squares import SumOfSquares, half_square
from .._typing import KeyPath, PyTree
from .carry import Layers, Variables, is_layers
from .layerwise import Layerwise
from .microbatches import Inputs, Microbatches, map_examples, weigh
from .rows import as_pairs


def _takes(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether `fn` takes a model and these arguments, and has room for no more."""
    signature = inspect.signature(fn.residuals if isinstance(fn, SumOfSquares) else fn)

    def binds(*more: Any) -> bool:
        try:
            return bool(signature.bind(None, *args, *more, **kwargs))
        except TypeError:
            return False

    return binds() and not binds(None)


class Loss(eqx.Module):
    """A loss function, with the options of `make_step` that say how to call it.

    Attributes:
        mix: If `fn` returns several losses, their factors in the one that this gives.
        version: Differs whenever `fn` may have come to compute something else, so that
            no trace of it is used again. See `Fingerprint`.
    """

    fn: Callable[..., Any]
    has_aux: bool = eqx.field(static=True)
    microbatches: int = eqx.field(static=True)
    weight: Callable[..., Any] | None
    per_example: bool = eqx.field(static=True)
    mix: Array | None = None
    version: Hashable = eqx.field(default=None, static=True)
    in_backward: bool = eqx.field(default=False, static=True)
    rows: Any = eqx.field(default=None, static=True, converter=as_pairs)

    def __check_init__(self) -> None:
        if self.microbatches < 1:
            raise ValueError(
                f"`microbatches` must be at least 1, but got {self.microbatches}."
            )
        if self.per_example and self.weight is not None:
            raise ValueError(
                "`weight` is a microbatch's share in a mean, and `per_example` takes no"
                " mean. Multiply each example's loss by its weight instead."
            )
        if self.in_backward and not isinstance(self.fn, Layerwise):
            raise TypeError(
                "`in_backward` must know where the layers are. Write `loss` as "
                "`eqopt.Layerwise(layers, before, layer, after)`."
            )
        if self.in_backward and self.microbatches > 1:
            raise ValueError(
                "`microbatches` adds up whole gradients, which `in_backward` never "
                "holds. Leave one out, or accumulate with `MultiSteps`."
            )
        if self.per_example and (self.in_backward or self.rows):
            raise ValueError(
                "`per_example` gives the optimizer each example's whole gradient, so it"
                " cannot be used with `in_backward` or `rows`."
            )

    def __call__(
        self, model: PyTree, layers: Layers, inputs: Inputs
    ) -> tuple[Array, tuple[Layers, Any]]:
        """The value, the layers' next state, and `aux`."""
        value, others = self.results(model, layers, inputs)
        if isinstance(self.fn, SumOfSquares):
            value = half_square(value)
        if isinstance(value, list | tuple | dict):
            raise TypeError(
                f"`loss` must return an array, but returned a {type(value).__name__}. "
                "Join several losses with `jnp.stack`, and residuals with "
                "`SumOfSquares`."
            )
        if self.mix is not None:
            value = jnp.sum(value * self.mix.astype(value.dtype))
        if jnp.shape(value) != ():
            raise TypeError(
                f"`loss` must return a scalar, but returned shape {jnp.shape(value)}. "
                "If it has one for each example, take their mean. If for each member "
                "of an ensemble, take their sum, or map the step with `filter_vmap`. "
                "For several losses, start a Chain with a combiner, such as ConFIG."
            )
        return jnp.asarray(value), others

    def results(
        self, model: PyTree, layers: Layers, inputs: Inputs
    ) -> tuple[Any, tuple[Layers, Any]]:
        """Likewise, with the residuals or the several losses in place of the value."""
        is_stateful, variables = is_layers(layers), None
        # Copies, since a State is spent once it is set.
        given, (args, kwargs) = jax.tree.map(lambda x: x, (layers, inputs))
        is_squares = isinstance(self.fn, SumOfSquares)
        fn = self.fn._results if isinstance(self.fn, SumOfSquares) else self.fn
        try:
            if isinstance(given, Variables):
                result, variables = given.call(fn, model, *args, **kwargs)
            else:
                result = fn(model, *args, *[given] * is_stateful, **kwargs)
        except TypeError as error:
            if is_stateful and _takes(self.fn, args, kwargs):
                raise TypeError(
                    "`model` is a pair `(model, eqx.nn.State)`, so `loss` must take the"
                    " state as its last positional argument, and return `value, state`."
                ) from error
            raise
        names = ["value"] + ["state"] * is_stateful + ["aux"] * self.has_aux
        if not isinstance(result, tuple) or (is_squares and len(names) == 1):
            result = (result,)
        parts: dict[str, Any] = dict(zip(names, result, strict=False))
        value, new = parts.get("value"), parts.get("state")
        if len(result) != len(names) or is_stateful != is_layers(new):
            raise TypeError(
                f"`loss` must return `{', '.join(names)}`. It returns `state` if "
                "`model` is a pair `(model, eqx.nn.State)`, and `aux` with "
                "`has_aux=True`."
            )
        if layers is not None:
            # One bad batch would spoil running statistics for ever.
            new = new if is_stateful else variables
            new = _either(all_finite(trainable(lax.stop_gradient(new))), new, layers)
        if isinstance(self.fn, SumOfSquares):
            value = self.fn._softened(value)
        return value, (new, parts.get("aux"))


class Evaluation(NamedTuple):
    """What a batch says about a model.

    Attributes:
        grads: Of the scaled loss, conjugated. With `per_example`, one for each.
        mean: The gradient of `value`, likewise scaled.
        extra: Further extra arguments for the stages.
        losses: If there are several, of which `value` is the sum. `grads` then has the
            gradient of each.
    """

    value: Array
    layers: Layers
    aux: Any
    grads: PyTree
    mean: PyTree
    extra: dict[str, Any]
    losses: Array | None = None


def _either(pred: Array, new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: jnp.where(pred, x, y), new, old)


def times(value: Array, factor: Array) -> Array:
    return widen(value) * factor.astype(working_dtype(value))


class BatchLoss(eqx.Module):
    """The loss on one whole batch, as a function of the model."""

    loss: Loss
    layers: Layers
    inputs: Inputs

    def __check_init__(self) -> None:
        loose = any(map(is_layers, jax.tree.leaves(self.inputs, is_layers)))
        if self.loss.per_example and (loose or self.layers is not None):
            raise ValueError(
                "`per_example` cannot be used with an `eqx.nn.State` or with NNX "
                "variables, which mix the examples. Use a layer without one, such as "
                "`GroupNorm`."
            )
        if self.loss.microbatches > 1 and loose:
            raise ValueError(
                "An `eqx.nn.State` among the step's arguments would not pass from one "
                "microbatch to the next. Give the step the pair `(model, state)` as its"
                " model, and have `loss` return `value, state`."
            )

    def __call__(self, model: PyTree) -> Array:
        loss, n = self.loss, self.loss.microbatches
        if loss.per_example:
            values = map_examples(lambda x: loss(model, None, x)[0], self.inputs, n)
            return values.mean()
        if n == 1:
            return loss(model, self.layers, self.inputs)[0]
        # Wide, so that a stage that differentiates this sums in float32.
        weights = trainable(model)
        wide = each(widen, weights)

        def add(layers: Any, inputs: Inputs, share: Array) -> tuple[Any, Array]:
            narrow = eqx.combine(each(cast_like, wide, weights), model)
            value, (new, _) = loss(narrow, layers, inputs)
            return _either(share > 0, lax.stop_gradient(new), layers), value

        pieces = Microbatches(self.inputs, n, loss.weight)
        return pieces.joined(pieces.scan(add, self.layers)[1])

    def residuals(self, model: PyTree) -> PyTree:
        """Those of a `SumOfSquares`, scaled for a mean over microbatches."""
        loss, n = self.loss, self.loss.microbatches
        if n == 1:
            return loss.results(model, self.layers, self.inputs)[0]

        def add(layers: Any, inputs: Inputs, share: Array) -> tuple[Any, PyTree]:
            found, (new, _) = loss.results(model, layers, inputs)
            layers = _either(share > 0, lax.stop_gradient(new), layers)
            return layers, each(lambda r: times(r, jnp.sqrt(share)), found)

        return Microbatches(self.inputs, n, loss.weight).scan(add, self.layers)[1]

    def summed(self, model: PyTree) -> "BatchLoss":
        """For a loss that returns a vector, the objective that is its sum."""
        arguments = model, self.layers, self.inputs
        found, _ = eqx.filter_eval_shape(self.loss.results, *arguments)
        is_vector = isinstance(found, jax.ShapeDtypeStruct) and found.ndim == 1
        if not is_vector or isinstance(self.loss.fn, SumOfSquares):
            return self  # and the stage says what it needs
        return self._mixed(jnp.ones(found.shape))

    def _mixed(self, mix: Array) -> "BatchLoss":
        return dataclasses.replace(self, loss=dataclasses.replace(self.loss, mix=mix))

    def evaluate(
        self, model: PyTree, paths: Container[KeyPath], scale: Array | None
    ) -> Evaluation:
        """The loss, and the gradient of `scale` times it for the leaves at `paths`."""
        if self.loss.mix is None:
            return self._evaluated(model, paths, scale)

        def one(mix: Array) -> tuple[Array, PyTree, Packed]:
            found = self._mixed(mix)._evaluated(model, paths, scale)
            weight = {name: x for name, x in found.extra.items() if name == "weight"}
            return found.value, found.grads, pack((found.layers, found.aux, weight))

        # Only the backward pass depends on the mix, so the forward one runs once.
        apart = jax.vmap(one, out_axes=(0, 0, None))
        losses, grads, shared = apart(jnp.diag(self.loss.mix))
        layers, aux, extra = shared.unpack()
        total = each(lambda g: widen(g).sum(0), grads)
        return Evaluation(losses.sum(), layers, aux, grads, total, extra, losses)

    def _evaluated(
        self, model: PyTree, paths: Container[KeyPath], scale: Array | None
    ) -> Evaluation:
        loss, free, rest = self.loss, only(model, paths), without(model, paths)

        def gradient(layers: Any, inputs: Inputs, factor: Array | None) -> Any:
            def scaled(free: PyTree) -> tuple[Array, Any]:
                value, others = loss(eqx.combine(free, rest), layers, inputs)
                result = value if factor is None else times(value, factor)
                return result, (value, *others)

            grads, results = jax.grad(scaled, has_aux=True)(free)
            return jax.tree.map(jnp.conj, grads), *results

        if loss.per_example:
            grads, values, _, aux = map_examples(
                lambda inputs: gradient(None, inputs, scale),
                self.inputs,
                loss.microbatches,
            )
            mean = each(lambda g: widen(g).mean(0), grads)
            return Evaluation(values.mean(), None, aux, grads, mean, {})
        if loss.microbatches > 1:
            return self._accumulated(gradient, free, scale)
        grads, value, layers, aux = gradient(self.layers, self.inputs, scale)
        given = loss.weight
        extra = {} if given is None else {"weight": weigh(given, self.inputs)}
        return Evaluation(value, layers, aux, grads, grads, extra)

    def _accumulated(
        self, gradient: Callable[..., Any], free: PyTree, scale: Array | None
    ) -> Evaluation:
        pieces = Microbatches(self.inputs, self.loss.microbatches, self.loss.weight)
        unit = jnp.ones((), jnp.float32) if scale is None else scale

        def add(carry: Any, inputs: Inputs, share: Array) -> tuple[Any, Any]:
            total, layers = carry
            # The share goes on the loss. What is left is a plain sum, out of whose loop
            # XLA can move the devices' all-reduce.
            factor = share * unit.astype(share.dtype)
            grads, value, new, aux = gradient(layers, inputs, factor)
            total = each(lambda x, g: x + cast_like(g, x), total, grads)
            size = norm(grads).astype(share.dtype) / factor
            return (total, _either(share > 0, new, layers)), ((value, aux), size)

        start = each(zeros_like, free), self.layers
        (grads, layers), (rows, sizes) = pieces.scan(add, start)
        value, aux = pieces.joined(rows)
        extra: dict[str, Any] = {
            "microbatches": {
                "shares": pieces.shares,
                "weight": pieces.weight,
                "norms": sizes,
                "norm": norm(grads).astype(sizes.dtype) / unit.astype(sizes.dtype),
            }
        }
        if self.loss.weight is not None:
            extra["weight"] = pieces.weight
        return Evaluation(value, layers, aux, grads, grads, extra)
