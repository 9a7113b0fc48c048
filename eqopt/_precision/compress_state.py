import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from .._bases.rule import AbstractLeafwise
from .._fields.checked import Size
from .._numerics.arrays import working_dtype
from .._numerics.memory import fetched, is_on_host, offloaded
from .._numerics.rounding import fold, salt_words
from .._numerics.trees import dotted, leaves, quoted
from .._optax.bridge import as_optimizer
from .._optax.states import must_stay_exact, needs_eight_bits
from .._protocol.call import Call
from .._protocol.optimizer import AbstractAround, AbstractOptimizer
from .._protocol.slots import Slot, slots, states_in
from .._protocol.state import (
    AbstractState,
    Random,
    Role,
    fields_of,
    increment,
    zero_count,
)
from .._protocol.traits import is_stage
from .._protocol.walk import Child
from .._typing import OptState, Params, PyTree, Updates
from .codec import Stored, compress, is_compressed, is_quantized, load, store
from .quantized import Quantized


class CompressedState(AbstractState):
    """The state of `CompressState`, whose rounding comes from `count` and `key`."""

    count: Random
    key: Random
    inner_state: OptState


def _dtype_name(dtype: Any) -> Any:
    return jnp.dtype(dtype).name if isinstance(dtype, type | jnp.dtype) else dtype


class CompressState(AbstractAround[CompressedState]):
    r"""Quantize the optimizer state to 16, 8 or 4 bits, as in 8-bit Adam.

    The large, parameter-shaped arrays in the state of `inner` are compressed. Each
    stage reads its state as float32, steps with the unrounded values, and rounds what
    it stores stochastically, so that a slowly decaying average still decays. Counts,
    factors, preconditioners, copies of the weights, complex arrays and fields that are
    declared `Precise` stay as they are.

    In int8, a group of values shares a scale $s$, and $x \approx s\,c\,|c|$. The code
    $c$ runs from -127 to 127, or in a group without negative values from 0 to 255; a
    positive value there never becomes zero. After *FlashOptim: Optimizers for Memory
    Efficient Training*, arXiv 2602.23349.

    In int4, $x \approx s\,c\,(|c| + 3)$ with $c$ from -7 to 7. A group without negative
    values has 15 levels, each about $\sqrt 2$ times the last, and smaller values count
    as the lowest. An array whose rows have an odd length gets int8. A state that is
    declared `Sensitive`, such as Lion's or AMSGrad's, is refused.

    Integer codes carry no derivative, so a hypergradient needs bfloat16.

    Args:
        inner: An optimizer or an Optax transformation.
        dtype: `"bfloat16"`, `"int8"` or `"int4"`.
        group_size: How many values share a scale in int8 and int4.
        min_size: Arrays with fewer elements are not compressed.
        seed: The seed of the stochastic rounding, used unless `init` is given a `key`.

    Examples:
        >>> import jax, jax.numpy as jnp, eqopt
        >>> opt = eqopt.CompressState(eqopt.AdamW(1e-3), "int8")
        >>> w = jnp.ones((64, 64))
        >>> sum(x.nbytes for x in jax.tree.leaves(opt.init(w).inner_state.mu)) / w.size
        1.0625
    """

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)
    dtype: Literal["bfloat16", "int8", "int4"] = eqx.field(
        converter=_dtype_name, static=True
    )
    group_size: Size = eqx.field(default=32, static=True)
    _: KW_ONLY
    min_size: Size = eqx.field(default=1024, static=True)
    seed: int = eqx.field(default=0, static=True)

    flattenable: ClassVar[bool] = True

    @property
    def gives_step(self) -> bool:
        return self.inner.gives_step

    def _compress(self, x: Any) -> Stored:
        is_wide = eqx.is_array(x) and x.dtype in (jnp.float32, jnp.float64)
        if not is_wide or x.ndim == 0 or x.size < self.min_size:
            return x
        return compress(x, self.dtype, self.group_size)

    def _compress_in_place(self, x: Any) -> Stored:
        """In the memory that `x` is in."""
        stored = self._compress(fetched(x))
        return offloaded(stored) if is_on_host(x) else stored

    def _compress_accumulators(self, state: OptState) -> OptState:
        """Those of the wrappers, which read and write a compressed one themselves."""

        def visit(node: Any) -> Any:
            if isinstance(node, CompressedState) or not isinstance(node, AbstractState):
                return node
            inner = fields_of(node, Role.INNER).items()
            new = {name: self._compress_accumulators(x) for name, x in inner}
            for name, tree in fields_of(node, Role.ACCUMULATOR).items():
                new[name] = jax.tree.map(self._compress_in_place, tree)
            return dataclasses.replace(node, **new)

        return jax.tree.map(
            visit, state, is_leaf=lambda x: isinstance(x, AbstractState)
        )

    def _pushed(self, salt: Array | None) -> AbstractOptimizer[Any]:
        """`inner`, with a codec around each stage and so inside any `cond`."""
        numbers = itertools.count()

        def stops(x: Any) -> bool:
            return is_stage(x) or isinstance(x, CompressState)

        def wrap(x: Any) -> Any:
            if not is_stage(x):
                return x
            own = None if salt is None else fold(salt, next(numbers))
            return _Coded(x, self._compress, own)

        return jax.tree.map(wrap, self.inner, is_leaf=stops)

    def _init(
        self, params: Params, model: PyTree, key: Array | None
    ) -> CompressedState:
        inner_state = self._pushed(None)._init(params, model, key)
        inner_state = self._compress_accumulators(inner_state)
        return CompressedState(zero_count(), salt_words(key, self.seed), inner_state)

    def _apply(
        self, grads: Updates, state: CompressedState, params: Params, call: Call
    ) -> tuple[PyTree, CompressedState]:
        inner = self._pushed(fold(*state.key, state.count, "state"))
        results, inner_state = inner._apply(grads, state.inner_state, params, call)
        return results, CompressedState(increment(state.count), state.key, inner_state)

    def _children(
        self, state: CompressedState, params: Params, model: PyTree
    ) -> Sequence[Child]:
        return [Child(self.inner, state.inner_state, params)]


class _Coded(AbstractAround[Any]):
    """A stage that is given its state in full, and whose result is compressed again."""

    inner: AbstractOptimizer[Any]
    compress: Callable[[Any], Stored]
    salt: Array | None

    @property
    def gives_step(self) -> bool:
        return self.inner.gives_step

    def _init(self, params: Params, model: PyTree, key: Array | None) -> OptState:
        state, weights = self.inner._init(params, model, key), leaves(params)
        owners = states_in(state)
        if any(map(must_stay_exact, owners.values())):
            return state

        def shrink(slot: Slot, is_copy: bool) -> Stored:
            x, is_safe = slot.value, slot.declared.is_compressible
            if callable(is_safe):
                is_safe = is_safe(owners[slot.owner or ()])
            if is_copy or slot.leaf is None or not is_safe:
                return x
            if jnp.shape(x) != weights[slot.leaf].shape:
                return x
            stored, owner = self.compress(x), owners.get(slot.owner or ())
            least = 8 if needs_eight_bits(owner) else slot.declared.least_bits
            if isinstance(stored, Quantized) and stored.bits < least:
                raise ValueError(
                    f'CompressState: the noise of "int4" would ruin {quoted(slot.path)}'
                    f' of {type(owner).__name__}. Use "int8" for this optimizer.'
                )
            return stored

        copies = _depends(lambda params: self.inner._init(params, model, key), params)
        arrays = map(shrink, slots(state, params), jax.tree.leaves(copies))
        return jax.tree.structure(state).unflatten(arrays)

    def _apply(
        self, grads: Updates, state: OptState, params: Params, call: Call
    ) -> tuple[PyTree, OptState]:
        weights, given = leaves(params), leaves(grads)
        numbers = defaultdict(itertools.count)

        def is_coded(slot: Slot) -> bool:
            is_allowed = slot.leaf is not None and slot.declared.is_compressible
            return bool(is_allowed) and is_compressed(slot.value)

        def read(slot: Slot) -> Array:
            if slot.leaf is None or not is_coded(slot):
                return slot.value
            dtype = working_dtype(weights[slot.leaf])
            return load(slot.value, jnp.finfo(dtype).dtype)  # coded arrays are real

        def write(slot: Slot, x: Array, twin: Array) -> Stored:
            if slot.leaf is None or not is_coded(slot):
                return x
            if slot.leaf not in given:
                return slot.value
            assert self.salt is not None
            # Numbered within the leaf, so that no other leaf's presence matters.
            salt = fold(self.salt, f"{next(numbers[slot.leaf])}.{dotted(slot.leaf)}")
            return store(x, slot.value, salt, twin)

        def run(olds: Iterable[Slot]) -> tuple[PyTree, list[Array]]:
            wide = structure.unflatten(map(read, olds))
            results, new = self.inner._apply(grads, wide, params, call)
            return results, jax.tree.leaves(new)

        olds = slots(state, params, is_quantized)
        structure = jax.tree.structure(state, is_quantized)
        results, news = run(olds)
        twins = news
        if isinstance(self.inner, AbstractLeafwise) and any(
            is_quantized(slot.value) for slot in olds
        ):
            # Codes need a pass for their scales first. XLA would have it write the new
            # state in float32, where computing that twice moves half as many bytes.
            again = jax.make_jaxpr(lambda: run(map(_behind_barrier, olds))[1])()
            if not again.effects:
                twins = jax.core.eval_jaxpr(again.jaxpr, again.consts)
        return results, structure.unflatten(map(write, olds, news, twins))

    def _children(self, state: Any, params: Params, model: PyTree) -> Sequence[Child]:
        return [Child(self.inner, state, params)]


def _behind_barrier(slot: Slot) -> Slot:
    """The same, but XLA does not know that, and so shares no work on it."""
    if not is_quantized(slot.value):
        return slot
    return slot._replace(value=jax.lax.optimization_barrier(slot.value))


def _depends(init: Callable[[PyTree], PyTree], params: Params) -> PyTree:
    """For each array of a fresh state, whether it was made from the weights' values.

    Differentiation tells without computing: the others' tangents are symbolic zeros.
    """
    found = []

    @jax.custom_jvp
    def watch(*trees: PyTree) -> tuple[()]:
        return ()

    def record(_: Any, tangents: tuple[PyTree, ...]) -> tuple[tuple[()], tuple[()]]:
        found.append(jax.tree.map(lambda t: type(t) is not SymbolicZero, tangents[0]))
        return (), ()

    def differentiate(*arguments: PyTree) -> Any:
        return jax.jvp(lambda w, x: watch(init(w), x), arguments, arguments)

    watch.defjvp(record, symbolic_zeros=True)
    jax.eval_shape(differentiate, params, 0.0)  # so that the rule runs without weights
    return found[0]
