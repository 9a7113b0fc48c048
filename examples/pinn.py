"""Solve u'' = -pi^2 sin(pi x), with u(-1) = u(1) = 0, by Adam and then L-BFGS."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import eqopt


def solution(model: eqx.nn.MLP, x: Float[Array, ""]) -> Float[Array, ""]:
    return (1 - x**2) * model(x)  # zero at both ends


def loss(model: eqx.nn.MLP, x: Float[Array, " points"]) -> Float[Array, ""]:
    curvature = jax.vmap(jax.grad(jax.grad(lambda x: solution(model, x))))(x)
    return jnp.mean((curvature + jnp.pi**2 * jnp.sin(jnp.pi * x)) ** 2)


def main(steps: int = 500) -> list[float]:
    model = eqx.nn.MLP("scalar", "scalar", 16, 1, jnp.tanh, key=jax.random.key(0))
    x, errors = jnp.linspace(-1, 1, 64), []
    for opt in eqopt.Adam(1e-2), eqopt.LBFGS():
        model, _, _ = eqopt.fit(loss, model, opt, [x] * steps)
        u = jax.vmap(solution, (None, 0))(model, x)
        errors.append(float(abs(u - jnp.sin(jnp.pi * x)).max()))
        print(f"After {type(opt).__name__}, the largest error is {errors[-1]:.1e}.")
    return errors


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
