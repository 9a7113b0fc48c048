"""A loss that needs a key, and the loop that one would write for it with Optax."""

import equinox as eqx
import jax
import jax.numpy as jnp

from tests.helpers import arrays, lenient

KEY = jax.random.key(3)


def noisy(model, x, key):
    x = eqx.nn.Dropout(0.2)(x, key=key)
    return jnp.mean((jax.vmap(model)(x)[:, 0] - x.sum(1)) ** 2)


def by_hand(tx, model, batches):
    """The trained model, and each step's loss."""

    @eqx.filter_jit
    def step(model, state, x, key):
        value, grads = eqx.filter_value_and_grad(noisy)(model, x, key)
        updates, state = lenient(tx.update)(grads, state)
        return eqx.apply_updates(model, updates), state, value

    state, values = tx.init(arrays(model)), []
    for i, x in enumerate(batches):
        model, state, value = step(model, state, x, jax.random.fold_in(KEY, i))
        values.append(value)
    return model, jnp.stack(values)
