"""One small model, with its blocks in a list or stacked for `scan`."""

import equinox as eqx
import jax
import jax.numpy as jnp

from tests.helpers import random_like

KEY, DEPTH = jax.random.key(0), 3


class Gain(eqx.Module):
    scale: jax.Array


class Block(eqx.Module):
    linear: eqx.nn.Linear
    gain: Gain
    lora_a: jax.Array
    lora_b: jax.Array


def listed(seed=0):
    block = Block(
        eqx.nn.Linear(4, 4, key=KEY),
        Gain(jnp.ones(4)),
        jnp.ones((2, 4)),
        jnp.ones((4, 2)),
    )
    embed = eqx.nn.Embedding(6, 4, key=KEY)
    model = {
        "embed": embed,
        "blocks": [block] * DEPTH,
        "head": eqx.nn.Linear(4, 2, key=KEY),
    }
    return random_like(model, seed)


def stacked(model):
    return model | {"blocks": jax.tree.map(lambda *xs: jnp.stack(xs), *model["blocks"])}


MODEL, *GRADS = map(listed, range(5))
STACK, *STACKED_GRADS = map(stacked, [MODEL, *GRADS])
