"""Record what TorchJD makes of several losses' gradients: `nox -s references`."""

from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torchjd import aggregation


def jacobians():
    """A row for each loss."""
    rng = np.random.default_rng(0)
    two, three, many = (rng.standard_normal((k, 12)) for k in (2, 3, 8))
    two[1] -= two[0]
    three -= 0.9 * three.mean(0)
    return {
        "two": two,
        "three": three,
        "scaled": three * [[1e3], [1], [1e-2]],
        "agreeing": abs(three),
        "zero": three * [[1], [0], [1]],
        "small": three * 1e-4,
        "many": many - 0.9 * many.mean(0),
    }


def main():
    arrays = {}
    for case, jacobian in jacobians().items():
        arrays[f"inputs/{case}"] = jacobian
        for name in "PCGrad", "ConFIG", "UPGrad":
            # PCGrad's order is fixed, so that a test can give it too.
            with mock.patch("torch.randperm", torch.arange):
                result = getattr(aggregation, name)()(torch.tensor(jacobian))
            arrays[f"{name}/{case}"] = result.numpy()
    np.savez_compressed(Path(__file__).with_name("torchjd.npz"), **arrays)


if __name__ == "__main__":
    main()
