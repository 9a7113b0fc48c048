import dataclasses
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from ...extend import Decay, Leaf, Matrix, NonNegative, Size, Summary, abs2, ema, sqrt
from ._eigenbasis import accumulated, init_sides, renewed, rotated, unrotated
from ._linalg import FULL
from .muon import AbstractMuon, MuonState, ShapeScale, orthogonalize_field


class SOAPMuonState(MuonState):
    """As Muon's, with SOAP's `factors` and `bases`, and a mean square in those."""

    factors: Summary
    bases: Summary
    nu: Summary


class SOAPMuon(AbstractMuon[SOAPMuonState]):
    r"""`Muon`, on a momentum that is first evened out in `SOAP`'s eigenbases.

    With $D$ for Muon's Nesterov momentum:

    $$H = Q_L^T D Q_R, \qquad v \leftarrow \beta_2 v + (1 - \beta_2) H^2, \qquad
    U = s \cdot \text{orthogonalize}\left(Q_L \frac{H}{\sqrt{v}} Q_R^T\right)$$

    $Q_L$ and $Q_R$ follow the eigenvectors of the averages of $G G^T$ and $G^T G$. The
    first step, which has none yet, is Muon's.

    From Vyas et al., *SOAP-Muon*, as it runs in modded-nanogpt's optimization track.
    That code also blends $D$ back in for the attention's output matrix; this does not.

    Args:
        learning_rate: The learning rate. Use a little more than for `Muon`.
        momentum: The decay of the momentum.
        b2: $\beta_2$, which is also the decay of the two averages.
        precondition_every: The number of steps between renewals of the bases, each of
            which takes two QR decompositions.
        nesterov: If false, $D$ is the momentum itself.
        weight_decay: Decoupled weight decay, for the parameters in `mask`.
        scale: How $s$ follows from the shape, as for `Muon`.
        orthogonalize: As for `Muon`.
        max_precond_dim: The longest axis to precondition. A longer one is not rotated,
            which saves most of the cost.
        mask: The parameters that get weight decay; by default the matrices.
        fallback: The optimizer of embeddings, vectors and scalars, as for `Muon`.
        views: A dict from selectors to a `View`, which says how to read a parameter as
            matrices, or to `None`, which sends it to the fallback.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.SOAPMuon(0.03, precondition_every=4)
    """

    learning_rate: NonNegative = 0.0375
    momentum: Decay = 0.95
    b2: Decay = 0.9
    precondition_every: Size = eqx.field(default=1, static=True)
    nesterov: bool = eqx.field(default=True, static=True)
    weight_decay: NonNegative = 0.0
    scale: ShapeScale = eqx.field(default="original", static=True)
    orthogonalize: Callable[[Array], Array] = orthogonalize_field()
    max_precond_dim: Size = eqx.field(default=10000, static=True)

    bounds_gradients: ClassVar[bool] = True
    transposable: ClassVar[bool] = True

    def init_matrix(self, zeros: Array) -> SOAPMuonState:
        sides = init_sides(zeros, self.max_precond_dim)
        return SOAPMuonState(zeros, *sides, zeros.real)

    def accumulate(
        self, grad: Array, state: SOAPMuonState, leaf: Leaf
    ) -> tuple[tuple[Array, ...], SOAPMuonState]:
        (ahead,), state = super().accumulate(grad, state, leaf)
        return (grad, ahead), state

    def direction(
        self, inputs: tuple[Array, ...], state: SOAPMuonState, matrix: Matrix
    ) -> tuple[Array, SOAPMuonState]:
        grad, ahead = inputs
        left, right = state.bases
        turned, has_bases = rotated(ahead, left, right), matrix.t > 1
        nu = jnp.where(has_bases, ema(state.nu, abs2(turned), self.b2), state.nu)
        even = unrotated(turned / sqrt(jnp.maximum(nu, 1e-16)), left, right, FULL)
        polar = self.orthogonalize(jnp.where(has_bases, even, ahead))

        factors = accumulated(state.factors, grad, grad, self.b2)
        bases, nu = renewed(factors, state.bases, nu, matrix, self.precondition_every)
        new = dataclasses.replace(state, factors=factors, bases=bases, nu=nu)
        return self._scaled(polar), new
