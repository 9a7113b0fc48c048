"""Train with 16 learning rates in one `vmap`, and plot the result. Needs matplotlib."""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from matplotlib.figure import Figure

import eqopt


def loss(model: eqx.nn.MLP) -> Float[Array, ""]:
    x = jnp.linspace(-3, 3, 64)
    return jnp.mean((jax.vmap(model)(x) - jnp.sin(2 * x)) ** 2)


def final_loss(peak: Float[Array, ""], steps: int) -> Float[Array, ""]:
    opt = eqopt.Adam(eqopt.schedules.WarmupCosine(peak, steps // 10, steps))
    model = eqx.nn.MLP("scalar", "scalar", 32, 2, key=jax.random.key(0))

    def step(carry: tuple, _: None) -> tuple[tuple, None]:
        return opt.step(eqx.filter_grad(loss)(carry[0]), *carry), None

    (model, _), _ = eqopt.control.scan(step, (model, opt.init(model)), None, steps)
    return loss(model)


def main(steps: int = 500, plot: Path = Path("sweep.png")) -> Float[Array, " 16"]:
    rates = jnp.geomspace(1e-4, 3.0, 16)
    losses = eqx.filter_jit(eqx.filter_vmap(final_loss))(rates, steps)
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="peak learning rate", ylabel="final loss")
    axes.loglog(rates, losses, "o-")
    figure.savefig(plot)
    print(f"The best rate is {rates[jnp.nanargmin(losses)]:.3g}. See {plot}.")
    return losses


if __name__ == "__main__":
    main()
