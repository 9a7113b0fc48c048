"""Functions on trees of weights, gradients and optimizer states."""

from ._nested import nested_map
from ._norm import clip_grads, l2_norm
from ._params import tree_map_params
from ._ravel import ravel_pytree, tree_ravel
from ._shape import output_shape

__all__ = [
    "clip_grads",
    "l2_norm",
    "nested_map",
    "output_shape",
    "ravel_pytree",
    "tree_map_params",
    "tree_ravel",
]
