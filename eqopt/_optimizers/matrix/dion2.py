import math
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ...extend import (
    AbstractMatrixRule,
    AbstractMatrixState,
    Decay,
    Matrix,
    NonNegative,
    Summary,
)
from .muon import orthogonalize_field
from .orthogonalize import PolarExpress


class Dion2State(AbstractMatrixState):
    """`mu` is each matrix's momentum."""

    mu: Summary


class Dion2(AbstractMatrixRule[Dion2State]):
    r"""A cheaper `Muon`, which orthogonalises and moves only some rows at each step.

    $K$ is the rows of $M$ with the largest sums of absolute values, or its columns if
    there are fewer of those. The other rows do not move, and their momentum does not
    decay.

    $$M \leftarrow M + G, \qquad
    U_K = \sqrt{\text{out} / \text{in}} \cdot \text{orthogonalize}(M_K), \qquad
    M_K \leftarrow \beta M_K$$

    From the Dion2 paper of Ahn et al., arXiv 2512.16928.

    Args:
        learning_rate: The learning rate, as for `Muon` with `scale="spectral"`.
        fraction: The fraction of the rows to update at each step, rounded up.
        decay: The decay rate $\beta$ of the selected rows' momentum.
        weight_decay: Decoupled weight decay, for all rows of the parameters in `mask`.
        orthogonalize: As for `Muon`.
        mask: The parameters that get weight decay; by default the matrices.
        fallback: The optimizer of embeddings, vectors and scalars. By default AdamW at
            0.15 times `learning_rate`.
        views: A dict from selectors to a `View`, which says how to read a parameter as
            matrices, or to `None`, which sends it to the fallback.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> exact = eqopt.ExactPolar()
        >>> opt = eqopt.Dion2(0.5, fraction=0.5, weight_decay=0, orthogonalize=exact)
        >>> w = jnp.diag(jnp.array([1.0, 5.0]))
        >>> print(opt.step(w, w, opt.init(w))[0].diagonal())
        [1.  4.5]
    """

    learning_rate: NonNegative = 0.01
    fraction: float = eqx.field(default=0.25, static=True)
    decay: Decay = 0.95
    weight_decay: NonNegative = 0.01
    orthogonalize: Callable[[Array], Array] = orthogonalize_field(PolarExpress())

    bounds_gradients: ClassVar[bool] = False
    fallback_rate: ClassVar[float] = 0.15
    reads_age: ClassVar[bool] = False

    def __check_init__(self) -> None:
        if not 0 < self.fraction <= 1:
            raise ValueError(
                f"Dion2: `fraction` must be in (0, 1], but got {self.fraction}."
            )

    def _spectral_norm(self, rows: int, columns: int) -> float:
        return math.sqrt(rows / columns)

    def init_matrix(self, zeros: Array) -> Dion2State:
        return Dion2State(zeros)

    def direction(
        self, inputs: tuple[Array, ...], state: Dion2State, matrix: Matrix
    ) -> tuple[Array, Dion2State]:
        mu = state.mu + inputs[0]
        axis = int(mu.shape[0] > mu.shape[1])
        sizes = jnp.abs(lax.stop_gradient(mu)).sum(1 - axis)
        _, top = lax.top_k(sizes, math.ceil(self.fraction * len(sizes)))
        picked = (slice(None), top) if axis else top
        polar = self._spectral_norm(*mu.shape) * self.orthogonalize(mu[picked])
        direction = jnp.zeros_like(mu).at[picked].set(polar)
        return direction, Dion2State(mu.at[picked].set(self.decay * mu[picked]))
