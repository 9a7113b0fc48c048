"""Record what public PyTorch optimizers do with 12 gradients: `nox -s references`.

Only the numbers are kept, so the tests need no PyTorch.
"""

import os
import sys
import typing
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import typing_extensions

os.environ["TORCHDYNAMO_DISABLE"] = "1"
# emerging-optimizers imports these two, but needs neither Python 3.12 nor a GPU here.
typing.override = typing_extensions.override
sys.modules["emerging_optimizers.triton_kernels"] = mock.MagicMock()

import adam_atan2_pytorch  # noqa: E402
import adam_mini  # noqa: E402
import kron_torch  # noqa: E402
import optimi  # noqa: E402
import pytorch_optimizer  # noqa: E402
import schedulefree  # noqa: E402
from emerging_optimizers import orthogonalized_optimizers as emerging  # noqa: E402

SHAPES = {"tall": (16, 6), "wide": (6, 16), "square": (8, 8)}
EXACT = dict(lr=0.02, momentum=0.95, fp32_matmul_prec="highest")
JORDAN = EXACT | dict(coefficient_type="simple")
MUON = JORDAN | dict(nesterov=True, weight_decay=0.1, scale_mode="shape_scaling")


def schedule_free(params):
    opt = schedulefree.AdamWScheduleFree(params, 0.02, weight_decay=0.1, warmup_steps=5)
    opt.train()
    return opt


def each(cls, **options):
    return lambda params: cls(params, **options)


REFERENCES = {
    "torch-Muon": each(torch.optim.Muon, lr=0.02, weight_decay=0.1),
    "Muon": each(emerging.Muon, **MUON),
    "Muon-spectral": each(
        emerging.Muon, **MUON | dict(scale_mode="unit_rms_norm", nesterov=False)
    ),
    "Muon-match_adamw": each(
        emerging.Muon, **MUON | dict(scale_mode="spectral", extra_scale_factor=0.2)
    ),
    "Muon-PolarExpress": each(
        emerging.Muon, **MUON | dict(coefficient_type="polar_express")
    ),
    "Muon-ExactPolar": each(
        emerging.MOP,
        lr=0.02,
        weight_decay=0.1,
        nesterov=True,
        scale_mode="shape_scaling",
    ),
    "NorMuon": each(emerging.AdaptiveMuon, **MUON, moment2_method="normuon"),
    "Hyperball": each(emerging.MuonHyperball, **MUON | dict(weight_decay=0.0)),
    "Scion": each(emerging.Scion, **JORDAN, spectral_radius=3.0),
    "SOAP": each(
        pytorch_optimizer.SOAP, lr=0.02, weight_decay=0.0, precondition_frequency=3
    ),
    "Kron": each(
        kron_torch.Kron,
        lr=0.02,
        weight_decay=0.1,
        preconditioner_update_probability=0.5,
    ),
    "AdamMini": lambda params: adam_mini.Adam_mini(
        [("mlp.weight", *params)], 0.02, weight_decay=0.1, verbose=False
    ),
    "MARS": each(pytorch_optimizer.MARS, lr=0.02, weight_decay=0.1),
    "AdEMAMix": each(pytorch_optimizer.AdEMAMix, lr=0.02, t_alpha_beta3=8),
    "StableAdamW": each(optimi.StableAdamW, lr=0.02, weight_decay=0.1),
    "AdamAtan2": each(adam_atan2_pytorch.AdamAtan2, lr=0.02),
    "ScheduleFree": schedule_free,
}


def trajectory(build, start, noise, grads):
    weight = torch.nn.Parameter(torch.tensor(start))
    opt, weights = build([weight]), []
    # Kron's random probe is the same at every step, so that a test can give it too.
    with mock.patch("torch.randn_like", lambda _: torch.tensor(noise)):
        for grad in grads:
            weight.grad = torch.tensor(grad)
            opt.step()
            weights.append(weight.detach().numpy().copy())
    return np.stack(weights)


def main():
    rng, arrays = np.random.default_rng(0), {}
    for shape, sizes in SHAPES.items():
        arrays[f"inputs/{shape}"] = rng.standard_normal((14, *sizes), np.float32)
        start, noise, *grads = arrays[f"inputs/{shape}"]
        for name, build in REFERENCES.items():
            arrays[f"{name}/{shape}"] = trajectory(build, start, noise, grads)
    np.savez_compressed(Path(__file__).with_name("trajectories.npz"), **arrays)


if __name__ == "__main__":
    main()
