"""Fit a small network to a sine, with clipping and NaN skipping."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import eqopt


def loss(model: eqx.nn.MLP, x: Float[Array, " points"]) -> Float[Array, ""]:
    return jnp.mean((jax.vmap(model)(x) - jnp.sin(x)) ** 2)


def main() -> float:
    model = eqx.nn.MLP("scalar", "scalar", 32, 2, key=jax.random.key(0))
    opt = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), eqopt.AdamW(1e-2))
    opt = eqopt.ApplyIfFinite(opt)
    step, state = eqopt.make_step(loss, opt), opt.init(model)
    for _ in range(300):
        model, state, value = step(model, state, jnp.linspace(-3, 3, 64))
    print(f"loss {value:.5f}")
    return float(value)


if __name__ == "__main__":
    raise SystemExit(0 if main() < 0.01 else "The loss did not fall.")
