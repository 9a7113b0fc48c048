import dataclasses
import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ...extend import (
    AbstractMatrixRule,
    AbstractMatrixState,
    Decay,
    Fraction,
    Leaf,
    Matrix,
    NonNegative,
    Positive,
    Random,
    Size,
    Summary,
    Updates,
    abs2,
    debias,
    divide,
    ema,
    norm,
    refreshed,
    sqrt,
)
from ._linalg import FAST, adjoint, peak, times, times_adjoint


class KronState(AbstractMatrixState):
    """Each matrix's two `factors`, and the steps that it has `waited` since their fit.

    A diagonal factor is kept as a vector.
    """

    mu: Updates
    factors: Summary
    waited: Summary
    key: Random = None


def _times(left: Array, x: Array, right: Array) -> Array:
    """`left @ x @ right.T`."""
    x = left @ x if left.ndim == 2 else left[:, None] * x
    return times_adjoint(x, right) if right.ndim == 2 else x * right


def _whitened(left: Array, x: Array, right: Array) -> Array:
    """`left.T @ left @ x @ right.T @ right`, multiplied in the cheapest order."""
    if left.ndim == 2:
        x = jnp.einsum("ai,aj,jk->ik", left.conj(), left, x)
    else:
        x = abs2(left)[:, None] * x
    if right.ndim == 2:
        return jnp.einsum("ij,aj,ak->ik", x, right.conj(), right)
    return x * abs2(right)


def _solved(left: Array, x: Array, right: Array) -> Array:
    """`inv(left).T @ x @ inv(right)`."""
    solve = lax.linalg.triangular_solve
    x = solve(right, x) if right.ndim == 2 else x / right
    return adjoint(solve(left, adjoint(x))) if left.ndim == 2 else x / left[:, None]


def _norm_bound(x: Array) -> Array:
    """A lower bound on the spectral norm, from one step of the power method."""
    scale = peak(x)
    x = x * (1 / scale)
    probe = x @ x[:, abs2(x).sum(0).argmax()]
    return scale * divide(sqrt(abs2(x @ probe).sum()), sqrt(abs2(probe).sum()))


def _fitted(factor: Array, a: Array, b: Array, rate: Any) -> Array:
    """A step towards the factor that gives the rows of `a` and `b` equal covariance."""
    if factor.ndim == 1:
        s, t = abs2(a).sum(1), abs2(b).sum(1)
        return factor - divide(rate, (s + t).max()) * factor * (s - t)
    s, t = times_adjoint(a, a, FAST), times_adjoint(b, b, FAST)
    step = divide(rate, _norm_bound(s + t)) * jnp.triu(s - t)
    return factor - times(step, factor, FAST)


class Kron(AbstractMatrixRule[KronState]):
    r"""Whiten the momentum with two triangular factors, fitted as training goes.

    $$U = Q_L^T Q_L \hat{M} Q_R^T Q_R, \qquad
    U \leftarrow U \min(1, 1.1 / \text{rms}(U))$$

    A fit draws a standard normal $V$, and takes a gradient step on
    $\|Q_L \hat{M} Q_R^T\|_F^2 + \|Q_L^{-T} V Q_R^{-1}\|_F^2$. Each fit changes the
    factors by a bounded ratio, so small gradients give small steps at first.

    From *Preconditioned Stochastic Gradient Descent*, arXiv 1512.04202.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        precond_lr: The learning rate with which the preconditioner is fitted.
        precond_init_scale: The factors start at its square root times the identity.
        update_probability: The fraction of steps that update the preconditioner, at a
            fixed interval. By default 1 for 500 steps, then falling to 0.03 over 3,500
            more.
        max_precond_dim: The longest axis with a triangular factor. A longer one has a
            diagonal factor.
        seed: The seed of $V$, unless `init` is given a key.
        mask: The parameters that get weight decay; by default the matrices.
        fallback: The optimizer for embeddings, vectors and scalars; by default AdamW at
            the same learning rate.
        views: A dict from selectors to a `View`, for parameters with an unusual layout.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Kron(1e-3, weight_decay=0.1)
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    weight_decay: NonNegative = 0.0
    precond_lr: Fraction = 0.1
    precond_init_scale: Positive = 1.0
    update_probability: Fraction | None = None
    max_precond_dim: Size = eqx.field(default=8192, static=True)
    seed: int = eqx.field(default=0, static=True)

    transposable: ClassVar[bool] = True

    def init_matrix(self, zeros: Array) -> KronState:
        def factor(n: int) -> Array:
            diagonal = jnp.full(n, self.precond_init_scale**0.5, zeros.real.dtype)
            is_full = 1 < n <= self.max_precond_dim
            return jnp.diag(diagonal).astype(zeros.dtype) if is_full else diagonal

        return KronState(zeros, tuple(map(factor, zeros.shape)), jnp.int32(0))

    def accumulate(
        self, grad: Array, state: KronState, leaf: Leaf
    ) -> tuple[tuple[Array, ...], KronState]:
        mu = ema(state.mu, grad, self.b1)
        return (mu,), dataclasses.replace(state, mu=mu)

    def _fit(self, mean: Array, factors: tuple[Array, Array], key: Array) -> Any:
        left, right = factors
        noise = jax.random.normal(key, mean.shape, mean.dtype)
        a = _times(left, mean + 2**-11.5 * jnp.abs(mean).mean() * noise, right)
        b = _solved(left, noise, right)
        scale = 1 / peak(a, b)  # which cancels, and keeps their squares in range
        a, b = a * scale, b * scale
        left = _fitted(left, a, b, self.precond_lr)
        right = _fitted(right, adjoint(a), adjoint(b), self.precond_lr)
        balance = jnp.sqrt(peak(right) / peak(left))
        # Fitted to a momentum that is all but zero, the factors would grow without end.
        has_signal = abs2(mean).sum() > 0
        return jax.tree.map(
            lambda new, old: jnp.where(has_signal, new, old),
            (left * balance, right / balance),
            factors,
        )

    def direction(
        self, inputs: tuple[Array, ...], state: KronState, matrix: Matrix
    ) -> tuple[Array, KronState]:
        (mu,), share = inputs, self.update_probability
        t = matrix.t.astype(mu.real.dtype)
        if share is None:
            share = jnp.clip(jnp.exp(-0.001 * (matrix.t - 501)), 0.03, 1)
        is_due = state.waited + 1 >= 1 / jnp.asarray(share)

        def fit() -> Any:
            return self._fit(debias(mu, self.b1, t), state.factors, matrix.key)

        factors = left, right = refreshed(is_due, fit, state.factors)
        scale = peak(mu)
        direction = _whitened(left, mu * (1 / scale), right)
        rms = norm(direction) / math.sqrt(mu.size)
        direction *= 1 / jnp.maximum(1 / debias(scale, self.b1, t), rms / 1.1)
        waited = jnp.where(is_due, 0, state.waited + 1)
        return direction, KronState(None, factors, waited)
