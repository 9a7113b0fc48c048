import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ...extend import (
    AbstractMatrixRule,
    AbstractMatrixState,
    Decay,
    Matrix,
    NonNegative,
    Random,
    Size,
    Summary,
    abs2,
    debias,
    divide,
    ema,
    norm,
    sqrt,
)
from ._linalg import tall


class APOLLOState(AbstractMatrixState):
    """Adam's moments of the projected gradients.

    Attributes:
        size: The norm of each matrix's last scaled gradient.
        draw: The seed of its projection, which is not stored.
    """

    mu: Summary
    nu: Summary
    size: Summary
    draw: Summary
    key: Random = None


class APOLLO(AbstractMatrixRule[APOLLOState]):
    r"""Scale each row of the gradient as Adam would, judging by a random sketch of it.

    $P$ is normal with variance $1 / r$, and $m$ and $v$ are the moments of $R = G P$:

    $$A = \frac{m}{\sqrt{v} + \epsilon}, \qquad
    Y_i = \frac{\|A_i\|}{\|R_i\|} G_i, \qquad
    U = \sqrt{s} \frac{\sqrt{1 - \beta_2^t}}{1 - \beta_1^t} Y$$

    The norm of $Y$ may grow by 1% a step, unless it was zero. A wide matrix is scaled
    by columns instead. The state is $2 r$ numbers for each row.

    From Zhu et al., *APOLLO: SGD-like Memory, AdamW-level Performance*,
    arXiv 2412.05270.

    Args:
        learning_rate: The learning rate. About 0.01 is typical.
        rank: The rank $r$ of the projection. A quarter of the model's width is usual.
        every: The number of steps after which $P$ is drawn anew.
        scale: The factor $s$, whose square root scales the step.
        b1: The decay rate $\beta_1$ of $m$.
        b2: The decay rate $\beta_2$ of $v$.
        eps: A small $\epsilon$ that prevents division by zero.
        weight_decay: Decoupled weight decay, for the parameters in `mask`.
        mini: Whether to take one ratio for the whole matrix. That is APOLLO-Mini, which
            has `rank=1` and a `scale` of about a quarter of the width.
        seed: The seed of the projection $P$, unless `init` is given a key.
        mask: The parameters that get weight decay; by default the matrices.
        fallback: The optimizer for embeddings, vectors and scalars; by default AdamW at
            the same learning rate.
        views: A dict from selectors to a `View`, which says how to read a parameter as
            matrices, or to `None`, which sends it to the fallback.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> eqopt.APOLLO(0.01, rank=8).init(jnp.ones((32, 128))).mu.shape
        (1, 128, 8)
    """

    learning_rate: NonNegative
    rank: Size = eqx.field(static=True)
    every: Size = eqx.field(default=200, static=True)
    scale: NonNegative = 1.0
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-6
    weight_decay: NonNegative = 0.0
    mini: bool = eqx.field(default=False, static=True)
    seed: int = eqx.field(default=0, static=True)

    def init_matrix(self, zeros: Array) -> APOLLOState:
        mu = jnp.zeros((max(zeros.shape), self.rank), zeros.dtype)
        return APOLLOState(mu, mu.real, mu.real.sum(), jnp.zeros((), jnp.uint32))

    def direction(
        self, inputs: tuple[Array, ...], state: APOLLOState, matrix: Matrix
    ) -> tuple[Array, APOLLOState]:
        def sizes(x: Array) -> Array:
            return sqrt(abs2(x).sum(None if self.mini else 1, keepdims=True))

        (grad, back), dtype = tall(inputs[0]), state.nu.dtype
        fresh = jax.random.bits(matrix.key, (), jnp.uint32)
        draw = jnp.where((matrix.t - 1) % self.every == 0, fresh, state.draw)
        normal = jax.random.normal(jax.random.key(draw), (grad.shape[1], self.rank))
        sketch = grad @ normal.astype(grad.dtype) * self.rank**-0.5

        mu, nu = ema(state.mu, sketch, self.b1), ema(state.nu, abs2(sketch), self.b2)
        adam = divide(mu, sqrt(nu) + self.eps)
        scaled = grad * (sizes(adam) / (sizes(sketch) + 1e-8))
        size = norm(scaled)
        allowed = jnp.where(state.size > 0, jnp.minimum(size, 1.01 * state.size), size)
        t = matrix.t.astype(dtype)
        gain = sqrt(self.scale / debias(jnp.ones_like(t), self.b2, t))
        unbiased = debias(gain, self.b1, t)
        direction = back(scaled * (divide(allowed, size) * unbiased))
        return direction, APOLLOState(mu, nu, allowed, draw)
