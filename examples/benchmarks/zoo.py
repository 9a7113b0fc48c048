"""Time every optimizer's step beside its twin's in Optax."""

import inspect

import jax.numpy as jnp
import optax
from optax import contrib

import eqopt
import harness

# The twins whose names differ by more than case and underscores.
RENAMED = {"OptimisticAdam": optax.optimistic_adam_v2}
# These have benchmarks of their own, or call the loss, which would be most of the time.
ELSEWHERE = {"LBFGS", "Muon", "Sophia"}
REQUIRED = {"learning_rate": 1e-3}


def twins():
    """For each exported optimizer that has a twin: its class and Optax's function."""
    theirs = {
        name.replace("_", ""): getattr(module, name)
        for module in (contrib, optax)
        for name in module.__dict__
        if inspect.getmodule(getattr(module, name))
    }
    found = {}
    for name in sorted(set(dir(eqopt)) - ELSEWHERE):
        cls, twin = getattr(eqopt, name), RENAMED.get(name, theirs.get(name.lower()))
        is_optimizer = isinstance(cls, type) and getattr(cls, "descends", False) is True
        if is_optimizer and twin:
            found[name] = cls, twin
    return found


def built(cls, twin):
    """Our optimizer and Optax's, at their defaults."""
    keywords = inspect.signature(twin).parameters
    options = {name: x for name, x in REQUIRED.items() if name in keywords}
    key = {"key": 0} if "key" in keywords else {}
    return cls(**options), twin(**options, **key)


def compare(cls, twin, params, rounds):
    """Our result and Optax's."""
    opts = dict(zip(["eqopt", "optax"], built(cls, twin), strict=True))
    results = harness.measure(opts, params, calls=4, rounds=rounds, value=jnp.ones(()))
    return results.values()


def main(argv=None):
    quick = harness.is_quick(__doc__, argv)
    params, rows = harness.transformer(quick), []
    for name, pair in list(twins().items())[: 2 if quick else None]:
        ours, theirs = compare(*pair, params, rounds=1 if quick else 21)
        ratio = theirs.speed_over(ours)
        rows.append((name, ours.ms, theirs.ms, ratio, ours.state_bytes))
    columns = "optimizer", "eqopt, ms", "Optax, ms", "time", "state, bytes a parameter"
    harness.show(f"One step on {harness.size(params):,} parameters", columns, rows)


if __name__ == "__main__":
    main()
