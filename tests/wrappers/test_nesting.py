"""Random nestings on random trees give Optax's numbers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from hypothesis import given, settings
from hypothesis import strategies as st

import eqopt
from tests.helpers import assert_close, random_like, run, run_optax

shapes = st.lists(st.integers(1, 3), max_size=2).map(np.zeros)
trees = st.recursive(
    shapes,
    lambda part: (
        st.lists(part, min_size=1, max_size=3)
        | st.dictionaries(st.sampled_from("abc"), part, min_size=1)
    ),
    max_leaves=4,
)


def rate(count):
    return 0.5**count / 8


def is_even(step):
    return step % 2 == 0


def is_large(params):
    return jax.tree.map(lambda x: x.size > 1, params)


def labels(params):
    return jax.tree.map(lambda x: "xy"[x.ndim % 2], params)


def multi_steps(*args):
    tx = optax.MultiSteps(*args, accumulator_dtype=jnp.float64)
    return optax.GradientTransformationExtraArgs(tx.init, tx.update)


LARGE = functools.partial(eqopt.skip_large_updates, max_squared_norm=6.0)
OPTAX_LARGE = functools.partial(optax.skip_large_updates, max_squared_norm=6.0)

# Pairs of eqopt and Optax. Those of the first list also work on one long vector.
ELEMENTWISE = [
    (eqopt.SGD(0.1), optax.sgd(0.1)),
    (eqopt.SGD(rate, 0.9, True), optax.sgd(rate, 0.9, True)),
    (eqopt.Adam(0.1, nesterov=True), optax.adam(0.1, nesterov=True)),
    (eqopt.AdamW(rate, weight_decay=0.3), optax.adamw(rate, weight_decay=0.3)),
]
BASES = [
    *ELEMENTWISE,
    *((eqopt.Flatten(ours), optax.flatten(theirs)) for ours, theirs in ELEMENTWISE[2:]),
    (eqopt.AdamW(0.1, mask=is_large), optax.adamw(0.1, mask=is_large)),
]
WRAPPERS = [
    (lambda o: eqopt.MultiSteps(o, 2), lambda t: multi_steps(t, 2)),
    (
        lambda o: eqopt.MultiSteps(o, lambda n: 1 + n % 2, False, LARGE),
        lambda t: multi_steps(t, lambda n: 1 + n % 2, False, OPTAX_LARGE),
    ),
    (eqopt.ApplyIfFinite, lambda t: optax.apply_if_finite(t, 99)),
    (
        lambda o: eqopt.ConditionallyMask(o, is_even),
        lambda t: optax.conditionally_mask(t, is_even),
    ),
    (
        lambda o: eqopt.Chain(eqopt.ConditionallyTransform(o, is_even), eqopt.SGD(0.5)),
        lambda t: optax.chain(
            optax.conditionally_transform(t, is_even), optax.sgd(0.5)
        ),
    ),
    (
        lambda o: eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), o),
        lambda t: optax.chain(optax.clip_by_global_norm(1.0), t),
    ),
    (
        lambda o: eqopt.Chain(eqopt.Masked(o, is_large), eqopt.SGD(0.5)),
        lambda t: optax.chain(optax.masked(t, is_large), optax.sgd(0.5)),
    ),
    (
        lambda o: eqopt.Partition({"x": o, "y": eqopt.SGD(0.2)}, labels),
        lambda t: optax.partition({"x": t, "y": optax.sgd(0.2)}, labels),
    ),
]


@settings(max_examples=40)
@given(trees, st.sampled_from(BASES), st.lists(st.sampled_from(WRAPPERS), max_size=3))
def test_nestings_match_optax(tree, base, wrappers):
    opt, tx = base
    with jax.enable_x64():
        for ours, theirs in wrappers:
            opt, tx = ours(opt), theirs(tx)
        w, *grads = (random_like(tree, seed) for seed in range(10))
        expected, _ = run_optax(tx, w, grads)
        assert_close(run(opt, w, grads)[0], expected, 1e-10)
        assert_close(run_optax(eqopt.to_optax(opt), w, grads)[0], expected, 1e-10)
