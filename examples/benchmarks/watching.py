"""The example transformer: guards against corrupt data, and the cost of a Monitor."""

import itertools
import statistics
import sys
import time
from pathlib import Path

import jax
import numpy as np

import eqopt
import harness

sys.path.append(str(Path(__file__).parents[1]))
import gpt  # noqa: E402


def corrupted(batches, first, every):
    """From step `first`, one batch in `every` is a single byte, over and over."""
    rng = np.random.default_rng(0)
    for step, batch in enumerate(batches):
        is_corrupt = step >= first and step % every == 0
        yield np.full_like(batch, rng.integers(gpt.VOCABULARY)) if is_corrupt else batch


def spikes(model, steps):
    train, held_out = gpt.load_data()
    adamw = eqopt.AdamW(eqopt.schedules.WarmupCosine(3e-3, steps // 10, steps))
    runs = {
        "clean data": (adamw, steps),
        "corrupt, unguarded": (adamw, steps // 3),
        "corrupt, SkipSpikes": (eqopt.SkipSpikes(adamw), steps // 3),
        "corrupt, ZClip": (eqopt.Chain(eqopt.ZClip(), adamw), steps // 3),
    }
    rows = []
    for name, (opt, first) in runs.items():
        batches = corrupted(gpt.batches(train), first, 50)
        trained, _, history = eqopt.fit(
            gpt.loss, model, opt, batches, steps=steps, progress=False
        )
        loss = gpt.evaluate(trained, held_out)
        clean = float(rows[0][1]) if rows else loss
        skipped = history.get("skipped", [0])[-1]
        rows.append((name, f"{loss:.4f}", f"{loss / clean - 1:+.1%}", skipped))
    columns = ["run", "held-out loss", "over clean", "skipped"]
    harness.show(f"AdamW for {steps} steps", columns, rows)


def monitor(model, rounds):
    batches = list(itertools.islice(gpt.batches(gpt.load_data()[0]), 10))
    adamw = eqopt.AdamW(1e-3)
    opts = {"AdamW": adamw} | {
        f"Monitor(every={n})": eqopt.Monitor(adamw, n) for n in (10, 1)
    }
    steps = {name: eqopt.make_step(gpt.loss, opt) for name, opt in opts.items()}
    carries = {
        name: jax.tree.map(jax.numpy.copy, (model, opt.init(model)))
        for name, opt in opts.items()
    }
    seconds = {name: np.zeros(rounds + 1) for name in opts}
    # They take turns at every step, since the differences are small.
    for i, batch, name in itertools.product(range(rounds + 1), batches, opts):
        start = time.perf_counter()
        carries[name] = jax.block_until_ready(steps[name](*carries[name], batch)[:2])
        seconds[name][i] += time.perf_counter() - start
    rows = [
        (
            name,
            100 * statistics.median(x[1:].tolist()),
            f"{statistics.median(x[1:] / seconds['AdamW'][1:]) - 1:+.1%}",
        )
        for name, x in seconds.items()
    ]
    harness.show("A training step", ["optimizer", "ms", "over AdamW"], rows)


def main(argv=None):
    quick = harness.is_quick(__doc__, argv)
    model = gpt.GPT(*((8, 0, 1) if quick else ()), key=jax.random.key(0))
    spikes(model, 10 if quick else 600)
    monitor(model, 1 if quick else 11)


if __name__ == "__main__":
    main()
