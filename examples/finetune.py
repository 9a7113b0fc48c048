"""Fine-tune on a new task: frozen low layers, and a rate for each other group."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import eqopt
from eqopt import select

Batch = tuple[Float[Array, "batch 2"], Float[Array, "batch outputs"]]


def loss(model: eqx.nn.MLP, batch: Batch) -> Float[Array, ""]:
    x, y = batch
    return jnp.mean((jax.vmap(model)(x) - y) ** 2)


def main(steps: int = 500) -> tuple[eqx.nn.MLP, eqx.nn.MLP, dict]:
    data_key, model_key, head_key = jax.random.split(jax.random.key(0), 3)
    x = jax.random.normal(data_key, (256, 2))
    model = eqx.nn.MLP(2, 2, 32, 3, key=model_key)
    pretrained, _, _ = eqopt.fit(
        loss, model, eqopt.Adam(1e-2), [(x, jnp.sin(x))] * steps
    )

    head = eqx.nn.Linear(32, 1, key=head_key)
    model = eqx.tree_at(lambda m: m.layers[-1], pretrained, head)
    opt = eqopt.Route(
        (select.path("layers.[01]"), None),
        (select.where(lambda m: m.layers[-1]), eqopt.AdamW(1e-2)),
        default=eqopt.AdamW(1e-3, weight_decay=0.1, mask=select.matrices),
    )
    print(eqopt.describe(opt, model))
    batch = x, jnp.sin(x).sum(axis=1, keepdims=True)
    tuned, _, history = eqopt.fit(loss, model, opt, [batch] * steps)
    return pretrained, tuned, history


if __name__ == "__main__":
    main()
