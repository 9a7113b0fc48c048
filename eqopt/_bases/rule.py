"""The bases of algorithms that are written for one leaf."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact

from .._model.layout import Layout, by_layer
from .._numerics.arithmetic import bounded
from .._numerics.arrays import (
    as_operand,
    place_with,
    placed_leading,
)
from .._numerics.trees import is_none
from .._protocol.call import Call
from .._protocol.state import Role, fields_of
from .._protocol.step import Step, scale_rate
from .._typing import Params, PyTree, Updates
from ..control import in_jit
from .context import Context
from .leaf import AbstractByLeaf, Counted, Leaf, gather, scatter


def _on_layers(
    direction: Callable[[Array, Counted, Leaf], tuple[Any, Counted]],
    grad: Array,
    state: Counted,
    leaf: Leaf,
    weight: Array,
) -> tuple[Any, Counted]:
    """`direction` on each layer of a stack, as if it were a leaf of its own."""
    assert leaf.layout is not None
    stack, layout = leaf.layout.stack, leaf.layout.one_layer()

    def spread(x: Any) -> Any:
        """With the axes of the stack, if it differs along the leaf at all."""
        if x is None or jnp.ndim(x) == 0:
            return None
        return placed_leading(
            jnp.broadcast_to(x, stack + x.shape[len(stack) :]), weight
        )

    def one(grad: Array, state: Counted, weight: Array, *mapped: Any) -> Any:
        t, decay, factor, index = mapped

        def param() -> Array:
            leaf._param()
            return weight

        own = dataclasses.replace(
            leaf,
            t=leaf.t if t is None else t.reshape(()) if t.size == 1 else t,
            weight_decay=leaf.weight_decay if decay is None else decay,
            rate_factor=leaf.rate_factor if factor is None else factor,
            layout=layout,
            _param=param,
            _layer=index,
        )
        result, new = direction(grad, state, own)
        if isinstance(result, Step):  # so that they line up with the stack afterwards
            parts = (None if x is None else jnp.asarray(x) for x in result[1:])
            lifted = (
                x if x is None else lax.broadcast_to_rank(x, grad.ndim) for x in parts
            )
            result = Step(result.direction, *lifted)
        return result, new

    index = placed_leading(jnp.arange(math.prod(stack)).reshape(stack), weight)
    mapped = spread(leaf.t), spread(leaf.weight_decay), spread(leaf.rate_factor), index
    return by_layer(one, leaf.layout)(grad, state, weight, *mapped)


class AbstractLeafwise(AbstractByLeaf[Counted]):
    """The hooks of `AbstractRule` and `AbstractLeafTransform`, for a mixin of both."""

    @abc.abstractmethod
    def init_leaf(self, param: Inexact[Array, "..."]) -> Counted:
        """Return one parameter's initial state. A 16-bit weight arrives as float32."""

    def adapt_state(self, state: Counted, layout: Layout | None) -> Counted:
        """Change what `init_leaf` gave, if it depends on the leaf's layout."""
        return state

    @abc.abstractmethod
    def direction(
        self, grad: Inexact[Array, "..."], state: Counted, leaf: Leaf
    ) -> tuple[Inexact[Array, "..."] | Step, Counted]:
        """Return one parameter's direction, uphill like `grad`, and its new state.

        Schedules among the fields of `self` have been replaced by their values.
        """

    @abc.abstractmethod
    def _bare_direction(self, direction: Array, leaf: Leaf) -> Array | Step:
        """What becomes of a bare direction."""

    @property
    def reads_layers(self) -> bool:
        return not self.flattenable

    def _init(self, params: Params, model: PyTree, key: Array | None) -> Counted:
        rule, layouts = self._before_init(model), self._layouts(params, model)

        def init(layout: Layout | None, weight: Array) -> Counted:
            if layout is not None and layout.stacked and not self.flattenable:
                one = functools.partial(init, layout.one_layer())
                state = by_layer(one, layout)(weight)
                return jax.tree.map(lambda x: place_with(x, weight), state)
            weight = as_operand(weight)
            state = jax.tree.map(
                lambda x: place_with(x, weight), rule.init_leaf(weight)
            )
            return rule.adapt_state(state, layout)

        pairs, structure = jax.tree.flatten_with_path(params, is_leaf=is_none)
        # While tracing, this traces `init` once for each shape and not for each leaf.
        run = jax.jit(init, static_argnums=0) if in_jit() else init
        states = [w if w is None else run(layouts.get(path), w) for path, w in pairs]
        sample = next(filter(None, states), None) or init(None, jnp.zeros(()))
        return self._first_state(gather(states, structure, sample), key)

    def _apply(
        self, grads: Updates, state: Counted, params: Params, call: Call
    ) -> tuple[PyTree, Counted]:
        rule, state = self._at_step(state), self._started(state, params, call.model)

        def direction(grad: Array, old: Counted, leaf: Leaf) -> tuple[Any, Counted]:
            shared = fields_of(state, Role.SHARED, Role.KEY)
            result, new = rule.direction(grad, dataclasses.replace(old, **shared), leaf)
            return result, dataclasses.replace(new, **dict.fromkeys(shared))

        def hook(
            grad: Array, old: Counted, leaf: Leaf, weight: Array, factor: Any
        ) -> Any:
            grad = bounded(grad) if rule.bounds_gradients else grad
            is_stack = leaf.layout is not None and leaf.layout.stacked > 0
            if is_stack and (leaf.t.ndim or not self.flattenable):
                result, new = _on_layers(direction, grad, old, leaf, weight)
            else:
                result, new = direction(grad, old, leaf)
            if not isinstance(result, Step):
                result = rule._bare_direction(result, leaf)
            result = result if factor is None else scale_rate(result, factor)
            return call.finish(result, weight, leaf.index), new

        context = Context(rule, params, call.model, grads, state, call)
        run = rule._on_leaves(hook, context)
        pairs, structure = jax.tree.flatten_with_path(grads, is_leaf=is_none)
        weights, states = structure.flatten_up_to(params), scatter(state, structure)
        results: list[Any] = [None] * len(pairs)
        for i, (path, grad) in enumerate(pairs):
            if grad is not None:
                results[i], states[i] = run(i, path, grad, states[i], weights[i])
        new = gather([*states], structure, state)
        new = self._next_state(new, state, context._still(grads))
        return structure.unflatten(results), new


class AbstractLeafTransform(AbstractLeafwise[Counted]):
    """A transform that is stated for one leaf. The next stage gets its `direction`."""

    def _bare_direction(self, direction: Array, leaf: Leaf) -> Array:
        return direction


class AbstractRule(AbstractLeafwise[Counted]):
    r"""The base of an optimizer whose rule is written for one parameter.

    The rule gives a direction $u$, and the library takes the step
    $w \leftarrow w - \eta (u + \lambda w)$. It also handles trees, missing gradients,
    dtypes, schedules and sharding.

    Attributes:
        learning_rate: The learning rate $\eta$.
        weight_decay: The weight decay $\lambda$, if the class has this field.
        mask: The parameters that get weight decay, or `None` for all, if the class has
            this field.
        flattenable: Set it to `True` if the rule is elementwise, to allow `Flatten`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> from jaxtyping import PyTree
        >>> class SignState(eqopt.AbstractCountedState):
        ...     mu: PyTree
        >>> class Sign(eqopt.AbstractRule[SignState]):
        ...     learning_rate: eqopt.NonNegative
        ...     b1: eqopt.Decay = 0.9
        ...
        ...     def init_leaf(self, param):
        ...         return SignState(jnp.zeros_like(param))
        ...
        ...     def direction(self, grad, state, leaf):
        ...         mu = self.b1 * state.mu + (1 - self.b1) * grad
        ...         return jnp.sign(mu), SignState(mu)
        >>> opt, w = Sign(0.5), jnp.zeros(2)
        >>> print(opt.step(jnp.array([3.0, -4.0]), w, opt.init(w))[0])
        [-0.5  0.5]
    """

    learning_rate: eqx.AbstractVar[Any]

    descends: ClassVar[bool | None] = True
    gives_step: ClassVar[bool] = True

    def _bare_direction(self, direction: Array, leaf: Leaf) -> Step:
        return Step(direction, self.learning_rate, leaf.weight_decay)
