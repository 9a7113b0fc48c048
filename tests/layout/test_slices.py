"""Parts of leaves, in `Freeze`, decay masks and `reset`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import SGD, Freeze, select
from tests.helpers import assert_close, f32, run
from tests.layout.models import GRADS, MODEL, STACK, STACKED_GRADS, stacked

BLOCKS, ADAMW = select.path("blocks"), eqopt.AdamW(0.1, weight_decay=0.5)
CLIPPED = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), eqopt.LAMB(0.1, weight_decay=0.1))


def first_two(model):
    return jax.tree.map(lambda x: x[:2], model["blocks"])


@pytest.mark.parametrize(
    "build",
    [
        lambda mask: Freeze(CLIPPED, mask),
        lambda mask: Freeze(eqopt.EMA(eqopt.Muon(0.1, weight_decay=0.1), 0.5), mask),
        lambda mask: eqopt.ScheduleFree(Freeze(ADAMW, mask)),
    ],
)
def test_frozen_layers_are_as_frozen_blocks_of_a_list(build):
    def trained(opt, model, grads):
        model, state = run(opt, model, grads)
        return model, eqopt.eval_params(opt, state, model)

    expected = trained(build(select.path("blocks.[01]")), MODEL, GRADS)
    assert_close(trained(build(BLOCKS[:2]), MODEL, GRADS), expected, 0)
    found = trained(build(BLOCKS[:2]), STACK, STACKED_GRADS)
    assert_close(found, tuple(map(stacked, expected)), 1e-5)
    assert_close([*map(first_two, found)], [first_two(STACK)] * 2, 0)


@pytest.mark.parametrize(
    "mask", [select.path("t")[:2], ~select.path("t")[[2, 3]], {"t": np.arange(4) < 2}]
)
def test_frozen_rows_have_no_share_in_a_norm_or_a_check(mask):
    w, g = jnp.arange(8.0).reshape(4, 2), jnp.ones((4, 2)).at[:2].set(jnp.nan)
    opt = eqopt.ApplyIfFinite(CLIPPED)
    new, _ = run(Freeze(opt, mask), {"t": w}, [{"t": g}] * 2)
    assert_close(new["t"], jnp.concatenate([w[:2], run(opt, w[2:], [g[2:]] * 2)[0]]))


def test_the_loss_is_evaluated_with_the_frozen_elements():
    opt, w = Freeze(eqopt.LBFGS(), np.array([True, False])), f32([3, 0])
    step, state = eqopt.make_step(lambda w: (w[1] - w[0]) ** 2, opt), opt.init(w)
    for _ in range(3):
        w, state, _ = step(w, state)
    assert_close(w, [3, 3])


@pytest.mark.parametrize("cls", [eqopt.AdamW, eqopt.LAMB, eqopt.Muon, eqopt.DoG])
def test_some_layers_decay(cls):
    sliced, whole = (
        cls(0.1, weight_decay=0.5, mask=x)
        for x in (BLOCKS[1:], select.path("blocks.[12]"))
    )
    expected = stacked(run(whole, MODEL, GRADS)[0])
    assert_close(run(sliced, STACK, STACKED_GRADS)[0], expected, 1e-5)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (
            lambda: eqopt.Route((BLOCKS[:1], ADAMW), default=None),
            r"\[:1\] .*`Multiply`",
        ),
        (lambda: Freeze(ADAMW, BLOCKS[7]), "does not fit `blocks.linear.weight`"),
        (lambda: Freeze(ADAMW, BLOCKS["a"]), "whole numbers, slices"),
        (lambda: Freeze(ADAMW, np.ones(5, bool)), r"shape \(5,\), which does not line"),
    ],
)
def test_mistakes(build, words):
    with pytest.raises((ValueError, TypeError), match=words):
        build().init(STACK)


@pytest.mark.parametrize(
    "opt",
    [
        eqopt.EMA(ADAMW, 0.9),
        eqopt.NovoGrad(0.1),
        eqopt.SOAP(0.1, precondition_every=2),
        eqopt.MultiSteps(eqopt.Multiply(ADAMW, 0.5), 2),
    ],
    ids=lambda opt: type(opt).__name__,
)
def test_reset_leaves_and_layers_go_on_as_a_fresh_run_would(opt, tmp_path):
    def parts(model):
        blocks = model["blocks"]
        head, tail = (jax.tree.map(lambda x, s=s: x[s], blocks) for s in np.s_[:2, 2:])
        return (head, model["head"]), (tail, model["embed"])

    def later(state):
        new, state = run(opt, w, STACKED_GRADS[2:], state)
        return [parts(x) for x in (new, eqopt.eval_params(opt, state, new))]

    w, state = run(opt, STACK, STACKED_GRADS[:2])
    renewed = eqopt.reset(opt, state, w, BLOCKS[:2] | select.path("head"))
    eqopt.save(tmp_path / "run", renewed)
    found = later(eqopt.load(tmp_path / "run", opt.init(w)))
    for got, fresh, old in zip(found, later(opt.init(w)), later(state), strict=True):
        assert_close(got, (fresh[0], old[1]), 1e-4)


def test_reset_in_a_scan_with_a_traced_mask():
    opt, w = eqopt.Adam(0.5), {"a": f32(0), "b": f32(0)}

    def body(carry, i):
        w, state = carry
        state = eqopt.reset(opt, state, w, {"a": i == 5, "b": False})
        g = jnp.where(i < 5, 100.0, 1.0)
        new, state = opt.step({"a": g, "b": g}, w, state)
        return (new, state), w["a"] - new["a"]

    start = eqopt.reset(opt, opt.init(w), w, select.path("a"))
    (w, _), steps = jax.lax.scan(body, (w, start), jnp.arange(8))
    assert_close(steps, np.full(8, 0.5), 1e-5)
    assert w["a"] < w["b"] - 0.1


def test_a_leaf_that_has_waited_takes_steps_of_the_rate_once_reset():
    opt, w = eqopt.Adam(1.0), (f32(0), f32(0))
    w, state = run(opt, w, [(f32(1), None)] * 200)
    w, _ = run(
        opt, w, [(f32(1), f32(1))] * 3, eqopt.reset(opt, state, w, (False, True))
    )
    assert_close(w[1], -3, 1e-5)


def test_reset_of_rows_in_eight_bits():
    opt, w = eqopt.CompressState(SGD(1.0, 0.5), "int8"), {"t": jnp.zeros((32, 64))}
    g = {"t": jnp.ones((32, 64))}
    state = eqopt.reset(opt, run(opt, w, [g])[1], w, select.path("t")[:8])
    new = run(opt, w, [g], state)[0]["t"]
    assert_close(new[:, 0], np.where(np.arange(32) < 8, -1, -1.5), 1e-2)


def test_reset_is_refused_through_flatten():
    opt = eqopt.Flatten(ADAMW)
    with pytest.raises(ValueError, match="inside a Flatten"):
        eqopt.reset(opt, opt.init(MODEL), MODEL, BLOCKS)


@pytest.mark.parametrize(
    "kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit]
)
def test_slices_of_a_stack_that_is_sharded_by_layer(kind):
    opt = eqopt.NovoGrad(0.1, weight_decay=0.1, mask=BLOCKS[1:])
    opt = eqopt.Cautious(eqopt.Multiply(opt, {BLOCKS: f32([1, 2, 3])}))
    opt = Freeze(opt, BLOCKS[0])

    def train(w, *grads):
        w, state = run(opt, w, grads[:1])
        return run(opt, w, grads[1:], eqopt.reset(opt, state, w, BLOCKS[2]))[0]

    trees = [{"blocks": x["blocks"]} for x in (STACK, *STACKED_GRADS[:2])]
    expected = train(*trees)
    mesh = jax.make_mesh((3,), ("x",), (kind,), devices=jax.devices()[:3])
    by_layer = jax.NamedSharding(mesh, jax.P("x"))
    with jax.set_mesh(mesh):
        found = train(*jax.device_put(trees, by_layer))
    assert_close(found, expected, 1e-5)
    assert all(
        x.sharding.is_equivalent_to(by_layer, x.ndim) for x in jax.tree.leaves(found)
    )
