"""As `record.py`, for optimizers whose authors' code is a script or needs a GPU.

It clones their repositories into the folder that it is given, and runs the pinned code
on one CPU, with float32 in place of bfloat16.
"""

import ast
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import numpy as np
import torch

os.environ["TORCHDYNAMO_DISABLE"] = "1"
for name in [
    "bitsandbytes.functional",
    "bitsandbytes.optim.optimizer",
    "apollo_torch.q_apollo",
    "dion.newton_schulz_triton",
    "transformers.utils.versions",
]:
    sys.modules[name] = mock.MagicMock(Optimizer2State=object)

import apollo_torch  # noqa: E402
import galore_torch  # noqa: E402

HERE = Path(__file__).parent
COMMITS = {
    "KellerJordan/modded-nanogpt": "f411b3d346aa52d3504324ca93c230fd84c6c07f",
    "karpathy/nanochat": "92d63d4e8bb4df75c3b71618f31ddde2378b2bcd",
    "microsoft/dion": "0a059a4542e5aa74b40dcd1dce363836c7afcd48",
}
TRACK = "records/track_3_optimization/results"
RECORD = f"{TRACK}/20260619_cwd_rowfloor_tailema/train_gpt_cwd_SOTA.py"
MULOCO = f"{TRACK}/20260504_muloco_normuonh/7fba9434-58d8-4166-b6a7-d62ef8d17e5d.txt"


def git(repository, *command):
    folder = Path(sys.argv[1], repository)
    if not folder.exists():
        address = f"https://github.com/{repository}"
        subprocess.run(["git", "clone", "--bare", address, folder], check=True)
    return subprocess.check_output(["git", "--git-dir", folder, *command])


def definitions(repository, path, **given):
    """The functions, classes and literal constants of a script, or of a log of one."""

    def is_kept(node):
        if isinstance(node, ast.Assign):
            return isinstance(node.value, ast.Constant | ast.List) and all(
                not isinstance(x, ast.Name) for x in ast.walk(node.value)
            )
        return isinstance(node, ast.FunctionDef | ast.ClassDef)

    text = git(repository, "show", f"{COMMITS[repository]}:{path}").decode()
    tree = ast.parse(text.partition("\n" + "=" * 100)[0])
    tree.body = list(filter(is_kept, tree.body))
    alone = mock.MagicMock(get_world_size=lambda: 1, get_rank=lambda: 0)
    scope = dict(torch=torch, nn=torch.nn, Tensor=torch.Tensor, Path=Path, dist=alone)
    scope |= given
    exec(compile(tree, path, "exec"), scope)
    return types.SimpleNamespace(**scope)


def record(weight, name, looks_ahead=False):
    """The record's optimizer for a matrix, whose name decides if it is given SOAP."""
    code = definitions(
        "KellerJordan/modded-nanogpt",
        RECORD,
        SOAP_TARGET_UW=0.3825,
        NONSOAP_TARGET_UW=0.3825,
    )
    opt = code.Muon([(name, weight)], lr=0.0375)
    if not looks_ahead:
        return opt.step
    group = opt.param_groups[0]
    group["initial_lr"] = group["lr"]
    outer = code.EMA_Nesterov([weight], opt, 0.5, True, 0.8, 2, 9)

    def step():  # in the order of the record's loop
        outer.nesterov_step()
        group["lr"] = 0.0375 * (1 - outer.it / 12) ** 1.2
        outer.step()

    return step


def muloco(weight):
    code = definitions("KellerJordan/modded-nanogpt", MULOCO)
    inner = torch.optim.Adam([weight], 0.02)
    outer = code.NesterovOuterOptimizer([weight], 0.7, 0.5, 3)
    return lambda: (inner.step(), outer.maybe_outer_step())


def nanochat(weight):
    code = definitions("karpathy/nanochat", "nanochat/optim.py", COMPUTE_DTYPE=None)
    settings = dict(lr=0.02, momentum=0.95, ns_steps=5, beta2=0.9, weight_decay=0.28)
    return code.MuonAdamW([dict(kind="muon", params=[weight], **settings)]).step


def dion2(weight):
    if "dion" not in sys.modules:
        folder, repository = tempfile.mkdtemp(), "microsoft/dion"
        archive = git(repository, "archive", COMMITS[repository], "dion")
        subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
        sys.path.append(folder)
    return __import__("dion").Dion2([weight], fraction=0.4).step


def projected(cls, **options):
    def build(weight):
        group = dict(params=[weight], proj_type="std", proj="random", **options)
        return cls([group], 0.02, eps=1e-12, no_deprecation_warning=True).step

    return build


APOLLO = dict(cls=apollo_torch.APOLLOAdamW, update_proj_gap=5)
REFERENCES = {
    "RadialBrake": lambda w: record(w, "plain"),
    "SOAPMuon": lambda w: record(w, "0.mlp.fc.weight"),
    "EMANesterov": lambda w: record(w, "plain", looks_ahead=True),
    "DiLoCo": muloco,
    "nanochat": nanochat,
    "Dion2": dion2,
    # After a renewal, a run depends on the arbitrary signs of the singular vectors.
    "LowRank": projected(
        galore_torch.GaLoreAdamW, rank=3, update_proj_gap=200, scale=0.25
    ),
    "APOLLO": projected(**APOLLO, rank=3, scale=1.0, scale_type="channel"),
    "APOLLO-mini": projected(**APOLLO, rank=1, scale=4.0, scale_type="tensor"),
}


def trajectory(build, start, noise, grads):
    def normal(shape, **_):
        """APOLLO's projection is always the same, so that a test can give it too."""
        values = torch.tensor(noise).flatten()[: np.prod(shape)]
        values = values.reshape(max(shape), min(shape))
        return values if values.shape == shape else values.T

    weight = torch.nn.Parameter(torch.tensor(start))
    step, weights = build(weight), []
    with (
        mock.patch("torch.randn", normal),
        mock.patch("torch.bfloat16", torch.float32),
        mock.patch("torch.Tensor.bfloat16", torch.Tensor.float),
    ):
        for grad in grads:
            weight.grad = torch.tensor(grad)
            step()
            weights.append(weight.detach().numpy().copy())
    return np.stack(weights)


def main():
    inputs, arrays = np.load(HERE / "trajectories.npz"), {}
    for shape in "tall", "wide", "square":
        start, noise, *grads = inputs[f"inputs/{shape}"]
        for name, build in REFERENCES.items():
            arrays[f"{name}/{shape}"] = trajectory(build, start, noise, grads)
    np.savez_compressed(HERE / "pretraining.npz", **arrays)


if __name__ == "__main__":
    main()
