"""Tell trained weights from fresh ones, by their singular values.

Training gives a matrix a few large singular values. The *concentration* of an $m × n$
matrix is $Σσ⁴ / (Σσ²)²$ over $1/m + 1/n$, which is what independent entries give. It is
1 for a random matrix of any distribution and scale, and less for an orthogonal one. In
BERT-Tiny, DistilGPT2, ResNet-18 and DINOv2-small the median is 1.3 to 2.3. The matrices
vote, since a fresh model may have sinusoidal embeddings, and a trained one a new head.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .._numerics.devices import automatically, mesh_of
from .._typing import PyTree
from ..extend import Layout, abs2, by_layer, divide, each

_TRAINED = 1.15
_SHORTEST = 32  # a random matrix with a shorter side may reach that by chance
_LONGEST = 1024  # a corner is enough


def _vote(weight: Array, layout: Layout) -> Array:
    """1 if this layer is trained, -1 if it is fresh, and 0 if it is a constant."""
    x = layout.to_matrices(weight)[0, :_LONGEST, :_LONGEST]
    x = divide(x, abs(x).max().astype(x.dtype))
    x -= x.mean()
    power = abs2(x).sum()
    concentration = abs2(x.conj().T @ x).sum() / power**2 / sum(1 / n for n in x.shape)
    return jnp.where(power > 1e-3, jnp.where(concentration > _TRAINED, 1, -1), 0)


@eqx.filter_jit  # so that it is traced once for each shape
def _votes(weight: Array, is_asked: Array, layout: Layout) -> Array:
    def count(weight: Array, is_asked: Array) -> Array:
        votes = by_layer(lambda w: _vote(w, layout.one_layer()), layout)(weight)
        return jnp.where(is_asked, votes, 0).sum(dtype=jnp.int32)

    weight = lax.stop_gradient(weight)
    return automatically(count, jnp.int32(0), mesh_of(weight))(weight, is_asked)


def is_pretrained(weights: PyTree, asked: PyTree, layouts: PyTree) -> Bool[Array, ""]:
    """Whether most of the layers for which `asked` holds have been trained."""

    def votes(is_asked: Array, weight: Array, layout: Any) -> Array | None:
        is_large = min(layout.rows, layout.columns) >= _SHORTEST
        can_vote = is_large and layout.kind in ("matrix", "embedding")
        return _votes(weight, is_asked, layout) if can_vote else None

    counts = jax.tree.leaves(each(votes, asked, weights, layouts))
    return jnp.greater(sum(counts), 0)
