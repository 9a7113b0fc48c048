"""The race's workloads: small models of six kinds, with their data."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from optax.losses import softmax_cross_entropy_with_integer_labels as cross_entropy

import race_bert

sys.path.append(str(Path(__file__).parents[1]))
import gpt  # noqa: E402

CONTEXT, CHARACTERS = 16, 64


@dataclasses.dataclass(frozen=True)
class Workload:
    data: Callable  # () -> the training and held-out sets, each a tuple of arrays
    model: Callable  # (width, key) -> a model
    loss: Callable  # (model, *batch) -> a number
    batch_size: int
    widths: tuple[int, ...]


def split(*arrays, share=0.1):
    """The last examples are held out."""
    n = round(share * len(arrays[0]))
    return tuple(x[:-n] for x in arrays), tuple(x[-n:] for x in arrays)


def squared_error(model, x, y):
    return jnp.mean((jax.vmap(model)(x) - y) ** 2)


def classification(model, x, y):
    return cross_entropy(jax.vmap(model)(x), y).mean()


def friedman():
    """Friedman's first regression problem, with targets of about 1,400 ± 500."""
    from sklearn.datasets import make_friedman1

    x, y = make_friedman1(40_000, noise=0.3, random_state=0)
    return split(2 * x - 1, 100 * y)


def mlp(width, key):
    return eqx.nn.MLP(10, "scalar", width, 2, jax.nn.gelu, key=key)


def digits():
    """Each handwritten digit at nine offsets. A digit's copies share a set."""
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    padded = np.pad(x.reshape(-1, 8, 8) / 16, ((0, 0), (1, 1), (1, 1)))
    shifted = sliding_window_view(padded, (8, 8), (1, 2)).reshape(-1, 1, 8, 8)
    return split(shifted, y.repeat(9), share=1 / 3)


def convnet(width, key):
    keys, relu = jax.random.split(key, 3), eqx.nn.Lambda(jax.nn.relu)
    return eqx.nn.Sequential(
        [
            eqx.nn.Conv2d(1, width, 3, key=keys[0]),
            relu,
            eqx.nn.Conv2d(width, width, 3, stride=2, padding=1, key=keys[1]),
            relu,
            eqx.nn.Lambda(jnp.ravel),
            eqx.nn.Linear(9 * width, 10, key=keys[2]),
        ]
    )


def characters():
    """Windows of Shakespeare, and the character that follows each position."""
    text = np.frombuffer(gpt.SHAKESPEARE.read_bytes(), np.uint8)
    (train,), (held_out,) = split(np.unique(text, return_inverse=True)[1])
    train, held_out = (sliding_window_view(x, CONTEXT + 1) for x in (train, held_out))
    return tuple((x[:, :-1], x[:, 1:]) for x in (train[::3], held_out[::64]))


class Transformer(eqx.Module):
    """One block of the example GPT, with a table and a head for 64 characters."""

    embed: eqx.nn.Embedding
    block: gpt.Block
    norm: eqx.nn.RMSNorm
    head: eqx.nn.Linear

    def __init__(self, width, key):
        keys = jax.random.split(key, 3)
        whole = gpt.GPT(width, depth=1, heads=2, key=keys[0])
        self.embed = eqx.nn.Embedding(weight=whole.embed.weight[:CHARACTERS])
        self.block, self.norm = whole.blocks[0], whole.norm
        self.head = eqx.nn.Linear(width, CHARACTERS, use_bias=False, key=keys[1])

    def __call__(self, tokens):
        x = self.block(jax.vmap(self.embed)(tokens))
        return gpt.linear(self.head, jax.vmap(self.norm)(x))


class Recurrent(eqx.Module):
    embed: eqx.nn.Embedding
    cell: eqx.nn.GRUCell
    head: eqx.nn.Linear

    def __init__(self, width, key):
        keys = jax.random.split(key, 3)
        self.embed = eqx.nn.Embedding(CHARACTERS, 16, key=keys[0])
        self.cell = eqx.nn.GRUCell(16, width, key=keys[1])
        self.head = eqx.nn.Linear(width, CHARACTERS, key=keys[2])

    def __call__(self, tokens):
        def step(hidden, x):
            return (self.cell(x, hidden),) * 2

        start = jnp.zeros(self.cell.hidden_size)
        _, states = jax.lax.scan(step, start, self.embed.weight[tokens])
        return jax.vmap(self.head)(states)


def patches():
    """Grey 8 by 8 patches of two photographs. Every tenth strip is held out."""
    from sklearn.datasets import load_sample_images

    grey = np.stack(load_sample_images().images).mean(-1)[:, :424] / 255
    strips = sliding_window_view(grey.reshape(-1, 8, 640), (8, 8), (1, 2))
    is_held_out = np.arange(len(strips)) % 10 == 5
    train, held_out = (strips[x].reshape(-1, 64) for x in (~is_held_out, is_held_out))
    return (train, train), (held_out, held_out)


def autoencoder(width, key):
    first, second = jax.random.split(key)
    encoder = eqx.nn.MLP(64, width // 2, width, 1, jnp.tanh, key=first)
    decoder = eqx.nn.MLP(width // 2, 64, width, 1, jnp.tanh, key=second)
    return eqx.nn.Sequential([encoder, decoder])


@functools.cache
def bert():
    head, *examples = race_bert.load(gpt.SHAKESPEARE.read_text())
    return head, split(*examples)


def masked_words(head, x, y):
    return cross_entropy(race_bert.predict(head, x), y).mean()


WORKLOADS = {
    "regression": Workload(friedman, mlp, squared_error, 64, (32, 64)),
    "convolutional": Workload(digits, convnet, classification, 32, (6, 12)),
    "transformer": Workload(characters, Transformer, classification, 8, (32, 64)),
    "recurrent": Workload(characters, Recurrent, classification, 8, (32, 64)),
    "autoencoder": Workload(patches, autoencoder, squared_error, 64, (32, 64)),
    # A pretrained model has the one width.
    "fine-tune": Workload(
        lambda: bert()[1], lambda *_: bert()[0], masked_words, 32, (128,)
    ),
}
