"""Train a small byte-level transformer on English text, and let it write."""

import argparse
from pathlib import Path

import jax
import rich

import eqopt
import gpt
from eqopt import select


def recipe(steps: int) -> eqopt.AbstractOptimizer:
    """The winner by time of benchmarks/race_transformer.py, with a check for NaN."""
    lr = eqopt.schedules.WarmupStableDecay(0.064, 0, steps, round(0.6 * steps))
    views = {select.path("*.qkv"): eqopt.View(split=3)}
    muon = eqopt.NorMuon(lr, momentum=0.8, weight_decay=0.1, views=views)
    hidden = select.path("blocks") & select.matrices
    opt = eqopt.Route((hidden, muon), default=eqopt.Adam(lr, b1=0.8, b2=0.95))
    return eqopt.ApplyIfFinite(eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), opt))


def main(argv: list[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's help")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--depth", type=int, default=4)
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1.")
    try:
        train, held_out = gpt.load_data(args.text)
        model = gpt.GPT(args.width, args.depth, key=jax.random.key(0))
    except (OSError, ValueError) as error:
        parser.error(str(error))

    opt = recipe(args.steps)
    rich.print(eqopt.describe(opt, model))
    before = gpt.evaluate(model, held_out)
    model, _, _ = eqopt.fit(gpt.loss, model, opt, gpt.batches(train), steps=args.steps)
    after = gpt.evaluate(model, held_out)
    print(f"Held-out loss: {before:.3f} before, {after:.3f} after, in nats a byte.\n")
    print(gpt.sample(model, key=jax.random.key(1)))
    return before, after


if __name__ == "__main__":
    main()
