"""Your own optimizer: LaProp (arXiv 2002.04839), which normalises, then averages."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

import eqopt


class LaPropState(eqopt.AbstractCountedState):
    mu: PyTree
    nu: PyTree


class LaProp(eqopt.AbstractRule[LaPropState]):
    learning_rate: eqopt.NonNegative
    b1: eqopt.Decay = 0.9
    b2: eqopt.Decay = 0.999
    weight_decay: eqopt.NonNegative = 0.0
    mask: object = None

    def init_leaf(self, param: Array) -> LaPropState:
        return LaPropState(jnp.zeros_like(param), jnp.zeros_like(param.real))

    def direction(self, grad: Array, state: LaPropState, leaf: eqopt.Leaf) -> tuple:
        nu = self.b2 * state.nu + (1 - self.b2) * (grad * grad.conj()).real
        size = jnp.sqrt(nu / (1 - self.b2**leaf.t) + 1e-16)
        mu = self.b1 * state.mu + (1 - self.b1) * grad / size
        return mu / (1 - self.b1**leaf.t), LaPropState(mu, nu)


def main() -> None:
    eqopt.testing.check_optimizer(LaProp(0.01, weight_decay=0.1))
    print("LaProp keeps the contract.")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)  # for the point about sharding
    main()
