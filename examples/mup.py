"""Tune the rate on a narrow network, and keep it for a wide one. Needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from matplotlib.figure import Figure

import eqopt

BASE_WIDTH, FEATURES = 32, 16
RATES = 2.0 ** np.arange(-9, -1)


class Network(eqx.Module):
    layers: list[eqx.nn.Linear]
    head: Float[Array, "1 width"]

    def __init__(self, width: int, key: PRNGKeyArray):
        inputs = zip((FEATURES, width, width), jax.random.split(key, 3), strict=True)
        self.layers = [eqx.nn.Linear(n, width, key=key) for n, key in inputs]
        self.head = jnp.zeros((1, width))

    def hidden(self, x: Float[Array, " features"]) -> Float[Array, " width"]:
        for layer in self.layers[:-1]:
            x = jnp.tanh(layer(x))
        return self.layers[-1](x)

    def __call__(self, x: Float[Array, " features"]) -> Float[Array, ""]:
        # The model's part in muP: the head's input is divided by the growth in width.
        features = jnp.tanh(self.hidden(x)) * BASE_WIDTH / self.head.size
        return (self.head @ features)[0]


def batch(step: Int[Array, ""] | int, size: int = 64) -> Float[Array, "size features"]:
    return jax.random.normal(jax.random.key(step), (size, FEATURES))


def loss(model: Network, x: Float[Array, "size features"]) -> Float[Array, ""]:
    target = jnp.sin(x[:, :4].sum(1)) + jnp.tanh(3 * x[:, 4])
    return jnp.mean((jax.vmap(model)(x) - target) ** 2)


@eqx.filter_jit
def sweep(width: int, use_mup: bool, steps: int) -> tuple[Array, Array]:
    """For each rate, the held-out loss and the mean activation of the last layer."""
    model, held_out = Network(width, jax.random.key(0)), batch(-1, 1024)
    base = eqx.filter_eval_shape(Network, BASE_WIDTH, jax.random.key(0))

    def train(rate: Array) -> tuple[Array, Array]:
        opt = eqopt.Adam(eqopt.schedules.Linear(rate, 0.0, steps))
        opt = eqopt.MuP(opt, base) if use_mup else opt
        trained, _, _ = eqopt.run(loss, model, opt, batch, steps=steps)
        # Activations are compared early, before training has made up for a bad scale.
        early, _, _ = eqopt.run(loss, model, opt, batch, steps=5)
        return loss(trained, held_out), abs(jax.vmap(early.hidden)(held_out)).mean()

    return jax.lax.map(train, jnp.asarray(RATES))


def main(
    widths: Sequence[int] = (32, 64, 128, 256),
    steps: int = 200,
    plot: Path = Path("mup.png"),
) -> dict[str, np.ndarray]:
    """For each optimizer, a row of the best rate and the activation for each width."""
    figure, results = Figure(figsize=(7, 2.8), layout="constrained"), {}
    panels = figure.subplots(1, 2, sharey=True)
    for axes, name in zip(panels, ("Adam", "MuP(Adam)"), strict=True):
        rows = []
        for width in widths:
            losses, sizes = map(np.asarray, sweep(width, name != "Adam", steps))
            rate, size = RATES[losses.argmin()], sizes[RATES == 2**-5].item()
            rows.append((rate, size))
            (line,) = axes.loglog(RATES, losses, label=f"width {width}")
            axes.plot(rate, losses.min(), "o", color=line.get_color())
            print(f"{name}, width {width}: best rate {rate:.3g}, activation {size:.3f}")
        axes.set(title=name, xlabel="learning rate")
        results[name] = np.array(rows)
    panels[0].set(ylabel="held-out loss")
    panels[1].legend()
    figure.savefig(plot, dpi=110)
    return results


if __name__ == "__main__":
    main()
