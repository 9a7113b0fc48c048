import dataclasses
import difflib
from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import optax
from jax.tree_util import GetAttrKey

from .._fields.checked import AbstractChecked, Number, hyperparameters
from .._numerics.trees import ancestor, nodes, quoted
from .._optax.bridge import as_optimizer, to_optax
from .._protocol.optimizer import AbstractAround, AbstractOptimizer
from .._protocol.traits import is_stage
from .._typing import KeyPath, checked, promoting
from ..schedules import Piecewise
from .peak import with_peak

Optimizer = TypeVar("Optimizer", bound=AbstractOptimizer | optax.GradientTransformation)


def _fields(module: AbstractChecked) -> Container[str]:
    return {field.name for field in dataclasses.fields(module)}


def _modules(
    opt: AbstractOptimizer[Any], name: str, names_of: Callable[[Any], Container[str]]
) -> dict[KeyPath, AbstractChecked]:
    """Those that have `name`: a wrapper's helper only if it is nowhere else."""
    every = {p: x for p, x in nodes(opt).items() if isinstance(x, AbstractChecked)}
    helpers = {
        path
        for path, x in every.items()
        if isinstance(x, AbstractOptimizer)
        and isinstance(every.get(path[:-1]), AbstractAround)
        and path[-1:] not in ((), (GetAttrKey("inner"),))
    }
    if found := {p: x for p, x in every.items() if name in names_of(x)}:
        return {p: x for p, x in found.items() if ancestor(p, helpers) is None} or found
    if any(name in _fields(x) for x in every.values()):
        raise ValueError(
            f"`{name}` is not a numeric hyperparameter, so the old state may not "
            "fit. Build the new optimizer, and `migrate` the state to it."
        )
    known = sorted({key for x in every.values() for key in hyperparameters(x)})
    near = difflib.get_close_matches(name, known) or known
    raise ValueError(
        f"No stage has a hyperparameter `{name}`. There is: "
        f"{', '.join(near) or 'none, and those inside Optax are out of reach'}."
    )


def _check_agree(modules: dict[KeyPath, AbstractChecked], name: str) -> None:
    (first, value), *others = ((p, getattr(x, name)) for p, x in modules.items())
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


def _with_fields(module: Any, values: dict[str, Any]) -> Any:
    if isinstance(module, Piecewise):  # whose constructor does not take its fields
        return eqx.tree_at(
            lambda x: [getattr(x, name) for name in values], module, [*values.values()]
        )
    scheduled = {
        name: old
        for name, old in hyperparameters(module).items()
        if callable(old) and isinstance(values.get(name), Number)
    }
    new = dataclasses.replace(module, **values)  # which checks the numbers' ranges
    peaked = {name: with_peak(x, values[name], name) for name, x in scheduled.items()}
    return dataclasses.replace(new, **peaked) if peaked else new


def changed(
    opt: AbstractOptimizer[Any], changes: dict[str, Any], keeps_state: bool
) -> AbstractOptimizer[Any]:
    """`replace`. Unless it `keeps_state`, any field may change, and to any value."""
    by_module: dict[KeyPath, dict[str, Any]] = defaultdict(dict)
    for name, value in changes.items():
        modules = _modules(opt, name, hyperparameters if keeps_state else _fields)
        _check_agree(modules, name)
        for path in modules:
            by_module[path][name] = value

    def visit(root: KeyPath, node: Any) -> Any:
        def is_inner(x: Any) -> bool:
            return x is not node and isinstance(x, AbstractChecked)

        new = jax.tree.map_with_path(
            lambda path, x: visit(root + path, x) if is_inner(x) else x,
            node,
            is_leaf=is_inner,
        )
        if not (own := by_module.get(root)):
            return new
        new = _with_fields(new, own)
        if keeps_state and is_stage(new) and _layout(new) != _layout(node):
            raise ValueError(
                f"Changing `{'`, `'.join(own)}` changes what {type(new).__name__} keeps"
                " in its state. Build the new optimizer, and `migrate` the state to it."
            )
        return new

    return visit((), opt)


@checked
def replace(opt: Optimizer, **changes: Any) -> Optimizer:
    """Return a copy of `opt` with new hyperparameters. The old state stays valid.

    Each name is changed wherever it occurs: inside wrappers, branches and schedules. It
    is an error if it occurs with different values, or if the state would not fit.
    A wrapper's second optimizer, such as `SAM`'s ascent, is changed only if no other
    stage has the name.

    A number in place of a schedule sets the schedule's peak, and keeps its shape. To
    replace the schedule by a constant, pass `schedules.Constant(number)`.

    It also takes and returns the result of `to_optax`, but cannot reach into Optax's
    own transformations, which are closures.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.MultiSteps(eqopt.Adam(1e-3), every_k_schedule=8)
        >>> eqopt.replace(opt, learning_rate=1e-4).inner.learning_rate
        0.0001
        >>> opt = eqopt.SGD(eqopt.schedules.Cosine(init_value=1.0, decay_steps=100))
        >>> eqopt.replace(opt, learning_rate=0.5)
        SGD(schedules.Cosine(0.5, 100))
    """
    optimizer = as_optimizer(opt)
    new = changed(optimizer, changes, keeps_state=True)
    return cast(Optimizer, new if optimizer is opt else to_optax(new))
