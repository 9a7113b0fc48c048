import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import eqopt
from eqopt._numerics.norm import all_finite
from eqopt.tree import clip_grads, l2_norm
from tests.helpers import arrays, assert_close, f32, mlp
from tests.platforms import as_on, branches, lowered

norm = jax.jit(l2_norm)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@given(st.floats(0, 1))
def test_the_whole_range_of_each_dtype(dtype, position):
    with jax.enable_x64():
        info = jnp.finfo(dtype)
        unit = 2.0 ** round(info.minexp + position * (info.maxexp - 4 - info.minexp))
        tree = [np.array([3 * unit, 0]), np.array(-4 * unit)]
        tree = [jnp.asarray(x.astype(jnp.dtype(dtype))) for x in tree]
        np.testing.assert_allclose(norm(tree), 5 * unit, rtol=1e-6)


@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e30])
def test_gradient(scale):
    expected = [0.6, 0.8] if scale else [0, 0]
    assert_close(jax.grad(l2_norm)(scale * f32([3, 4])), expected)


@pytest.mark.parametrize("constant", [0.0, 4e-30])
def test_a_tiny_norm_with_a_constant_leaf(constant):
    got = jax.jit(lambda x: l2_norm([x, jnp.float32(constant)]))(jnp.float32(3e-30))
    np.testing.assert_allclose(got, np.hypot(3e-30, constant), rtol=1e-6)


def test_any_tree():
    model = mlp()
    flat = np.concatenate([x.ravel() for x in jax.tree.leaves(arrays(model))])
    assert_close(l2_norm(model), np.linalg.norm(flat))
    assert l2_norm({"z": jnp.array(3 + 4j), "none": None}) == 5
    assert l2_norm({}) == 0


@pytest.mark.parametrize(
    ("g", "tol"), [(jnp.float16([300, 400]), 1e-3), (f32([3e20, 4e20]), 1e-6)]
)
def test_clipping_does_not_overflow(g, tol):
    opt = eqopt.ClipByGlobalNorm(1.0)
    for clipped in clip_grads(g, 1.0), opt.update(g, opt.init(g))[0]:
        assert clipped.dtype == g.dtype
        assert_close(clipped, [0.6, 0.8], tol)


def test_small_gradients_are_not_clipped():
    grads = {"a": f32([0.1, 0.2]), "b": None, "c": f32(0)}
    assert_close(clip_grads(grads, 1), grads, 0)
    with pytest.raises(ValueError, match="max_norm"):
        clip_grads(grads, -1.0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_both_forms_over_a_stack_that_spans_the_range(dtype):
    info = jnp.finfo(dtype)
    units = np.r_[0, 2.0 ** np.arange(info.minexp, info.maxexp - 3), np.inf, np.nan]
    stack = [jnp.asarray(np.outer(units, x), dtype) for x in ([3], [-4])]

    def check():
        sizes = jax.jit(jax.vmap(l2_norm))(stack)
        np.testing.assert_allclose(sizes, 5 * units, rtol=1e-6)
        assert (jax.jit(jax.vmap(all_finite))(stack) == np.isfinite(units)).all()

    check()
    with as_on("cuda"):
        check()


@pytest.mark.parametrize("fn", [l2_norm, jax.vmap(jax.vmap(l2_norm))])
def test_only_a_cpu_branches_and_it_does_under_vmap_too(fn):
    x = jnp.ones((2, 3, 4))
    found = [branches(lowered(fn, x, platform=p)) for p in ("cpu", "cuda", "tpu")]
    assert found == [1, 0, 0]
