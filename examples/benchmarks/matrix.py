"""Time Muon and Kron beside Optax's and rollfast's. Needs rollfast."""

import math

import optax

import eqopt
import harness


def compare(name, ours, peers, params, **options):
    results = harness.measure({"eqopt": ours, **peers}, params, **options)
    ours = results.pop("eqopt")
    return [[name, ours.ms, k, r.ms, ours.speed_over(r)] for k, r in results.items()]


def muon(params, quick):
    """All take five iterations."""
    ours, theirs = eqopt.Muon(0.02), optax.contrib.muon(0.02, ns_steps=5)
    peers = {"Optax": theirs}
    if not quick:
        import rollfast

        peers["rollfast"] = rollfast.muon(0.02, ns_steps=5)
    return compare("Muon", ours, peers, params, calls=1) + compare(
        "accumulate 8, Muon",
        eqopt.MultiSteps(ours, 8),
        {"Optax": optax.MultiSteps(theirs, 8)},
        params,
        rounds=7,
    )


def kron(params):
    """rollfast draws the steps that fit at random, so each kind is timed alone."""
    import rollfast

    rows, width = [], min(params[0].shape)
    layouts = {"Kron": (8192, math.inf), "Kron, long side diagonal": (width, 1.0)}
    for name, (longest, skew) in layouts.items():
        for kind, share in {"a step that fits": 1.0, "another step": 1e-9}.items():
            ours = eqopt.Kron(1e-3, update_probability=share, max_precond_dim=longest)
            theirs = rollfast.kron(
                1e-3, preconditioner_update_probability=share, max_skew_triangular=skew
            )
            peers = {"rollfast": theirs}
            rows += compare(f"{name}: {kind}", ours, peers, params, calls=1, rounds=11)
        ours, theirs = ((rows[-2][i] + 7 * rows[-1][i]) / 8 for i in (1, 3))
        rows.append([f"{name}: one fit in 8", ours, "rollfast", theirs, theirs / ours])
    return rows


def main(argv=None):
    quick = harness.is_quick(__doc__, argv)
    blocks = harness.transformer(quick)["blocks"]
    names = ["up"] if quick else ["qkv", "out", "up", "down"]
    params = [block[name]["weight"] for block in blocks for name in names]
    harness.show(
        f"Steps on {len(params)} matrices with {harness.size(params):,} parameters",
        ["step", "eqopt ms", "peer", "peer ms", "speed"],
        muon(params, quick) + ([] if quick else kron(params)),
    )


if __name__ == "__main__":
    main()
