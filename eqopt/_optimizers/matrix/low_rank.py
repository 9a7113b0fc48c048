import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from ...extend import (
    AbstractMatrixState,
    AbstractMatrixWrapper,
    Matrix,
    NonNegative,
    Size,
    Summary,
    abs2,
    divide,
    refreshed,
    sqrt,
)
from ._decompositions import right_vectors
from ._linalg import tall, times_adjoint, unit_peak


class LowRankState(AbstractMatrixState):
    """Each matrix's `basis`, and the fields of `inner`'s state in it."""

    basis: Summary
    moments: Summary


def _leading(grad: Array, old: Array) -> Array:
    """The first right singular vectors, each on the side of the one that it replaces.

    The decomposition picks their signs at will, and the old momentum is kept.
    """
    new = right_vectors(unit_peak(grad))[:, : old.shape[1]]
    overlap = (new.conj() * old).sum(0)
    return new * jnp.where(overlap == 0, 1, divide(overlap, sqrt(abs2(overlap))))


class LowRank(AbstractMatrixWrapper[LowRankState]):
    r"""GaLore: run `inner` on a low-rank projection of each matrix, to save memory.

    $$U = s \cdot \text{inner}(G P) \, P^T$$

    $P$ is the first $r$ right singular vectors of a recent gradient, or the left ones
    if the matrix is wide. `inner`'s state is kept when $P$ is renewed, and its weight
    decay acts on the whole matrix. A gradient of zero does not renew $P$.

    From Zhao et al., *GaLore: Memory-Efficient LLM Training by Gradient Low-Rank
    Projection*, arXiv 2403.03507.

    Args:
        inner: An elementwise rule, such as `AdamW` or `Lion`.
        rank: The rank $r$, which is capped at a matrix's shorter side.
        every: The number of steps between renewals of $P$.
        scale: The factor $s$ on the step.
        mask: The matrices that get weight decay; by default those in the mask of
            `inner`.
        fallback: The optimizer of embeddings, vectors and scalars; by default `inner`.
        views: A dict from selectors to a `View`, which says how to read a parameter as
            matrices, or to `None`, which sends it to the fallback.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.LowRank(eqopt.AdamW(1e-2), rank=8)
        >>> opt.init(jnp.ones((128, 32))).moments["mu"].shape
        (1, 128, 8)
    """

    rank: Size = eqx.field(default=128, static=True)
    every: Size = eqx.field(default=200, static=True)
    scale: NonNegative = 1.0

    def init_matrix(self, zeros: Array) -> LowRankState:
        zeros, _ = tall(zeros)
        basis = jnp.zeros_like(zeros[: zeros.shape[1], : self.rank])
        return LowRankState(basis, self.init_inner(zeros[:, : self.rank]))

    def direction(
        self, inputs: tuple[Array, ...], state: LowRankState, matrix: Matrix
    ) -> tuple[Array, LowRankState]:
        grad, back = tall(inputs[0])
        is_due = ((matrix.t - 1) % self.every == 0) | (state.basis == 0).all()
        is_due &= (grad != 0).any()
        basis = refreshed(is_due, lambda: _leading(grad, state.basis), state.basis)
        small, moments = self.run_inner(grad @ basis, state.moments, matrix)
        direction = back(times_adjoint(self.scale * small, basis))
        return direction, LowRankState(basis, moments)
