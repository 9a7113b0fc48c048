"""The 27 nonlinear regressions of NIST's Statistical Reference Datasets.

The data, starts and certified values in `nist_strd.json` are in the public domain, from
the US National Institute of Standards and Technology.
"""

import json
from pathlib import Path

import numpy as np
from jax.numpy import arctan, cos, exp, pi, polyval, sin

PROBLEMS = json.loads(Path(__file__).with_name("nist_strd.json").read_text())[
    "problems"
]


def saturation(b, x):
    return b[0] * (1 - exp(-b[1] * x))


def chwirut(b, x):
    return exp(-b[0] * x) / (b[1] + b[2] * x)


def enso(b, x):
    def wave(period, a, c):
        return a * cos(2 * pi * x / period) + c * sin(2 * pi * x / period)

    return b[0] + wave(12, b[1], b[2]) + wave(*b[3:6]) + wave(*b[6:9])


def gauss(b, x):
    def peak(height, centre, width):
        return height * exp(-(((x - centre) / width) ** 2))

    return b[0] * exp(-b[1] * x) + peak(*b[2:5]) + peak(*b[5:8])


def lanczos(b, x):
    return sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4))


def rational(b, x):
    above, below = b[: len(b) // 2 + 1], b[len(b) // 2 + 1 :]
    return polyval(above[::-1], x) / (1 + x * polyval(below[::-1], x))


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": saturation,
    "Chwirut1": chwirut,
    "Chwirut2": chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "Gauss1": gauss,
    "Gauss2": gauss,
    "Gauss3": gauss,
    "Hahn1": rational,
    "Kirby2": rational,
    "Lanczos1": lanczos,
    "Lanczos2": lanczos,
    "Lanczos3": lanczos,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[:, 0] * exp(-b[2] * x[:, 1]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
    "Thurber": rational,
}


def residuals(name, dtype=np.float64):
    """As a function of the parameters, and of the units that those are given in."""
    x, y = (np.array(PROBLEMS[name][key]) for key in "xy")
    y = np.log(y) if name == "Nelson" else y
    x, y = x.astype(dtype), y.astype(dtype)
    return lambda b, units=1: MODELS[name](b * units, x) - y


def digits(found, certified):
    """How many digits of the worst element are right."""
    error = np.max(abs(np.asarray(found, float) / certified - 1))
    return -np.log10(max(error, 1e-16)) if np.isfinite(error) else -np.inf
