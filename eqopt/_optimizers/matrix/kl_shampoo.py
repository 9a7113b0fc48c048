import abc
import dataclasses
from dataclasses import KW_ONLY
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from ...extend import (
    Decay,
    Matrix,
    NonNegative,
    Positive,
    Size,
    Summary,
    abs2,
    divide,
    ema,
    refreshed,
    sqrt,
)
from ._decompositions import orthonormal
from ._eigenbasis import (
    AbstractEigenRule,
    AbstractEigenState,
    Sides,
    accumulated,
    init_sides,
    is_due,
    rotated,
    started,
    unrotated,
)
from ._linalg import unit_peak


class AbstractKLState(AbstractEigenState):
    eigenvalues: Summary


class KLShampooState(AbstractKLState):
    """Each matrix's two `factors`, with their `bases` and estimated `eigenvalues`."""


class KLSOAPState(AbstractKLState):
    """As KL-Shampoo's, with `nu`, the mean square of the rotated gradient."""

    nu: Summary


State = TypeVar("State", bound=AbstractKLState)


def _power_step(factor: Array | None, basis: Array | None) -> Array | None:
    if factor is None or basis is None:
        return None
    return orthonormal(unit_peak(factor) @ basis)


class AbstractKL(AbstractEigenRule[State]):
    eps: eqx.AbstractVar[Any]
    init_eigenvalue: eqx.AbstractVar[Any]

    transposable: ClassVar[bool] = True

    @abc.abstractmethod
    def _factor_decay(self) -> Any:
        """The decay of the factors and of their eigenvalues."""

    @abc.abstractmethod
    def _size(self, square: Array, state: State, t: Array) -> tuple[Array, State]:
        """The rotated momentum's divisor, given the rotated gradient's square."""

    def _init_summaries(self, zeros: Array) -> tuple[Sides, Sides, Sides]:
        dtype = zeros.real.dtype
        values = tuple(jnp.full(n, self.init_eigenvalue, dtype) for n in zeros.shape)
        return *init_sides(zeros, self.max_precond_dim), values

    def direction(
        self, inputs: tuple[Array, ...], state: State, matrix: Matrix
    ) -> tuple[Array, State]:
        (grad, mu), (left, right), (p, q) = inputs, state.bases, inputs[0].shape
        by_left, by_right = rotated(grad, left, None), rotated(grad, None, right)
        square = abs2(rotated(by_left, None, right))
        size, state = self._size(square, state, matrix.t)
        scaled = divide(rotated(mu, left, right), size + self.eps)

        # Each side's statistics are those of the gradient whitened on the other side.
        decay, is_first = self._factor_decay(), matrix.t == 1
        rows, columns = (jnp.where(is_first, 1, 1 / x) for x in state.eigenvalues)
        factors = accumulated(
            state.factors,
            by_right * jnp.sqrt(columns / q),
            by_left * jnp.sqrt(rows / p)[:, None],
            decay,
        )

        def estimate(old: Array, seen: Array) -> Array:
            floor = max(10, min(len(old), 4000)) ** -2
            return jnp.where(is_first, old, jnp.maximum(ema(old, seen, decay), floor))

        seen = (square * columns).mean(1), (square * rows[:, None]).mean(0)
        old = started(factors, state.bases, matrix)
        return unrotated(scaled, left, right), dataclasses.replace(
            state,
            factors=factors,
            bases=refreshed(
                is_due(matrix, self.precondition_every),
                lambda: tuple(map(_power_step, factors, old)),
                old,
            ),
            eigenvalues=tuple(map(estimate, state.eigenvalues, seen)),
        )


class KLShampoo(AbstractKL[KLShampooState]):
    r"""Shampoo with the factors that best fit the gradient's covariance, in KL's sense.

    $$L \leftarrow \beta_2 L + \frac{1 - \beta_2}{\text{in}} G R^{-1} G^T, \qquad
    R \leftarrow \beta_2 R + \frac{1 - \beta_2}{\text{out}} G^T L^{-1} G, \qquad
    U = L^{-1/2} M R^{-1/2}$$

    The powers use eigenvectors that are kept as in `SOAP`, and running estimates of the
    eigenvalues. Those start at `init_eigenvalue` and have an absolute floor, so with
    tiny gradients this becomes SGD with momentum.

    From *Understanding and Improving Shampoo and SOAP via Kullback-Leibler
    Minimization*, arXiv 2509.03378.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: $\beta_2$, the decay of the factors.
        eps: A small $\epsilon$ that prevents division by zero.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        precondition_every: The number of steps between two decompositions.
        init_eigenvalue: Where the estimates of the eigenvalues start.
        mask: The parameters that get weight decay; by default the matrices.
        fallback: The optimizer for embeddings, vectors and scalars; by default AdamW at
            the same learning rate.
        views: A dict from selectors to a `View`, for parameters with an unusual layout.
        max_precond_dim: The longest axis to precondition. A longer one has no factor,
            and is not rotated.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.KLShampoo(3e-3)
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    b2: Decay = 0.98
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    precondition_every: Size = eqx.field(default=10, static=True)
    init_eigenvalue: Positive = 0.1
    _: KW_ONLY
    max_precond_dim: Size = eqx.field(default=10000, static=True)

    def init_matrix(self, zeros: Array) -> KLShampooState:
        return KLShampooState(zeros, *self._init_summaries(zeros))

    def _factor_decay(self) -> Any:
        return self.b2

    def _size(
        self, square: Array, state: KLShampooState, t: Array
    ) -> tuple[Array, KLShampooState]:
        rows, columns = state.eigenvalues
        return jnp.outer(jnp.sqrt(rows), jnp.sqrt(columns)), state


class KLSOAP(AbstractKL[KLSOAPState]):
    r"""Adam, with no bias correction, in the eigenbases of `KLShampoo`'s factors.

    $$V \leftarrow \beta_2 V + (1 - \beta_2) (Q_L^T G Q_R)^2, \qquad
    U = Q_L \frac{Q_L^T M Q_R}{\sqrt{V} + \epsilon} Q_R^T$$

    From the paper of `KLShampoo`.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        eps: A small $\epsilon$ that prevents division by zero.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        precondition_every: The number of steps between two decompositions.
        init_eigenvalue: Where the estimates of the eigenvalues start.
        shampoo_beta: The decay of the factors; by default `b2`.
        mask: The parameters that get weight decay; by default the matrices.
        fallback: The optimizer for embeddings, vectors and scalars; by default AdamW at
            the same learning rate.
        views: A dict from selectors to a `View`, for parameters with an unusual layout.
        max_precond_dim: The longest axis to precondition. A longer one has no factor,
            and is not rotated.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.KLSOAP(3e-3)
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    b2: Decay = 0.98
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    precondition_every: Size = eqx.field(default=10, static=True)
    init_eigenvalue: Positive = 0.1
    shampoo_beta: Decay | None = None
    _: KW_ONLY
    max_precond_dim: Size = eqx.field(default=10000, static=True)

    def init_matrix(self, zeros: Array) -> KLSOAPState:
        return KLSOAPState(zeros, *self._init_summaries(zeros), zeros.real)

    def _factor_decay(self) -> Any:
        return self.b2 if self.shampoo_beta is None else self.shampoo_beta

    def _size(
        self, square: Array, state: KLSOAPState, t: Array
    ) -> tuple[Array, KLSOAPState]:
        nu = jnp.where(t > 1, ema(state.nu, square, self.b2), state.nu)
        return sqrt(nu), dataclasses.replace(state, nu=nu)
