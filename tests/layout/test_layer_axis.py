"""Layers on another axis than the first, inside and around the rest of eqopt."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import eqopt
from eqopt import LAMB, Multiply, Muon, View, WithLayout, select
from tests.helpers import assert_close, random_like, sampled

ALL, X = select.path("*"), random_like(jnp.ones((5, 4)), 9)
FIRST = random_like({"w": jnp.ones((3, 4, 32)), "b": jnp.ones((3, 32))}, 0)
RATES = jnp.array([1.0, 0.5, 0.25])


def swapped(tree):
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)


def loss_first(w):
    def layer(x, w):
        return jnp.tanh(x @ w["w"] + w["b"][None]).reshape(5, 4, 8).mean(2), None

    return jnp.sum((lax.scan(layer, X, w)[0] - X) ** 2)


def loss_second(w):
    return loss_first(swapped(w))


def both(build):
    """The optimizer, the weights and the loss, with the layers first and second."""
    for w, loss in (FIRST, loss_first), (swapped(FIRST), loss_second):
        layout = eqopt.trace_layout(loss, w)
        yield build(lambda opt, layout=layout: WithLayout(opt, layout)), w, loss


RECIPES = {
    "selectors": lambda read: read(
        eqopt.Freeze(Multiply(eqopt.Adafactor(0.1, 2), {ALL: RATES}), ALL[:1])
    ),
    "wrappers inside": lambda read: read(
        eqopt.ApplyIfFinite(eqopt.MultiSteps(eqopt.ScheduleFree(LAMB(0.1)), 2))
    ),
    "steps": lambda read: eqopt.CautiousWeightDecay(
        Multiply(read(Muon(0.1, weight_decay=0.1)), {True: 0.5})
    ),
    "the loss": lambda read: read(eqopt.SAM(eqopt.Hyperball(eqopt.SGD(0.1)))),
    "Optax": lambda read: read(optax.chain(optax.clip(1.0), eqopt.to_optax(Muon(0.1)))),
    "Offload": lambda read: eqopt.EMA(read(eqopt.Offload(LAMB(0.1)))),
}


@pytest.mark.parametrize(("name",), sampled([(name,) for name in RECIPES], 3))
def test_the_steps_are_the_same(name):
    def trained(opt, w, loss):
        w, state, _ = eqopt.run(loss, w, opt, steps=4)
        return w, eqopt.eval_params(opt, state, w)

    first, second = (trained(*x) for x in both(RECIPES[name]))
    assert abs(first[0]["w"] - FIRST["w"]).max() > 1e-3
    assert_close(swapped(second), first, 1e-5)


def test_the_moments_are_shaped_like_the_weights_and_reset_finds_a_layer():
    states = []
    for opt, w, _ in both(lambda read: read(eqopt.NorMuon(0.1))):
        state = eqopt.reset(opt, opt.step(w, w, opt.init(w))[1], w, ALL[1])
        states.append((state, opt.step(w, w, state)[0]))
    (first, moved), (second, other) = states
    assert [bool(x.any()) for x in first.mu["w"]] == [True, False, True]
    assert_close(swapped(second.mu), first.mu)
    assert_close(second.nu, first.nu)
    assert_close(swapped(other), moved, 1e-5)


@pytest.mark.parametrize("is_outside", [False, True])
def test_compressed_state_and_bfloat16(is_outside):
    def build(read):
        inner = eqopt.MultiSteps(LAMB(0.01), 2)
        if is_outside:
            return eqopt.Kahan(eqopt.CompressState(read(inner), "int8"))
        return read(eqopt.Kahan(eqopt.CompressState(inner, "int8")))

    def trained(opt, w, loss):
        w = jax.tree.map(lambda x: x.astype("bfloat16"), w)
        state = opt.init(w)
        for _ in range(4):
            w, state = opt.step(w, w, state)
        return w

    first, second = (trained(*x) for x in both(build))
    assert_close(swapped(second), first, 2**-7)


def test_a_view_and_stacked_name_the_axes_as_they_are_stored():
    _, (read, w, _) = both(lambda read: read)
    view = Muon(0.1, views={select.path("w"): View(out_axes=0, split=2)})
    assert "6 matrices of 2x32" in str(eqopt.describe(read(view), w))
    inside, alone = (
        opt.update(w, opt.init(w), w)[0]
        for opt in (read(eqopt.Stacked(LAMB(0.1), 1)), eqopt.Stacked(LAMB(0.1), 1))
    )
    assert_close(inside, alone)
