import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import eqopt
from eqopt import SGD, make_step
from tests.helpers import assert_close, f32

SAM = eqopt.SAM(SGD(0.1), opaque_mode=True)


def tokens():
    """16 rows of up to 5 tokens. The second pair of rows has none."""
    rng = np.random.default_rng(0)
    lengths = np.array([5, 4, 0, 0, 1, 0, 2, 5, 5, 5, 1, 1, 3, 0, 4, 2])
    return {"x": rng.normal(size=(16, 5, 3)), "mask": np.arange(5) < lengths[:, None]}


def weights():
    return {"w": jnp.asarray(np.random.default_rng(1).normal(size=(3, 4)))}


def per_token(model, batch):
    losses = jnp.sum((jnp.tanh(batch["x"] @ model["w"]) - 0.3) ** 2, axis=-1)
    return jnp.sum(jnp.where(batch["mask"], losses, 0)) / count(batch)


def count(batch):
    return batch["mask"].sum().astype(float)


MUON = eqopt.Muon(0.1, views={eqopt.select.path("w"): eqopt.View(out_axes=-1)})


@pytest.mark.parametrize(
    "opt",
    [eqopt.AdamW(0.1), MUON, SAM, eqopt.LBFGS()],
    ids=lambda opt: type(opt).__name__,
)
def test_unequal_microbatches_give_the_whole_batchs_step(opt, x64):
    ends = []
    for options in {}, dict(microbatches=8, weight=count):
        step, carry = make_step(per_token, opt, **options), [weights(), None]
        carry[1] = opt.init(carry[0])
        for _ in range(3):
            *carry, value = step(*carry, tokens())
        ends.append((carry[0], value))
    assert_close(*ends, 1e-11)


@pytest.mark.parametrize("opt", [SGD(0.1), SAM], ids=["SGD", "SAM"])
def test_memory_is_that_of_one_microbatch_and_one_gradient(opt):
    def loss(w, x):
        return jnp.mean(jnp.tanh(jnp.tanh(x @ w) @ w) ** 2)

    def temporary(rows, n):
        step, w = make_step(loss, opt, microbatches=n), jnp.ones((32, 32))
        lowered = jax.jit(step).lower(w, opt.init(w), jnp.ones((rows, 32)))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    # Beside a copy of its rows, there are the sum, the term being added, and scalars.
    one, gradient, rows = temporary(256, 1), 4 * 32 * 32, 4 * 256 * 32
    assert temporary(8 * 256, 8) <= one + rows + 2 * gradient + 1024 < 2 * one


@pytest.mark.parametrize("key", [jax.random.key, jax.random.PRNGKey])
def test_each_microbatch_has_its_own_key_and_a_share_in_aux(key):
    def loss(w, x, key):
        return w * x.mean(), {"mean": x.mean(), "noise": jax.random.normal(key, (1,))}

    opt, x = SGD(1.0), f32([1, 1, 3, 3])
    options = dict(has_aux=True, microbatches=2, weight=lambda x, key: x.sum())
    w, _, (_, aux) = make_step(loss, opt, **options)(f32(0), opt.init(x[0]), x, key(0))
    noise = [jax.random.normal(k, (1,)) for k in jax.random.split(key(0))]
    assert_close((w, aux), (-2.5, {"mean": 2.5, "noise": np.stack(noise)}))


def test_the_layers_state_passes_from_one_microbatch_to_the_next():
    def loss(model, x, layers):
        axes = dict(in_axes=(0, None), out_axes=(0, None), axis_name="batch")
        y, layers = jax.vmap(model, **axes)(x, layers)
        return jnp.mean((y - 1) ** 2), layers

    def pair():
        return eqx.nn.make_with_state(eqx.nn.BatchNorm)(1, "batch", mode="ema")

    x, (model, layers) = f32([[1], [2], [5], [9]]), pair()
    for half in x[:2], x[2:]:
        _, layers = loss(model, half, layers)
    step = make_step(loss, SAM, microbatches=2)
    assert_close(step(pair(), SAM.init(model), x)[0][1], layers)


def test_small_gradients_survive_float16_and_the_sum_is_in_float32():
    def loss(w, x):
        return jnp.mean((w * x).astype(jnp.float32)) * 1e-8

    opt, w = eqopt.LossScale(SGD(1e7)), jnp.ones((), jnp.float16)
    step = make_step(loss, opt, microbatches=4)
    assert_close(step(w, opt.init(w), jnp.ones(4, w.dtype))[0], 0.9, 1e-3)

    opt, w = SGD(1.0), jnp.zeros((), jnp.bfloat16)
    step = make_step(lambda w, x: jnp.mean(w * x), opt, microbatches=1024)
    assert step(w, opt.init(w), jnp.ones(1024, w.dtype))[0] == -1


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh_every_device_has_a_part_of_each_microbatch(kind):
    mesh, opt = jax.make_mesh((4,), ("data",), (kind,)), SGD(0.1)
    expected = make_step(per_token, opt)(weights(), opt.init(weights()), tokens())[0]
    w = jax.device_put(weights(), NamedSharding(mesh, P()))
    batch = jax.device_put(tokens(), NamedSharding(mesh, P("data")))
    step = jax.jit(make_step(per_token, opt, microbatches=2, weight=count))
    with jax.set_mesh(mesh):
        compiled = step.lower(w, opt.init(w), batch).compile()
        assert_close(compiled(w, opt.init(w), batch)[0], expected)
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())


@pytest.mark.parametrize(
    ("options", "args", "message"),
    [
        (dict(microbatches=0), (), "at least 1"),
        (dict(microbatches=2), (f32(1),), "there are none"),
        (dict(microbatches=2), (jnp.ones(3),), "does not divide the batch's 3 rows"),
        (dict(microbatches=2), (jnp.ones(4), jnp.ones(2)), r"`args\[1\]` has 2"),
        (dict(microbatches=2), (jnp.ones(4), eqx.nn.State(())), "the pair"),
        (dict(microbatches=2, weight=abs), (jnp.ones(4),), "Take its sum"),
        (dict(per_example=True, weight=abs), (), "takes no mean"),
        (dict(per_example=True), (jnp.ones(4), eqx.nn.State(())), "mix the examples"),
    ],
)
def test_a_batch_that_cannot_be_split_is_refused(options, args, message):
    opt, w = SGD(0.1), f32(0)
    with pytest.raises((TypeError, ValueError), match=message):
        make_step(lambda w, *_: w, opt, **options)(w, opt.init(w), *args)


def test_the_noise_scale_is_the_variance_over_the_squared_mean():
    """Each token's gradient has the mean 0.5 and the variance 4, in 64 dimensions."""

    def batch(step):
        noise, lengths = jax.random.split(jax.random.fold_in(jax.random.key(0), step))
        mask = jnp.arange(6)[None] < jax.random.randint(lengths, (8, 1), 0, 7)
        return {"x": 0.5 + 2 * jax.random.normal(noise, (8, 6, 64)), "mask": mask}

    def loss(w, batch):
        return jnp.sum(batch["x"] @ w, where=batch["mask"]) / count(batch)

    opt = eqopt.LossScale(
        eqopt.Chain(eqopt.ClipByGlobalNorm(0.1), eqopt.NoiseScale(), SGD(0.1))
    )
    options = dict(steps=300, microbatches=8, weight=count)
    history = eqopt.run(loss, jnp.zeros(64), opt, batch, **options)[2]
    assert abs(history["noise_scale"][-1] / 16 - 1) < 0.05
