"""Conditions under `vmap`."""

from typing import Any

from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool


@custom_vmap
def anywhere(pred: Bool[Array, ""]) -> Bool[Array, ""]:
    """`pred`, or under `vmap` whether it holds for any member of the batch.

    A `cond` on a batched condition runs both sides. On this one it takes one side for
    the whole batch, so that side must be right for every member.
    """
    return pred


@anywhere.def_vmap
def _(size: int, is_batched: Any, pred: Array) -> tuple[Array, bool]:
    return anywhere(pred.any()), False
