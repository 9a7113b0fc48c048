"""A model that is not traced is read by its names, or refused."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import SGD, Adam, Muon, MuP, View, WithLayout, select
from tests.helpers import assert_close, random_like, run
from tests.layout import networks as nets
from tests.layout.networks import BARE, KEY, LISTED, TOKENS, linear

TRACE_IT = r"eqopt\.WithLayout\(opt, eqopt\.trace_layout\(loss, model, batch\)\)"


def ones(**shapes):
    return {name: jnp.ones(shape) for name, shape in shapes.items()}


def update(opt, g):
    return opt.update(g, opt.init(g), g)[0]


def says(opt, model):
    return " ".join(str(eqopt.describe(opt, model)).split())


def test_a_flax_kernel_takes_the_step_of_the_same_linear():
    g = random_like(jnp.ones((16, 64)), 0)
    found = update(Muon(1.0), {"kernel": g})["kernel"]
    assert_close(found.T, update(Muon(1.0), linear(g.T)).weight, 1e-5)


@pytest.mark.parametrize(
    "model",
    [ones(kernel=(3, 3, 8, 32)), ones(kernel=(16, 4, 4)), ones(w=(16, 8, 3, 3))],
)
def test_what_is_unknown_is_refused_by_those_that_need_it(model):
    for opt in Muon(1.0), eqopt.Hyperball(SGD(1.0)), MuP(Adam(1.0), model):
        with pytest.raises(ValueError, match=f"cannot tell which axes.*{TRACE_IT}"):
            eqx.filter_eval_shape(opt.init, model)
    for opt in (
        eqopt.LAMB(1.0),
        Muon(1.0, views={True: None}),
        eqopt.Freeze(Muon(1.0), True),
    ):
        assert "unknown" in says(opt, model)


def test_tables_biases_gains_and_tokens_are_no_matrices():
    model = ones(embedding=(9, 16), bias=(3, 16), scale=(3, 16), cls_token=(1, 1, 16))
    assert not jax.tree.leaves(eqx.filter_eval_shape(Muon(1.0).init, model).mu)
    assert select.matrices.mask(model) == {name: name == "embedding" for name in model}


def test_a_view_that_was_meant_for_one_layer_is_refused():
    model = ones(moe=(3, 4, 16, 64))
    with pytest.raises(ValueError, match="Count the axes from the end"):
        Muon(1.0, views={True: View(out_axes=2, in_axes=1)}).init(model)
    opt = Muon(1.0, views={True: View(out_axes=-1, in_axes=-2)})
    assert "12 matrices of 64x16" in says(opt, model)


def test_a_view_overrules_the_trace_of_a_leaf_that_it_names():
    model = ones(table=(4, 3), head=(3, 2))
    layout = eqopt.trace_layout(lambda w: (w["table"] * 2).sum(0) @ w["head"], model)
    views = {select.path("table") | select.path("head"): View()}
    found = says(WithLayout(Muon(1.0, views=views), layout), model)
    assert "matrix of 4x3" in found and "matrix of 2x3" in found


@pytest.mark.parametrize(
    "build",
    [
        lambda views: eqopt.Hyperball(eqopt.NorMuon(0.1, views=views)),
        lambda views: eqopt.Scion(0.1, norm="rms", views=views),
        lambda views: eqopt.SOAP(0.1, eps=1e-2, max_precond_dim=2, views=views),
    ],
    ids=["NorMuon", "Scion", "SOAP"],
)
def test_a_fused_weight_with_unequal_parts(build):
    w, *grads = (random_like(jnp.ones((12, 5)), seed) for seed in range(4))
    parts, *apart = (jnp.split(x, [8, 10]) for x in (w, *grads))
    fused, _ = run(build({True: View(split=(8, 2, 2))}), w, grads)
    assert_close(fused, jnp.concatenate(run(build({}), parts, apart)[0]), 1e-5)


def test_parts_that_do_not_fit():
    with pytest.raises(ValueError, match=r"cannot be cut into parts of \(8, 2, 2\)"):
        Muon(1.0, views={True: View(split=(8, 2, 2))}).init(jnp.ones((10, 4)))
    with pytest.raises(ValueError, match="`split` must be at least 1"):
        View(split=(2, 0))


def test_mup_respects_a_view():
    base, model = (ones(kernel=(n, n // 4, 4)) for n in (16, 64))
    views = {True: View(in_axes=0)}
    for opt in (
        MuP(Adam(1.0), base, views=views),
        MuP(Muon(1.0, scale="match_adamw", views=views), base),
    ):
        factor = "x0.25" if isinstance(opt.inner, Adam) else "x0.5"
        assert f"rate {factor}" in says(opt, model)


def multi_query(width):
    sizes = {"keys": 4, "head": 3, "up": width}
    return {k: eqx.nn.Linear(width, n, False, key=KEY) for k, n in sizes.items()}


def multi_query_loss(m, x):
    return m["head"](m["up"](x) * m["keys"](x).sum()).sum()


def test_mup_does_not_take_multi_query_keys_for_the_head():
    base, model = multi_query(8), multi_query(64)
    with pytest.raises(ValueError, match="which of `head.weight`, `keys.weight`"):
        MuP(Adam(1.0), base).init(model)
    layout = eqopt.trace_layout(multi_query_loss, base, jnp.ones(8))
    for opt in (
        MuP(Adam(1.0), base, heads=select.path("head")),
        WithLayout(MuP(Adam(1.0), base), layout),
        MuP(WithLayout(Adam(1.0), layout), base),
    ):
        steps = {name: abs(x.weight).mean() for name, x in update(opt, model).items()}
        assert_close(steps, {"keys": 1 / 8, "up": 1 / 8, "head": 1.0}, 1e-3)


def trace_a_step(loss, opt, model, *args):
    """Everything that `make_step` checks, with nothing compiled."""
    step = eqopt.make_step(loss, opt, donate=False)
    eqx.filter_eval_shape(lambda: step(model, opt.init(model), *args))


def mlp(w, x):
    return (jnp.tanh(x @ w["a"] + w["gain"][:5]) @ w["b"] @ w["head"]).sum()


MLP, X = ones(a=(3, 4), gain=(9, 4), b=(4, 4), head=(4, 1)), np.ones((5, 3), "f4")
BUT_GAIN = {select.path("gain"): None}


@pytest.mark.parametrize(
    ("opt", "leaf"),
    [
        (Muon(0.1, views=BUT_GAIN), "a"),
        (eqopt.SOAP(0.1), "gain"),
        (eqopt.AdamW(0.1, mask=select.matrices), "gain"),
        (eqopt.Multiply(SGD(0.1), {~select.matrices: 2.0}), "gain"),
        (eqopt.Chain(eqopt.Centralize(), SGD(0.1)), "a"),
        (MuP(Adam(0.1), MLP | ones(b=(2, 4))), "b"),
    ],
)
def test_a_loop_refuses_a_reading_that_changes_the_step(opt, leaf):
    with pytest.raises(ValueError, match=f"wrong step for `{leaf}`.*{TRACE_IT}"):
        trace_a_step(mlp, opt, MLP, X)
    trace_a_step(mlp, WithLayout(opt, eqopt.trace_layout(mlp, MLP, X)), MLP, X)


@pytest.mark.parametrize(
    "opt",
    [
        eqopt.LAMB(0.1),
        eqopt.SOAP(0.1, views=BUT_GAIN),
        Muon(0.1, scale="match_adamw", views=BUT_GAIN),
        eqopt.Freeze(Muon(0.1), select.path("a") | select.path("gain")),
        eqopt.AdamW(0.1, weight_decay=0.0, mask=select.matrices),
    ],
)
def test_a_loop_accepts_one_that_does_not(opt):
    trace_a_step(mlp, opt, MLP, X)


def test_run_and_fit_check_the_layers_and_a_stale_layout():
    model = BARE.build(nets.transformer())
    with pytest.raises(ValueError, match="LAMB would take a wrong step for `blocks"):
        eqopt.run(BARE.loss, model, eqopt.LAMB(0.1), TOKENS[None])
    stale = eqopt.trace_layout(lambda w: w["b"] @ (w["a"].T @ X[0]), MLP)
    with pytest.raises(ValueError, match="traced from this loss"):
        eqopt.fit(mlp, MLP, WithLayout(eqopt.NorMuon(0.1), stale), [X])


class Sign(eqopt.AbstractRule[eqopt.extend.CountState]):
    learning_rate: eqopt.NonNegative
    by_norm: bool = eqx.field(static=True)

    def init_leaf(self, param):
        return eqopt.extend.CountState()

    def direction(self, grad, state, leaf):
        return grad / (jnp.linalg.norm(grad) if self.by_norm else abs(grad)), state


def test_a_users_rule_is_refused_on_a_stack_only_if_it_is_not_elementwise():
    model = BARE.build(nets.transformer())
    trace_a_step(BARE.loss, Sign(0.1, by_norm=False), model, TOKENS)
    with pytest.raises(ValueError, match="Sign would take a wrong step"):
        trace_a_step(BARE.loss, Sign(0.1, by_norm=True), model, TOKENS)


def test_a_head_under_muon_and_a_loss_that_is_no_network_are_not_refused():
    trace_a_step(LISTED.loss, Muon(0.1), LISTED.build(nets.transformer()), TOKENS)
    trace_a_step(lambda w: jnp.sum(w**2), Muon(0.1), jnp.ones((3, 4)))


def test_a_recipe_that_reads_no_layout_is_not_traced():
    def traces(opt):
        calls = []
        trace_a_step(lambda w, x: calls.append(0) or mlp(w, x), opt, MLP, X)
        return len(calls)

    plain = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), eqopt.EMA(eqopt.AdamW(0.1)))
    assert traces(plain) == traces(eqopt.LAMB(0.1)) - 1
