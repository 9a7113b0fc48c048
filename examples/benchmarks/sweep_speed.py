"""A sweep of 16 learning rates on a small MLP against 16 calls of `fit`.

The times include tracing and compiling: JAX's caches are emptied before each.
"""

import statistics
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import eqopt
import harness


def loss(model, batch):
    x, y = batch
    return jnp.mean((jax.vmap(model)(x) - y) ** 2)


def searches(steps, rates):
    """Functions that each return the held-out loss for every rate."""
    model = eqx.nn.MLP(2, 1, 32, 2, key=jax.random.key(0))
    x = np.random.default_rng(0).normal(size=(steps + 1, 32, 2)).astype("float32")
    *batches, last = zip(x, np.sin(x.sum(-1, keepdims=True)), strict=True)
    options = dict(validate=eqx.filter_jit(lambda m: loss(m, last)), progress=False)

    def adam(peak):
        return eqopt.AdamW(eqopt.schedules.WarmupCosine(peak, steps // 10, steps))

    def sweep():
        grid = {"learning_rate": rates}
        return eqopt.sweep(loss, model, adam(1.0), batches, grid=grid, **options).scores

    def fits(convert):
        opts = [adam(convert(rate)) for rate in rates]
        runs = [
            eqopt.fit(loss, model, x, batches, log_every=100, **options) for x in opts
        ]
        return [history["validation"][-1] for *_, history in runs]

    return {
        "sweep": sweep,
        "fit for each rate": lambda: fits(float),
        "the same, with rates as arrays, compiled once": lambda: fits(jnp.asarray),
    }


def main(argv=None):
    quick = harness.is_quick(__doc__, argv)
    steps, n, rounds = (10, 2, 1) if quick else (1000, 16, 3)
    ways = searches(steps, np.geomspace(1e-4, 1.0, n).tolist())
    seconds, best = {name: [] for name in ways}, {}
    for _ in range(rounds):
        for name, search in ways.items():
            jax.clear_caches()
            start = time.perf_counter()
            best[name] = float(np.min(search()))
            seconds[name].append(time.perf_counter() - start)
    ours = np.array(seconds["sweep"])
    harness.show(
        f"{n} learning rates, {steps} steps each",
        ["", "seconds", "times the sweep's", "best held-out loss"],
        [
            [name, statistics.median(x), statistics.median(x / ours), best[name]]
            for name, x in seconds.items()
        ],
    )


if __name__ == "__main__":
    main()
