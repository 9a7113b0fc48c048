import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eqopt import ExactPolar, NewtonSchulz, PolarExpress
from tests.helpers import assert_close
from tests.platforms import as_on, lowered, products

VALUES = np.geomspace(1e-3, 0.4, 32)  # of a matrix whose norm is 1, with one more


def matrix(rows, columns, values=VALUES):
    rng, values = np.random.default_rng(0), [*values, np.sqrt(1 - values @ values)]
    u, v = (np.linalg.qr(rng.normal(size=(n, len(values))))[0] for n in (rows, columns))
    return jnp.asarray(u * values @ v.T)


def singular_values(x):
    return np.linalg.svd(np.float64(x), compute_uv=False)[: len(VALUES) + 1]


@pytest.mark.parametrize("shape", [(33, 128), (128, 33), (33, 33)])
@pytest.mark.parametrize(
    ("fn", "low", "high"),
    [
        (NewtonSchulz(), 0.46, 1.21),
        (PolarExpress(), 0.84, 1.13),
        (PolarExpress(7), 0.9999, 1.0001),
        (ExactPolar(), 0.9999, 1.0001),
    ],
)
def test_singular_values_end_in_the_published_range(fn, low, high, shape):
    values = singular_values(fn(matrix(*shape)))
    assert low < values.min() and values.max() < high


@pytest.mark.parametrize("shape", [(33, 128), (128, 33)])
@pytest.mark.parametrize("steps", [1, 2, 5, 9])
def test_both_forms_are_the_quintic_of_each_singular_value(shape, steps, x64):
    x = matrix(*shape)
    u, s, vh = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
    for _ in range(steps):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    for gram in False, True:
        assert_close(NewtonSchulz(steps, gram=gram)(x), u * s @ vh, 1e-10)


@pytest.mark.parametrize(("dtype", "gram"), [("float16", True), ("bfloat16", None)])
def test_16_bits_stay_bounded(dtype, gram):
    values = singular_values(PolarExpress(dtype=dtype, gram=gram)(matrix(64, 256)))
    assert values.min() > 0.5 and values.max() < 1.3


@pytest.mark.parametrize(
    ("fn", "platform", "dtype", "is_full"),
    [
        (NewtonSchulz(), "cpu", "f32", True),
        (NewtonSchulz(), "cuda", "f16", False),
        (NewtonSchulz(), "tpu", "bf16", False),
        (NewtonSchulz(8), "cuda", "bf16", False),
        (NewtonSchulz(gram=True), "tpu", "f16", True),
        (NewtonSchulz(dtype="float32"), "cuda", "f32", True),
        (jax.jacfwd(ExactPolar()), "cuda", "f32", True),
    ],
)
def test_each_platforms_products(fn, platform, dtype, is_full):
    text = lowered(fn, jnp.ones((4, 16)), platform=platform)
    assert set(products(text)) == {(dtype, is_full)}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_is_stable_on_an_ill_conditioned_matrix(platform):
    x = matrix(128, 512, np.geomspace(1e-6, 0.4, 127))
    with as_on(platform):
        for fn, top in (PolarExpress(), 1.15), (PolarExpress(8), 1.01):
            assert 0.99 < singular_values(jax.jit(fn)(x)).max() < top


@pytest.mark.parametrize("scale", [1e-12, 1e12, 1e30])
def test_the_scale_does_not_matter(scale):
    x = matrix(33, 128)
    assert_close(NewtonSchulz()(scale * x), NewtonSchulz()(x), 1e-4)


def test_the_gram_form_is_taken_where_it_is_cheaper():
    def flops(fn):
        return jax.jit(fn).lower(jnp.ones((64, 256))).compile().cost_analysis()["flops"]

    assert flops(NewtonSchulz()) < 0.75 * flops(NewtonSchulz(gram=False))


def test_exact_polar_keeps_the_rank_and_has_the_true_derivative(x64):
    u, v = np.array([3.0, 4.0]), np.array([0.0, 1.0, 0.0])
    assert_close(ExactPolar()(np.outer(u, v) + jnp.zeros(())), np.outer(u / 5, v))
    assert not ExactPolar()(jnp.zeros((2, 3))).any()
    x, dx = jnp.asarray(np.random.default_rng(0).normal(size=(2, 3, 5)))
    slope = (ExactPolar()(x + 1e-6 * dx) - ExactPolar()(x - 1e-6 * dx)) / 2e-6
    assert_close(jax.jvp(ExactPolar(), (x,), (dx,))[1], slope, 1e-7)


def test_the_gram_form_refuses_bfloat16():
    with pytest.raises(ValueError, match="unstable in bfloat16"):
        PolarExpress(dtype="bfloat16", gram=True)
