"""Each ordered pair of wrappers gives the numbers that it means, or is refused.

The innermost stage reads the loss, and the weights are edited between two steps.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import eqopt
from tests.helpers import in_sample, sampled
from tests.laws import meanings
from tests.laws.wrappers import GIVING_STEPS, NEEDING_STEPS, WRAPPERS, WRITES, Base

STEPS, EDIT, CORRUPT = 47, 13, 20
CELLS = [(*pair, "float32") for pair in itertools.product(WRAPPERS, repeat=2)]
CELLS += [(a, b, "bfloat16") for a, b, _ in CELLS if {a, b} & WRITES]
# With a wrapper that does nothing here, each other one meets the default rounding.
CELLS += [
    (a, "PerShard", "bfloat16")
    for a in WRAPPERS
    if a not in {*WRITES, "RoundToNearest"}
]

BEFORE_SCALE = {
    "ApplyIfFinite",
    "LossScale",
    "bridged",
    "clipped",
    "ConditionallyTransform",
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
    "Masked",
    "Monitor",
    "Multiply",
    "Proximal",
    "RadialBrake",
    "RelativeSteps",
    "ShardState",
    "Stacked",
}


def is_out_of_order(outer, inner):
    """The manual's table of the orders that are refused."""
    return (
        (outer in NEEDING_STEPS and inner not in GIVING_STEPS)
        or (outer in {"EMA", "Average", "DiLoCo", "Lookahead"} and inner == "SAM")
        or (outer == "MultiSteps" and inner == "opaque")
        or (outer in BEFORE_SCALE and inner == "LossScale")
        or (outer == "Flatten" and inner in NEEDING_LEAVES)
        or (outer in {"SAM", "opaque", "SkipSpikes"} and inner == "Maximize")
    )


def is_refused(outer, inner, dtype):
    return (
        is_out_of_order(outer, inner)
        or (outer == "Flatten" and inner in WRITES and dtype == "bfloat16")
        or ("ConditionallyTransform" in (outer, inner) and outer != "bridged")
    )


REFUSED = [cell for cell in CELLS if is_refused(*cell)]
ACCEPTED = [cell for cell in CELLS if not is_refused(*cell)]
# The class that a refusal blames, where the grid has another name for it.
BLAMED = {"bridged": "FromOptax", "clipped": "ClipByGlobalNorm", "opaque": "SAM"}


def sides(outer, inner, dtype):
    """Each wrapper as outer and as inner, and those that round also in 16 bits."""
    found = ("outer", outer), ("inner", inner)
    return [(*x, dtype) for x in found if dtype == "float32" or x[1] in WRITES]


SAMPLE = sampled(ACCEPTED, 4, sides)


def problem(is_guarded):
    """Weights that bfloat16 holds exactly, and targets that lie well below them."""
    rng = np.random.default_rng(0)
    shapes = {"a": (64, 64), "b": (64,), "c": (4,)}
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


def weights(w, dtype, on_a_mesh=False):
    w = {k: jnp.asarray(x.astype("float32"), dtype) for k, x in w.items()}
    if not on_a_mesh:
        return w
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    return jax.device_put(w, NamedSharding(mesh, PartitionSpec()))


def actual(opt, w, targets):
    step, state = eqopt.make_step(loss, opt), opt.init(w)
    for i, target in enumerate(targets):
        w = jax.tree.map(jnp.negative, w) if i == EDIT else w
        w, state, _ = step(w, state, jax.tree.map(np.float32, target))
    return (w, eqopt.eval_params(opt, state, w)), state


def nested(outer, inner, rate):
    return WRAPPERS[outer][0](WRAPPERS[inner][0](Base(rate)))


def test_the_sample_has_every_wrapper_on_both_sides():
    outers, inners, _ = map(set, zip(*in_sample(SAMPLE), strict=True))
    assert inners == WRAPPERS.keys()
    # Around a whole optimizer this one is always refused, and every refusal is tested.
    assert outers == WRAPPERS.keys() - {"ConditionallyTransform"}


def expect_refusal(outer, inner, w):
    if is_out_of_order(outer, inner):
        names = (BLAMED.get(name, name) for name in (outer, inner))
        message = "^{} cannot go (around|outside) {}: .*(Put|Leave) ".format(*names)
    elif "ConditionallyTransform" in (outer, inner):
        # Only `step` can tell, since a later stage may yet descend on an `update`.
        opt = nested(outer, inner, 0.05)
        with pytest.raises(ValueError, match="raw gradient .*`ConditionallyTransform`"):
            opt.step(w, w, opt.init(w))
        return
    else:
        message = f"^Flatten hides the weights' dtypes, which {inner} "
    with pytest.raises(ValueError, match=message):
        nested(outer, inner, 0.05).init(w)


@pytest.mark.parametrize("outer", sorted({cell[0] for cell in REFUSED}))
def test_a_refusal_comes_by_init_and_names_the_pair(outer):
    w, _ = problem(is_guarded=False)
    for _, inner, dtype in (cell for cell in REFUSED if cell[0] == outer):
        expect_refusal(outer, inner, weights(w, dtype))


@pytest.mark.parametrize(("outer", "inner", "dtype"), SAMPLE)
def test_a_cell(outer, inner, dtype):
    mean, mean_inner = WRAPPERS[outer][1], WRAPPERS[inner][1]
    w, targets = problem(is_guarded=mean is meanings.Guard)
    # In bfloat16 a step is under half the spacing of the weights.
    rate = 0.05 if dtype == "float32" else 0.004
    is_sharded = "ShardState" in (outer, inner)
    start = weights(w, dtype, is_sharded)
    found, state = actual(nested(outer, inner, rate), start, targets)
    if is_sharded:
        assert not all(x.is_fully_replicated for x in jax.tree.leaves(state))
    if outer == "ShardState":
        assert all(x.is_fully_replicated for x in found[0].values())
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
