"""The contract, a function for each point. Sharding and composition are apart."""

import dataclasses
import functools
import pathlib
import tempfile
from collections.abc import Collection
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._checkpoint.file import load, save
from .._numerics.trees import dotted, leaves, quoted, trainable, without
from .._optax.bridge import OptaxLike, as_optimizer
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.slots import states_in
from .._protocol.state import AbstractState, Role, fields_of
from .._protocol.traits import within
from .._typing import PyTree, checked, promoting
from ..tree import l2_norm
from ._expect import (
    Refusals,
    expect,
    expect_alike,
    expect_close,
    expect_error,
    expect_finite,
    is_same,
    values,
)
from ._laws import any_layout, nothing_lost, one_batch, true_model
from ._problem import (
    STEPS,
    Loss,
    advance,
    batch,
    cast,
    error,
    holding,
    inputs,
    randomized,
    train,
)
from ._sharding import sharding

Optimizer = AbstractOptimizer[Any]
LATER = range(4, 36)
# Square, since the eigenvectors of a rank-deficient factor differ between runs.
DEFAULT = {"matrix": np.zeros((4, 4)), "vector": np.zeros(4)}


def _stack(*trees: PyTree) -> PyTree:
    return jax.tree.map(lambda *xs: jnp.stack(xs), *trees)


def _scan(opt: Optimizer, model: PyTree, state: PyTree, losses: Loss) -> PyTree:
    """The trainable leaves after a step on each of the stacked `losses`."""

    def body(carry: tuple[PyTree, PyTree], loss: Loss) -> tuple[Any, None]:
        new, state = advance(opt, eqx.combine(carry[0], model), carry[1], loss)
        return (trainable(new), state), None

    return jax.lax.scan(body, (trainable(model), state), losses)[0][0]


def _step_is_update(opt: Optimizer, model: PyTree, grad_dtype: Any = None) -> None:
    state = opt.init(model)
    for seed in STEPS:
        given = inputs(batch(model, seed), model)
        if grad_dtype is not None:
            given = given.with_grads(jax.tree.map(grad_dtype, given.grads))
        updates, other = opt.update(given.grads, state, model, **given.extra)
        new, new_state = opt.step(
            given.grads, model, state, conjugate=False, **given.extra
        )
        expect_finite((new, new_state), "the result of `step`")
        expect_alike(new, model, "the model")
        expect_alike(trainable(updates), trainable(model), "an update")
        expect_alike(new_state, state, "the state")
        expect_alike(other, state, "the state")
        old, stepped, changes = values(model), values(new), values(updates)
        for path, weight in leaves(trainable(model)).items():
            size = np.maximum(abs(old[path]), abs(stepped[path]))
            info = jnp.finfo(weight.dtype)
            ulp = float(info.eps) * np.maximum(size, float(info.tiny))
            gap = abs(old[path] + changes[path] - stepped[path])
            expect(
                (gap <= (ulp if info.bits == 16 else 1e-5 * (1 + size))).all(),
                f"`step` differs from `update` then apply at {quoted(path)}",
            )
        model, state = new, new_state


def _transformations(opt: Optimizer, model: PyTree, refusals: Refusals) -> None:
    """`step` equals `update` then apply, under every JAX transformation"""
    _step_is_update(opt, model)
    models = [model, randomized(model, 1)]
    losses = _stack(*(batch(model, seed) for seed in STEPS))

    def run(weights: PyTree) -> PyTree:
        whole = eqx.combine(weights, model)
        return _scan(opt, whole, opt.init(whole), losses)

    expect_close(
        jax.jit(jax.vmap(run))(_stack(*map(trainable, models))),
        _stack(*(trainable(train(opt, m, STEPS)[0]) for m in models)),
        "bare steps and steps under jit, vmap and scan differ",
    )


def _trees(opt: Optimizer, model: PyTree, refusals: Refusals) -> None:
    """any pytree works"""
    odd = {
        "layer": eqx.nn.Linear(3, 2, key=jax.random.key(0)),
        "function": jax.nn.relu,
        "scalar": np.zeros((), np.float32),
        "sizeless": np.zeros((0, 3), np.float32),
        "indices": jnp.arange(3),
        "number": 0.5,
        "holes": [None, {}],
    }
    is_default = jax.tree.structure(model) == jax.tree.structure(DEFAULT)
    trees = {
        "odd leaves": odd,
        "a bare array": np.zeros(3, np.float32),
        "no leaves": {},
    }
    for what, tree in trees.items() if is_default else ():
        with refusals.allowing(what):
            tree = randomized(tree)
            new, state = train(opt, tree, STEPS)
            expect_finite((new, state), "the result")
            expect_alike(new, tree, "the model")
            rest = (without(x, leaves(trainable(tree))) for x in (new, tree))
            expect(is_same(*rest), "a leaf that is not trainable changes")

    with refusals.allowing("a gradient of None"):
        (new, state), path = (
            train(opt, model, STEPS),
            next(iter(values(trainable(model)))),
        )
        moves = 0
        for seed in STEPS:
            before = values(new)[path]
            given = inputs(batch(new, seed), new)
            grads, extra = given.with_grads(without(given.grads, {path}))
            new, state = opt.step(grads, new, state, **extra)
            moves += not np.array_equal(values(new)[path], before)
        # An accumulator that is not empty may still have one step to give.
        pools = any(fields_of(x, Role.ACCUMULATOR) for x in states_in(state).values())
        expect(moves <= pools, f"{quoted(path)} moves although its gradient is None")


def _dtypes(opt: Optimizer, model: PyTree, refusals: Refusals) -> None:
    """every floating-point dtype works"""
    for dtype, grad_dtype in (jnp.float16, None), (jnp.bfloat16, jnp.float32):
        with refusals.allowing(dtype.dtype.name):
            _step_is_update(opt, cast(model, dtype), grad_dtype)
    learns = error(train(opt, model, LATER)[0]) < error(model)
    for dtype in jnp.bfloat16, jnp.complex64, jnp.float64:
        with holding(dtype), refusals.allowing(dtype.dtype.name):
            start = cast(model, dtype)
            new, state = train(opt, start, LATER)
            expect_finite((new, state), f"the result in {dtype.dtype}")
            expect_alike((new, state), (start, opt.init(start)), "the result")
            # Rounding to bfloat16 may swallow small steps.
            if learns and dtype is not jnp.bfloat16:
                expect(error(new) < error(start), f"the loss rises in {dtype.dtype}")


def _buffers(opt: Optimizer, model: PyTree, refusals: Refusals) -> None:
    """the state is stable, can be donated, and one compilation serves all steps"""
    traces = []

    @eqx.filter_jit(donate="all-except-first")
    def step(loss: Loss, model: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        traces.append(None)
        return advance(opt, model, state, loss)

    expected, _ = train(opt, model, STEPS)
    model = jax.tree.map(lambda x: jnp.copy(x) if eqx.is_array(x) else x, model)
    state, first = opt.init(model), opt.init(model)
    for seed in STEPS:
        seen = {}
        for path, x in leaves({"params": trainable(model), "state": state}).items():
            expect(eqx.is_array(x), f"{quoted(path)} is not an array")
            other = seen.setdefault(x.unsafe_buffer_pointer(), path) if x.size else path
            expect(other == path, f"{quoted(path)} shares {quoted(other)}'s buffer")
        model, state = step(batch(model, seed), model, state)
        expect_alike(state, first, "the state")
    expect(len(traces) == 1, f"{len(STEPS)} steps compile {len(traces)} times")
    expect_close(model, expected, "bare steps and donated ones differ")


def _extremes(opt: Optimizer, model: PyTree, refusals: Refusals) -> None:
    """zero, tiny and huge gradients leave everything finite and still learning"""
    plain, _ = train(opt, model, LATER)
    huge = inputs(batch(model, 0), model).grads
    clipped = 1 / float(l2_norm(huge))  # any scale, behind a clip to a norm of 1
    for scale, seeds in (0, STEPS), (1e-30, STEPS), (1e30, [0]), (clipped, [0]):
        what = f"after a gradient of {scale:.0e}"
        for before in [], STEPS:
            new, state = train(opt, model, before)
            middle, state = train(opt, new, seeds, state, scale)
            expect_finite((middle, state), f"{what}, the result")
            new, state = train(opt, middle, STEPS if scale == 1e30 else LATER, state)
            expect_finite((new, state), f"some steps {what}, the result")
            if scale != 1e30 and not before:
                expect(
                    is_same(plain, model) or not is_same(new, middle),
                    f"{what}, it stops",
                )
                learns = error(new) < error(middle) or error(plain) >= error(model)
                expect(learns, f"{what}, the loss no longer falls")


def _hypergradients(opt: Optimizer, model: PyTree, refusals: Refusals) -> None:
    """gradients with respect to hyperparameters are finite, and predict the loss"""
    numbers, rest = eqx.partition(
        opt, lambda x: isinstance(x, float) or eqx.is_inexact_array(x)
    )
    paths, structure = list(leaves(numbers)), jax.tree.structure(numbers)
    given = [jnp.asarray(x) for x in jax.tree.leaves(numbers)]
    losses = _stack(*(batch(model, seed, min(seed, 1)) for seed in STEPS))

    @jax.jit
    @jax.value_and_grad
    def final(numbers: list[Array]) -> Array:
        opt = eqx.combine(structure.unflatten(numbers), rest)
        weights = _scan(opt, model, opt.init(model), losses)
        return batch(model, 0)(eqx.combine(weights, model))

    with refusals.allowing("hypergradients"):
        value, slopes = final(given)
        expect_finite(structure.unflatten(slopes), "the hypergradient")
        for i, (path, x) in enumerate(zip(paths, given, strict=True)):
            nudge = (
                jnp.where(abs(x) < 1, x * (1 - abs(x)), x) / 100
            )  # a decay stays < 1
            up, down = (
                final([*given[:i], y, *given[i + 1 :]])[0]
                for y in (x + nudge, x - nudge)
            )
            low, high = sorted([float(up - value), float(value - down)])
            predicted = float(jnp.vdot(slopes[i], nudge).real)
            slack = abs(predicted) / 4 + 1e-5 * abs(float(value))
            expect(
                not (predicted < low - slack or predicted > high + slack),
                f"a little more of {quoted(path)} changes the loss by "
                f"{up - value:.2g}, but the hypergradient predicts {predicted:.2g}",
            )


def _checkpoints(opt: Optimizer, model: PyTree, refusals: Refusals) -> None:
    """a saved and restored run continues bit for bit"""
    middle, state = train(opt, model, range(3))
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "run.safetensors")
        save(path, (middle, state))
        restored, restored_state = load(path, (model, opt.init(model)))
    unbroken = train(opt, middle, STEPS, state)
    resumed = train(opt, restored, STEPS, restored_state)
    expect_close(resumed, unbroken, "the resumed and the unbroken run differ", tol=0)


class _OtherState(AbstractState):
    mu: PyTree


def _mistakes(opt: Optimizer, model: PyTree, refusals: Refusals) -> None:
    """a wrong call fails at once, and says where"""
    grads, extra = inputs(batch(model, 0), model)
    state, weights = opt.init(model), trainable(model)
    step = functools.partial(opt.step, **extra)
    path = next(iter(leaves(weights)))
    bent = jax.tree.map(lambda g: g[..., None], grads)
    wrong = {
        "a gradient's wrong shape": (dotted(path), (bent, model, state)),
        "a gradient's wrong structure": ("grads", ([grads, grads], model, state)),
        "another optimizer's state": ("state", (grads, model, _OtherState(weights))),
        "a missing model": ("params", (grads, None, state)),
        "the order of `update` in `step`": ("params", (grads, state, model)),
    }
    for what, (word, arguments) in wrong.items():
        expect_error(functools.partial(step, *arguments), word, what)

    try:
        updates, _ = opt.update(grads, state, **extra)
    except ValueError as problem:
        expect("params" in str(problem), "the error for no `params` does not name it")
    else:
        expected, _ = opt.update(grads, state, model, **extra)
        expect_close(updates, expected, "updates with and without `params` differ")

    for stage in within(opt):
        for name, value in {"learning_rate": -0.1, "b1": 1.5, "b2": 1.5}.items():
            if name in {field.name for field in dataclasses.fields(stage)}:
                rebuild = functools.partial(dataclasses.replace, stage, **{name: value})
                what = f"`{name}={value}`, for want of a range like `eqopt.Decay`,"
                expect_error(rebuild, name, what)


@checked
@promoting
def check_optimizer(
    opt: AbstractOptimizer[Any] | OptaxLike,
    *,
    params: PyTree = None,
    points: Collection[int] = range(1, 14),
) -> list[str]:
    """Check that `opt` keeps eqopt's contract, and raise an `AssertionError` if not.

    1. `step` equals `update` then apply: bare, and under `jit`, `scan` and `vmap`.
    2. Any pytree works, and a parameter whose gradient is `None` is not updated.
    3. float16, bfloat16, float64, complex, and float32 gradients for 16-bit weights.
    4. The state keeps its structure and dtypes, can be donated, and compiles once.
    5. Zero, tiny and huge gradients leave weights and state finite, and later steps
       still learn.
    6. Gradients with respect to hyperparameters are finite, also at a zero gradient,
       and the one for the learning rate agrees with finite differences.
    7. A saved and restored run continues bit for bit.
    8. The state is sharded like its parameter. With one device, a sharded step is
       traced. With several (on a CPU, set `jax_num_cpu_devices`), a sharded run equals
       a plain one.
    9. A wrong call fails at once, and names the leaf or the argument.
    10. Inside each wrapper, the loss is about the same data as the gradients.
    11. An edit to the weights between steps survives the next step.
    12. `describe`, `metrics` and `replace` reach every optimizer inside.
    13. A model that is stacked takes the same steps as the same model in a list.

    Under points 2, 3, 6 and 11 an optimizer may refuse an input that it cannot handle:
    it raises a `ValueError` or `TypeError` that has its class's name in the message.

    Args:
        opt: An optimizer or an Optax transformation.
        params: A small model to check on, if `opt` has masks that fit only that one.
            Its weights are replaced by random float32 ones.
        points: The points to check.

    Returns:
        The inputs that the optimizer refused, such as `"complex64"`.

    Examples:
        >>> import eqopt
        >>> eqopt.testing.check_optimizer(eqopt.SGD(0.1), points=[1, 9])
        []
    """
    optimizer = as_optimizer(opt)
    model = cast(DEFAULT if params is None else params, jnp.float32)
    checks = [
        _transformations,
        _trees,
        _dtypes,
        _buffers,
        _extremes,
        _hypergradients,
        _checkpoints,
        sharding,
        _mistakes,
        one_batch,
        true_model,
        nothing_lost,
        any_layout,
    ]
    if not set(points) <= set(range(1, len(checks) + 1)):
        raise ValueError(
            f"`points` must be numbers from 1 to {len(checks)}, but got {points}."
        )
    refusals = Refusals(optimizer)
    for point in points:
        check = checks[point - 1]
        try:
            check(optimizer, model, refusals)
        except Exception as problem:
            raise AssertionError(
                f"{type(opt).__name__} breaks point {point} of the contract "
                f"({check.__doc__}): {problem}"
            ) from problem
    return refusals.inputs
