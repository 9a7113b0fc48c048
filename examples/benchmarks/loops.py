"""The cost of a training loop around a tiny model, against the usual Optax loops."""

import statistics
import tempfile
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import eqopt
import harness


def loss(model, batch):
    x, y = batch
    return jnp.mean((jax.vmap(model)(x) - y) ** 2)


def loops(steps):
    """Functions that each train one model on the same batches, and return it."""
    model = eqx.nn.MLP(2, 1, 16, 2, key=jax.random.key(0))
    x = np.random.default_rng(0).normal(size=(steps, 32, 2)).astype("float32")
    y = np.sin(x.sum(-1, keepdims=True))
    batches, stacked = list(zip(x, y, strict=True)), jax.device_put((x, y))
    on_device = jax.device_put(batches)
    opt, tx = eqopt.Adam(1e-3), optax.adam(1e-3)
    weights, rest = eqx.partition(model, eqx.is_array)

    def optax_step(batch, model, state):
        value, grads = eqx.filter_value_and_grad(loss)(model, batch)
        updates, state = tx.update(grads, state)
        return eqx.apply_updates(model, updates), state, value

    theirs = eqx.filter_jit(optax_step, donate="all-except-first")
    ours = eqopt.make_step(loss, opt)

    def by_hand(step, init):
        trained = eqx.combine(jax.tree.map(jnp.copy, weights), rest)
        state = init(weights)
        for batch in batches:
            trained, state, _ = step(trained, state, batch)
        return trained

    @jax.jit
    def scan(weights, batches):
        def body(carry, batch):
            new, state, value = optax_step(batch, eqx.combine(carry[0], rest), carry[1])
            return (eqx.filter(new, eqx.is_array), state), value

        return jax.lax.scan(body, (weights, tx.init(weights)), batches)

    def fit(batches, **options):
        return eqopt.fit(loss, model, opt, batches, progress=False, **options)[0]

    def saving():
        with tempfile.TemporaryDirectory() as folder:
            return fit(batches, checkpoint=f"{folder}/run.safetensors")

    return {
        "Optax in filter_jit": lambda: by_hand(
            lambda m, s, b: theirs(b, m, s), tx.init
        ),
        "make_step": lambda: by_hand(ours, opt.init),
        "fit, log_every=10": lambda: fit(batches),
        "the same, with a checkpoint": saving,
        "fit, log_every=100": lambda: fit(batches, log_every=100),
        "the same, JAX batches": lambda: fit(on_device, log_every=100),
        "Optax in lax.scan": lambda: scan(weights, stacked)[0][0],
        "run": lambda: eqopt.run(loss, model, opt, stacked)[0],
    }


def main(argv=None):
    steps, rounds = (4, 1) if harness.is_quick(__doc__, argv) else (1000, 5)
    contenders = loops(steps)
    seconds = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, train in contenders.items():
            start = time.perf_counter()
            jax.block_until_ready(train())
            seconds[name].append(time.perf_counter() - start)

    def ratio(a, b):  # the first round compiles
        return statistics.median(np.divide(seconds[a], seconds[b])[1:].tolist())

    harness.show(
        f"Adam on MLP(2, 1, 16, 2), {steps} batches of 32",
        ["loop", "µs a step", "speed over filter_jit", "time over scan"],
        [
            (
                name,
                1e6 * statistics.median(times[1:]) / steps,
                ratio("Optax in filter_jit", name),
                ratio(name, "Optax in lax.scan"),
            )
            for name, times in seconds.items()
        ],
    )


if __name__ == "__main__":
    main()
