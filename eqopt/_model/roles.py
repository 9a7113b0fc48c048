"""What an axis of a weight counts, from what becomes of it in the activations.

An activation's axes keep the labels of the weights' axes that they came from, and axes
that meet element by element are one. In `einsum("td,edf->tef", x, w)` nothing says
whether `e` counts experts or the heads of an attention layer. What follows does:

    einsum("tef,efd->ted", h, v)      a matrix for each `e`: experts
    h * gates[:, :, None]             a factor for each `e`: experts, unless
    einsum("tef,sef->ets", h, k)      two activations meet for each `e`: heads

Likewise `q @ w` may be two factors of one matrix, or learned queries and their
projection. The rows of queries are tokens: later matrices carry them along, and none
sums over them.
"""

from collections.abc import Iterable, Iterator, Sequence

from . import axes as ax
from .axes import Axis, Factor, Label, Origins, Shape


def labels(axes: Iterable[Axis]) -> set[Label]:
    found = (factor.label for axis in axes for factor in axis)
    return {x for x in found if x is not None and x != ax.JOINED}


class Roles:
    """Sets of axes that line up, and what the walk has seen them do.

    Attributes:
        batched: The batch axes of some matrix.
        gated: Those along which an activation is weighted, by one factor a vector.
        ranked: Those over which a softmax or a top-k runs.
        attended: Those that are left by a contraction of two activations.
        carried: Those that a matrix leaves as they are, as it does a token's.
        summed: Those that are the inputs of some matrix.
        meetings: Where a matrix has several input axes, each with the activation's.
    """

    def __init__(self, shapes: Sequence[Shape]):
        self.shapes = shapes
        self.links: dict[Label, Label] = {}  # a union-find
        self.batched: set[Label] = set()
        self.gated: set[Label] = set()
        self.ranked: set[Label] = set()
        self.attended: set[Label] = set()
        self.carried: set[Label] = set()
        self.summed: set[Label] = set()
        self.meetings: set[tuple[Label, Label]] = set()

    def root(self, label: Label) -> Label:
        while label in self.links:
            label = self.links[label]
        return label

    def roots(self, found: Iterable[Label]) -> set[Label]:
        return set(map(self.root, found))

    def whole(self, factor: Factor) -> Label | None:
        """The factor's label, if it is all of an axis that is longer than 1."""
        size, label = factor.size, factor.label
        if label is None or label == ax.JOINED or size == 1:
            return None
        return label if self.shapes[label.weight][label.axis] == size else None

    def wholes(self, axes: Iterable[Axis]) -> set[Label]:
        return set(filter(None, (self.whole(x) for axis in axes for x in axis)))

    def pairs(self, first: Axis, second: Axis) -> Iterator[tuple[Label, Label]]:
        """The whole axes of weights that lie at the same place in two axes."""
        for x, y in zip(first, second, strict=False):
            if x.size != y.size:
                break
            if (a := self.whole(x)) and (b := self.whole(y)):
                yield a, b

    def linked(self, first: Axis, second: Axis) -> Axis:
        """One of two axes that meet. Whole axes of weights in them now line up."""
        for pair in self.pairs(first, second):
            a, b = sorted(map(self.root, pair))
            self.links |= {b: a} if a != b else {}
        return first if ax.weight_axes([first]) else second

    def weigh(
        self, shared: Origins, own: Origins, gate: Origins, is_learned: bool
    ) -> None:
        """Note a product of an activation and a `gate` that lacks its `own` axes.

        A norm is no gate, since it comes from the activation itself. Nor is a rotary
        embedding, which is a constant along the last axis.
        """
        rest = labels(own)
        for axis, other in zip(shared, gate, strict=True):
            for label in self.wholes([axis]) - labels([other]):
                beside = (x.axis for x in rest if x.weight == label.weight)
                if any(is_learned or label.axis < i for i in beside):
                    self.gated.add(label)

    def experts(self) -> set[Label]:
        """The axes that count experts, or the members of an ensemble."""
        heads = self.roots(self.attended)
        found = self.roots(self.batched) | self.roots(self.gated) - heads
        chosen = found | self.roots(self.ranked) - heads
        found |= self.roots(x for x, met in self.meetings if self.root(met) in chosen)
        every = (
            Label(i, axis) for i, x in enumerate(self.shapes) for axis in range(len(x))
        )
        return {label for label in every if self.root(label) in found}

    def are_tokens(self, found: set[Label]) -> bool:
        long = self.roots(x for x in found if self.shapes[x.weight][x.axis] > 1)
        return long <= self.roots(self.carried) - self.roots(self.summed)
