"""Time Muon and Kron beside Optax's and rollfast's. Needs rollfast."""

import optax

import eqopt
import harness


def main(argv=None):
    quick = harness.is_quick(__doc__, argv)
    blocks = harness.transformer(quick)["blocks"]
    names = ["up"] if quick else ["qkv", "out", "up", "down"]
    params = [block[name]["weight"] for block in blocks for name in names]

    # All take five iterations, and both Krons fit on one step in eight.
    muon, optax_muon = eqopt.Muon(0.02), optax.contrib.muon(0.02, ns_steps=5)
    groups = {
        "Muon": {"eqopt": muon, "Optax": optax_muon},
        "accumulate 8, Muon": {
            "eqopt": eqopt.MultiSteps(muon, 8),
            "Optax": optax.MultiSteps(optax_muon, 8),
        },
    }
    if not quick:
        import rollfast

        groups["Muon"]["rollfast"] = rollfast.muon(0.02, ns_steps=5)
        groups["Kron"] = {
            "eqopt": eqopt.Kron(1e-3, update_probability=1 / 8),
            "rollfast": rollfast.kron(1e-3, preconditioner_update_probability=1 / 8),
        }

    rows = []
    for name, opts in groups.items():
        calls, rounds = (1, 11) if name == "Muon" else (8, 3)
        results = harness.measure(opts, params, calls=calls, rounds=rounds)
        ours = results.pop("eqopt")
        rows += [[name, ours.ms, k, r.ms, r.ms / ours.ms] for k, r in results.items()]
    harness.show(
        f"Steps on {len(params)} matrices with {harness.size(params):,} parameters",
        ["step", "eqopt ms", "peer", "peer ms", "speed"],
        rows,
    )


if __name__ == "__main__":
    main()
