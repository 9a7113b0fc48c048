"""What many tests share: small problems, training loops and comparisons."""

import os

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from packaging.version import Version

from eqopt._typing import promoting

# The tests forbid implicit promotion, which Optax and other references rely on.
lenient = promoting

SAMPLE_SEED = int(os.environ.get("SAMPLE_SEED", 0))
SHAPES = {"w": (4, 3), "b": (3,)}


def sampled(cases, n, covering=lambda *case: ()):
    """The cases of a grid, of which all but a sample run only with `--whole`.

    `covering(*case)` names what a case covers. The sample covers all that the grid
    does, and has `n` further cases. The variable `SAMPLE_SEED` chooses another sample.
    """
    order = list(np.random.default_rng(SAMPLE_SEED).permutation(len(cases)))
    covers = [set(covering(*case)) for case in cases]
    missing, chosen = set().union(*covers), set()
    for gain in range(max(map(len, covers)), 0, -1):  # those that cover most, first
        for i in order:
            if len(covers[i] & missing) == gain:
                chosen.add(i)
                missing -= covers[i]
    chosen.update([i for i in order if i not in chosen][:n])
    return [
        pytest.param(*case, marks=() if i in chosen else pytest.mark.whole)
        for i, case in enumerate(cases)
    ]


def in_sample(params):
    """The cases of `sampled` that always run."""
    return [param.values for param in params if not param.marks]


def needs(module, version, why):
    """Skip a test where `module` is older than `version`."""
    is_older = Version(module.__version__) < Version(version)
    return pytest.mark.skipif(is_older, reason=f"{module.__name__} < {version}: {why}")


def f32(x):
    return jnp.array(x, jnp.float32)


def mlp():
    return eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))


def arrays(tree):
    return eqx.filter(tree, eqx.is_inexact_array)


def random_like(tree, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda x: jnp.asarray(rng.normal(size=x.shape).astype(x.dtype)), arrays(tree)
    )


def problem(steps=20, shapes=SHAPES, dtype=float):
    """Random weights and a list of random gradients; `float` is float64 under x64."""
    zeros = {name: jnp.zeros(shape, dtype) for name, shape in shapes.items()}
    params, *grads = (random_like(zeros, seed) for seed in range(steps + 1))
    return params, grads


def run(opt, params, grads, state=None, **extra):
    """Step through a list of gradients. Returns the weights and the state."""
    state = opt.init(params) if state is None else state
    for grad in grads:
        params, state = opt.step(grad, params, state, conjugate=False, **extra)
    return params, state


@lenient
def run_optax(tx, params, grads, **extra):
    @jax.jit
    def step(grad, params, state):
        updates, state = tx.update(grad, state, params, **extra)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for grad in grads:
        params, state = step(grad, params, state)
    return params, state


def assert_close(actual, expected, tol=1e-6):
    """The leaves agree to `tol`, relative and absolute. A list counts as an array."""
    if eqx.is_array(actual):
        actual, expected = [actual], [np.asarray(expected)]
    actual, expected = (eqx.filter(t, eqx.is_array_like) for t in (actual, expected))
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        x, y = (np.asarray(z).astype(np.complex128) for z in (x, y))
        np.testing.assert_allclose(x, y, rtol=tol, atol=tol, equal_nan=False)


def line(table, start):
    """A leaf's line in a result of `describe`, after the heading of its group."""
    lines = str(table).splitlines()
    (n,) = (n for n, x in enumerate(lines) if x.startswith(f"  {start}"))
    heading = next(x for x in lines[n::-1] if not x.startswith(" "))
    return f"{heading}: {' '.join(lines[n].split())}"
