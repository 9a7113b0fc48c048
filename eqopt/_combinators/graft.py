from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._fields.checked import is_zero
from .._model.layout import Layout, by_layer, natural_layouts
from .._model.lining import lined_up
from .._numerics.arithmetic import divide
from .._numerics.arrays import widen, working_dtype
from .._numerics.norm import norm
from .._numerics.trees import each
from .._optax.bridge import as_optimizer
from .._protocol.call import Call, Want
from .._protocol.optimizer import (
    AbstractOptimizer,
)
from .._protocol.step import Step
from .._protocol.walk import Child
from .._typing import Params, PyTree, Updates
from .parallel import Parallel


def _factored(result: Array | Step, weight: Array) -> tuple[Any, Array]:
    """An update as a number times an array, so that no product is stored for a norm."""
    if not isinstance(result, Step):
        return 1.0, widen(result)
    if is_zero(result.weight_decay) and jnp.ndim(result.learning_rate) == 0:
        return -result.learning_rate, result.direction
    return 1.0, result.update(weight)


def _rescale(
    weight: Array, layout: Layout | None, direction: Any, magnitude: Any
) -> Array | None:
    if direction is None or magnitude is None:
        return None
    (a, d), (b, m) = _factored(direction, weight), _factored(magnitude, weight)
    ratio = by_layer(lambda d, m: divide(norm(m), norm(d)), layout)(d, m)
    factor = jnp.sign(a) * abs(b) * lined_up(ratio, d.ndim)
    return (d * factor).astype(working_dtype(weight))


class Graft(AbstractOptimizer[tuple[Any, Any]]):
    r"""Grafting: take the direction of one optimizer, with the step size of another.

    The update is $d \|m\| / \|d\|$, or zero if $d$ is zero. The norms are taken for
    each parameter, or for each layer of stacked layers. The state is the pair of the
    two optimizers' states.


    From Agarwal et al., *Disentangling
    Adaptive Gradient Methods from Learning Rates*, arXiv 2002.11803.

    Args:
        direction: The optimizer whose update $d$ sets the direction.
        magnitude: The optimizer whose update $m$ sets the norm.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Graft(eqopt.Adam(1.0), eqopt.SGD(0.25))
        >>> w = jnp.array([8.0])
        >>> print(opt.step(w, w, opt.init(w))[0])
        [6.]
    """

    direction: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)
    magnitude: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)

    reads_layers: ClassVar[bool] = True
    _joins: ClassVar[str | None] = "merge"

    def _both(self) -> Parallel:
        return Parallel(self.direction, self.magnitude)

    def _init(
        self, params: Params, model: PyTree, key: Array | None
    ) -> tuple[Any, Any]:
        return self._both()._init((params, params), model, key)

    def _apply(
        self, grads: Updates, state: tuple[Any, Any], params: Params, call: Call
    ) -> tuple[PyTree, tuple[Any, Any]]:
        both = self._both()
        has_steps = self.direction.gives_step and self.magnitude.gives_step
        streams, state = both._apply(
            (grads, grads),
            state,
            (params, params),
            call.wanting(Want.STEPS if has_steps else Want.UPDATES),
        )
        found = natural_layouts(params, call.model)
        layouts = jax.tree.map_with_path(lambda path, _: found.get(path), params)
        return call.emit(each(_rescale, params, layouts, *streams), params), state

    def _children(
        self, state: tuple[Any, Any], params: Params, model: PyTree
    ) -> Sequence[Child]:
        return [
            Child(self.direction, state[0], params, "direction"),
            Child(self.magnitude, state[1], params, "magnitude"),
        ]
