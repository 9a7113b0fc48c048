"""Optax's transformations as optimizers, and the other way round.

An optimizer inside an Optax chain is a guest of the `FromOptax` around that chain. The
two find each other while tracing, so that the guest sees the stored dtype, and the
tools see the guest.
"""

import contextlib
import contextvars
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array
from wadler_lindig import TextDoc

from .._numerics.arrays import as_operand, cast_like, place_with, working_dtype
from .._numerics.trees import each, is_none, leaves, nodes, only, quoted
from .._protocol.call import Call
from .._protocol.exact import AbstractRounding
from .._protocol.optimizer import AbstractOptimizer, Report
from .._protocol.order import OrderError
from .._protocol.slots import slots, states_in
from .._protocol.starts import all_paused
from .._protocol.state import AbstractState
from .._protocol.traits import within
from .._protocol.walk import Child
from .._protocol.windows import Window
from .._typing import KeyPath, OptState, Params, PyTree, Updates, checked
from .accumulation import ended, windows_in
from .informed import informed
from .nnx import first_state, next_state
from .states import is_private

OptaxLike: TypeAlias = optax.GradientTransformation | optax.MultiSteps
OptimizerLike: TypeAlias = AbstractOptimizer[Any] | OptaxLike

# Extra arguments that the loops pass unasked, for which a stage may have no room.
_OFFERED = {"aux", "flush", "has_batch", "microbatches", "residual_fn", "weight"}


def placeholder() -> PyTree:
    """Optax's leafless stand-in for a model, which its own wrappers recognise."""
    seen = []
    optax.tree_map_params(lambda params: seen.append(params) or (), lambda x: x, ())
    return seen[0]


def _plugged(tree: PyTree, hole: Any) -> PyTree:
    return jax.tree.map(lambda x: hole if x is None else x, tree, is_leaf=is_none)


class _Host(NamedTuple):
    """The stored weights, their reading, and each guest that has made a state."""

    stored: dict[KeyPath, Array]
    model: PyTree
    guests: list[Child]
    grads: dict[KeyPath, Array]


_HOST = contextvars.ContextVar[_Host | None]("host", default=None)


@contextlib.contextmanager
def _hosting(
    params: Params, model: PyTree, grads: Updates = None
) -> Iterator[list[Child]]:
    token = _HOST.set(host := _Host(leaves(params), model, [], leaves(grads)))
    try:
        yield host.guests
    finally:
        _HOST.reset(token)


class _Guest:
    """An optimizer behind Optax's two functions, which clients can hash."""

    def __init__(self, opt: AbstractOptimizer[Any]):
        self.opt = opt

    def _stored(self, params: PyTree) -> PyTree:
        """`params` in their stored dtypes, if a host widened them and it matters."""
        host = _HOST.get()
        rounds = (isinstance(x, AbstractRounding) for x in within(self.opt))
        if host is None or not any(rounds):
            return params
        if not leaves(params).keys() <= host.stored.keys():
            raise ValueError(
                "An Optax wrapper, such as `flatten`, hides the weights' dtypes from "
                "the eqopt optimizer in it, which rounds them. Put the eqopt optimizer "
                "outside the Optax wrapper."
            )
        return jax.tree.map_with_path(
            lambda path, w: w.astype(host.stored[path].dtype), params
        )

    def _informed(self) -> AbstractOptimizer[Any]:
        host = _HOST.get()
        return self.opt if host is None else informed(self.opt, host.model)

    def init(self, params: PyTree) -> OptState:
        state = first_state(self._informed().init(self._stored(params)))
        if (host := _HOST.get()) is not None:
            host.guests.append(Child(self.opt, state, params))
        return state

    def update(
        self,
        updates: Updates,
        state: OptState,
        params: PyTree = None,
        **extra_args: Any,
    ) -> tuple[Updates, OptState]:
        given = (host := _HOST.get()) and host.grads
        if given and any(x is not given.get(p) for p, x in leaves(updates).items()):
            for name in (
                type(x).__name__ for x in within(self.opt) if x.evaluates_loss
            ):
                raise OrderError(
                    f"{name} evaluates the loss itself, and would miss what the Optax "
                    "stages before it do to the gradients. Put them in a `Chain` "
                    "instead of `optax.chain`."
                )
        opt, params = self._informed(), self._stored(params)
        return next_state(lambda x: opt.update(updates, x, params, **extra_args), state)


def _examples(full: Updates, grads: Updates, params: Params) -> Updates:
    """For DP-SGD, which would take the rows of one gradient for examples."""
    given = leaves(grads)
    for path, weight in leaves(params).items():
        if path in given and given[path].ndim == weight.ndim:
            raise ValueError(
                f"DP-SGD needs a gradient for each example, along a leading axis, but "
                f"{quoted(path)} has only one. Use `jax.vmap(jax.grad(loss))`, or "
                "`make_step(..., per_example=True)`."
            )
    size = max([1, *map(len, given.values())])

    def rows(grad: Array, weight: Array) -> Array:
        # An empty batch, as Poisson sampling draws, must still get its noise.
        is_empty = grad.ndim == weight.ndim or not len(grad)
        return jnp.zeros((size, *weight.shape), grad.dtype) if is_empty else grad

    return each(rows, full, params)


class FromOptax(AbstractOptimizer[Any]):
    """An Optax transformation, with its own state. See `from_optax`."""

    tx: optax.GradientTransformation = eqx.field(static=True)

    reads_gradients: ClassVar[bool] = True
    flattenable: ClassVar[bool] = True  # as in Optax, that is the user's word
    descends: ClassVar[bool | None] = None
    takes_stacked: ClassVar[bool | None] = None  # as DP-SGD does

    def _report(self, state: Any, params: Params, model: PyTree) -> Report:
        return Report("Optax")

    def __pdoc__(self, **options: Any) -> TextDoc:
        return TextDoc("from_optax(<a transformation>)")

    def _hole(self, weights: Params, model: PyTree) -> optax.MaskedNode | None:
        """`None`, unless the transformation takes that for a weight, as GaLore does."""
        try:
            with _hosting(weights, model):
                jax.eval_shape(self.tx.init, weights)
        except AttributeError:
            return optax.MaskedNode()

    def _start(self, params: Params, model: PyTree) -> tuple[Any, list[Child]]:
        """Optax's state, and the guests in it."""
        if params is None:  # masks take only the placeholder, and `flatten` only arrays
            with contextlib.suppress(ValueError):
                return self._start(placeholder(), None)
            params = jnp.zeros(1)
        weights = jax.tree.map(as_operand, params)
        weights = _plugged(weights, self._hole(weights, model))
        with _hosting(params, model) as guests:
            return self.tx.init(weights), guests

    def _init(self, params: Params, model: PyTree, key: Array | None) -> Any:
        (state, _), weights = self._start(params, model), leaves(params)
        arrays = (
            place_with(slot.value, weights[slot.leaf])
            if slot.leaf is not None and eqx.is_inexact_array(slot.value)
            else jnp.copy(slot.value)  # or donating the state would delete a user's key
            for slot in slots(state, params)
        )
        return jax.tree.structure(state).unflatten(arrays)

    def _apply(
        self, grads: Updates, state: Any, params: Params, call: Call
    ) -> tuple[PyTree, Any]:
        def fill(weight: Array, grad: Array | None) -> Array:
            dtype = working_dtype(weight)
            return jnp.zeros_like(weight, dtype) if grad is None else grad.astype(dtype)

        extra = call.extra | call.objective_for(self, params)._as_extra()
        takes = inspect.signature(self.tx.update).parameters
        if not any(x.kind is x.VAR_KEYWORD for x in takes.values()):
            extra = {k: x for k, x in extra.items() if k in takes or k not in _OFFERED}
        if extra.get("grad") is not None:
            extra["grad"] = each(fill, params, extra["grad"])
        weights, full = jax.tree.map(as_operand, params), each(fill, params, grads)
        if call.has_params and is_private(state):
            full = _examples(full, grads, params)
        full, seen = _plugged((full, weights), self._hole(weights, call.model))
        flushes = call.extra.get("flush") and self._window(state)
        if flushes:
            if call.extra.get("has_batch", True):
                raise TypeError(
                    "Optax's MultiSteps takes no `flush=True`. Call `eqopt.flush` after"
                    " the step, or use `eqopt.MultiSteps`."
                )
            extra = {k: x for k, x in extra.items() if k not in _OFFERED - {"aux"}}

        def update(state: Any) -> tuple[Updates, Any]:
            with _hosting(params, call.model, full):
                return optax.with_extra_args_support(self.tx).update(
                    full, state, seen if call.has_params else None, **extra
                )

        updates, new = ended(update, state) if flushes else update(state)
        updates, given = each(lambda _, x: x, params, updates), leaves(grads)
        new = jax.tree.map(cast_like, new, state)
        if len(given) < len(leaves(params)):
            # Optax cannot skip a leaf, so undo what the zeros did to its state.
            pairs = zip(slots(state, params), jax.tree.leaves(new), strict=True)
            new = jax.tree.structure(state).unflatten(
                x if old.leaf is None or old.leaf in given else old.value
                for old, x in pairs
            )
            still = leaves(params).keys() - given.keys()
            new = all_paused(new, state, dict.fromkeys(still, True))
        return call.emit(call.multiplied(only(updates, given)), params), new

    def _window(self, state: Any) -> Window | None:
        steps = [x.mini_step for x in windows_in(state)]
        return Window((jnp.stack(steps) > 0).any(), jnp.zeros(())) if steps else None

    def _children(self, state: Any, params: Params, model: PyTree) -> Sequence[Child]:
        if not any(isinstance(x, AbstractState) for x in states_in(state).values()):
            return ()
        parts, actual, paths = [], nodes(state), leaves(params).keys()

        def look() -> None:
            fresh, guests = self._start(params, model)
            places = {id(node): path for path, node in nodes(fresh).items()}
            for guest in guests:
                if id(guest.state) in places and jax.tree.leaves(guest.state):
                    own, seen = actual[places[id(guest.state)]], leaves(guest.params)
                    is_flat = not seen.keys() <= paths
                    part = params if is_flat else only(params, seen)
                    parts.append(Child(guest.optimizer, own, part, is_flat=is_flat))

        jax.eval_shape(look)
        return parts


@checked
def from_optax(tx: OptaxLike) -> AbstractOptimizer[Any]:
    """Convert an Optax transformation to an eqopt optimizer.

    The result takes a model with no filtering, computes in float32 for 16-bit weights,
    and has `step`. Wrappers and combinators convert their Optax arguments
    automatically. `from_optax(to_optax(opt))` is `opt`.

    Examples:
        >>> import jax.numpy as jnp, optax, eqopt
        >>> opt = eqopt.from_optax(optax.sgd(0.5))
        >>> w = jnp.ones(2)
        >>> print(opt.step(w, w, opt.init(w))[0])
        [0.5 0.5]
    """
    if isinstance(tx, optax.MultiSteps):
        tx = optax.GradientTransformationExtraArgs(tx.init, cast(Any, tx.update))
    guest = getattr(tx.init, "__self__", None)
    is_ours = isinstance(guest, _Guest) and tx.update == guest.update
    return cast(_Guest, guest).opt if is_ours else FromOptax(tx)


@checked
def to_optax(opt: AbstractOptimizer[Any]) -> optax.GradientTransformationExtraArgs:
    """Convert an optimizer to an Optax transformation, for libraries that need one.

    Examples:
        >>> import jax.numpy as jnp, optax, eqopt
        >>> tx = optax.chain(optax.clip(1.0), eqopt.to_optax(eqopt.SGD(0.5)))
        >>> w = jnp.array([4.0, -4.0])
        >>> print(tx.update(w, tx.init(w))[0])
        [-0.5  0.5]
    """
    guest: Any = _Guest(opt)
    return optax.GradientTransformationExtraArgs(guest.init, guest.update)


def as_optimizer(x: OptimizerLike) -> AbstractOptimizer[Any]:
    """`x`, or `from_optax(x)`: the `converter` of a field that holds an optimizer."""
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
