"""A model takes the same steps however it is written. Flax's are among the clients."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.helpers import assert_close
from tests.layout import networks as nets
from tests.layout.networks import KEY, RECIPES, Form, draw, linear

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("name", RECIPES)
def test_a_transformer_in_a_scanned_dict(name):
    assert_close(nets.trained_transformer(nets.BARE, name), nets.expected(name), 1e-5)


@pytest.mark.parametrize("name", ["Muon", "MuP"])
def test_a_transformer_whose_layers_are_the_second_axis(name):
    found = nets.trained_transformer(nets.LAYERS_SECOND, name)
    assert_close(found, nets.expected(name), 1e-5)


def same_steps(forms, name, weights, base, batch):
    first, *others = (
        nets.unbuilt(x, nets.trained(x, RECIPES[name], weights, base, batch), weights)
        for x in forms
    )
    for other in others:
        assert_close(other, first, 1e-5)


def convolutional(width):
    return draw(a=(width, 2, 2, 3), bias=(width,), b=(6, width, 2, 2), head=(3, 6))


def conv(weight, bias=None):
    out, given, *window = weight.shape
    layer = eqx.nn.Conv2d(given, out, window, use_bias=bias is not None, key=KEY)
    arrays = [weight] if bias is None else [weight, bias[:, None, None]]
    return jax.tree.structure(layer).unflatten(map(jnp.asarray, arrays))


def equinox_conv(model, images):
    def one(x):
        return model[2](jnp.tanh(model[1](jnp.tanh(model[0](x)))).mean((1, 2)))

    return jnp.sin(jax.vmap(one)(images)).mean()


def channels_last(w, images):
    def conv(x, w):
        numbers = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, w, (1, 1), "VALID", None, None, numbers)

    x = jnp.tanh(
        conv(images.transpose(0, 2, 3, 1), w["a"]) + w["bias"][None, None, None]
    )
    return jnp.sin(jnp.tanh(conv(x, w["b"])).mean((1, 2)) @ w["head"]).mean()


@pytest.mark.parametrize("name", RECIPES)
def test_a_convolutional_network(name):
    def bare(w):
        moved = {k: w[k].transpose(2, 3, 1, 0) for k in "ab"} | {"head": w["head"].T}
        return jax.tree.map(jnp.asarray, w | moved)

    def layers(w):
        return [conv(w["a"], w["bias"]), conv(w["b"]), linear(w["head"])]

    forms = Form(layers, equinox_conv), Form(bare, channels_last)
    images = draw(x=(16, 2, 4, 5))["x"]
    same_steps(forms, name, convolutional(4), convolutional(2), images)


def experts(n):
    return draw(
        router=(3, n), up=(3, 2 * n, n), bias=(3, 2 * n), down=(3, n, 2 * n)
    ) | (draw(first=(n, 5), head=(2, n)))


def listed_experts(w):
    parts = zip(w["up"], w["bias"], w["down"], strict=True)
    return {
        "experts": [(linear(up, bias), linear(down)) for up, bias, down in parts],
        **{name: linear(w[name]) for name in ("first", "router", "head")},
    }


def loop_over_experts(model, xs):
    def one(x):
        x = model["first"](x)
        ys = jnp.stack([down(jnp.tanh(up(x))) for up, down in model["experts"]])
        gates = jax.nn.softmax(model["router"](x))
        # The second term takes the router's result straight to the loss.
        return jnp.sin(model["head"](gates @ ys)).sum() + jnp.sum(gates**2)

    return jax.vmap(one)(xs).mean()


def einsum_of_experts(w, xs):
    x = xs @ w["first"]
    y = jnp.tanh(jnp.einsum("td,edf->tef", x, w["up"]) + w["bias"][None])
    gates = jax.nn.softmax(x @ w["router"])
    y = (gates[..., None] * jnp.einsum("tef,efd->ted", y, w["down"])).sum(1)
    return (jnp.sin(y @ w["head"]).sum(1) + jnp.sum(gates**2, 1)).mean()


@pytest.mark.parametrize("name", RECIPES)
def test_a_mixture_of_experts(name):
    def bare(w):
        return {k: jnp.asarray(x if k == "bias" else x.mT) for k, x in w.items()}

    forms = Form(listed_experts, loop_over_experts), Form(bare, einsum_of_experts)
    xs = np.random.default_rng(0).normal(size=(32, 5))
    same_steps(forms, name, experts(4), experts(2), xs)
