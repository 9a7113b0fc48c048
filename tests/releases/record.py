"""Save a run of every catalog entry: `python -m tests.releases.record FILE`.

Run it at a release with a new format version, and never again for that version.
"""

import functools
import sys

import equinox as eqx
import jax
import jax.numpy as jnp

import eqopt
from tests.catalog import OPTIMIZERS
from tests.helpers import random_like

BEFORE, AFTER = range(3), range(3, 6)  # so that a window or an ascent is left open


class Block(eqx.Module):
    linear: eqx.nn.Linear
    scale: jax.Array


def _model():
    def block(key):
        return Block(eqx.nn.Linear(3, 3, key=key), jnp.ones(3))

    stack = eqx.filter_vmap(block)(jax.random.split(jax.random.key(0), 2))
    return random_like({"w": jnp.ones((3, 3)), "b": jnp.ones(3), "stack": stack}, 0)


@functools.cache
def runs():
    """The optimizer and the first weights of each run, by name."""
    model = _model()
    narrow = jax.tree.map(lambda w: w.astype(jnp.bfloat16), model)
    table = random_like({"table": jnp.ones((64, 50))}, 0)
    found = {name: (opt, model) for name, opt in OPTIMIZERS.items()}
    for name in "StochasticRounding", "Kahan", "MasterWeights":
        found[f"{name}-bfloat16"] = OPTIMIZERS[name], narrow
    for dtype in "int8", "int4":
        found[f"{dtype}-table"] = eqopt.CompressState(eqopt.Adam(0.01), dtype), table
    return found


def gaps(model, target):
    found = jax.tree.map(lambda w, y: w.astype("float32") - y, model, target)
    return jax.tree.leaves(found)


def loss(model, target):
    return sum(jnp.sum(jnp.logaddexp(x, -x)) for x in gaps(model, target))


def train(opt, model, state, seeds):
    needs_residuals = isinstance(opt, eqopt.GaussNewton)
    step = eqopt.make_step(eqopt.SumOfSquares(gaps) if needs_residuals else loss, opt)
    if isinstance(opt, eqopt.Maximize):  # whose two flips of sign `make_step` refuses

        def step(model, state, target):
            return *opt.step(jax.grad(loss)(model, target), model, state), None

    model, state = jax.tree.map(jnp.copy, (model, state))
    for seed in seeds:
        target = jax.tree.map(jnp.float32, random_like(model, 100 + seed))
        model, state, _ = step(model, state, target)
    return model, state


def record(opt, model):
    model, state = train(opt, model, opt.init(model), BEFORE)
    return {"model": model, "state": state, "later": train(opt, model, state, AFTER)[0]}


if __name__ == "__main__":
    eqopt.save(sys.argv[1], {name: record(*run) for name, run in runs().items()})
