"""`a exp(-k t) + c` on 30 noisy points, and SciPy's fit of it."""

import jax.numpy as jnp
import numpy as np
import scipy.optimize

T = np.linspace(0, 4, 30)
Y = 2.5 * np.exp(-1.3 * T) + 0.5 + np.random.default_rng(0).normal(0, 0.05, 30)
START = np.array([1, 1, 0.1])


def curve(p, exp=jnp.exp):
    return p[0] * exp(-p[1] * T) + p[2]


def residuals(p, y):
    return curve(p) - y


def reference(y=Y, **options):
    options |= dict(ftol=1e-15, xtol=1e-15, gtol=1e-15, jac="cs")
    return scipy.optimize.least_squares(
        lambda p: curve(p, np.exp) - y, START, **options
    )


def best(y=Y, **options):
    return reference(y, **options).x
