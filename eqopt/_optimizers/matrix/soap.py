from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from ...extend import (
    Decay,
    Matrix,
    NonNegative,
    Size,
    Summary,
    abs2,
    debias,
    divide,
    ema,
    sqrt,
)
from ._eigenbasis import (
    AbstractEigenRule,
    AbstractEigenState,
    accumulated,
    init_sides,
    renewed,
    rotated,
    unrotated,
)


class SOAPState(AbstractEigenState):
    """`mu` is in the weight's coordinates, and the mean square `nu` in the bases'."""

    nu: Summary


class SOAP(AbstractEigenRule[SOAPState]):
    r"""Adam in the eigenbases of Shampoo's two factors.

    $$L \leftarrow \beta L + (1 - \beta) G G^T, \qquad
    R \leftarrow \beta R + (1 - \beta) G^T G, \qquad
    U = Q_L \, \text{adam}(Q_L^T G Q_R) \, Q_R^T$$

    A matrix's first gradient only sets the eigenvectors $Q_L$ and $Q_R$, and does not
    move it. They then take a step of the power method every `precondition_every` steps.

    From *SOAP: Improving and Stabilizing Shampoo using Adam*, arXiv 2409.11321.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        eps: A small $\epsilon$ that prevents division by zero.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        shampoo_beta: The decay rate $\beta$ of the factors; by default `b2`.
        precondition_every: The number of steps between two decompositions.
        max_precond_dim: The longest axis to precondition. A longer one has no factor,
            and is not rotated.
        mask: The parameters that get weight decay; by default the matrices.
        fallback: The optimizer for embeddings, vectors and scalars; by default AdamW at
            the same learning rate.
        views: A dict from selectors to a `View`, for parameters with an unusual layout.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.SOAP(3e-3, weight_decay=0.01)
    """

    learning_rate: NonNegative
    b1: Decay = 0.95
    b2: Decay = 0.95
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    shampoo_beta: Decay | None = None
    precondition_every: Size = eqx.field(default=10, static=True)
    max_precond_dim: Size = eqx.field(default=10000, static=True)

    scales_like: ClassVar[str | None] = "adam"
    transposable: ClassVar[bool] = True

    def init_matrix(self, zeros: Array) -> SOAPState:
        sides = init_sides(zeros, self.max_precond_dim)
        return SOAPState(zeros, *sides, zeros.real)

    def direction(
        self, inputs: tuple[Array, ...], state: SOAPState, matrix: Matrix
    ) -> tuple[Array, SOAPState]:
        grad, mu = (rotated(x, *state.bases) for x in inputs)
        t = jnp.maximum(matrix.t - 1, 1).astype(state.nu.dtype)
        nu = jnp.where(matrix.t > 1, ema(state.nu, abs2(grad), self.b2), state.nu)
        adam = divide(debias(mu, self.b1, t), sqrt(debias(nu, self.b2, t)) + self.eps)

        decay = self.b2 if self.shampoo_beta is None else self.shampoo_beta
        factors = accumulated(state.factors, inputs[0], inputs[0], decay)
        bases, nu = renewed(factors, state.bases, nu, matrix, self.precondition_every)
        return unrotated(adam, *state.bases), SOAPState(None, factors, bases, nu)
