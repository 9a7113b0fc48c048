import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Int, UInt32

from .._bases.wrapper import AbstractWrapper
from .._core.arrays import working_dtype
from .._core.bridge import as_optimizer
from .._core.call import Call
from .._core.fields import Size
from .._core.optimizer import AbstractOptimizer, AbstractStage
from .._core.state import AbstractState, increment, zero_count
from .._core.trees import ancestor, dotted, leaves, nodes
from .._core.walk import Part
from .._typing import KeyPath, PyTree
from .._wrappers.multi_steps import MultiStepsState
from ..tree._params import map_param_trees
from .codec import Stored, compress, is_compressed, is_quantized, load, store
from .rounding import fold, salt_words

# States that start at zero but then hold the weights, to subtract or to restore them.
_EXACT = optax.ScaleByLBFGSState | optax.contrib.SAMState


class CompressedState(AbstractState):
    """The state of `CompressState`, whose rounding comes from `count` and `key`."""

    count: Int[Array, ""]
    key: UInt32[Array, "2"]
    inner_state: Any


def _dtype_name(dtype: Any) -> Any:
    return jnp.dtype(dtype).name if isinstance(dtype, type | jnp.dtype) else dtype


class CompressState(AbstractWrapper[CompressedState]):
    r"""Keep the large, weight-shaped arrays of `inner`'s state in 16 or 8 bits.

    Each stage reads its state as float32, steps with the unrounded values, and rounds
    what it stores at random, so that a slowly decaying average still decays. Counts,
    factors, preconditioners, copies of the weights and complex arrays stay as they are.

    In int8, a group of values shares a scale $s$, and $x \approx s\,c\,|c|$. The code
    $c$ runs from -127 to 127, or in a group without negative values from 0 to 255; a
    positive value there never becomes zero. After *FlashOptim: Optimizers for Memory
    Efficient Training*, arXiv 2602.23349.

    Args:
        inner: An optimizer or an Optax transformation.
        dtype: `"bfloat16"` or `"int8"`.
        group_size: How many values share a scale in int8.
        min_size: Arrays with fewer elements are not compressed.
        seed: Used unless `init` is given a `key`.

    Examples:
        >>> import jax, jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.CompressState(eqopt.AdamW(1e-3), "int8"), jnp.ones((64, 64))
        >>> sum(x.nbytes for x in jax.tree.leaves(opt.init(w).inner_state.mu)) / w.size
        1.0625
    """

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)
    dtype: Literal["bfloat16", "int8"] = eqx.field(converter=_dtype_name, static=True)
    group_size: Size = eqx.field(default=32, static=True)
    _: KW_ONLY
    min_size: Size = eqx.field(default=1024, static=True)
    seed: int = eqx.field(default=0, static=True)

    def _compress(self, x: Any) -> Stored:
        is_wide = eqx.is_array(x) and x.dtype in (jnp.float32, jnp.float64)
        if not is_wide or x.ndim == 0 or x.size < self.min_size:
            return x
        return compress(x, self.dtype, self.group_size)

    def _compress_accumulators(self, state: PyTree) -> PyTree:
        def visit(node: Any) -> Any:
            if not isinstance(node, MultiStepsState):
                return node
            return dataclasses.replace(
                node,
                acc_grads=jax.tree.map(self._compress, node.acc_grads),
                inner_opt_state=self._compress_accumulators(node.inner_opt_state),
            )

        stops = MultiStepsState | CompressedState
        return jax.tree.map(visit, state, is_leaf=lambda x: isinstance(x, stops))

    def _pushed(self, salt: Array | None) -> AbstractOptimizer[Any]:
        """`inner`, with a codec around each stage and so inside any `cond`."""
        numbers = itertools.count()

        def stops(x: Any) -> bool:
            return _is_stage(x) or isinstance(x, CompressState)

        def wrap(x: Any) -> Any:
            if not _is_stage(x):
                return x
            own = None if salt is None else fold(salt, next(numbers))
            return _Coded(x, self._compress, own)

        return jax.tree.map(wrap, self.inner, is_leaf=stops)

    def _init(
        self, params: PyTree, model: PyTree, key: Array | None
    ) -> CompressedState:
        inner_state = self._pushed(None)._init(params, model, key)
        inner_state = self._compress_accumulators(inner_state)
        return CompressedState(zero_count(), salt_words(key, self.seed), inner_state)

    def _apply(
        self, grads: PyTree, state: CompressedState, params: PyTree, call: Call
    ) -> tuple[PyTree, CompressedState]:
        inner = self._pushed(fold(*state.key, state.count, "state"))
        results, inner_state = inner._apply(grads, state.inner_state, params, call)
        return results, CompressedState(increment(state.count), state.key, inner_state)

    def _parts(
        self, state: CompressedState, params: PyTree, model: PyTree
    ) -> Sequence[Part]:
        return [Part(self.inner, state.inner_state, params)]


def _is_stage(x: Any) -> bool:
    """Whether `x` does work of its own, as Muon does beside its fallback."""
    if not isinstance(x, AbstractOptimizer) or isinstance(x, AbstractWrapper):
        return False
    return isinstance(x, AbstractStage) or x._descends is True


class _Coded(AbstractWrapper[Any]):
    """A stage that is given its state in full, and whose result is compressed again."""

    inner: AbstractOptimizer[Any]
    compress: Callable[[Any], Stored]
    salt: Array | None

    def _map(self, fn: Callable[..., Any], state: PyTree, *rest: PyTree) -> PyTree:
        """Call `fn(tree number, path in the model, ...)` on the model-like arrays."""
        numbers = itertools.count()

        def on_tree(*trees: PyTree) -> PyTree:
            number = next(numbers)
            return jax.tree.map_with_path(
                lambda *args: fn(number, *args), *trees, is_leaf=is_quantized
            )

        def init(params: PyTree) -> PyTree:
            return self.inner._init(params, params, None)

        return map_param_trees(init, on_tree, state, *rest, summaries=False)

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> Any:
        state, weights = self.inner._init(params, model, key), leaves(params)
        if any(isinstance(node, _EXACT) for node in nodes(state).values()):
            return state

        def shrink(_: int, path: KeyPath, x: Any, is_copy: bool) -> Stored:
            owner = ancestor(path, weights)
            if is_copy or owner is None or not eqx.is_array(x):
                return x
            return self.compress(x) if x.shape == weights[owner].shape else x

        copies = _depends(lambda params: self.inner._init(params, model, key), params)
        return self._map(shrink, state, copies)

    def _apply(
        self, grads: PyTree, state: Any, params: PyTree, call: Call
    ) -> tuple[PyTree, Any]:
        weights, given = leaves(params), leaves(grads)

        def read(_: int, path: KeyPath, stored: Stored) -> Array:
            owner = ancestor(path, weights)
            dtype = jnp.float32 if owner is None else working_dtype(weights[owner])
            return load(stored, jnp.finfo(dtype).dtype)  # only real arrays are coded

        def write(number: int, path: KeyPath, x: Array, old: Stored) -> Stored:
            if not is_compressed(old):
                return x
            if ancestor(path, given) is None:
                return old
            assert self.salt is not None
            return store(x, old, fold(self.salt, f"{number}.{dotted(path)}"))

        results, new = self.inner._apply(grads, self._map(read, state), params, call)
        return results, self._map(write, new, state)

    def _parts(self, state: Any, params: PyTree, model: PyTree) -> Sequence[Part]:
        return [Part(self.inner, state, params)]


def _depends(init: Callable[[PyTree], PyTree], params: PyTree) -> PyTree:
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
