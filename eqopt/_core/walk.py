"""Which leaf meets which stage, found without running any."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from .._typing import KeyPath, PyTree
from .trees import leaves, quoted

if TYPE_CHECKING:
    from .optimizer import AbstractOptimizer


class Part(NamedTuple):
    """An optimizer inside another, with its share of the state and the weights.

    Attributes:
        optimizer: `None` for leaves that are frozen.
        group: The name of the branch, if the outer optimizer has branches.
    """

    optimizer: "AbstractOptimizer[Any] | None"
    state: PyTree
    params: PyTree
    group: str | None = None


class Visit(NamedTuple):
    """A part as seen from the top.

    Attributes:
        groups: The names of the branches that lead to it.
        is_stage: Whether it does the work itself, having no parts.
    """

    optimizer: "AbstractOptimizer[Any] | None"
    state: PyTree
    params: PyTree
    groups: tuple[str, ...]
    is_stage: bool


def walk(part: Part, model: PyTree, groups: tuple[str, ...] = ()) -> Iterator[Visit]:
    """Every part in the order of work, outer ones first.

    Where only the state matters, the weights and the model may be `None`.
    """
    optimizer, state, params, group = part
    groups = groups if group is None else (*groups, group)
    parts = () if optimizer is None else optimizer._parts(state, params, model)
    yield Visit(optimizer, state, params, groups, not parts)
    for inner in parts:
        yield from walk(inner, model, groups)


def journeys(top: Part, model: PyTree) -> dict[KeyPath, list[Visit]]:
    """For each trainable leaf, the parts that it meets."""
    met = defaultdict(list)
    for visit in walk(top, model):
        for path in leaves(visit.params):
            met[path].append(visit)
    return {path: met[path] for path in leaves(top.params)}


def is_read(journey: list[Visit]) -> bool:
    """Whether the leaf's gradient reaches a stage, or the weight, before a freeze."""
    stages = [visit for visit in journey if visit.is_stage]
    return not stages or any(visit.optimizer is not None for visit in stages)


def is_frozen(journey: list[Visit]) -> bool:
    return any(visit.optimizer is None for visit in journey)


def raw_leaves(met: dict[KeyPath, list[Visit]]) -> list[KeyPath]:
    """The leaves that move, though no stage turns their gradient downhill."""

    def signs(journey: list[Visit]) -> dict[int, bool | None]:
        return {
            id(v): v.optimizer._descends for v in journey if v.optimizer is not None
        }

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


def check_descent(top: Part, model: PyTree) -> None:
    met = journeys(top, model)
    raw = raw_leaves(met)
    if raw and len(raw) < sum(not is_frozen(journey) for journey in met.values()):
        raise ValueError(
            f"This optimizer descends on some leaves, but would add the raw gradient to"
            f" {quoted(raw[0])}, moving it uphill. `Masked` passes other leaves' "
            "gradients through: to keep them still use `Freeze`, and to give them "
            "another optimizer use `Route`."
        )
