"""Schedules: Modules that map a step count, from 0, to a hyperparameter's value.

Their numbers are leaves, so `vmap` sweeps them and `grad` differentiates them. A phase
of zero steps is over as soon as it begins.
"""

from ._base import Product
from ._curves import Constant, Cosine, Exponential, Linear, Polynomial
from ._inverse_sqrt import WarmupInverseSqrt
from ._joined import Join, Piecewise, Restarts
from ._warmup import OneCycle, WarmupConstant, WarmupCosine, WarmupStableDecay

__all__ = [
    "Constant",
    "Cosine",
    "Exponential",
    "Join",
    "Linear",
    "OneCycle",
    "Piecewise",
    "Polynomial",
    "Product",
    "Restarts",
    "WarmupConstant",
    "WarmupCosine",
    "WarmupInverseSqrt",
    "WarmupStableDecay",
]
