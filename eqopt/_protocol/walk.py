"""Which leaf meets which stage, found without running any."""

from collections import defaultdict
from typing import Any, NamedTuple

from .._model.picks import overlaid
from .._numerics.trees import leaves, quoted, without
from .._typing import KeyPath, OptState, Params, PyTree
from .node import AbstractNode, Child


class Visit(NamedTuple):
    """A part as seen from the top.

    Attributes:
        groups: The names of the branches that lead to it.
        is_stage: Whether it does the work itself, having no parts.
        is_optional: Whether the gradients may reach the weights without meeting it.
        hidden: As in its `Child`.
    """

    optimizer: AbstractNode[Any] | None
    state: OptState
    params: Params
    groups: tuple[str, ...]
    is_stage: bool
    is_optional: bool
    model: PyTree
    hidden: dict[KeyPath, Any] | None


def walk(part: Child, model: PyTree, outer: Visit | None = None) -> list[Visit]:
    """Every part in the order of work, outer ones first.

    Where only the state matters, the weights and the model may be `None`.
    """
    optimizer, state, params = part[:3]
    model = model if part.model is None else part.model
    groups = () if outer is None else outer.groups
    groups = groups if part.group is None else (*groups, part.group)
    is_optional = part.is_optional or (outer is not None and outer.is_optional)
    parts = () if optimizer is None else optimizer._children(state, params, model)
    visit = Visit(
        optimizer, state, params, groups, not parts, is_optional, model, part.hidden
    )
    inside = [x for inner in parts for x in walk(inner, model, visit)]
    for helper in () if optimizer is None else optimizer._helpers(state):
        helper = helper._replace(params=unfrozen(params, inside), is_optional=True)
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
    """For each trainable leaf, the parts that it meets."""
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


def is_read(journey: list[Visit]) -> bool:
    """Whether the leaf's gradient reaches a stage, or the weight, before a freeze."""
    stages = [visit for visit in journey if visit.is_stage]
    return not stages or any(visit.optimizer is not None for visit in stages)


def is_frozen(journey: list[Visit]) -> bool:
    return any(visit.optimizer is None for visit in journey)


def raw_leaves(met: dict[KeyPath, list[Visit]], always: bool = False) -> list[KeyPath]:
    """The leaves that move though no stage turns their gradient downhill.

    Unless `always`, that includes those for which a stage only sometimes does.
    """

    def signs(journey: list[Visit]) -> dict[int, bool | None]:
        sure = (v for v in journey if always or not v.is_optional)
        return {id(v): v.optimizer.descends for v in sure if v.optimizer is not None}

    moving = {path: signs(j) for path, j in met.items() if not is_frozen(j)}
    # A stage of unknown sign does not descend if it serves a leaf that already does.
    neutral = {
        stage
        for stages in moving.values()
        if True in stages.values()
        for stage, descends in stages.items()
        if descends is None
    }
    return [
        path
        for path, stages in moving.items()
        if all(sign is False or stage in neutral for stage, sign in stages.items())
    ]


def check_descent(top: Child, model: PyTree) -> None:
    """Refuse an optimizer that descends only in part. A mere transform passes."""
    met = stages_by_leaf(top, model)
    raw = raw_leaves(met)
    moving = sum(not is_frozen(journey) for journey in met.values())
    if raw and len(raw_leaves(met, always=True)) < moving:
        raise ValueError(
            f"This optimizer descends on some leaves or steps, but would add the raw "
            f"gradient to {quoted(raw[0])}, moving it uphill. `Masked` and "
            "`ConditionallyTransform` pass gradients through: to keep weights still use"
            " `Freeze` or `ConditionallyMask`, and for another optimizer use `Route`."
        )
