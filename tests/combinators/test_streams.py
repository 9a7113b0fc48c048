import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from eqopt import SGD, Chain, Merge, Parallel, Reorder, Scale
from tests.helpers import assert_close, f32, problem, run

X, Y, Z = f32(1), f32(2), f32(3)


@pytest.mark.parametrize(
    ("stage", "streams", "expected"),
    [
        (Reorder((1, 0)), (X, Y), (Y, X)),
        (Reorder((0, 0)), X, (X, X)),
        (Reorder((0, (1, 1))), (X, Y), (X, (Y, Y))),
        (Reorder(), X, X),
        (Reorder(None, n_in=2), (X, Y), (X, Y)),
        (Reorder((0, 0), n_in=3), (X, Y, Z), (X, X)),
        (Reorder([1]), (X, Y), Y),
        (Parallel(Scale(2.0), Merge(jnp.subtract)), (X, Y, Z), (Y, -X)),
        (Merge(lambda x, y, z: x + y * z, n_in=3), (X, Y, Z), 7),
        (Chain(Reorder((1, 0)), Scale(5.0), Merge(jnp.subtract)), (X, Y), 9),
        (Chain(), X, X),
    ],
)
def test_a_stage_alone(stage, streams, expected):
    assert stage.n_in == len(jax.tree.leaves(streams))
    assert stage.n_out == (len(expected) if isinstance(expected, tuple) else 1)
    assert_close(stage.update(streams, stage.init(streams))[0], expected)


def test_each_branch_gets_the_weights_and_a_state_of_its_own():
    tail = Chain(
        Parallel(SGD(0.5, 0.9), eqopt.AddDecayedWeights(0.5)), Merge(jnp.subtract)
    )
    w, state = run(Chain(Reorder((0, 0)), tail), {"a": f32(4)}, [{"a": f32(2)}])
    assert w["a"] == 4 - 1 - (2 + 2)
    assert state[1][0][0].trace["a"] == 2


def test_init_gives_each_stage_the_shapes_and_dtypes_that_it_meets():
    opt = Chain(
        Reorder((0, 0)),
        Merge(lambda *xs: 1j * jnp.array(xs, complex)),
        eqopt.Trace(0.9),
    )
    trace = opt.init(jnp.ones(3))[2].trace
    shape = eqopt.tree.output_shape(opt, jax.ShapeDtypeStruct((3,), jnp.float32))
    assert (
        (trace.shape, trace.dtype)
        == (shape.shape, shape.dtype)
        == ((2, 3), "complex64")
    )
    with pytest.raises(ValueError, match="shape"):
        run(opt, jnp.ones(3), [jnp.ones(3)])


def test_the_key_is_split_among_the_stages():
    noise = eqopt.AddNoise(1.0, 0.0, key=0)
    opt = Chain(Reorder((0, 0)), Parallel(noise, noise), Merge(jnp.subtract))
    w = jnp.zeros(8)
    a, b, c = (
        run(opt, w, [w], opt.init(w, key=jax.random.key(i)))[0] for i in (0, 0, 1)
    )
    assert a.all() and (a == b).all() and (a != c).all()


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (
            lambda: Chain(Scale(1.0), Merge(jnp.add)),
            "Stage 1 of the Chain, Merge, takes 2",
        ),
        (
            lambda: Chain(Reorder((0, 0)), Reorder((2, 0))),
            "Stage 1 .* Reorder, takes 3",
        ),
        (lambda: Chain(Reorder((0, 0)), SGD(1.0)), "SGD, leaves 2 streams"),
        (lambda: Chain(Reorder((0, 0))), "Reorder, leaves 2 streams"),
        (lambda: Parallel(SGD(1.0), SGD(1.0)), "Parallel takes 2"),
        (lambda: Reorder((0, 2), n_in=2), "Reorder: index 2"),
        (lambda: Reorder((0, -1)), "Reorder: index -1"),
        (lambda: eqopt.ApplyIfFinite(Reorder((0, 0))), "around Reorder.*one stream"),
        (lambda: Chain(eqopt.EMA(SGD(1.0)), Scale(1.0)), "Make EMA the last stage"),
        (lambda: Parallel(eqopt.Kahan(SGD(1.0))), "Put Kahan around the whole"),
    ],
)
def test_errors_name_the_stage(build, words):
    with pytest.raises(ValueError, match=words):
        build().init(jnp.ones(2))


@pytest.mark.parametrize(
    "opt",
    [
        eqopt.Graft(eqopt.Adam(0.3), SGD(0.1)),
        eqopt.Graft(optax.adam(0.3), Chain(SGD(0.1))),
    ],
)
def test_graft_matches_numpy(opt, x64):
    w, grads = problem()
    for name, actual in run(opt, w, grads)[0].items():
        x, m, v = np.array(w[name]), 0, 0
        for t, g in enumerate((np.array(g[name]) for g in grads), 1):
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            u = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
            x -= u / np.linalg.norm(u) * np.linalg.norm(0.1 * g)
        assert_close(actual, x, 1e-10)


def test_graft_counts_weight_decay_in_the_magnitude():
    opt = eqopt.Graft(SGD(1.0), SGD(0.5, weight_decay=1.0))
    assert_close(run(opt, f32([3, 3]), [f32([0, 1])])[0], [3, 0.5])
