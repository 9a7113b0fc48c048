"""A race to tuned AdamW's held-out loss on the example model. Needs matplotlib."""

import functools
import itertools
import sys
import time
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import eqopt
import harness
from eqopt import schedules, select

sys.path.append(str(Path(__file__).parents[1]))
import gpt  # noqa: E402

HEAD = {select.path("head"): None}
# Each optimizer as a function of its schedule, and the rate at which its search starts.
RUNNERS = {
    "AdamW": (lambda lr: eqopt.AdamW(lr, b2=0.95), 4e-3),
    "schedule-free AdamW": (
        lambda lr: eqopt.ScheduleFree(eqopt.AdamW(lr, b1=0.0, b2=0.95)),
        8e-3,
    ),
    "Muon": (lambda lr: eqopt.Muon(lr, views=HEAD), 2e-2),
    "NorMuon": (lambda lr: eqopt.NorMuon(lr, views=HEAD), 2e-2),
    "SOAP": (lambda lr: eqopt.SOAP(lr, views=HEAD), 4e-3),
    "Shampoo": (lambda lr: eqopt.Shampoo(lr, views=HEAD), 4e-3),
    "Kron": (lambda lr: eqopt.Kron(lr, views=HEAD), 2e-3),
}


@eqx.filter_jit(donate="all-except-first")
def step(fixed, model, state):
    opt, batch = fixed  # the rate is an array, so one compilation serves the search
    return opt.step(eqx.filter_grad(gpt.loss)(model, batch), model, state)


def run(name, rate, seed, *, steps, every, size):
    """Rows of step, seconds and held-out loss. Only the steps are timed."""
    peak, warmup = jnp.float32(rate), steps // 10
    if name.startswith("schedule-free"):
        lr = schedules.WarmupConstant(0.0, peak, warmup)
    else:
        lr = schedules.WarmupCosine(peak, warmup, steps)
    opt = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), RUNNERS[name][0](lr))
    train, held_out = gpt.load_data()
    model = gpt.GPT(**size, key=jax.random.key(seed))
    state, batches = opt.init(model), gpt.batches(train, seed=seed)
    spare = jax.tree.map(jnp.copy, (model, state))
    jax.block_until_ready(step((opt, next(batches)), *spare))

    rows, seconds = [], 0.0
    for done in range(every, steps + 1, every):
        start = time.perf_counter()
        for batch in itertools.islice(batches, every):
            model, state = step((opt, batch), model, state)
        jax.block_until_ready(model)
        seconds += time.perf_counter() - start
        evaluated = eqopt.eval_params(opt, state, model)
        rows.append((done, seconds, gpt.evaluate(evaluated, held_out, steps=8)))
    return np.array(rows)


def search(final_loss, rate):
    """Double or halve the rate until both of its neighbours end worse."""
    while (best := min(rate, 2 * rate, rate / 2, key=final_loss)) != rate:
        rate = best
    return rate


def compete(name, seeds, **options):
    """The best rate on the first seed, and the curves of all seeds at that rate."""
    curve = functools.cache(functools.partial(run, name, **options))

    def final_loss(rate):
        return np.nan_to_num(curve(rate, 0)[-1, 2], nan=np.inf)

    rate = search(final_loss, RUNNERS[name][1])
    print(f"{name}: the best rate is {rate:g}.", flush=True)
    return rate, np.array([curve(rate, seed) for seed in range(seeds)])


def arrival(curve, target):
    """The step and the second at which the loss first falls to `target`, or NaN."""
    reached = np.flatnonzero(curve[:, 2] <= target)
    if not len(reached):
        return np.full(2, np.nan)
    pair = curve[[reached[0], max(reached[0] - 1, 0)]]
    return np.array([np.interp(target, pair[:, 2], pair[:, i]) for i in (0, 1)])


def plot(curves, target, path):
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for i, (axes, label) in enumerate(zip(panels, ["steps", "seconds"], strict=True)):
        for name, curve in curves.items():
            axes.plot(curve[:, i], curve[:, 2], label=name)
        axes.axhline(target, color="grey", linestyle=":")
        axes.set(xlabel=label, ylim=(target - 0.2, target + 0.6))
    panels[0].set_ylabel("held-out loss, nats a byte")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=130)


def main(argv=None, path="race.png"):
    if harness.is_quick(__doc__, argv):
        names, size = ["AdamW"], {"width": 8, "depth": 1, "heads": 1}
        options = {"seeds": 1, "steps": 4, "every": 2, "size": size}
    else:
        names, options = RUNNERS, {"seeds": 3, "steps": 240, "every": 20, "size": {}}
    results = {name: compete(name, **options) for name in names}
    means = {name: curves.mean(axis=0) for name, (_, curves) in results.items()}
    *budget, target = means["AdamW"][-1]

    rows = []
    for name, (rate, curves) in results.items():
        ends, shares = curves[:, -1, 2], arrival(means[name], target) / budget
        rows.append(
            [name, rate, f"{ends.mean():.3f} ± {ends.std():.3f}"]
            + [1e3 * means[name][-1, 1] / options["steps"]]
            + ["never" if np.isnan(x) else f"{x:.0%}" for x in shares]
        )
    harness.show(
        f"The share of AdamW's {options['steps']} steps, and of its time, to its loss",
        ["optimizer", "rate", "final loss", "ms a step", "steps", "seconds"],
        rows,
    )
    plot(means, target, path)


if __name__ == "__main__":
    main()
