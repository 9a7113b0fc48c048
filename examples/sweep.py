"""Try 16 learning rates in one program, and plot the result. Needs matplotlib."""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import eqopt


def loss(model: eqx.nn.MLP, x: Float[Array, " batch"]) -> Float[Array, ""]:
    return jnp.mean((jax.vmap(model)(x) - jnp.sin(2 * x)) ** 2)


@eqx.filter_jit
def held_out(model: eqx.nn.MLP) -> Float[Array, ""]:
    return loss(model, jnp.linspace(-3, 3, 200))


def main(steps: int = 500, plot: Path = Path("sweep.png")) -> eqopt.Sweep:
    model_key, data_key = jax.random.split(jax.random.key(0))
    model = eqx.nn.MLP("scalar", "scalar", 32, 2, key=model_key)
    batches = jax.random.uniform(data_key, (steps, 64), minval=-3, maxval=3)
    opt = eqopt.Adam(eqopt.schedules.WarmupCosine(1e-3, steps // 10, steps))
    grid = {"learning_rate": jnp.geomspace(1e-4, 3.0, 16)}  # the schedule's peak
    found = eqopt.sweep(loss, model, opt, batches, grid=grid, validate=held_out)
    found.plot().savefig(plot)
    print(f"{found}\nTrain with {found.optimizer}. See {plot}.")
    return found


if __name__ == "__main__":
    main()
