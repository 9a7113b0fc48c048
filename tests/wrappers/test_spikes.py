"""`SkipSpikes` and `ZClip`, against their definitions in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import SGD
from tests.helpers import assert_close, f32


def sizes(seed, spikes):
    x = np.random.default_rng(seed).uniform(0.4, 0.6, 60)
    x[list(spikes)] = list(spikes.values())
    return x


def test_it_skips_what_is_far_above_the_window():
    norms = sizes(0, {2: 9, 20: np.nan, 22: 5} | dict.fromkeys(range(50, 60), 8))
    values = sizes(1, {35: 4, 40: -9})
    recent, skips = [], []
    for now in zip(values, norms, strict=True):
        window, is_finite = np.array(recent[-12:]), np.isfinite(now).all()
        is_spike = (
            len(recent) >= 5
            and (now > window.mean(0) + 6 * window.std(0, ddof=1)).any()
        )
        skips.append(is_spike or not is_finite)
        recent += [now] * bool(is_finite)
    assert np.flatnonzero(skips).tolist() == [20, 22, 35, 50]

    def loss(w, batch):
        return batch[0] + batch[1] * (w - jax.lax.stop_gradient(w))

    opt = eqopt.SkipSpikes(SGD(1.0), 12)
    w, state, history = eqopt.run(loss, f32(0), opt, (values, norms))
    assert history["skipped"].tolist() == np.cumsum(skips).tolist()
    assert_close(w, -norms[~np.array(skips)].sum())
    assert state.inner_state.count == 56


def test_it_guards_a_gradient_that_inner_takes():
    opt = eqopt.SkipSpikes(eqopt.SAM(SGD(0.1), opaque_mode=True))
    w, _, history = eqopt.run(lambda w: -jnp.sqrt(w), f32(0.01), opt, steps=1)
    assert w == f32(0.01) and history["skipped"] == 1


@pytest.mark.parametrize("max_norm", [None, 0.58])
def test_zclip_pulls_in_outliers(max_norm, x64):
    norms = sizes(0, {3: 0.7, 20: 5, 21: np.inf, 40: 0.9})
    finite = norms[np.isfinite(norms)]
    mean, variance, expected = finite[:10].mean(), finite[:10].var(), list(finite[:10])
    for n in finite[10:]:
        z = (n - mean) / np.sqrt(variance)
        expected.append(c := mean + 2.5**2 * np.sqrt(variance) / z if z > 2.5 else n)
        mean = 0.97 * mean + 0.03 * c
        variance = 0.97 * variance + 0.03 * (c - mean) ** 2
    assert np.sum(expected < finite) == 2

    opt = eqopt.ZClip(warmup_steps=10, max_norm=max_norm)
    state, found = opt.init(jnp.zeros(2)), []
    for n in norms:
        clipped, state = opt.update(n * np.array([0.6, 0.8]), state)
        found += [clipped[0] / 0.6] * bool(np.isfinite(n))
    assert_close(np.array(found), np.minimum(expected, max_norm or np.inf), 1e-9)
