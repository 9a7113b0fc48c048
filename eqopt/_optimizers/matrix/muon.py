import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

import equinox as eqx
from jaxtyping import Array

from ...extend import (
    AbstractMatrixRule,
    AbstractMatrixState,
    Decay,
    Leaf,
    Matrix,
    NonNegative,
    Updates,
    ema,
)
from .orthogonalize import NewtonSchulz

ShapeScale: TypeAlias = Literal["original", "match_adamw", "spectral"]


def orthogonalize_field(default: Any = None) -> Any:
    def convert(fn: Any) -> Any:
        if isinstance(fn, type):
            raise TypeError(
                f"`orthogonalize` is the class {fn.__name__}; pass an instance, "
                f"{fn.__name__}()."
            )
        return fn

    return eqx.field(default=default or NewtonSchulz(), converter=convert)


class MuonState(AbstractMatrixState):
    """The momentum `mu` of the matrices, and the state of the `fallback`."""

    mu: Updates


State = TypeVar("State", bound=MuonState)


class AbstractMuon(AbstractMatrixRule[State]):
    momentum: eqx.AbstractVar[Any]
    nesterov: eqx.AbstractVar[bool]
    scale: eqx.AbstractVar[ShapeScale]

    bounds_gradients: ClassVar[bool] = False

    @property
    def fallback_rate(self) -> float:
        # The ratio of the other scales to "match_adamw" at a width of about 1000.
        return 1.0 if self.scale == "match_adamw" else 0.15

    def accumulate(
        self, grad: Array, state: State, leaf: Leaf
    ) -> tuple[tuple[Array, ...], State]:
        mu = ema(state.mu, grad, self.momentum)
        ahead = ema(mu, grad, self.momentum) if self.nesterov else mu
        return (ahead,), dataclasses.replace(state, mu=mu)

    def _spectral_norm(self, rows: int, columns: int) -> float:
        match self.scale:
            case "original":
                return math.sqrt(max(1, rows / columns))
            case "match_adamw":
                return 0.2 * math.sqrt(max(rows, columns))
            case "spectral":
                return math.sqrt(rows / columns)

    def _scaled(self, x: Array) -> Array:
        return self._spectral_norm(*x.shape) * x


class Muon(AbstractMuon[MuonState]):
    r"""Step along the orthogonalised momentum of each matrix.

    $$M \leftarrow \beta M + (1 - \beta) G, \qquad
    U = s \cdot \text{orthogonalize}(\beta M + (1 - \beta) G)$$

    From Keller Jordan's post on Muon. `"match_adamw"` is from *Muon is Scalable for LLM
    Training*, arXiv 2502.16982.

    Args:
        learning_rate: The learning rate: about 0.02, or the same as for AdamW with
            `scale="match_adamw"`.
        momentum: The momentum $\beta$.
        nesterov: Whether to use Nesterov's momentum. If false, $M$ itself is
            orthogonalised.
        weight_decay: Decoupled weight decay, for the parameters in `mask`.
        scale: How the step is scaled for a matrix's shape: $s$ is
            $\sqrt{\max(1, \text{out} / \text{in})}$ for `"original"`,
            $0.2 \sqrt{\max(\text{out}, \text{in})}$ for `"match_adamw"`, and
            $\sqrt{\text{out} / \text{in}}$ for `"spectral"`.
        orthogonalize: `NewtonSchulz`, `PolarExpress`, `ExactPolar`, or any function of
            one matrix.
        mask: The parameters that get weight decay; by default the matrices.
        fallback: The optimizer of embeddings, vectors and scalars. By default AdamW at
            0.15 times `learning_rate`, or with `"match_adamw"` at that rate itself.
        views: A dict from selectors to a `View`, which says how to read a parameter as
            matrices, or to `None`, which sends it to the fallback.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Muon(0.1, orthogonalize=eqopt.ExactPolar())
        >>> w = jnp.diag(jnp.array([1.0, 5.0]))
        >>> print(opt.step(w, w, opt.init(w))[0].diagonal())
        [0.9 4.9]
    """

    learning_rate: NonNegative
    momentum: Decay = 0.95
    nesterov: bool = eqx.field(default=True, static=True)
    weight_decay: NonNegative = 0.0
    scale: ShapeScale = eqx.field(default="original", static=True)
    orthogonalize: Callable[[Array], Array] = orthogonalize_field()

    reads_age: ClassVar[bool] = False
    transposable: ClassVar[bool] = True

    def init_matrix(self, zeros: Array) -> MuonState:
        return MuonState(zeros)

    def direction(
        self, inputs: tuple[Array, ...], state: MuonState, matrix: Matrix
    ) -> tuple[Array, MuonState]:
        return self._scaled(self.orthogonalize(*inputs)), state
