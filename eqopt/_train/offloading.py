"""Moving the state of `Offload` to the host, if it is given on the device.

It is given there by a run that had no `Offload` so far, and by a `load` into shapes
that do not say which memory they are in. A step would move it, but a loop's carry must
stay in one memory, and XLA aborts if a donated buffer comes back in another.
"""

from typing import Any

import equinox as eqx
import jax

from .._numerics.memory import is_on_host, offloaded
from .._numerics.trees import leaves
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.traits import within
from .._wrappers.offload import Offload
from .carry import Carry


def offloads(opt: AbstractOptimizer[Any]) -> bool:
    return any(isinstance(stage, Offload) for stage in within(opt))


def settled(opt: AbstractOptimizer[Any], carry: Carry) -> Carry:
    """`carry`, with its state in the host's memory wherever a fresh state is."""
    arrays = jax.tree.leaves(carry.state)
    if not arrays or any(map(is_on_host, arrays)) or not offloads(opt):
        return carry
    on_host = set()

    def look(model: Any) -> None:
        # Inside the trace, since the shapes that come out of it may forget the memory.
        fresh = leaves(opt.init(model))
        on_host.update(path for path, x in fresh.items() if is_on_host(x))

    eqx.filter_eval_shape(look, carry.model)
    state = jax.tree.map_with_path(
        lambda path, x: offloaded(x) if path in on_host else x, carry.state
    )
    return carry._replace(state=state)
