import jax.numpy as jnp
from jaxtyping import Array

from .._transforms.trust_ratio import trust_ratio
from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractRule,
    Decay,
    Leaf,
    Mask,
    NonNegative,
    Step,
    mask_field,
)
from ._formulas import coupled, stored
from .adam import adam


class LAMBState(AbstractCountedState):
    """The averages of the gradient, `mu`, and of its square, `nu`."""

    mu: PyTree
    nu: PyTree


class LAMB(AbstractRule[LAMBState]):
    r"""`AdamW` with each parameter's step scaled to that parameter's norm.

    With Adam's direction $a$:

    $$w \leftarrow w - \eta \frac{\|w\|}{\|a + \lambda w\|} (a + \lambda w)$$

    Where a norm is zero, the ratio is 1.

    From You et al., *Large Batch Optimization for Deep Learning: Training BERT in 76
    minutes*, arXiv 1904.00962.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        eps: A small $\epsilon$ that prevents division by zero.
        eps_root: A small $\epsilon_\text{root}$ added inside the square root.
        weight_decay: The weight decay $\lambda$, which is scaled with the direction.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.LAMB(5e-3, weight_decay=0.01, mask=eqopt.select.matrices)
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-6
    eps_root: NonNegative = 0.0
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    def init_leaf(self, param: Array) -> LAMBState:
        return LAMBState(jnp.zeros_like(param), jnp.zeros_like(param.real))

    def direction(
        self, grad: Array, state: LAMBState, leaf: Leaf
    ) -> tuple[Step, LAMBState]:
        found = adam(grad, state, leaf.t, self.b1, self.b2, self.eps, self.eps_root)
        u, mu, nu = stored(found)
        ratio = trust_ratio(coupled(u, leaf), leaf)
        decay = None if leaf.weight_decay is None else ratio * leaf.weight_decay
        return Step(ratio * u, self.learning_rate, decay), LAMBState(mu, nu)
