import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eqopt import ExactPolar, NewtonSchulz, PolarExpress
from eqopt._optimizers.matrix.orthogonalize import _POLAR_EXPRESS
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


def gain(squares, quintics):
    """The factor by which these steps multiply a singular value, given its square."""
    total = 1
    for a, b, c in quintics:
        factor = a + b * squares + c * squares**2
        total, squares = total * factor, squares * factor**2
    return total


def direct_bound(steps):
    """The largest singular value after `steps` direct steps in bfloat16.

    Each step corrects the rounding of the one before, so only the last step's counts.
    It rounds three matrices, each of which adds `2 u / sqrt(3)` (see `gram_bound`).
    The three errors are independent, and so add up to `2 u`.
    """
    s = np.geomspace(1e-6, 1, 10_000)
    return (s * gain(s**2, _POLAR_EXPRESS[:steps])).max() * (1 + 2 * 2.0**-8)


def gram_bound(x):
    """The largest singular value after five steps in the Gram form, in float16.

    Steps 3 to 5 all read one rounded Gram matrix, so none corrects its error. Rounding
    to a relative `u` adds independent errors, of at most `u / sqrt(3)` of an entry in
    the mean square. By the semicircle law they move an eigenvalue by up to twice that,
    times the eigenvalues' root mean square. A singular value then gets the gain that is
    meant for another one.
    """
    squares = np.linalg.svd(np.float64(x), compute_uv=False) ** 2
    eigenvalues = squares * gain(squares, _POLAR_EXPRESS[:2]) ** 2
    error = 2 * 2.0**-11 / np.sqrt(3) * np.sqrt(np.mean(eigenvalues**2))
    s = np.linspace(0, np.sqrt(eigenvalues.max()), 10_000)
    return max((s * gain(s**2 + e, _POLAR_EXPRESS[2:5])).max() for e in (-error, error))


@pytest.mark.parametrize(("platform", "is_gram"), [("cuda", True), ("tpu", False)])
def test_an_accelerator_is_stable_on_an_ill_conditioned_matrix(platform, is_gram):
    x = matrix(128, 512, np.geomspace(1e-6, 0.4, 127))
    # Five exact steps reach 1.124. The bounds are 1.21 in the Gram form, else 1.132.
    tops = {5: gram_bound(x) if is_gram else direct_bound(5), 8: direct_bound(8)}
    with as_on(platform):
        for steps, top in tops.items():
            assert 0.99 < singular_values(jax.jit(PolarExpress(steps))(x)).max() < top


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
