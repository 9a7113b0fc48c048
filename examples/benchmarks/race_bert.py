"""BERT-Tiny's features of masked words in Shakespeare, and its pretrained head.

The model is from Turc et al., *Well-Read Students Learn Better*, arXiv 1908.08962.
It needs `huggingface_hub`, and downloads 18 MB of weights.
"""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file

NAME = "google/bert_uncased_L-2_H-128_A-2"
LAYERS, HEADS = 2, 2
WINDOW, WORDS = 30, 128  # only the most frequent words are predicted


def download(file):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(NAME, file))


def tokenize(text, ids):
    """WordPiece, which takes the longest known piece of a word again and again."""

    @functools.cache
    def pieces(word, prefix=""):
        for end in range(len(word), 0, -1):
            if (piece := prefix + word[:end]) in ids:
                return [ids[piece], *pieces(word[end:], "##")]
        return []

    words = re.findall(r"\w+|\S", text.lower())
    return np.array([piece for word in words for piece in pieces(word)])


def linear(tensors, name, x):
    return x @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]


def norm(tensors, name, x):
    x = jax.nn.standardize(x, epsilon=1e-12)
    return x * tensors[f"{name}.LayerNorm.weight"] + tensors[f"{name}.LayerNorm.bias"]


@jax.jit
def encode(tensors, tokens):
    """The last layer's output for a batch of windows."""
    word, position, segment = (
        tensors[f"bert.embeddings.{kind}_embeddings.weight"]
        for kind in ("word", "position", "token_type")
    )
    x = word[tokens] + position[: tokens.shape[1]] + segment[0]
    x = norm(tensors, "bert.embeddings", x)
    for i in range(LAYERS):
        layer = f"bert.encoder.layer.{i}"

        def add(name, x, hidden):
            return norm(tensors, name, x + linear(tensors, f"{name}.dense", hidden))

        qkv = (
            linear(tensors, f"{layer}.attention.self.{name}", x)
            for name in ("query", "key", "value")
        )
        heads = (y.reshape(*tokens.shape, HEADS, -1) for y in qkv)
        mixed = jax.nn.dot_product_attention(*heads).reshape(x.shape)
        x = add(f"{layer}.attention.output", x, mixed)
        hidden = linear(tensors, f"{layer}.intermediate.dense", x)
        x = add(f"{layer}.output", x, jax.nn.gelu(hidden, approximate=False))
    return x


def predict(head, x):
    x = jax.nn.gelu(linear(head, "transform.dense", x), approximate=False)
    return linear(head, "decoder", norm(head, "transform", x))


def load(text):
    """The head's weights, and the features and labels of masked words, in order."""
    tensors = load_file(download("model.safetensors"))
    vocabulary = download("vocab.txt").read_text(encoding="utf-8").split("\n")
    ids = {piece: i for i, piece in enumerate(vocabulary)}
    tokens = tokenize(text, ids)
    words = np.sort(np.argsort(-np.bincount(tokens), kind="stable")[:WORDS])

    # Each window appears twice, with different words masked.
    windows = tokens[: len(tokens) // WINDOW * WINDOW].reshape(-1, WINDOW).repeat(2, 0)
    is_masked = np.random.default_rng(0).random(windows.shape) < 0.25
    is_masked &= np.isin(windows, words)
    inputs = np.where(is_masked, ids["[MASK]"], windows)
    ends = (0, 0), (ids["[CLS]"], ids["[SEP]"])
    inputs = np.pad(inputs, ((0, 0), (1, 1)), constant_values=ends)
    on_device, features = jax.device_put(tensors), []
    for start in range(0, len(inputs), 256):
        chunk = slice(start, start + 256)
        outputs = np.asarray(encode(on_device, inputs[chunk]))
        features.append(outputs[:, 1:-1][is_masked[chunk]])

    prefix = "cls.predictions."
    head = {k.removeprefix(prefix): x for k, x in tensors.items() if ".transform." in k}
    head["decoder.weight"] = tensors["bert.embeddings.word_embeddings.weight"][words]
    head["decoder.bias"] = tensors[f"{prefix}bias"][words]
    labels = np.searchsorted(words, windows[is_masked])
    return jax.tree.map(jnp.asarray, head), np.concatenate(features), labels
