"""One training run on a workload, and the tuning of AdamW for it."""

import functools
import math
import time

import equinox as eqx
import jax
import jax.numpy as jnp

import eqopt
import race_trials
from race_workloads import WORKLOADS

TRIALS, TUNING_SEED = 36, 0
LADDERS = {
    "rate": [float(f"{2 ** (n / 2) / 1000:.2g}") for n in range(-12, 24)],
    "b1": [0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99],
    "b2": [0.8, 0.9, 0.95, 0.99, 0.999, 0.9999],
    "decay": [0.0, 0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0],
    "warmup": [0.0, 0.02, 0.05, 0.1, 0.2, 0.4],  # a share of the run
    "cooldown": [0.1, 0.3, 0.6, 1.0],  # a share of what follows the warm-up
}
START = {"b1": 0.9, "b2": 0.99, "decay": 0.03, "warmup": 0.05, "cooldown": 0.6}


def traced(opt):
    """`opt` with arrays for its numbers, so that all settings share a compilation."""
    return jax.tree.map(lambda x: jnp.float32(x) if type(x) in (int, float) else x, opt)


def adamw(steps, rate, b1, b2, decay, warmup, cooldown):
    rise = round(warmup * steps)
    fall = round(cooldown * (steps - rise))
    schedule = eqopt.schedules.WarmupStableDecay(rate, rise, steps, fall)
    opt = eqopt.AdamW(schedule, b1, b2, weight_decay=decay, mask=eqopt.select.matrices)
    return eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), opt)


@functools.cache
def data(name):
    return jax.tree.map(jnp.asarray, WORKLOADS[name].data())


@eqx.filter_jit
def _train(workload, opt, model, sets, steps, key):
    train, held_out = sets
    weights, rest = eqx.partition(model, eqx.is_array)

    def loss(weights, batch):
        return workload.loss(eqx.combine(weights, rest), *batch)

    def step(i, carry):
        size = (workload.batch_size,)
        rows = jax.random.randint(jax.random.fold_in(key, i), size, 0, len(train[0]))
        return opt.step(jax.grad(loss)(carry[0], [x[rows] for x in train]), *carry)

    weights, state = jax.lax.fori_loop(0, steps, step, (weights, opt.init(weights)))
    return loss(eqopt.eval_params(opt, state, weights), held_out)


def train(name, width, opt, steps, seed):
    """A run's last held-out loss, infinite if it diverged, and its CPU seconds.

    The first run of a kind of optimizer on a model includes compiling.
    """
    model_key, key = jax.random.split(jax.random.key(seed))
    model = WORKLOADS[name].model(width, model_key)
    arguments = WORKLOADS[name], traced(opt), model, data(name), jnp.int32(steps), key
    start = time.process_time()
    loss = float(_train(*arguments))
    return loss if math.isfinite(loss) else math.inf, time.process_time() - start


def tune(name, width, steps):
    """AdamW's best settings: a scan of the rate, and then a search of everything."""
    tried = {}

    def loss(settings):
        if (key := tuple(settings.values())) not in tried:
            opt = adamw(steps, **settings)
            tried[key] = train(name, width, opt, steps, TUNING_SEED)[0]
        return tried[key]

    scan = [{"rate": rate} | START for rate in LADDERS["rate"][6:-3:4]]
    left = TRIALS - len(scan) + 1  # the search starts from a trial of the scan
    best, _ = race_trials.search(loss, min(scan, key=loss), left, LADDERS, LADDERS)
    return {"trials": len(tried), "settings": best}
