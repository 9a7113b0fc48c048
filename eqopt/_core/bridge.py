"""Optax's transformations as optimizers, and the other way round."""

from typing import Any, ClassVar, TypeAlias, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from .._typing import PyTree, checked
from ..tree._params import map_param_trees
from .arrays import cast_like, place_with, widen, working_dtype
from .call import Call
from .optimizer import AbstractOptimizer, AbstractStage
from .trees import each, is_none, leaves, only

OptaxLike: TypeAlias = optax.GradientTransformation | optax.MultiSteps
OptimizerLike: TypeAlias = AbstractOptimizer[Any] | OptaxLike


def _plugged(tree: PyTree, hole: Any) -> PyTree:
    return jax.tree.map(lambda x: hole if x is None else x, tree, is_leaf=is_none)


class FromOptax(AbstractStage[Any]):
    """An Optax transformation, with its own state. See `from_optax`."""

    tx: optax.GradientTransformation = eqx.field(static=True)

    flattenable: ClassVar[bool] = True  # as in Optax, that is the user's word
    _descends: ClassVar[bool | None] = None
    _reduces_examples: ClassVar[bool] = True  # as DP-SGD does

    def _hole(self, weights: PyTree) -> optax.MaskedNode | None:
        """`None`, unless the transformation takes that for a weight, as GaLore does."""
        try:
            jax.eval_shape(self.tx.init, weights)
        except AttributeError:
            return optax.MaskedNode()

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> Any:
        weights = jax.tree.map(widen, params)
        state = self.tx.init(_plugged(weights, self._hole(weights)))
        own = leaves(weights)

        def place(path: Any, x: Array) -> Array:
            tails = (path[n:] for n in range(len(path) + 1))
            weight = next((own[tail] for tail in tails if tail in own), None)
            if weight is None or not eqx.is_inexact_array(x):
                return x
            return place_with(x, weight)

        return jax.tree.map_with_path(place, state)

    def _apply(
        self, grads: PyTree, state: Any, params: PyTree, call: Call
    ) -> tuple[PyTree, Any]:
        def fill(weight: Array, grad: Array | None) -> Array:
            dtype = working_dtype(weight)
            return jnp.zeros_like(weight, dtype) if grad is None else grad.astype(dtype)

        extra = call.extra_for(params)
        if extra.get("grad") is not None:
            extra["grad"] = each(fill, params, extra["grad"])
        weights = jax.tree.map(widen, params)
        full, seen = _plugged((each(fill, params, grads), weights), self._hole(weights))
        updates, new = optax.with_extra_args_support(self.tx).update(
            full, state, seen if call.has_params else None, **extra
        )
        updates, given = each(lambda _, x: x, params, updates), leaves(grads)
        if len(given) < len(leaves(params)):
            # Optax cannot skip a leaf, so undo what the zeros did to its state.
            new = map_param_trees(
                self.tx.init,
                lambda tree, old: jax.tree.map_with_path(
                    lambda path, x, y: x if path in given else y, tree, old
                ),
                new,
                state,
            )
        return call.emit(only(updates, given), params), jax.tree.map(
            cast_like, new, state
        )


@checked
def from_optax(tx: OptaxLike) -> AbstractOptimizer[Any]:
    """Make an optimizer of an Optax transformation.

    It then takes a model as it is, works in float32 for 16-bit weights, and has `step`.
    Wrappers and combinators do this themselves to a transformation they are given.

    Examples:
        >>> import jax.numpy as jnp, optax, eqopt
        >>> opt, w = eqopt.from_optax(optax.sgd(0.5)), jnp.ones(2)
        >>> print(opt.step(w, w, opt.init(w))[0])
        [0.5 0.5]
    """
    if isinstance(tx, optax.MultiSteps):
        tx = optax.GradientTransformationExtraArgs(tx.init, cast(Any, tx.update))
    return FromOptax(tx)


@checked
def to_optax(opt: AbstractOptimizer[Any]) -> optax.GradientTransformationExtraArgs:
    """Make an Optax transformation of an optimizer, for libraries that expect one.

    Examples:
        >>> import jax.numpy as jnp, optax, eqopt
        >>> tx = optax.chain(optax.clip(1.0), eqopt.to_optax(eqopt.SGD(0.5)))
        >>> w = jnp.array([4.0, -4.0])
        >>> print(tx.update(w, tx.init(w))[0])
        [-0.5  0.5]
    """

    # Plain functions, since clients hash them and a Module of arrays has no hash.
    def init(params: PyTree) -> PyTree:
        return opt.init(params)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, PyTree]:
        return opt.update(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(init, update)


def as_optimizer(x: OptimizerLike) -> AbstractOptimizer[Any]:
    """What wrappers and tools do to the optimizer that they are given."""
    if isinstance(x, AbstractOptimizer):
        return x
    if isinstance(x, OptaxLike):
        return from_optax(x)
    if isinstance(x, type) or callable(x):
        name = getattr(x, "__name__", type(x).__name__)
        raise TypeError(
            f"Expected an optimizer, but got {name} itself. Pass an instance, such as "
            "`eqopt.Adam(1e-3)` or `optax.adam(1e-3)`."
        )
    raise TypeError(
        f"Expected an optimizer or an Optax transformation, but got {type(x).__name__}."
        " A wrapper's first argument is its `inner` optimizer, and `Chain` takes its "
        "stages one by one."
    )
