"""Whether a recipe goes downhill, read from the signs of its stages."""

from collections.abc import Iterator
from typing import Protocol, runtime_checkable

from .._numerics.trees import leaves, quoted
from .._typing import KeyPath, PyTree
from .traits import is_ours, is_stage
from .walk import Child, Visit, is_frozen, stages_by_leaf


def raw_leaves(met: dict[KeyPath, list[Visit]], always: bool = False) -> list[KeyPath]:
    """The leaves that move though no stage turns their gradient downhill.

    Unless `always`, that includes those for which a stage only sometimes does.
    """

    def signs(visits: list[Visit]) -> dict[int, bool | None]:
        sure = (v for v in visits if always or not v.is_optional)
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
    moving = sum(not is_frozen(visits) for visits in met.values())
    if raw and len(raw_leaves(met, always=True)) < moving:
        raise ValueError(
            "This optimizer descends on some leaves or steps, but would add the raw "
            f"gradient to {quoted(raw[0])}, moving it uphill. `Masked` and "
            "`ConditionallyTransform` pass gradients through unchanged. To freeze "
            "parameters use `Freeze` or `ConditionallyMask`, and to give them another "
            "optimizer use `Route`."
        )


@runtime_checkable
class Signed(Protocol):
    """A stage that multiplies by a factor, whose sign it can tell or gives `None`."""

    def _sign(self) -> int | None: ...


def _sign(visit: Visit, path: KeyPath) -> int | None:
    """-1 if this stage turns the leaf's gradient round, and `None` if it may."""
    stage = visit.optimizer
    if stage is None or stage._joins == "merge" or stage.n_out != 1:
        return None
    if isinstance(stage, Signed):
        sign = stage._sign()
    elif stage.descends:  # unless it leaves the leaf to its fallback
        sign = 1 if any(path in leaves(x.params) for x in visit.children) else -1
    else:  # a user's stage may well negate, and not say so
        sign = 1 if stage.descends is False and is_ours(stage) else None
    return None if visit.is_optional and sign != 1 else sign


def _signs(top: Child, model: PyTree) -> Iterator[tuple[KeyPath, list[int | None]]]:
    """Each leaf for which all are known, with the sign of each stage that it meets."""
    known: dict[int, int | None] = {}
    for path, visits in stages_by_leaf(top, model).items():
        signs = []
        for visit in (x for x in visits if not x.is_helper):
            if (visit.children and is_stage(visit.optimizer)) or id(visit) not in known:
                known[id(visit)] = _sign(visit, path)
            signs.append(known[id(visit)])
        if None not in signs:
            yield path, signs


def descending(top: Child, model: PyTree) -> set[KeyPath]:
    """The leaves whose updates are known to go downhill, and so to be whole steps."""
    return {path for path, signs in _signs(top, model) if signs.count(-1) % 2}


def check_minimises(top: Child, model: PyTree) -> None:
    """Refuse to train with a recipe that is known to climb the loss."""
    for path, signs in _signs(top, model):
        if signs.count(-1) % 2 == 0:
            problem = (
                "Two stages each flip the sign: after an optimizer, scale with "
                "`ScaleBySchedule` or `ScaleByLearningRate(..., flip_sign=False)`"
                if -1 in signs
                else "No stage flips the sign: end the Chain in `ScaleByLearningRate`"
            )
            raise ValueError(
                f"This optimizer would move {quoted(path)} uphill. {problem}. For "
                "gradient ascent, wrap an optimizer in `Maximize`."
            )
