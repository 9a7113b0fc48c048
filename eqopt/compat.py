"""eqopt's wrappers under Optax's names, with its arguments and its types.

A program that uses these wrappers of Optax's switches by changing its import.

Examples:
    >>> import jax.numpy as jnp, optax
    >>> from eqopt.compat import masked
    >>> init, update = masked(optax.scale(2.0), [True, False])
    >>> grads = [jnp.ones(1), jnp.ones(1)]
    >>> print(*update(grads, init(grads))[0])
    [2.] [1.]
"""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike
from optax import (
    ApplyIfFiniteState,
    ConditionallyMaskState,
    ConditionallyTransformState,
    MaskedState,
    MultiStepsState,
)

from ._model.masks import Mask, chosen
from ._numerics.trees import leaves, only, trainable
from ._optax.bridge import OptimizerLike, to_optax
from ._protocol.optimizer import AbstractOptimizer
from ._typing import KeyPath, PyTree, checked, promoting
from ._wrappers import apply_if_finite as _finite
from ._wrappers import conditional as _conditional
from ._wrappers import masked as _masked
from ._wrappers import multi_steps as _multi_steps
from ._wrappers.conditional import ConditionFn
from ._wrappers.flatten import Flatten
from ._wrappers.skip import (
    ShouldSkipUpdateFunction,
    skip_large_updates,
    skip_not_finite,
)

__all__ = [
    "ApplyIfFiniteState",
    "ConditionFn",
    "ConditionallyMaskState",
    "ConditionallyTransformState",
    "MaskedNode",
    "MaskedState",
    "MaybeUpdateState",
    "MultiSteps",
    "MultiStepsState",
    "ShouldSkipUpdateFunction",
    "apply_if_finite",
    "conditionally_mask",
    "conditionally_transform",
    "flatten",
    "masked",
    "maybe_update",
    "skip_large_updates",
    "skip_not_finite",
]

MaskedNode: type[None] = type(None)
"""What stands in a state for a leaf that is masked out: `MaskedNode()` is `None`."""

MaybeUpdateState: type[optax.ConditionallyTransformState] = ConditionallyTransformState
"""The state of `maybe_update`."""


def _arrays(tree: PyTree, numbers: Any = float | complex) -> PyTree:
    """Optax takes Python numbers for arrays. In a Module they stay settings."""
    return jax.tree.map(
        lambda x: jnp.asarray(x) if isinstance(x, numbers) else x,
        tree,
        is_leaf=lambda x: isinstance(x, eqx.Module),
    )


@promoting
def _as_wide_as(grads: PyTree, tree: PyTree) -> PyTree:
    """Promote `tree`, so that what takes its dtypes does not round the gradients."""
    given = leaves(trainable(grads))

    def promote(path: KeyPath, x: Any) -> Any:
        if path not in given or not eqx.is_inexact_array(x):
            return x
        return x.astype(jnp.promote_types(x.dtype, given[path].dtype))

    return jax.tree.map_with_path(promote, tree)


def _transformation(
    opt: AbstractOptimizer[Any], ours: Any = None, theirs: Any = None
) -> optax.GradientTransformationExtraArgs:
    """`opt`, with the named tuple `theirs` in place of its state class `ours`."""

    def outward(state: Any) -> Any:
        if ours is None:
            return state
        return theirs(*(getattr(state, name) for name in theirs._fields))

    def init(params: PyTree) -> Any:
        return outward(opt.init(_arrays(params)))

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, Any]:
        updates, state = _arrays(updates), _arrays(state, int | float)
        if ours is not None and isinstance(state, theirs):
            state = ours(**state._asdict())
            if ours is _multi_steps.MultiStepsState:
                state = _multi_steps.with_totals(state)
        params = _as_wide_as(updates, _arrays(params))
        updates, state = opt.update(updates, state, params, **extra_args)
        return updates, outward(state)

    return optax.GradientTransformationExtraArgs(init, update)


def _truths(mask: Mask) -> Mask:
    """Optax also takes 0 and 1 in a mask."""

    def truth(x: Any) -> Any:
        if x is mask and callable(x):
            return lambda params: _truths(x(params))
        return bool(x) if isinstance(x, int | float) else x

    return jax.tree.map(truth, mask)


@checked
def masked(
    inner: OptimizerLike, mask: Mask, *, mask_compatible_extra_args: bool = False
) -> optax.GradientTransformationExtraArgs:
    """`eqopt.Masked`: run `inner` on some parameters, and pass other gradients on.

    Args:
        inner: An Optax transformation or an optimizer.
        mask: A tree of bools, a function from the weights to one, or a selector.
        mask_compatible_extra_args: Whether to mask the extra arguments that have the
            gradients' structure, too.
    """
    opt = _masked.Masked(cast(Any, inner), _truths(mask))
    tx = _transformation(opt, _masked.MaskedState, MaskedState)

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, Any]:
        paths = chosen(opt.mask, _arrays(updates if params is None else params))
        structure = jax.tree.structure(updates)
        extra_args = {
            name: only(x, paths) if jax.tree.structure(x) == structure else x
            for name, x in extra_args.items()
        }
        return tx.update(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(
        tx.init, update if mask_compatible_extra_args else tx.update
    )


@checked
def flatten(inner: OptimizerLike) -> optax.GradientTransformationExtraArgs:
    """`eqopt.Flatten`: run `inner` on all parameters concatenated into one vector."""
    return _transformation(Flatten(inner))


@checked
def apply_if_finite(
    inner: OptimizerLike, max_consecutive_errors: ArrayLike
) -> optax.GradientTransformationExtraArgs:
    """`eqopt.ApplyIfFinite`: skip gradients with inf or NaN, up to a limit in a row."""
    limit = int(min(cast(Any, max_consecutive_errors), jnp.iinfo(jnp.int32).max))
    opt = _finite.ApplyIfFinite(cast(Any, inner), limit)
    return _transformation(opt, _finite.ApplyIfFiniteState, ApplyIfFiniteState)


@checked
def conditionally_mask(
    inner: OptimizerLike,
    should_transform_fn: Callable[..., ArrayLike],
    forward_extra_args: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`eqopt.ConditionallyMask`: run `inner` on some steps, and else give zeros."""
    opt = _conditional.ConditionallyMask(
        cast(Any, inner), should_transform_fn, forward_extra_args
    )
    return _transformation(
        opt, _conditional.ConditionallyMaskState, ConditionallyMaskState
    )


@checked
def conditionally_transform(
    inner: OptimizerLike,
    should_transform_fn: Callable[..., ArrayLike],
    forward_extra_args: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`eqopt.ConditionallyTransform`: run `inner` on some steps, and else pass on."""
    opt = _conditional.ConditionallyTransform(
        cast(Any, inner), should_transform_fn, forward_extra_args
    )
    return _transformation(
        opt, _conditional.ConditionallyTransformState, ConditionallyTransformState
    )


# Not `checked`, so that the warning points at the caller.
def maybe_update(
    inner: OptimizerLike, should_update_fn: Callable[[Array], ArrayLike]
) -> optax.GradientTransformationExtraArgs:
    """Deprecated: the old name of `conditionally_transform`."""
    warnings.warn(
        "`maybe_update` is deprecated: call `conditionally_transform`.",
        DeprecationWarning,
        stacklevel=2,
    )
    return conditionally_transform(inner, should_update_fn)


if TYPE_CHECKING:  # Optax ships no types, which would leave the subclass unknown

    class _OptaxMultiSteps:
        inner_opt: optax.GradientTransformationExtraArgs

        def __init__(self, *args: Any) -> None: ...
        def has_updated(self, state: optax.MultiStepsState) -> Array: ...
        def gradient_transformation(self) -> optax.GradientTransformation: ...

else:  # whatever takes Optax's own must recognise a subclass
    _OptaxMultiSteps = optax.MultiSteps


class MultiSteps(_OptaxMultiSteps):
    """`eqopt.MultiSteps`: accumulate gradients, and run `opt` once on every `k`.

    It has Optax's `has_updated`, `gradient_transformation` and `inner_opt`. Optax's
    state has no field for the accumulated loss, so `value` is that of the last call.
    For the same reason, the extra argument `weight` raises an error.

    Args:
        opt: An Optax transformation or an optimizer.
        every_k_schedule: The number `k` of gradients to accumulate, or a function from
            the number of completed accumulations to `k`.
        use_grad_mean: Whether `opt` gets the mean of the gradients, or their sum.
        should_skip_update_fn: A `ShouldSkipUpdateFunction`.
        accumulator_dtype: The dtype in which real gradients are accumulated.
    """

    @checked
    def __init__(
        self,
        opt: OptimizerLike,
        every_k_schedule: ArrayLike | Callable[[Array], ArrayLike],
        use_grad_mean: bool = True,
        should_skip_update_fn: Callable[..., tuple[ArrayLike, PyTree]] | None = None,
        accumulator_dtype: DTypeLike | None = jnp.float32,
    ):
        options: Any = every_k_schedule, use_grad_mean, should_skip_update_fn
        inner: Any = to_optax(opt) if isinstance(opt, AbstractOptimizer) else opt
        super().__init__(inner, *options)
        self._dtype = accumulator_dtype
        self._tx = _transformation(
            _multi_steps.MultiSteps(cast(Any, opt), *options),
            _multi_steps.MultiStepsState,
            MultiStepsState,
        )

    def init(self, params: PyTree) -> optax.MultiStepsState:
        """The state before the first gradient."""
        state = cast(MultiStepsState, self._tx.init(params))

        def store(x: Array) -> Array:
            if self._dtype is None or jnp.iscomplexobj(x):
                return x
            return x.astype(jax.dtypes.canonicalize_dtype(self._dtype))

        return state._replace(acc_grads=jax.tree.map(store, state.acc_grads))

    def update(
        self,
        updates: PyTree,
        state: optax.MultiStepsState,
        params: PyTree = None,
        **extra_args: Any,
    ) -> tuple[PyTree, optax.MultiStepsState]:
        """Return the updates, which are zero but on every `k`th call, and the state."""
        if extra_args.get("weight") is not None and not extra_args.get("flush"):
            raise ValueError(
                "`compat.MultiSteps` cannot take `weight`: Optax's state has no room "
                "for the window's total. Use `eqopt.MultiSteps`."
            )
        wide = state._replace(acc_grads=_as_wide_as(updates, state.acc_grads))
        updates, new = cast(Any, self._tx.update(updates, wide, params, **extra_args))
        # Optax's users can see that the accumulator is empty between windows.
        acc_grads = jax.tree.map(
            lambda x, old: jnp.where(new.mini_step == 0, 0, x).astype(old.dtype),
            new.acc_grads,
            state.acc_grads,
        )
        return updates, new._replace(acc_grads=acc_grads)
