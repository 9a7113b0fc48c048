"""What `version_2_flax.safetensors` holds: `python -m tests.releases.flax_names FILE`.

That was by a release which read every bare array as `(out, in)`. Never run it again.
"""

import sys

import jax
import numpy as np

import eqopt


def model():
    shapes = {
        "wide": {"kernel": (3, 5), "bias": (5,)},
        "square": {"kernel": (3, 3)},
        "table": {"embedding": (4, 3)},
        "token": (1, 3),
        "other": (4, 2),
    }
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda shape: jax.numpy.float32(rng.normal(size=shape)),
        shapes,
        is_leaf=lambda x: isinstance(x, tuple),
    )


def optimizers():
    decayed = (eqopt.select.matrices, eqopt.AdamW(0.01))
    return {
        "Muon": eqopt.Muon(0.01),
        "SOAP": eqopt.SOAP(0.01),
        "Route": eqopt.Route(decayed, default=eqopt.AdamW(0.01, weight_decay=0.0)),
    }


def record(opt):
    w, state = model(), opt.init(model())
    for _ in range(3):
        w, state = opt.step(w, w, state)
    return {"model": w, "state": state}


if __name__ == "__main__":
    eqopt.save(sys.argv[1], {name: record(opt) for name, opt in optimizers().items()})
