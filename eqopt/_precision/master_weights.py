from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array

from .._numerics.arrays import cast_like, widen
from .._numerics.trees import each
from .._protocol.state import Precise
from .._typing import OptState, Params, PyTree
from .writes import AbstractWidening, AbstractWriteState, agreeing


class MasterWeightsState(AbstractWriteState):
    """The state of `MasterWeights`. `master` has the 16-bit weights in float32."""

    master: Precise
    inner_state: OptState


class MasterWeights(AbstractWidening[MasterWeightsState]):
    r"""Mixed precision: train a float32 master copy of each 16-bit weight.

    $$x \leftarrow x + d, \qquad w \leftarrow \operatorname{round}(x)$$

    Here $d$ is the update of `inner`. Given the same gradients, the master copy $x$
    equals the weights of float32 training. It costs four bytes for each weight. If you
    edit a weight between steps, its master copy restarts from the new value.

    From Micikevicius et al., *Mixed Precision Training*, arXiv 1710.03740.

    Args:
        inner: An optimizer or an Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.MasterWeights(eqopt.SGD(1e-3))
        >>> w = jnp.ones(1, jnp.bfloat16)
        >>> w, state = opt.step(w, w, opt.init(w))
        >>> print(w, state.master)
        [1] [0.999]
    """

    def _start(
        self, weights: Params, key: Array | None, inner_state: Any
    ) -> MasterWeightsState:
        return MasterWeightsState(jax.tree.map(widen, weights), inner_state)

    def _read(self, weights: Params, state: MasterWeightsState) -> PyTree:
        return each(lambda w, master: agreeing(master, w), weights, state.master)

    def _write(
        self, values: Params, weights: Params, state: MasterWeightsState
    ) -> tuple[PyTree, MasterWeightsState]:
        master = eqx.combine(each(cast_like, values, state.master), state.master)
        return values, MasterWeightsState(master, state.inner_state)
