import math
from collections.abc import Callable
from typing import ClassVar, Literal

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from ...extend import (
    AbstractMatrixRule,
    AbstractMatrixState,
    Decay,
    Leaf,
    Matrix,
    NonNegative,
    Updates,
    abs2,
    ema,
    sqrt,
)
from ._linalg import FADED
from .muon import orthogonalize_field

_AUTO = {"matrix": "spectral", "embedding": "embedding", "vector": "rms"}


class ScionState(AbstractMatrixState):
    """The momentum `mu`, and the state of the `fallback`."""

    mu: Updates


class Scion(AbstractMatrixRule[ScionState]):
    r"""Move each weight towards the best point of a norm ball.

    $$M \leftarrow \beta M + (1 - \beta) G, \qquad
    W \leftarrow (1 - \eta) W - \eta \rho D(M)$$

    | `norm` | $D(M)$ | `"auto"` takes it for |
    |---|---|---|
    | `"spectral"` | $\sqrt{\text{out} / \text{in}}$ `orthogonalize(M)` | matrices |
    | `"embedding"` | each row over its root mean square | embeddings |
    | `"rms"` | the whole over its root mean square | vectors and scalars |
    | `"sign"` | $\text{sign}(M) / \text{in}$ | nothing; it suits an output head |

    For a convolution, "in" counts channels in `"spectral"`, which also divides by the
    kernel's size. A vector is a matrix of one column.

    From *Training Deep Learning Models with Norm-Constrained LMOs*, arXiv 2502.07529.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        momentum: $\beta$, the decay of the average gradient.
        radius: The radius $\rho$ of the norm ball.
        norm: A norm from the table above, or `"auto"`.
        constrained: Whether to apply the factor $1 - \eta$, a weight decay of 1.
        orthogonalize: The method: `NewtonSchulz`, `PolarExpress` or `ExactPolar`.
        mask: The parameters that get the weight decay of `constrained`. By default all,
            normalisation gains too.
        fallback: An optional optimizer for embeddings, vectors and scalars. Without it,
            Scion updates them too.
        views: A dict from selectors to a `View`, for parameters with an unusual layout.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Scion(0.5, radius=4.0, norm="sign")
        >>> w = jnp.ones((2, 2))
        >>> grad = jnp.array([[3.0, -7.0], [-1.0, 2.0]])
        >>> print(opt.step(grad, w, opt.init(w))[0])
        [[-0.5  1.5]
         [ 1.5 -0.5]]
    """

    learning_rate: NonNegative
    momentum: Decay = 0.9
    radius: NonNegative = 1.0
    norm: Literal["auto", "spectral", "embedding", "rms", "sign"] = eqx.field(
        default="auto", static=True
    )
    constrained: bool = eqx.field(default=True, static=True)
    orthogonalize: Callable[[Array], Array] = orthogonalize_field()

    reads_age: ClassVar[bool] = False

    @property
    def weight_decay(self) -> float:
        return float(self.constrained)

    @property
    def kinds(self) -> tuple[str, ...]:
        return tuple(_AUTO) if self.fallback is None else ("matrix",)

    def init_matrix(self, zeros: Array) -> ScionState:
        return ScionState(zeros)

    def accumulate(
        self, grad: Array, state: ScionState, leaf: Leaf
    ) -> tuple[Array | tuple[Array, ...], ScionState]:
        mu, layout = ema(state.mu, grad, self.momentum), leaf.layout
        assert layout is not None
        square = layout.means(abs2(mu))
        match _AUTO[layout.kind] if self.norm == "auto" else self.norm:
            case "spectral":
                return (mu,), ScionState(mu)
            case "sign":
                return self.radius / layout.columns * jnp.sign(mu), ScionState(mu)
            case "embedding":  # a row that has faded beside the others comes to rest
                faded = jnp.finfo(square.dtype).eps ** 2 * square
                square = jnp.maximum(layout.row_means(abs2(mu)), faded)
        return self.radius / jnp.maximum(sqrt(square), FADED) * mu, ScionState(mu)

    def direction(
        self, inputs: tuple[Array, ...], state: ScionState, matrix: Matrix
    ) -> tuple[Array, ScionState]:
        (mu,) = inputs
        scale = math.sqrt(mu.shape[0] / (mu.shape[1] * matrix.kernel))
        return self.radius * scale * self.orthogonalize(mu), state
