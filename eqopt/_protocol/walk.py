"""Which leaf meets which stage, found without running any.

`walk` follows `_children` from the top. For `Chain(Clip(1.0), Freeze(Adam(0.1), b))`
it visits the Chain, the Clip and the Freeze with all weights, then `None` with the
frozen `b`, and then Adam with the rest.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._model.picks import overlaid
from .._numerics.trees import leaves, without
from .._typing import KeyPath, OptState, Params, PyTree

if TYPE_CHECKING:
    from .optimizer import AbstractOptimizer


class Child(NamedTuple):
    """An optimizer inside another, with its share of the state and the weights.

    Attributes:
        optimizer: `None` for leaves that are frozen.
        group: The name of the branch, if the outer optimizer has branches.
        is_optional: Whether the gradients sometimes go past it as they are.
        is_flat: Whether it sees those weights joined into one vector.
        hidden: The parts of those weights that are frozen, and that it sees as zeros.
        model: The model as it reads it, if that is not as the outer one does.
        is_helper: Whether it runs on the side, as SAM's ascent does. `walk` gives it
            all the weights that are not frozen.
    """

    optimizer: "AbstractOptimizer[Any] | None"
    state: OptState
    params: Params
    group: str | None = None
    is_optional: bool = False
    is_flat: bool = False
    hidden: dict[KeyPath, Any] | None = None
    model: PyTree = None
    is_helper: bool = False


class Visit(NamedTuple):
    """A `Child` as seen from the top.

    Attributes:
        groups: The names of the branches that lead to it.
        children: Its own, without the helpers.
        is_optional: Whether the gradients may reach the weights without meeting it.
        is_helper: Whether it is a helper, or inside one.
    """

    optimizer: "AbstractOptimizer[Any] | None"
    state: OptState
    params: Params
    groups: tuple[str, ...]
    children: Sequence[Child]
    is_optional: bool
    model: PyTree
    hidden: dict[KeyPath, Any] | None
    is_helper: bool


def walk(child: Child, model: PyTree, outer: Visit | None = None) -> list[Visit]:
    """Every optimizer in the order of work, outer ones first.

    Where only the state matters, the weights and the model may be `None`.
    """
    optimizer, state, params = child[:3]
    model = model if child.model is None else child.model
    found = () if optimizer is None else optimizer._children(state, params, model)
    groups = () if outer is None else outer.groups
    visit = Visit(
        optimizer,
        state,
        params,
        groups if child.group is None else (*groups, child.group),
        [x for x in found if not x.is_helper],
        child.is_optional or child.is_helper or bool(outer and outer.is_optional),
        model,
        child.hidden,
        child.is_helper or bool(outer and outer.is_helper),
    )
    inside = [x for inner in visit.children for x in walk(inner, model, visit)]
    for helper in (x for x in found if x.is_helper):
        helper = helper._replace(params=unfrozen(params, inside))
        inside = walk(helper, model, visit) + inside
    return [visit, *inside]


def unfrozen(params: Params, visits: list[Visit]) -> Params:
    """`params` without the leaves that are frozen on any of these visits."""
    frozen = (visit.params for visit in visits if visit.optimizer is None)
    return without(params, {path for part in frozen for path in leaves(part)})


def kept_frozen(new: Params, old: Params, visits: list[Visit]) -> Params:
    """`new`, but `old` in the parts of leaves that are frozen on these visits."""
    for visit in visits:
        new = overlaid(visit.hidden or {}, old, new)
    return new


def stages_by_leaf(top: Child, model: PyTree) -> dict[KeyPath, list[Visit]]:
    """For each trainable leaf, the optimizers that it meets."""
    met = defaultdict(list)
    for visit in walk(top, model):
        for path in leaves(visit.params):
            met[path].append(visit)
    return {path: met[path] for path in leaves(top.params)}


def is_rate(visit: Visit) -> bool:
    """Whether this stage is known to apply a learning rate."""
    stage = visit.optimizer
    return stage is not None and (stage.descends is True or stage.gives_step)


def rate_stages(top: Child, model: PyTree) -> dict[KeyPath, Visit]:
    """The stage that applies each leaf's learning rate: the last that is known to.

    Failing that, it is the last whose sign is not known, as in a chain of Optax's.
    """
    known, unknown = {}, {}
    for visit in walk(top, model):
        stage = visit.optimizer
        if stage is not None and stage.descends is not False:
            found = known if is_rate(visit) else unknown
            found |= dict.fromkeys(leaves(visit.params), visit)
    return unknown | known


def is_read(visits: list[Visit]) -> bool:
    """Whether the leaf's gradient reaches a stage, or the weight, before a freeze."""
    stages = [visit for visit in visits if not visit.children]
    return not stages or any(visit.optimizer is not None for visit in stages)


def is_frozen(visits: list[Visit]) -> bool:
    return any(visit.optimizer is None for visit in visits)
