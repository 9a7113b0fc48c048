"""The final loss of each low-precision scheme beside float32's. Needs scikit-learn."""

import itertools
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import eqopt
import harness
from precision import SCHEMES

sys.path.append(str(Path(__file__).parents[1]))
import gpt  # noqa: E402


class Digits:
    """An MLP on scikit-learn's digits, judged on all of them."""

    steps = 1000
    optimizers = {
        "AdamW": eqopt.AdamW(1e-4),
        "Lion": eqopt.Lion(3e-5),
        "Muon": eqopt.Muon(5e-4),
    }

    def __init__(self):
        from sklearn.datasets import load_digits

        images, self.labels = load_digits(return_X_y=True)
        self.images = np.float32(images / 16)

    def model(self, key):
        return eqx.nn.MLP(64, 10, 128, 2, key=key)

    def batches(self, seed):
        rng = np.random.default_rng(seed)
        while True:
            rows = rng.integers(len(self.labels), size=64)
            yield self.images[rows], self.labels[rows]

    @staticmethod
    def loss(model, batch):
        images, labels = batch
        logits = jax.vmap(model)(images.astype(model.layers[0].weight.dtype))
        losses = optax.softmax_cross_entropy_with_integer_labels
        return losses(logits.astype(jnp.float32), labels).mean()

    def evaluate(self, model):
        return float(eqx.filter_jit(self.loss)(model, (self.images, self.labels)))


class Transformer:
    """The example transformer, judged on held-out text."""

    steps = 250
    optimizers = {
        "AdamW": eqopt.AdamW(2e-4),
        "Lion": eqopt.Lion(1e-4),
        "Muon": eqopt.Muon(1e-3),
    }
    loss = staticmethod(gpt.loss)

    def __init__(self):
        self.train, self.held_out = gpt.load_data()

    def model(self, key):
        return gpt.GPT(width=64, depth=2, heads=2, key=key)

    def batches(self, seed):
        return gpt.batches(self.train, 8, seed=seed)

    def evaluate(self, model):
        return gpt.evaluate(model, self.held_out, steps=8)


def cast(model, dtype):
    return jax.tree.map(
        lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, model
    )


@eqx.filter_jit  # apart from the step, so that all optimizers share its compilation
def gradient(loss, model, batch, scale):
    return eqx.filter_grad(lambda model: scale * loss(model, batch))(model)


def train(task, opt, dtype, seed, steps):
    """The float32 loss of a model that was trained wholly in `dtype`."""
    model_key, rounding_key = jax.random.split(jax.random.key(seed))
    model = cast(task.model(model_key), dtype)
    state = opt.init(model, key=rounding_key)
    scale = eqx.filter_jit(eqopt.loss_scale)
    for batch in itertools.islice(task.batches(seed), steps):
        grads = gradient(task.loss, model, batch, scale(opt, state))
        model, state = opt.step(grads, model, state)
    return task.evaluate(cast(model, jnp.float32))


def compare(task, optimizers, schemes, seeds, steps):
    rows, first = [], {}
    for name in schemes:
        dtype, wrap = SCHEMES[name]
        cells = [name]
        for label, opt in optimizers.items():
            if (name, label) == ("int4 state", "Lion"):
                cells.append("refused")
                continue
            x = np.mean([train(task, wrap(opt), dtype, s, steps) for s in range(seeds)])
            cells.append(f"{x:.3f} ({x / first.setdefault(label, x) - 1:+.1%})")
        rows.append(cells)
    title = f"{type(task).__name__}: the mean loss of {seeds} seeds after {steps} steps"
    harness.show(title, ("scheme", *optimizers), rows)


def main(argv=None):
    if harness.is_quick(__doc__, argv):
        optimizers = {"Lion": Transformer.optimizers["Lion"]}
        compare(Transformer(), optimizers, ["float32", "Kahan"], 1, 2)
        return
    for task in Digits(), Transformer():
        compare(task, task.optimizers, SCHEMES, 3, task.steps)


if __name__ == "__main__":
    main()
