"""The tables of docs/pytorch.md, and what the letters in them stand for."""

import re
from pathlib import Path

import numpy as np

PAGE = (Path(__file__).parents[2] / "docs/pytorch.md").read_text()
FILE = Path(__file__).with_name("pytorch.npz")
STEPS = 20
LETTERS = dict(lr=0.3, a=0.2, b=0.9, d=0.1, m=0.8, k=6, n=STEPS, gamma=0.7, low=0.01)
LETTERS |= dict(power=2.0, cycles=4, f=lambda step: 1 / (step + 2))

START, *GRADS = np.random.default_rng(0).standard_normal((STEPS + 1, 6, 4), np.float32)
LOSSES = [5.0, 4.0, *[4.0] * 7, 3.0, *[3.0] * 10]
SPOILT = 3, 9  # the steps whose gradient is not finite, or is `None`


def rows(heading):
    """From PyTorch's expression to eqopt's, for each row of a section's table."""
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    body = section.partition("|---|\n")[2]
    found = dict(re.findall(r"^\| `([^`]+)` \| `([^`]+)` \|", body, re.MULTILINE))
    assert len(found) == sum(line.startswith("|") for line in body.splitlines()) > 0
    return found
