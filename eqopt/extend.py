"""Base classes and helpers for writing your own optimizer, transform or wrapper.

eqopt's own optimizers are written on the same bases.

| base | you write |
|---|---|
| `AbstractRule` | one parameter's state and direction |
| `AbstractMatrixRule` | one matrix's state and direction |
| `AbstractMatrixWrapper` | the same, around an elementwise rule |
| `AbstractTreeRule` | the state and direction of all parameters at once |
| `AbstractTransform` | a function from all gradients to new gradients |
| `AbstractLeafTransform` | the same, for one parameter |
| `AbstractWrapper` | what happens around another optimizer |

Examples:
    >>> import jax.numpy as jnp, eqopt
    >>> from eqopt import extend
    >>> class Halve(extend.AbstractTransform):
    ...     def transform(self, grads, state, context):
    ...         return extend.each(lambda g: g / 2, grads), state
    >>> opt = eqopt.Chain(Halve(), eqopt.SGD(1.0))
    >>> w = jnp.ones(())
    >>> print(opt.step(w, w, opt.init(w))[0])
    0.5
"""

from ._bases.context import Context, InitContext
from ._bases.leaf import Leaf
from ._bases.matrix import AbstractMatrixRule, AbstractMatrixState, Matrix, refreshed
from ._bases.matrix_wrapper import AbstractMatrixWrapper
from ._bases.outcome import Outcome, WrapperContext, WrapperInitContext
from ._bases.rule import AbstractLeafTransform, AbstractLeafwise, AbstractRule
from ._bases.transform import AbstractTransform
from ._bases.tree import AbstractTreeRule
from ._bases.wrapper import AbstractWrapper, WrapperState
from ._fields.checked import (
    AbstractChecked,
    Decay,
    Fraction,
    Hyper,
    Index,
    NonNegative,
    Positive,
    Size,
)
from ._model.layout import Layout, by_layer
from ._model.lining import lined_up
from ._model.masks import Mask, mask_field
from ._model.views import Views, views_field
from ._numerics.arithmetic import abs2, debias, divide, ema, sqrt
from ._numerics.arrays import cast_like, real_zeros_like, widen, zeros_like
from ._numerics.norm import norm
from ._numerics.scalars import dot
from ._numerics.trees import each
from ._optax.bridge import as_optimizer
from ._protocol.objective import Objective
from ._protocol.optimizer import AbstractOptimizer
from ._protocol.state import (
    AbstractAnchoredState,
    AbstractCountedState,
    AbstractState,
    Copy,
    CountState,
    Inner,
    Precise,
    Random,
    Sensitive,
    Shared,
    Summary,
    increment,
    precise_if,
    state_of,
    zero_count,
)
from ._protocol.step import Step
from ._protocol.traits import within
from ._typing import OptState, Params, Updates

__all__ = [
    "AbstractAnchoredState",
    "AbstractChecked",
    "AbstractCountedState",
    "AbstractLeafTransform",
    "AbstractLeafwise",
    "AbstractMatrixRule",
    "AbstractMatrixState",
    "AbstractMatrixWrapper",
    "AbstractOptimizer",
    "AbstractRule",
    "AbstractState",
    "AbstractTransform",
    "AbstractTreeRule",
    "AbstractWrapper",
    "Context",
    "Copy",
    "CountState",
    "Decay",
    "Fraction",
    "Hyper",
    "Index",
    "InitContext",
    "Inner",
    "Layout",
    "Leaf",
    "Mask",
    "Matrix",
    "NonNegative",
    "Objective",
    "OptState",
    "Outcome",
    "Params",
    "Positive",
    "Precise",
    "Random",
    "Sensitive",
    "Shared",
    "Size",
    "Step",
    "Summary",
    "Updates",
    "Views",
    "WrapperContext",
    "WrapperInitContext",
    "WrapperState",
    "abs2",
    "as_optimizer",
    "by_layer",
    "cast_like",
    "debias",
    "divide",
    "dot",
    "each",
    "ema",
    "increment",
    "lined_up",
    "mask_field",
    "norm",
    "precise_if",
    "real_zeros_like",
    "refreshed",
    "sqrt",
    "state_of",
    "views_field",
    "widen",
    "within",
    "zero_count",
    "zeros_like",
]
