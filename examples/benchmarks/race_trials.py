"""One training run of the race, and the search for an entrant's settings."""

import collections
import itertools
import json
import math
import sys
import types
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp

import eqopt
import harness
from race_entrants import HIDDEN, LADDERS, WIDTH

sys.path.append(str(Path(__file__).parents[1]))
import gpt  # noqa: E402

SIZE = {"width": WIDTH, "depth": 2, "heads": 2}
BATCH_SIZE = 32


@eqx.filter_jit(donate="all-except-first")
def step(fixed, model, state):
    opt, batch = fixed
    return opt.step(eqx.filter_grad(gpt.loss)(model, batch), model, state)


def optimizer(entrant, settings, steps):
    """The settings become arrays, so that one compilation serves a whole search."""
    arrays = {k: jnp.float32(x) for k, x in (settings | {"steps": steps}).items()}
    inner = entrant.build(types.SimpleNamespace(**arrays))
    return eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), inner)


def train(entrant, settings, steps, seed, size=SIZE):
    """The held-out loss at the end of a run, which is infinite if it diverged."""
    opt = optimizer(entrant, settings, steps)
    text, held_out = gpt.load_data(gpt.SHAKESPEARE)
    model = gpt.GPT(**size, key=jax.random.key(seed))
    state = opt.init(model)
    for batch in itertools.islice(gpt.batches(text, BATCH_SIZE, seed=seed), steps):
        model, state = step((opt, batch), model, state)
    loss = gpt.evaluate(eqopt.eval_params(opt, state, model), held_out, steps=64)
    return loss if math.isfinite(loss) else math.inf


def timed(opts, size, rounds, calls=4):
    """Time whole training steps, in turns. `calls` spans every entrant's renewals."""
    batches = gpt.batches(gpt.load_data(gpt.SHAKESPEARE)[0], BATCH_SIZE)

    def runner(opt):
        model = gpt.GPT(**size, key=jax.random.key(0))
        carry = [model, opt.init(model)]

        def run(calls):
            for _ in range(calls):
                carry[:] = step((opt, next(batches)), *carry)
            jax.block_until_ready(carry)

        return run

    runners = {name: runner(opt) for name, opt in opts.items()}
    return harness.measure({}, (), foreign=runners, calls=calls, rounds=rounds)


def state_bytes(opt, size):
    """For the whole model, and for its hidden matrices alone."""
    model = gpt.GPT(**size, key=jax.random.key(0))
    hidden = eqx.filter(model, HIDDEN.mask(model))
    return [harness.nbytes(opt.init(tree)) for tree in (model, hidden)]


def remembered(path, compute):
    """`compute`, with each result kept in a file, so that a stopped race resumes."""

    def lookup(*args):
        path.touch()
        for known, result in map(json.loads, path.read_text().splitlines()):
            if known == list(args):
                return result
        result = compute(*args)
        with path.open("a") as file:
            print(json.dumps([args, result]), file=file)
        return result

    return lookup


def moved(settings, move, ladders):
    """`settings` after a move along the ladders, or `None` if that leaves one."""
    new = dict(settings)
    for name, by in move:
        rung = ladders[name].index(settings[name]) + by
        if not 0 <= rung < len(ladders[name]):
            return None
        new[name] = ladders[name][rung]
    return new


def search(loss, start, trials, names=LADDERS, ladders=LADDERS):
    """The best settings found in so many trials, and the number of trials.

    Those in `names` take turns to move by a rung, and a move that helps is repeated.
    When no single move helps, two settings move at once.
    """
    free = [name for name in start if name in names]
    singles = collections.deque(((name, by),) for name in free for by in (1, -1))
    pairs = [a + b for a, b in itertools.combinations(singles, 2) if a[0][0] != b[0][0]]
    best, least, tried = start, loss(start), [start]
    while len(tried) < trials:
        options = ((move, moved(best, move, ladders)) for move in [*singles, *pairs])
        move, new = next((x for x in options if x[1] not in [None, *tried]), ((), None))
        if new is None:
            break
        tried.append(new)
        if move in singles:
            singles.rotate(-singles.index(move))
        if (value := loss(new)) < least:
            best, least = new, value
    return best, len(tried)
