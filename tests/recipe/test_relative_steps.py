"""The sizes by which `RelativeSteps` multiplies a step, in closed form."""

import jax.numpy as jnp
import pytest

import eqopt
from tests.helpers import assert_close, f32

OPT = eqopt.RelativeSteps(eqopt.SGD(1.0))


@pytest.mark.parametrize(
    ("first", "size"),
    [
        ([3.0, -3.0], 3),
        ([1.0, 1.0], 0.1),
        ([0.0, 0.0], 0.1),
        (-7.0, 7),
        (0.0, 0.1),
        ([[0.0] * 12] * 2, 1 / 6),
    ],
)
def test_the_first_step_has_the_size_of_the_weights_loaded_after_init(first, size):
    w = f32(first)
    new, _ = OPT.step(jnp.ones_like(w), w, OPT.init(w + 100))
    assert_close(w - new, jnp.full_like(w, size), 1e-5)


@pytest.mark.parametrize(("factor", "size"), [(5.0, 10), (0.0, 2)])
def test_the_step_grows_with_the_weights_and_does_not_shrink(factor, size):
    w = f32([2.0, -2.0])
    _, state = OPT.step(jnp.zeros(2), w, OPT.init(w))
    assert_close(OPT.step(jnp.ones(2), factor * w, state)[0], factor * w - size)


@pytest.mark.parametrize(("grad", "change"), [(1.0, 3), (1e6, 6)])
def test_a_spike_in_the_direction_is_clipped(grad, change):
    w = f32([3.0, -3.0])
    assert_close(OPT.step(jnp.full(2, grad), w, OPT.init(w))[0], w - change)
