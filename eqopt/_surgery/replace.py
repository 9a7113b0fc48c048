import dataclasses
import difflib
from collections import defaultdict
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import optax
from jax.tree_util import GetAttrKey

from .._fields.checked import AbstractChecked, hyperparameters
from .._numerics.trees import ancestor, nodes, quoted
from .._optax.bridge import as_optimizer, to_optax
from .._protocol.optimizer import AbstractAround, AbstractOptimizer
from .._protocol.traits import is_stage
from .._typing import KeyPath, checked, promoting

Optimizer = TypeVar("Optimizer", bound=AbstractOptimizer | optax.GradientTransformation)


def _modules(opt: AbstractOptimizer[Any], name: str) -> dict[KeyPath, AbstractChecked]:
    """Where to look for `name`: in a wrapper's helper only if it is nowhere else."""
    found = {p: x for p, x in nodes(opt).items() if isinstance(x, AbstractChecked)}
    helpers = {
        path
        for path, x in found.items()
        if isinstance(x, AbstractOptimizer)
        and isinstance(found.get(path[:-1]), AbstractAround)
        and path[-1:] not in ((), (GetAttrKey("inner"),))
    }
    main = {p: x for p, x in found.items() if ancestor(p, helpers) is None}
    return main if any(name in hyperparameters(x) for x in main.values()) else found


def _check_name(modules: dict[KeyPath, AbstractChecked], name: str) -> None:
    values = {
        path: getattr(module, name)
        for path, module in modules.items()
        if name in hyperparameters(module)
    }
    if not values:
        if any(f.name == name for m in modules.values() for f in dataclasses.fields(m)):
            raise ValueError(
                f"`{name}` is not a numeric hyperparameter, so the old state may not "
                "fit. Build the new optimizer, and `migrate` the state to it."
            )
        known = sorted({key for m in modules.values() for key in hyperparameters(m)})
        near = difflib.get_close_matches(name, known) or known
        raise ValueError(
            f"No stage has a hyperparameter `{name}`. There is: "
            f"{', '.join(near) or 'none, and those inside Optax are out of reach'}."
        )
    (first, value), *others = values.items()
    for path, other in others:
        same = other is value or eqx.tree_equal(value, other)
        if isinstance(same, jax.core.Tracer) or not same:
            raise ValueError(
                f"`{name}` has different values at {quoted(first)} and {quoted(path)}. "
                "Pick one with `eqx.tree_at`."
            )


@promoting
def _layout(stage: AbstractOptimizer[Any]) -> Any:
    """The structure of a stage's state, for some weight and with no mask applied."""
    state = eqx.filter_eval_shape(stage._init, jnp.zeros((2, 2)), None, None)
    return jax.tree.structure(state)


def _replaced(node: Any, root: KeyPath, changes: dict[KeyPath, dict[str, Any]]) -> Any:
    def is_inner(x: Any) -> bool:
        return x is not node and isinstance(x, AbstractChecked)

    def visit(path: KeyPath, x: Any) -> Any:
        return _replaced(x, root + path, changes) if is_inner(x) else x

    new = jax.tree.map_with_path(visit, node, is_leaf=is_inner)
    if not (own := changes.get(root)):
        return new
    new = dataclasses.replace(new, **own)
    if is_stage(new) and _layout(new) != _layout(node):
        raise ValueError(
            f"Changing `{'`, `'.join(own)}` changes what {type(new).__name__} keeps in "
            "its state. Build the new optimizer, and `migrate` the state to it."
        )
    return new


@checked
def replace(opt: Optimizer, **changes: Any) -> Optimizer:
    """A copy of `opt` with hyperparameters changed, for which the old state is valid.

    Each name is changed wherever it occurs: inside wrappers, branches and schedules. It
    is an error if it occurs with different values, or if the state would not fit.
    A wrapper's second optimizer, such as `SAM`'s ascent, is changed only if no other
    stage has the name.

    It also takes and returns the result of `to_optax`, but cannot reach into Optax's
    own transformations, which are closures.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.MultiSteps(eqopt.Adam(1e-3), 8)
        >>> eqopt.replace(opt, learning_rate=1e-4).inner.learning_rate
        0.0001
    """
    optimizer = as_optimizer(opt)
    by_module = defaultdict(dict)
    for name, value in changes.items():
        _check_name(modules := _modules(optimizer, name), name)
        for path in (p for p, x in modules.items() if name in hyperparameters(x)):
            by_module[path][name] = value
    new = _replaced(optimizer, (), by_module)
    return cast(Optimizer, new if optimizer is opt else to_optax(new))
