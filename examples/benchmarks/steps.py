"""Time composed steps beside the same recipes in Optax."""

import statistics
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import eqopt
import harness
from eqopt import select


def recipes():
    """Each recipe in eqopt and in Optax, and the model sizes that a call must move.

    AdamW reads the gradient, and reads and writes the weights and two moments: 7. A
    norm or a finite check reads the gradient once more, and they could share that.
    Accumulating moves 3, and 2 at the start of a window.
    """
    groups = eqopt.Route(
        (select.matrices, eqopt.AdamW(1e-3)), default=eqopt.AdamW(3e-4, weight_decay=0)
    )
    optax_groups = optax.partition(
        {True: optax.adamw(1e-3), False: optax.adamw(3e-4, weight_decay=0)},
        lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
    )
    clip, optax_clip = eqopt.ClipByGlobalNorm(1.0), optax.clip_by_global_norm(1.0)
    adamw, optax_adamw = eqopt.AdamW(1e-3), optax.adamw(1e-3)
    return {
        "finite check, accumulate 8, clip, two groups": (
            eqopt.ApplyIfFinite(eqopt.MultiSteps(eqopt.Chain(clip, groups), 8)),
            optax.apply_if_finite(
                optax.MultiSteps(optax.chain(optax_clip, optax_groups), 8), 100
            ),
            1 + (23 + 8) / 8,
        ),
        "accumulate 8, AdamW": (
            eqopt.MultiSteps(adamw, 8),
            optax.MultiSteps(optax_adamw, 8),
            (23 + 7) / 8,
        ),
        "finite check, clip, AdamW": (
            eqopt.ApplyIfFinite(eqopt.Chain(clip, adamw)),
            optax.apply_if_finite(optax.chain(optax_clip, optax_adamw), 100),
            8,
        ),
        "AdamW": (adamw, optax_adamw, 7),
    }


def composed(params):
    rows = []
    for name, (ours, theirs, passes) in recipes().items():
        a, b = harness.measure({"eqopt": ours, "optax": theirs}, params).values()
        floor = (
            passes * harness.nbytes(params) / harness.bandwidth(harness.size(params))
        )
        rows.append(
            [name, a.ms, b.ms, a.speed_over(b), a.ms / (1e3 * floor)]
            + [f"{a.temp_bytes:.2f} / {b.temp_bytes:.1f}"]
            + [f"{a.compile_seconds:.1f} / {b.compile_seconds:.1f}"]
        )
    harness.show(
        f"Steps on {harness.size(params):,} parameters",
        ["step", "eqopt ms", "Optax ms", "speed", "x floor", "temp B", "compile s"],
        rows,
    )


def hand_written_graft():
    def init(params):
        zeros = jax.tree.map(jnp.zeros_like, params)
        return jnp.zeros(()), zeros, zeros

    def step(grads, params, state):
        t = state[0] + 1
        mu = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state[1], grads)
        nu = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, state[2], grads)

        def leaf(w, g, m, v):
            u = m / (1 - 0.9**t) / (jnp.sqrt(v / (1 - 0.999**t)) + 1e-8)
            return w - u * (0.1 * jnp.sqrt(jnp.sum(g * g) / jnp.sum(u * u)))

        return jax.tree.map(leaf, params, grads, mu, nu), (t, mu, nu)

    return harness.HandWritten(init, step)


def graft(params):
    ours = eqopt.Graft(eqopt.Adam(1e-3), eqopt.SGD(0.1))
    a, b = harness.measure(
        {"eqopt": ours, "hand": hand_written_graft()}, params
    ).values()
    harness.show(
        "Graft(Adam, SGD)",
        ["eqopt ms", "hand-written ms", "time over hand-written"],
        [[a.ms, b.ms, b.speed_over(a)]],
    )


def bare(calls):
    """No `jit` of the caller's: the time is Python's."""
    model = eqx.nn.MLP(16, 4, 32, 2, key=jax.random.key(0))
    params = eqx.filter(model, eqx.is_inexact_array)
    grads = harness.randomized(params)
    ours, theirs = eqopt.AdamW(1e-3), optax.adamw(1e-3)
    runs = [
        (ours.step, model, ours.init(model), []),
        (harness.stepper(theirs), params, theirs.init(params), []),
    ]
    for _ in range(9):
        for step, weights, state, samples in runs:
            start = time.perf_counter()
            for _ in range(calls):
                weights, state = step(grads, weights, state)
            jax.block_until_ready(state)
            samples.append(1e3 * (time.perf_counter() - start) / calls)
    a, b = (statistics.median(run[-1]) for run in runs)
    harness.show(
        "AdamW called bare on a small MLP",
        ["eqopt ms", "Optax ms", "speed"],
        [[a, b, b / a]],
    )


def main(argv=None):
    quick = harness.is_quick(__doc__, argv)
    params = harness.transformer(quick)
    params = params["blocks"][0]["out"] if quick else params
    composed(params)
    graft(params)
    bare(calls=1 if quick else 30)


if __name__ == "__main__":
    main()
