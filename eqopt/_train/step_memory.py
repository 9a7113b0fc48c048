"""What a training step needs in memory, from XLA's plan for it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._numerics.packed import Packed, pack
from .._optax.bridge import OptaxLike, as_optimizer
from .._protocol.optimizer import AbstractOptimizer
from .._typing import PyTree, checked
from .carry import Carry
from .loss import Loss
from .make_step import train
from .offloading import offloads
from .rows import Rows
from .step import Trainer


@dataclasses.dataclass(frozen=True)
class StepMemory:
    """The bytes that one device holds during a training step.

    Attributes:
        weights: The model's arrays.
        state: The optimizer's state, apart from what `Offload` keeps on the host.
        temporary: All the rest: the batch, activations, gradients and scratch space.
    """

    weights: int
    state: int
    temporary: int

    @property
    def peak(self) -> int:
        """The sum of the three, which must fit in the device's memory."""
        return self.weights + self.state + self.temporary

    def __str__(self) -> str:
        power = min(int(math.log10(max(self.peak, 1))) // 3, 4)
        unit = ("B", "kB", "MB", "GB", "TB")[power]
        peak, weights, state, temporary = (
            f"{x / 1000**power:.2f} {unit}"
            for x in (self.peak, *dataclasses.astuple(self))
        )
        return f"peak {peak}: weights {weights}, state {state}, temporary {temporary}"


def _abstract(tree: PyTree) -> Packed:
    """`pack`, with shapes in place of arrays. What has no devices yet is left free."""

    def shaped(x: Any) -> Any:
        if isinstance(x, jax.ShapeDtypeStruct):
            return x
        sharding = x.sharding if isinstance(x, jax.Array) and x.committed else None
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    def is_shape(x: Any) -> bool:
        return isinstance(x, jax.ShapeDtypeStruct)

    arrays = [
        shaped(x) for x in jax.tree.leaves(tree) if is_shape(x) or eqx.is_array(x)
    ]
    blank = jax.tree.map(lambda x: np.empty(0) if is_shape(x) else x, tree)
    return pack(blank)._replace(arrays=arrays)


def _nbytes(tree: PyTree) -> tuple[int, int]:
    """One device's share of `tree`, in its own memory and in the host's."""
    totals = [0, 0]
    for x in _abstract(tree).arrays:
        shape = x.shape if x.sharding is None else x.sharding.shard_shape(x.shape)
        is_on_host = x.sharding is not None and x.sharding.memory_kind == "pinned_host"
        totals[is_on_host] += math.prod(shape) * x.dtype.itemsize
    return totals[0], totals[1]


@checked
def step_memory(
    loss: Callable[..., Any],
    opt: AbstractOptimizer[Any] | OptaxLike,
    model: PyTree,
    /,
    *args: Any,
    has_aux: bool = False,
    microbatches: int = 1,
    weight: Callable[..., Any] | None = None,
    per_example: bool = False,
    in_backward: bool = False,
    rows: Rows | None = None,
    **kwargs: Any,
) -> StepMemory:
    """How much memory `make_step`'s step takes, found by compiling it. Nothing is run.

    The figures are XLA's plan for the devices of the arrays, or else for the default
    device, and count the bytes on one device. The runtime needs a little more.

    Args:
        loss: As for `make_step`.
        opt: An optimizer or an Optax transformation.
        model: The model. Any array, here or among the loss's arguments, may be a
            `jax.ShapeDtypeStruct`, as `eqx.filter_eval_shape` gives, with a `sharding`.
        *args: The loss's other arguments, such as a batch.
        has_aux: As for `make_step`.
        microbatches: As for `make_step`.
        weight: As for `make_step`.
        per_example: As for `make_step`.
        in_backward: As for `make_step`.
        rows: As for `make_step`.
        **kwargs: The loss's keyword arguments, such as `key`.

    Examples:
        >>> import jax, jax.numpy as jnp, eqopt
        >>> w = jax.ShapeDtypeStruct((50_000, 20_000), jnp.float32)
        >>> memory = eqopt.step_memory(lambda w: (w**2).sum(), eqopt.Adam(1e-3), w)
        >>> print(memory.weights // 10**9, memory.state // 10**9)
        4 8
    """
    options = Loss(
        loss,
        has_aux,
        microbatches,
        weight,
        per_example,
        version=object(),
        in_backward=in_backward,
        rows=rows,
    )
    trainer, start = Trainer(options, as_optimizer(opt)), Carry.of(model)
    state = _state(trainer, start.model)
    carry = _abstract(start._replace(state=state))
    given = _abstract(trainer), _abstract((args, kwargs, {}))
    step = jax.jit(train, donate_argnums=0, keep_unused=True)
    plan: Any = step.lower(carry, *given).compile().memory_analysis()
    results = plan.output_size_in_bytes - plan.alias_size_in_bytes
    peak = plan.argument_size_in_bytes + results + plan.temp_size_in_bytes
    weights, (kept, on_host) = _nbytes(model)[0], _nbytes(state)
    # A CPU has one memory, and counts what is offloaded among its arguments.
    peak -= 0 if plan.host_argument_size_in_bytes else on_host
    return StepMemory(weights, kept, peak - weights - kept)


def _state(trainer: Trainer, model: PyTree) -> PyTree:
    """The abstract state. Only the compiler knows on which devices it lies."""
    given = _abstract(model)
    init = jax.jit(lambda model: pack(trainer.init(model.unpack())), keep_unused=True)
    state = init.eval_shape(given)
    is_split = any(x.sharding and x.sharding.num_devices > 1 for x in given.arrays)
    if is_split or offloads(trainer.opt):
        homes = init.lower(given).compile().output_shardings
        state = jax.tree.map(lambda x, home: x.update(sharding=home), state, homes)
    return state.unpack()
