"""A run of `fit` that is cut short: `python -m tests.releases.fit_run FILE`.

Run it at a release with a new format version, and never again for that version.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import eqopt

DATA = np.linspace(-1, 2, 40, dtype="f4").reshape(5, 4, 2)


def loss(model, x, key):
    return jnp.mean((model["w"][None] - x + 0.1 * jax.random.normal(key)) ** 2), x[0]


def train(rate=0.3, data=DATA, **options):
    opt = eqopt.MultiSteps(eqopt.Adam(eqopt.schedules.Cosine(rate, 20)), 2)
    options |= dict(epochs=4, key=jax.random.key(0), has_aux=True, progress=False)
    options |= dict(validate=lambda model: abs(model["w"] - 0.5).sum(), early_stop=3)
    return eqopt.fit(loss, {"w": jnp.zeros(2)}, opt, list(data), **options)


if __name__ == "__main__":
    train(steps=13, checkpoint=sys.argv[1])
