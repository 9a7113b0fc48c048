"""Twenty steps on a loss, for algorithms that need more than random gradients."""

import jax
import jax.numpy as jnp
import optax

from tests.helpers import lenient, problem


def loss(p):
    """Convex, coupled, and badly enough scaled not to be solved in twenty steps."""
    scales = jnp.geomspace(0.05, 3, 12).reshape(4, 3)
    gap = scales * p["w"] + p["b"][None] - 1
    return jnp.sum(jnp.logaddexp(gap, -gap) - 0.6) + jnp.sum(p["b"] ** 2) / 2


def _follow(init, step, extras):
    def body(carry, _):
        value, grad = jax.value_and_grad(loss)(carry[0])
        offer = dict(value=value, grad=grad, value_fn=loss, obj_fn=loss)
        offer["grad_fn"] = lambda p, i: jax.grad(loss)(p)
        carry = step(grad, *carry, **{name: offer[name] for name in extras})
        return carry, carry[0]

    params, _ = problem(0)
    (_, state), path = jax.lax.scan(body, (params, init(params)), length=20)
    return path, state


def follow(opt, extras=()):
    """The weights after each step, stacked, and the last state."""
    return _follow(opt.init, opt.step, extras)


@lenient
def follow_optax(tx, extras=()):
    def step(grads, params, state, **extra):
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return _follow(tx.init, step, extras)
