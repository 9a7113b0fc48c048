"""The checker can fail: each point catches an optimizer that breaks it."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback

import eqopt
from eqopt import extend
from eqopt._numerics.trees import each
from eqopt._protocol.call import Want
from eqopt._protocol.optimizer import AbstractOptimizer
from eqopt.testing import check_optimizer
from tests.catalog import OPTIMIZERS


def rule(direction, rate=eqopt.NonNegative):
    class State(eqopt.AbstractCountedState):
        pass

    class Broken(eqopt.AbstractRule[State]):
        learning_rate: rate
        weight_decay: eqopt.NonNegative = 0.0
        mask: object = None

        def init_leaf(self, param):
            return State()

        def direction(self, grad, state, leaf):
            return direction(grad), state

    return Broken(0.1)


class TwoFaced(AbstractOptimizer):
    def _init(self, params, model, key):
        return ()

    def _apply(self, grads, state, params, call):
        rate = 0.1 if call.want is Want.WEIGHTS else 0.2
        return call.emit(each(lambda g: -rate * g, grads), params), state


class Widening(AbstractOptimizer):
    def _init(self, params, model, key):
        return jnp.zeros((), jnp.int32)

    def _apply(self, grads, state, params, call):
        return call.emit(grads, params), state + 0.5


class Unplaced(AbstractOptimizer):
    def _init(self, params, model, key):
        return jax.tree.map(lambda w: jnp.zeros(w.shape), params)

    def _apply(self, grads, state, params, call):
        return call.emit(grads, params), state


def with_hidden_count(grad, count=itertools.count()):
    return grad * io_callback(lambda: np.float32(next(count)), jnp.float32(0))


def unstable(grad):
    return grad / jnp.sqrt(jnp.sum(jnp.abs(grad) ** 2))


class LastGradientState(extend.AbstractCountedState):
    inner_state: extend.OptState
    last: extend.Updates


class Stale(extend.AbstractWrapper):
    """Averages in the last gradient, and vouches for this batch's loss."""

    def init_state(self, inner_state, context):
        return LastGradientState(inner_state, each(jnp.zeros_like, context.weights))

    def wrap(self, grads, state, context):
        mean = each(lambda g, last: (g + last) / 2, grads, state.last)
        outcome = context.run(mean, objective=context.objective)
        return outcome, LastGradientState(None, grads)


class Possessive(extend.AbstractWrapper):
    """Steps from a copy of the weights that it has not declared as one."""

    def init_state(self, inner_state, context):
        return LastGradientState(inner_state, context.weights)

    def wrap(self, grads, state, context):
        outcome = context.run(grads, weights=state.last)
        return outcome, LastGradientState(None, outcome.weights)


class SecretState(extend.AbstractCountedState):
    helper: extend.OptState


class Secretive(extend.AbstractTransform):
    """Runs a helper whose state it has not marked."""

    helper: extend.AbstractOptimizer

    def init_state(self, context):
        return SecretState(context.init(self.helper))

    def transform(self, grads, state, context):
        grads, helper = context.update(self.helper, grads, state.helper)
        return grads, SecretState(helper)


class Coupling(extend.AbstractTransform):
    """Normalises each leaf, whatever layers it holds."""

    def transform(self, grads, state, context):
        return each(lambda g: -0.1 * g / extend.norm(g), grads), state


BROKEN = [
    (1, TwoFaced(), "differs from `update`"),
    (2, rule(lambda g: g / g.shape[0]), "index"),
    (3, rule(lambda g: jnp.conj(g) * 9 - 8 * g.real), "rises in complex64"),
    (4, Widening(), "state changes"),
    (5, rule(unstable), "not finite"),
    (6, rule(lambda g: jnp.sign(g) * jnp.sqrt(jnp.abs(g))), "hypergradient"),
    (7, rule(with_hidden_count), "resumed"),
    (8, Unplaced(), "becomes"),
    (9, rule(lambda g: g, rate=float), "learning_rate=-0.1"),
    (10, Stale(eqopt.SGD(0.1)), "inside Stale"),
    (11, Possessive(eqopt.SGD(0.1)), "edit before step 1 is undone"),
    (12, Secretive(eqopt.SGD(0.1)), "TraceState at `helper` is hidden"),
    (13, Coupling(), "differ at `blocks"),
]


@pytest.mark.parametrize(("point", "opt", "words"), BROKEN, ids=range(1, 14))
def test_a_broken_optimizer_is_caught(point, opt, words):
    with pytest.raises(AssertionError, match=f"point {point} .*{words}"):
        check_optimizer(opt, points=[point])


class Detached(extend.AbstractWrapper):
    """Passes on only `share` of each derivative of its step."""

    share: float = eqx.field(static=True)

    owns_weights = True

    def wrap(self, grads, state, context):
        def detach(x):
            return self.share * x + (1 - self.share) * jax.lax.stop_gradient(x)

        outcome = context.run(grads)
        return outcome.with_weights(each(detach, outcome.weights)), state


@pytest.mark.parametrize(
    "opt",
    [
        Detached(eqopt.SGD(0.1), 0.0),
        Detached(eqopt.SGD(0.1), 0.5),
        Detached(eqopt.Chain(eqopt.Scale(-0.1)), 0.0),
    ],
    ids=["zero", "half", "no learning rate"],
)
def test_a_hypergradient_that_is_finite_but_wrong_is_caught(opt):
    with pytest.raises(AssertionError, match="point 6 .*changes the loss by"):
        check_optimizer(opt, points=[6])


def test_sharding_is_checked_on_one_device_too(monkeypatch):
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    with pytest.raises(AssertionError, match="point 8 .*becomes"):
        check_optimizer(Unplaced(), points=[8])
    for name in "AdamW", "Muon", "MultiSteps-skip", "Offload":
        check_optimizer(OPTIMIZERS[name], points=[8])


def real_only(on_complex):
    class BadState(eqopt.AbstractCountedState):
        pass

    class Bad(eqopt.AbstractRule[BadState]):
        learning_rate: eqopt.NonNegative

        def init_leaf(self, param):
            return BadState()

        def direction(self, grad, state, leaf):
            if jnp.iscomplexobj(grad):
                on_complex(self, state)
            return grad, state

    return Bad(0.1)


@pytest.mark.parametrize(
    "crash",
    [
        lambda rule, state: type(state)(1),
        lambda rule, state: rule.direction(),
        lambda rule, state: jnp.sqrt(rule),
    ],
)
def test_a_crash_is_no_refusal(crash):
    with pytest.raises(AssertionError, match="point 3 .*Bad"):
        check_optimizer(real_only(crash), points=[3])


def test_a_refusal_is_reported():
    def refuse(rule, state):
        raise TypeError("Bad takes only real weights.")

    assert check_optimizer(real_only(refuse), points=[3]) == ["complex64"]


def test_it_finds_a_fault_of_optax():
    with pytest.raises(AssertionError, match="1e\\+30.*not finite"):
        check_optimizer(optax.adam(0.1), points=[5])


def test_a_model_of_ones_own_for_masks_that_need_it():
    opt = eqopt.Freeze(eqopt.SGD(0.1), eqopt.select.path("layers.0"))
    check_optimizer(opt, params=eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)))
