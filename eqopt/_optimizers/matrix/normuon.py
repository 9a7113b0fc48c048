import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import ClassVar, Literal

import equinox as eqx
from jaxtyping import Array

from ...extend import Decay, Matrix, NonNegative, Summary, abs2, divide, ema, norm, sqrt
from .muon import AbstractMuon, MuonState, ShapeScale, orthogonalize_field


class NorMuonState(MuonState):
    """As Muon's, with `nu`, the mean square of each orthogonalised row or column."""

    nu: Summary


class NorMuon(AbstractMuon[NorMuonState]):
    r"""`Muon`, with the steps of a matrix's neurons evened out.

    With $O$ for Muon's orthogonalised momentum, and one $v$ for each row:

    $$v \leftarrow \beta_2 v + (1 - \beta_2) \, \text{mean}_\text{in}(O^2), \qquad
    N = \frac{O}{\sqrt{v} + \epsilon}, \qquad
    U = s \frac{\|O\|_F}{\|N\|_F + \epsilon} N$$

    From the NorMuon paper, arXiv 2510.05491.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        momentum: The decay of the average gradient.
        b2: $\beta_2$, the decay of $v$.
        eps: A small $\epsilon$ that prevents division by zero.
        nesterov: Whether to use Nesterov's momentum, which looks a step ahead.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        scale: How $s$ follows from the shape, as for `Muon`.
        orthogonalize: The method: `NewtonSchulz`, `PolarExpress` or `ExactPolar`.
        mask: The parameters that get weight decay; by default the matrices.
        fallback: For embeddings, vectors and scalars, as for `Muon`.
        views: A dict from selectors to a `View`, for parameters with an unusual layout.
        statistics: With `"longer"`, a wide matrix has a $v$ for each column instead, as
            in nanochat. Its rows are nearly even already.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.NorMuon(0.02, weight_decay=0.01)
    """

    learning_rate: NonNegative
    momentum: Decay = 0.95
    b2: Decay = 0.95
    eps: NonNegative = 1e-10
    nesterov: bool = eqx.field(default=True, static=True)
    weight_decay: NonNegative = 0.0
    scale: ShapeScale = eqx.field(default="original", static=True)
    orthogonalize: Callable[[Array], Array] = orthogonalize_field()
    _: KW_ONLY
    statistics: Literal["rows", "longer"] = eqx.field(default="rows", static=True)

    reads_age: ClassVar[bool] = False

    def _mean_square(self, x: Array) -> Array:
        by_column = self.statistics == "longer" and x.shape[0] < x.shape[1]
        return abs2(x).mean(0 if by_column else 1, keepdims=True)

    def init_matrix(self, zeros: Array) -> NorMuonState:
        return NorMuonState(zeros, self._mean_square(zeros))

    def direction(
        self, inputs: tuple[Array, ...], state: NorMuonState, matrix: Matrix
    ) -> tuple[Array, NorMuonState]:
        polar = self.orthogonalize(*inputs)
        nu = ema(state.nu, self._mean_square(polar), self.b2)
        even = divide(polar, sqrt(nu) + self.eps)
        even *= divide(norm(polar), norm(even) + self.eps)
        return self._scaled(even), dataclasses.replace(state, nu=nu)
