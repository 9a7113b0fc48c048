"""Fine-tune DistilGPT-2, unfreezing it from the top down, with 8-bit moments.

    python examples/finetune_distilgpt2.py [--text FILE] [--steps 20]

Each layer is stepped inside the backward pass, and the last phase trains every weight.
It needs `huggingface_hub` and `tokenizers>=1`, and downloads 350 MB of weights.
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree
from safetensors.numpy import load_file

import eqopt
from eqopt import select

NAME = "distilbert/distilgpt2"
Tensors = dict[str, np.ndarray]


def layer(empty: eqx.Module, tensors: Tensors, name: str) -> eqx.Module:
    """Fill in a weight and a bias. GPT-2 stores `(in, out)`, Equinox `(out, in)`."""
    arrays = (
        jnp.asarray(tensors[f"{name}.weight"].T),
        jnp.asarray(tensors[f"{name}.bias"]),
    )
    return eqx.tree_at(lambda m: (m.weight, m.bias), empty, arrays)


def linear(tensors: Tensors, name: str) -> eqx.nn.Linear:
    sizes = tensors[f"{name}.weight"].shape
    empty = eqx.filter_eval_shape(eqx.nn.Linear, *sizes, key=jax.random.key(0))
    return layer(empty, tensors, name)


def norm(tensors: Tensors, name: str, config: dict) -> eqx.nn.LayerNorm:
    empty = eqx.nn.LayerNorm(config["n_embd"], config["layer_norm_epsilon"])
    return layer(empty, tensors, name)


class Block(eqx.Module):
    attn_norm: eqx.nn.LayerNorm
    qkv: eqx.nn.Linear
    out: eqx.nn.Linear
    mlp_norm: eqx.nn.LayerNorm
    up: eqx.nn.Linear
    down: eqx.nn.Linear
    heads: int = eqx.field(static=True)

    def __init__(self, tensors: Tensors, name: str, config: dict):
        self.attn_norm = norm(tensors, f"{name}.ln_1", config)
        self.qkv = linear(tensors, f"{name}.attn.c_attn")
        self.out = linear(tensors, f"{name}.attn.c_proj")
        self.mlp_norm = norm(tensors, f"{name}.ln_2", config)
        self.up = linear(tensors, f"{name}.mlp.c_fc")
        self.down = linear(tensors, f"{name}.mlp.c_proj")
        self.heads = config["n_head"]

    def __call__(self, x: Float[Array, "time width"]) -> Float[Array, "time width"]:
        qkv = jax.vmap(self.qkv)(jax.vmap(self.attn_norm)(x))
        q, k, v = qkv.reshape(len(x), 3, self.heads, -1).swapaxes(0, 1)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += jax.vmap(self.out)(mixed.reshape(x.shape))
        hidden = jax.vmap(self.up)(jax.vmap(self.mlp_norm)(x))
        return x + jax.vmap(self.down)(jax.nn.gelu(hidden))


class GPT2(eqx.Module):
    """The head is the token embedding."""

    tokens: eqx.nn.Embedding
    positions: eqx.nn.Embedding
    blocks: list[Block]
    norm: eqx.nn.LayerNorm

    def __init__(self, tensors: Tensors, config: dict):
        tensors = {k.removeprefix("transformer."): x for k, x in tensors.items()}
        self.tokens = eqx.nn.Embedding(weight=jnp.asarray(tensors["wte.weight"]))
        self.positions = eqx.nn.Embedding(weight=jnp.asarray(tensors["wpe.weight"]))
        depth = config["n_layer"]
        self.blocks = [Block(tensors, f"h.{i}", config) for i in range(depth)]
        self.norm = norm(tensors, "ln_f", config)


Batch = Int[Array, "batch time"]
Stream = Float[Array, "batch inputs width"]


def embed(model: GPT2, batch: Batch) -> Stream:
    inputs = batch[:, :-1]
    return model.tokens.weight[inputs] + model.positions.weight[None, : inputs.shape[1]]


def transform(block: Block, x: Stream, batch: Batch) -> Stream:
    return jax.vmap(block)(x)


def cross_entropy(model: GPT2, x: Stream, batch: Batch) -> Float[Array, ""]:
    """The mean for each next token, in nats."""
    logits = jax.vmap(jax.vmap(model.norm))(x) @ model.tokens.weight.T
    log_probs = jax.nn.log_softmax(logits)
    return -jnp.take_along_axis(log_probs, batch[:, 1:, None], axis=-1).mean()


loss = eqopt.Layerwise(select.path("blocks"), embed, transform, cross_entropy)


def pretrained(text: str) -> tuple[GPT2, Int[np.ndarray, " tokens"]]:
    """The published model, and `text` in its tokens."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    config = json.loads(Path(hf_hub_download(NAME, "config.json")).read_text())
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    model = GPT2(load_file(hf_hub_download(NAME, "model.safetensors")), config)
    return model, np.array(tokenizer.compile().encode(text).ids, np.int32)


def windows(ids: np.ndarray, batch_size: int, context: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    every = np.lib.stride_tricks.sliding_window_view(ids, context + 1)
    while True:
        yield every[rng.integers(len(every), size=batch_size)]


def finetune(
    model: GPT2,
    ids: Int[np.ndarray, " tokens"],
    steps: int,
    batch_size: int,
    context: int,
    rate: float,
) -> tuple[GPT2, PyTree, list[float]]:
    """Train the top block, then half of the blocks, then all weights: `steps` each.

    Returns the model, the last state, and the held-out loss before and after each.
    """
    split, depth = len(ids) * 9 // 10, len(model.blocks)
    if not context < len(ids) - split or context > model.positions.num_embeddings:
        raise ValueError(f"A context of {context} is too long for this text or model.")
    batches = windows(ids[:split], batch_size, context)
    held_out = list(itertools.islice(windows(ids[split:], batch_size, context), 4))

    def evaluate(model: GPT2) -> float:
        return float(np.mean([eqx.filter_jit(loss)(model, x) for x in held_out]))

    # One schedule spans the three phases, since `migrate` keeps the count.
    schedule = eqopt.schedules.WarmupCosine(rate, steps // 4, 3 * steps)
    adamw = eqopt.AdamW(schedule, weight_decay=0.01, mask=select.matrices)
    base = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), eqopt.CompressState(adamw, "int8"))

    state, losses = None, [evaluate(model)]
    print(f"pretrained: held-out loss {losses[0]:.3f}")

    def top(n: int) -> eqopt.Freeze:
        return eqopt.Freeze(base, ~(select.path("blocks")[-n:] | select.path("norm")))

    phases = {"the top block": top(1), "half": top(depth - depth // 2), "all": base}
    for name, opt in phases.items():
        fresh = opt.init(model)
        state = fresh if state is None else eqopt.migrate(state, fresh)
        model, state, _ = eqopt.fit(
            loss, model, opt, batches, steps=steps, state=state, in_backward=True
        )
        losses.append(evaluate(model))
        print(f"{name}: held-out loss {losses[-1]:.3f}")
    for name, in_backward in ("ordinary", False), ("in backward", True):
        memory = eqopt.step_memory(
            loss, base, model, held_out[0], in_backward=in_backward
        )
        print(f"all weights, {name}: {memory}")
    return model, state, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="by default, Python's help topics")
    parser.add_argument("--steps", type=int, default=20, help="for each of 3 phases")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--rate", type=float, default=2e-4)
    args = parser.parse_args()
    text = args.text.read_text("utf-8") if args.text else "\n".join(topics.values())
    finetune(*pretrained(text), args.steps, args.batch_size, args.context, args.rate)


if __name__ == "__main__":
    main()
