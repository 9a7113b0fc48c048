from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import equinox as eqx

from .._model.masks import AbstractSelector, as_mask, chosen
from .._numerics.trees import leaves, quoted
from .._optax.bridge import OptaxLike, OptimizerLike
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.state import AbstractState
from .._typing import Params, PyTree
from ._groups import AbstractGrouped, Group, as_branch


class RouteState(AbstractState):
    """The state of `Route`: each route's state in order, then the default's.

    A route that freezes, or a missing default, has `None`.
    """

    inner_states: tuple[Any, ...]


class Route(AbstractGrouped[RouteState]):
    """Use a different optimizer for each group of parameters.

    Each parameter goes to the optimizer of the first selector that matches it.

    Args:
        *routes: Pairs of a selector, or any other mask, and an optimizer. `None` in
            place of an optimizer freezes the selected parameters.
        default: The optimizer for all other parameters, or `None` to freeze them.
            Without `default`, a parameter that no selector matches is an error.
        **named: More routes, tried after `routes`. Their names appear in `describe` and
            `metrics`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Route((eqopt.select.matrices, eqopt.SGD(0.5)), default=None)
        >>> w = [jnp.ones((2, 2)), jnp.ones(1)]
        >>> print(*(x.mean() for x in opt.step(w, w, opt.init(w))[0]))
        0.5 1.0
    """

    selectors: tuple[AbstractSelector, ...] = eqx.field(static=True)
    optimizers: tuple[AbstractOptimizer[Any] | None, ...]
    default: AbstractOptimizer[Any] | None
    has_default: bool = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self,
        *routes: tuple[Any, OptimizerLike | None],
        default: OptimizerLike | None | EllipsisType = ...,
        **named: tuple[Any, OptimizerLike | None],
    ):
        self.names = (*map(str, range(len(routes))), *named)
        routes = (*routes, *named.values())
        for route in routes:
            is_pair = type(route) in (tuple, list) and len(route) == 2
            if not is_pair or isinstance(route[0], AbstractOptimizer | OptaxLike):
                raise TypeError(
                    "Route takes pairs `(selector, optimizer)`, in that order, and "
                    "`default=optimizer` for the other parameters."
                )
        self.selectors = tuple(as_mask(mask) for mask, _ in routes)
        self.optimizers = tuple(as_branch(opt) for _, opt in routes)
        self.default = None if default is ... else as_branch(default)
        self.has_default = default is not ...

    def _arguments(self) -> dict[str, Any]:
        routes = zip(self.selectors, self.optimizers, strict=True)
        named = dict(zip(self.names, routes, strict=True))
        return {
            "routes": [named.pop(name) for name in self.names if name.isdecimal()],
            "default": self.default if self.has_default else ...,
            "named": named,
        }

    def _groups(self, params: Params, model: PyTree) -> list[Group]:
        groups, left = [], frozenset(leaves(params))
        for i, selector in enumerate(self.selectors):
            paths = left & chosen(selector, model)
            groups.append(Group(self.names[i], self.optimizers[i], paths))
            left -= paths
        if left and not self.has_default:
            path = next(path for path in leaves(params) if path in left)
            raise ValueError(
                f"No selector of the Route picks {quoted(path)}. Add one, or pass "
                "`default=`: an optimizer, or None to freeze such parameters."
            )
        return [*groups, Group("default", self.default, left)]

    def _pack(self, states: list[Any]) -> RouteState:
        return RouteState(tuple(states))

    def _unpack(self, state: RouteState) -> Sequence[Any]:
        return state.inner_states
