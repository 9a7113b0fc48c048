"""Solve u'' = -pi^2 sin(pi x), with u(-1) = u(1) = 0, by Adam and then each solver."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import eqopt


def solution(model: eqx.nn.MLP, x: Float[Array, ""]) -> Float[Array, ""]:
    return (1 - x**2) * model(x)  # zero at both ends


def residuals(model: eqx.nn.MLP) -> Float[Array, " points"]:
    def misfit(x: Float[Array, ""]) -> Float[Array, ""]:
        curvature = jax.grad(jax.grad(lambda x: solution(model, x)))(x)
        return curvature + jnp.pi**2 * jnp.sin(jnp.pi * x)

    return eqopt.pointwise(misfit)(jnp.linspace(-1, 1, 64)) / 8


def error(model: eqx.nn.MLP) -> float:
    """The largest, also between the points that the model was trained on."""
    x = jnp.linspace(-1, 1, 201)
    u = jax.vmap(solution, (None, 0))(model, x)
    return float(abs(u - jnp.sin(jnp.pi * x)).max())


def main(steps: int = 1000) -> dict[str, float]:
    loss = eqopt.SumOfSquares(residuals)
    model = eqx.nn.MLP("scalar", "scalar", 16, 1, jnp.tanh, key=jax.random.key(0))
    rough, _, _ = eqopt.run(loss, model, eqopt.Adam(1e-2), steps=steps)
    errors = {"Adam": error(rough)}
    print(f"After {steps} steps of Adam, the error is {errors['Adam']:.1e}.")
    for opt in eqopt.LBFGS(), eqopt.SSBroyden(), eqopt.GaussNewton():
        name = type(opt).__name__
        errors[name] = error(eqopt.run(loss, rough, opt, steps=steps)[0])
        print(f"From there, {steps} steps of {name} bring it to {errors[name]:.1e}.")
    return errors


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
