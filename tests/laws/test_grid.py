"""Each ordered pair of wrappers gives the numbers that it means, or is refused.

The innermost stage reads the loss, and the weights are edited between two steps.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from tests.helpers import sampled
from tests.laws import meanings
from tests.laws.wrappers import GIVING_STEPS, NEEDING_STEPS, WRAPPERS, WRITES, Base

STEPS, EDIT, CORRUPT = 47, 13, 20
CELLS = [(*pair, "float32") for pair in itertools.product(WRAPPERS, repeat=2)]
CELLS += [(a, b, "bfloat16") for a, b, _ in CELLS if {a, b} & WRITES]

BEFORE_SCALE = {
    "ApplyIfFinite",
    "LossScale",
    "bridged",
    "clipped",
    "Masked",
    "Monitor",
    "opaque",
    "SAM",
    "SkipSpikes",
}
NEEDING_LEAVES = {
    "Cautious",
    "Freeze",
    "Hyperball",
    "Monitor",
    "Multiply",
    "Proximal",
    "RadialBrake",
    "ShardState",
    "Stacked",
}


def is_refused(outer, inner, dtype):
    """The manual's table of the orders that are."""
    return (
        (outer in NEEDING_STEPS and inner not in GIVING_STEPS)
        or (outer in {"EMA", "Average", "DiLoCo", "Lookahead"} and inner == "SAM")
        or (outer == "MultiSteps" and inner == "opaque")
        or (outer in BEFORE_SCALE and inner == "LossScale")
        or (outer == "Flatten" and inner in NEEDING_LEAVES)
        or (outer == "Flatten" and inner in WRITES and dtype == "bfloat16")
        or ("ConditionallyTransform" in (outer, inner) and outer != "bridged")
    )


def problem(is_guarded):
    """Weights that bfloat16 holds exactly, and targets that lie well below them."""
    rng = np.random.default_rng(0)
    shapes = {"a": (64, 64), "b": (64,)}
    w = {k: 1.25 + rng.integers(64, size=s) / 128 for k, s in shapes.items()}
    far = {k: rng.normal(-1, 1, s) for k, s in shapes.items()}
    targets = [
        {k: rng.normal(y, 1 + i % 2) for k, y in far.items()} for i in range(STEPS)
    ]
    if is_guarded:
        targets[CORRUPT]["a"][0, 0] = np.nan
    return w, targets


def loss(w, target):
    """Its value is a mean, and its gradient that of a sum."""
    total = sum(((w[k].astype("float32") - target[k]) ** 2).sum() / 2 for k in w)
    value = jax.lax.stop_gradient(total)
    return value / 4096 + (total - value)


def meant(model, w, targets):
    for i, target in enumerate(targets):

        def gradient(w, target=target):
            return meanings.zipped(np.subtract, w, target)

        w = meanings.zipped(np.negative, w) if i == EDIT else w
        value = meanings.norm(gradient(w)) ** 2 / 2 / 4096
        w = model.step(w, gradient(w), meanings.Loss(value, gradient))
    return w, model.evaluated(w)


def actual(opt, w, targets, dtype):
    w = {k: jnp.asarray(x.astype("float32"), dtype) for k, x in w.items()}
    step, state = eqopt.make_step(loss, opt), opt.init(w)
    for i, target in enumerate(targets):
        w = jax.tree.map(jnp.negative, w) if i == EDIT else w
        w, state, _ = step(w, state, jax.tree.map(np.float32, target))
    return w, eqopt.eval_params(opt, state, w)


@pytest.mark.parametrize(("outer", "inner", "dtype"), sampled(CELLS, 50))
def test_a_cell(outer, inner, dtype):
    (build, mean), (build_inner, mean_inner) = WRAPPERS[outer], WRAPPERS[inner]
    w, targets = problem(is_guarded=mean is meanings.Guard)
    # In bfloat16 a step is under half the spacing of the weights.
    rate = 0.05 if dtype == "float32" else 0.004
    if is_refused(outer, inner, dtype):
        with pytest.raises(ValueError, match="Put |use |Leave "):
            actual(build(build_inner(Base(rate))), w, targets[:1], dtype)
        return
    found = actual(build(build_inner(Base(rate))), w, targets, dtype)
    expected = meant(mean(mean_inner(meanings.Base(rate))), w, targets)
    unmoved = meant(mean(mean_inner(meanings.Base(1e-9))), w, targets)
    for got, want, still in zip(found, expected, unmoved, strict=True):
        got = {k: np.asarray(x).astype(float) for k, x in got.items()}
        if dtype == "float32":
            gap = meanings.norm(meanings.zipped(np.subtract, got, want))
            tolerance = 3e-3 if "CompressState" in (outer, inner) else 2e-5
            assert gap < tolerance * meanings.norm(want)
        else:
            # Rounding scatters single weights, so compare how far they went together.
            path = want["a"] - still["a"]
            assert abs(np.vdot(got["a"] - want["a"], path)) < 0.1 * np.vdot(path, path)
