import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO

import eqopt

from ..helpers import assert_close
from ..test_clients import composed

DATA = np.random.default_rng(0).normal(2.0, 1.0, 20).astype("f4")


def model():
    prior_scale = numpyro.param("frozen", jnp.ones(()))
    mean = numpyro.sample("mean", dist.Normal(0.0, prior_scale))
    numpyro.sample("data", dist.Normal(mean, 1.0), obs=DATA)


def guide():
    loc = numpyro.param("loc", jnp.zeros((1, 1)))
    scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
    numpyro.sample("mean", dist.Normal(loc[0, 0], scale))


def test_svi_finds_the_exact_posterior():
    tx = eqopt.to_optax(composed(eqopt.schedules.WarmupCosine(0.05, 0, 500)))
    svi = SVI(model, guide, tx, Trace_ELBO(num_particles=16))
    params = svi.run(jax.random.key(0), 1000, progress_bar=False).params
    precision = len(DATA) + 1
    assert_close(params["loc"], [[DATA.sum() / precision]], 0.02)
    assert_close(params["scale"], precision**-0.5, 0.02)
    assert params["frozen"] == 1
