"""A small byte-level transformer and its data, for the examples and benchmarks."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Key, PRNGKeyArray, UInt8

VOCABULARY = 256
CONTEXT = 64
BATCH_SIZE = 16
# Plays in the public domain: the first half of "Tiny Shakespeare", which Andrej
# Karpathy put together for char-rnn. Unlike Python's help, it is the same everywhere.
SHAKESPEARE = Path(__file__).with_name("shakespeare.txt")


def linear(layer: eqx.nn.Linear, x: Float[Array, "time a"]) -> Float[Array, "time b"]:
    """`jax.vmap(layer)(x)` for a layer with no bias, but with fewer transposes."""
    return x @ layer.weight.T


def rotate(x: Float[Array, "head time size"]) -> Float[Array, "head time size"]:
    """Rotary positions: turn each pair of features by an angle that grows with time."""
    _, time, size = x.shape
    angles = np.outer(np.arange(time), 1000.0 ** -np.linspace(0, 1, size // 2))
    cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


class Attention(eqx.Module):
    qkv: eqx.nn.Linear
    out: eqx.nn.Linear
    heads: int = eqx.field(static=True)

    def __init__(self, width: int, heads: int, dtype: DTypeLike, key: PRNGKeyArray):
        first, second = jax.random.split(key)
        self.qkv = eqx.nn.Linear(width, 3 * width, False, dtype, key=first)
        self.out = eqx.nn.Linear(width, width, False, dtype, key=second)
        self.heads = heads

    def __call__(self, x: Float[Array, "time width"]) -> Float[Array, "time width"]:
        time = len(x)
        qkv = linear(self.qkv, x).reshape(time, 3, self.heads, -1)
        q, k, v = qkv.transpose(1, 2, 0, 3)
        scores = rotate(q) * q.shape[-1] ** -0.5 @ rotate(k).mT
        scores = jnp.where(np.tri(time, dtype=bool), scores, -jnp.inf)
        weights = jax.nn.softmax(scores.astype(jnp.float32)).astype(x.dtype)
        return linear(self.out, (weights @ v).swapaxes(0, 1).reshape(x.shape))


class Block(eqx.Module):
    attn_norm: eqx.nn.RMSNorm
    attn: Attention
    mlp_norm: eqx.nn.RMSNorm
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, width: int, heads: int, dtype: DTypeLike, key: PRNGKeyArray):
        keys = jax.random.split(key, 3)
        self.attn_norm = eqx.nn.RMSNorm(width, use_bias=False, dtype=dtype)
        self.attn = Attention(width, heads, dtype, keys[0])
        self.mlp_norm = eqx.nn.RMSNorm(width, use_bias=False, dtype=dtype)
        self.up = eqx.nn.Linear(width, 4 * width, False, dtype, key=keys[1])
        self.down = eqx.nn.Linear(4 * width, width, False, dtype, key=keys[2])

    def __call__(self, x: Float[Array, "time width"]) -> Float[Array, "time width"]:
        x += self.attn(jax.vmap(self.attn_norm)(x))
        hidden = linear(self.up, jax.vmap(self.mlp_norm)(x))
        return x + linear(self.down, jax.nn.relu(hidden) ** 2)


class GPT(eqx.Module):
    """Predicts each next byte of one sequence; `jax.vmap` it over a batch."""

    embed: eqx.nn.Embedding
    blocks: list[Block]
    norm: eqx.nn.RMSNorm
    head: eqx.nn.Linear

    def __init__(
        self,
        width: int = 128,
        depth: int = 4,
        heads: int = 4,
        dtype: DTypeLike = jnp.float32,
        *,
        key: PRNGKeyArray,
    ):
        if heads < 1 or width < 1 or width % (2 * heads):
            raise ValueError(
                f"`width` must be a positive multiple of twice `heads`, but got "
                f"width={width} and heads={heads}."
            )
        first, last, *keys = jax.random.split(key, depth + 2)
        table = 0.1 * jax.random.normal(first, (VOCABULARY, width))
        self.embed = eqx.nn.Embedding(weight=table.astype(dtype))
        self.blocks = [Block(width, heads, dtype, key) for key in keys]
        self.norm = eqx.nn.RMSNorm(width, use_bias=False, dtype=dtype)
        self.head = eqx.nn.Linear(width, VOCABULARY, False, dtype, key=last)

    def __call__(self, tokens: Int[Array, " time"]) -> Float[Array, "time 256"]:
        x = jax.vmap(self.embed)(tokens)
        for block in self.blocks:
            x = block(x)
        return linear(self.head, jax.vmap(self.norm)(x)).astype(jnp.float32)


def loss(model: GPT, batch: Int[Array | np.ndarray, "batch time"]) -> Float[Array, ""]:
    """The mean cross-entropy of each next byte, in nats and in float32."""
    batch = jnp.asarray(batch)
    log_probs = jax.nn.log_softmax(jax.vmap(model)(batch[:, :-1]))
    return -jnp.take_along_axis(log_probs, batch[:, 1:, None], axis=-1).mean()


def load_data(
    path: str | os.PathLike | None = None, context: int = CONTEXT
) -> tuple[UInt8[np.ndarray, " train"], UInt8[np.ndarray, " held_out"]]:
    """The bytes of a file, or of Python's help topics, split nine to one."""
    if path is None:
        text = "\n".join(topics.values()).encode()
    else:
        text = Path(path).read_bytes()
    held_out = len(text) // 10
    if held_out <= context:
        raise ValueError(
            f"{path or 'The built-in text'} has {len(text)} bytes, but a context of "
            f"{context} needs at least {10 * (context + 1)}."
        )
    data = np.frombuffer(text, np.uint8)
    return data[:-held_out], data[-held_out:]


def batches(
    data: UInt8[np.ndarray, " size"],
    batch_size: int = BATCH_SIZE,
    context: int = CONTEXT,
    seed: int = 0,
) -> Iterator[Int[np.ndarray, "batch time"]]:
    """Endless batches of random windows, each of `context + 1` bytes."""
    rng = np.random.default_rng(seed)
    windows = np.lib.stride_tricks.sliding_window_view(data, context + 1)
    while True:
        yield windows[rng.integers(len(windows), size=batch_size)].astype(np.int32)


def evaluate(
    model: GPT,
    data: UInt8[np.ndarray, " size"],
    context: int = CONTEXT,
    steps: int = 16,
) -> float:
    """The mean loss on `steps` batches of `data`, the same ones at every call."""
    chosen = itertools.islice(batches(data, context=context), steps)
    return float(np.mean([eqx.filter_jit(loss)(model, batch) for batch in chosen]))


@eqx.filter_jit
def _generate(
    model: GPT,
    window: Int[Array, " time"],
    temperature: float,
    keys: Key[Array, " length"],
) -> Int[Array, " length"]:
    def step(window: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
        noise = temperature * jax.random.gumbel(key, (VOCABULARY,))
        token = jnp.argmax(model(window)[-1] + noise).astype(window.dtype)
        return jnp.append(window[1:], token), token

    return jax.lax.scan(step, window, keys)[1]


def sample(
    model: GPT,
    prompt: str = "The ",
    length: int = 300,
    temperature: float = 0.7,
    context: int = CONTEXT,
    *,
    key: PRNGKeyArray,
) -> str:
    """`prompt` and `length` more bytes, with unprintable characters replaced."""
    window = jnp.array(list(prompt.encode().rjust(context)[-context:]))
    tokens = _generate(model, window, temperature, jax.random.split(key, length))
    text = prompt + bytes(tokens.tolist()).decode(errors="replace")
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)
