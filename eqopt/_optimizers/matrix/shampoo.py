import dataclasses
import itertools
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._typing import PyTree
from ...extend import (
    AbstractMatrixRule,
    AbstractMatrixState,
    Decay,
    Leaf,
    Matrix,
    NonNegative,
    Size,
    Summary,
    Updates,
    abs2,
    cast_like,
    debias,
    divide,
    ema,
    norm,
    refreshed,
)
from .._formulas import divide_by_root
from ._decompositions import inverse_fourth_root
from ._eigenbasis import accumulated
from ._linalg import peak


class ShampooState(AbstractMatrixState):
    """Adam's `mu` and `nu`, and each block's two `factors` and their inverse `roots`.

    A leaf has a pair of each for every shape of block, of which there are up to four.
    """

    mu: Updates
    nu: PyTree
    factors: Summary
    roots: Summary


class _Span(NamedTuple):
    """A stretch of one axis that is cut into pieces of one `size`."""

    place: slice
    size: int


def _spans(n: int, size: int) -> list[_Span]:
    edge = n - n % size
    spans = _Span(slice(0, edge), size), _Span(slice(edge, n), n - edge)
    return [span for span in spans if span.place.start < span.place.stop]


def _to_blocks(x: Array, size: int) -> list[Array]:
    """A stack of blocks for each shape of block."""
    stacks = []
    for rows, columns in itertools.product(*(_spans(n, size) for n in x.shape)):
        part, shape = x[rows.place, columns.place], (rows.size, columns.size)
        grid = part.reshape(len(part) // rows.size, rows.size, -1, columns.size)
        stacks.append(grid.swapaxes(1, 2).reshape(-1, *shape))
    return stacks


def _from_blocks(stacks: list[Array], shape: tuple[int, ...], size: int) -> Array:
    def part(stack: Array, rows: _Span) -> Array:
        height = rows.place.stop - rows.place.start
        grid = stack.reshape(height // rows.size, -1, *stack.shape[1:])
        return grid.swapaxes(1, 2).reshape(height, -1)

    (down, across), remaining = (_spans(n, size) for n in shape), iter(stacks)
    return jnp.block([[part(next(remaining), rows) for _ in across] for rows in down])


class Shampoo(AbstractMatrixRule[ShampooState]):
    r"""Precondition each block of a matrix from both sides.

    $$L \leftarrow \beta_2 L + (1 - \beta_2) G G^T, \qquad
    R \leftarrow \beta_2 R + (1 - \beta_2) G^T G, \qquad
    U = \hat{L}^{-1/4} \hat{M} \hat{R}^{-1/4}$$

    Hats correct the bias. The roots are computed every `precondition_every` steps, and
    until the first time the direction is Adam's.

    From *Scalable Second-Order Optimization for Deep Learning*, arXiv 2002.09018, in
    the variant of arXiv 2309.06497.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: $\beta_2$, the decay of the factors.
        eps: The $\epsilon$ of the Adam direction.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        matrix_eps: Added to the factors' eigenvalues. It may be 0, since the
            eigenvalues are first raised to the rounding error of the largest.
        precondition_every: The number of steps between two decompositions.
        block_size: Both axes are cut into pieces this long, the last one shorter.
        graft: Give each block's direction the norm of Adam's, so that AdamW's learning
            rate is a good start.
        mask: The parameters that get weight decay; by default the matrices.
        fallback: The optimizer for embeddings, vectors and scalars; by default AdamW at
            the same learning rate.
        views: A dict from selectors to a `View`, for parameters with an unusual layout.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Shampoo(3e-3, b2=0.95, block_size=512)
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    matrix_eps: NonNegative = 0.0
    precondition_every: Size = eqx.field(default=10, static=True)
    block_size: Size = eqx.field(default=1024, static=True)
    graft: bool = eqx.field(default=True, static=True)

    transposable: ClassVar[bool] = True

    def init_matrix(self, zeros: Array) -> ShampooState:
        def eyes(block: Array) -> tuple[Array, ...]:
            return tuple(jnp.eye(n, dtype=block.dtype) for n in block.shape)

        roots = tuple(map(jax.vmap(eyes), _to_blocks(zeros, self.block_size)))
        return ShampooState(
            zeros, zeros.real, jax.tree.map(jnp.zeros_like, roots), roots
        )

    def accumulate(
        self, grad: Array, state: ShampooState, leaf: Leaf
    ) -> tuple[tuple[Array, ...], ShampooState]:
        mu, nu = ema(state.mu, grad, self.b1), ema(state.nu, abs2(grad), self.b2)
        mean = debias(mu, self.b1, leaf.t)
        adam = divide_by_root(mean, debias(nu, self.b2, leaf.t), self.eps)
        return (grad, mean, adam), dataclasses.replace(state, mu=mu, nu=nu)

    def direction(
        self, inputs: tuple[Array, ...], state: ShampooState, matrix: Matrix
    ) -> tuple[Array, ShampooState]:
        def root(factor: Array) -> Array:
            factor = debias(factor, self.b2, matrix.t.astype(factor.real.dtype))
            size = peak(factor)
            eps = cast_like(self.matrix_eps / size, size)
            return inverse_fourth_root(factor * (1 / size), eps) * size**-0.25

        def block(grad: Array, mean: Array, adam: Array, factors: Any, old: Any) -> Any:
            factors = accumulated(factors, grad, grad, self.b2)
            is_due = matrix.t % self.precondition_every == 0
            roots = refreshed(is_due, lambda: jax.tree.map(root, factors), old)
            direction = roots[0] @ mean @ roots[1]
            if self.graft:
                direction *= divide(norm(adam), norm(direction))
            is_early = matrix.t < self.precondition_every
            return jnp.where(is_early, adam, direction), factors, roots

        stacks = (_to_blocks(x, self.block_size) for x in inputs)
        results = map(jax.vmap(block), *stacks, state.factors, state.roots)
        directions, factors, roots = zip(*results, strict=True)
        direction = _from_blocks([*directions], inputs[0].shape, self.block_size)
        return direction, ShampooState(None, None, factors, roots)
