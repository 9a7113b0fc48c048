"""The point of the contract that is about several devices.

On a mesh with explicit axes, an array's sharding is part of its type. So a step can be
checked by tracing it on a mesh that has no devices, which any machine can do. Where
there are several devices, a sharded run is also compared with a plain one.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from .._numerics.memory import fetched
from .._numerics.trees import trainable
from .._protocol.optimizer import AbstractOptimizer
from .._typing import PyTree
from ..tree import tree_map_params
from ._expect import Refusals, expect, expect_close
from ._problem import STEPS, Loss, advance, batch, train

Optimizer = AbstractOptimizer[Any]


def _sharded(model: PyTree, mesh: Mesh | AbstractMesh, put: Callable[..., Any]) -> Any:
    """Split each weight's first axes over the mesh's, where they divide evenly."""

    def place(x: Array) -> Array:
        pairs = zip(x.shape, mesh.shape.items(), strict=False)
        spec = (name if size % n == 0 else None for size, (name, n) in pairs)
        return put(x, NamedSharding(mesh, PartitionSpec(*spec)))

    return eqx.combine(jax.tree.map(place, trainable(model)), model)


def _expect_placed(
    opt: Optimizer, old: PyTree, new: PyTree, states: list[PyTree], kind: AxisType
) -> None:
    """The new weights, and all state of their shapes, lie where the old weights do."""

    def compare(x: Array, weight: Array) -> None:
        if kind is AxisType.Explicit:
            got, want = (jax.typeof(z).sharding.spec for z in (x, weight))
            is_placed = got == want
        else:
            got, want = x.sharding, weight.sharding
            is_placed = x.shape == weight.shape and got.is_equivalent_to(want, x.ndim)
        problem = f"on {kind.name} axes, {want} becomes {got}"
        expect(is_placed or x.shape != weight.shape, problem)

    jax.tree.map(compare, trainable(new), trainable(old))
    for state in states:
        tree_map_params(opt, compare, fetched(state), trainable(old))


def _trace_without_devices(opt: Optimizer, model: PyTree) -> None:
    mesh = AbstractMesh((2, 2), ("x", "y"), (AxisType.Explicit,) * 2)

    def step(model: PyTree, loss: Loss) -> None:
        model, loss = (_sharded(x, mesh, jax.sharding.reshard) for x in (model, loss))
        first = opt.init(model)
        new, state = advance(opt, model, first, loss)
        _expect_placed(opt, model, new, [first, state], AxisType.Explicit)

    loss = batch(model, 0)
    with jax.sharding.use_abstract_mesh(mesh):
        eqx.filter_eval_shape(step, model, loss)


def _run_on_devices(opt: Optimizer, model: PyTree) -> None:
    expected, _ = train(opt, model, STEPS)
    n = min(jax.local_device_count() // 2, 2)
    for kind, shape in (AxisType.Auto, (2 * n,)), (AxisType.Explicit, (2, n)):
        devices = jax.local_devices()[: math.prod(shape)]
        mesh = jax.make_mesh(
            shape, ("x", "y")[: len(shape)], (kind,) * len(shape), devices=devices
        )
        start = _sharded(model, mesh, jax.device_put)
        is_explicit = kind is AxisType.Explicit
        with jax.set_mesh(mesh) if is_explicit else contextlib.nullcontext():
            states = [opt.init(start), eqx.filter_jit(opt.init)(start)]
            new, state = start, states[0]
            for seed in STEPS:
                loss = _sharded(batch(model, seed), mesh, jax.device_put)
                new, state = advance(opt, new, state, loss)
            _expect_placed(opt, start, new, [*states, state], kind)
        expect_close(new, expected, f"on {kind.name} axes, the run differs")


def sharding(opt: Optimizer, model: PyTree, refusals: Refusals) -> None:
    """state lies where its weight does, and a sharded run equals a plain one"""
    if jax.local_device_count() < 2:
        _trace_without_devices(opt, model)
    else:
        _run_on_devices(opt, model)
