"""Learn a learning rate, by differentiating through a short training run."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import eqopt


def loss(w: Float[Array, " 8"]) -> Float[Array, ""]:
    return jnp.sum(jnp.geomspace(0.1, 3, 8) * (w - 1) ** 2)


def loss_after_training(log_rate: Float[Array, ""]) -> Float[Array, ""]:
    opt, w = eqopt.Adam(jnp.exp(log_rate)), jnp.zeros(8)

    def step(carry: tuple, _: None) -> tuple[tuple, None]:
        return opt.step(jax.grad(loss)(carry[0]), *carry), None

    (w, _), _ = jax.lax.scan(step, (w, opt.init(w)), length=10)
    return loss(w)


def main(steps: int = 100) -> list[float]:
    outer, log_rate = eqopt.Adam(0.1), jnp.log(jnp.float32(1e-3))
    step, state = eqopt.make_step(loss_after_training, outer), outer.init(log_rate)
    losses = []
    for i in range(steps):
        log_rate, state, value = step(log_rate, state)
        losses.append(float(value))
        if i % 20 == 0 or i == steps - 1:
            print(f"rate {jnp.exp(log_rate):.4f}  loss after 10 steps {value:.4f}")
    return losses


if __name__ == "__main__":
    main()
