"""From the uses that a loss makes of each weight to what that weight is."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from .axes import Label, Shape
from .places import Axes, Place, others

_NONE = frozenset[int]()


class Use(NamedTuple):
    """One use of a weight. The sets hold axes of the weight.

    Attributes:
        how: `"product"` is a product with another weight, as of two LoRA factors, in
            which either might be the input. `"opaque"` is a use by a primitive that
            the walk does not know.
        stack: Those that a scan runs over, or that are a product's batch axes.
        indexed: Those from which an index has chosen.
        gathered: Likewise, where the index is an array and not a constant.
    """

    how: Literal["matrix", "product", "elementwise", "opaque"]
    stack: frozenset[int] = _NONE
    indexed: frozenset[int] = _NONE
    gathered: frozenset[int] = _NONE
    inputs: frozenset[int] = _NONE
    outputs: frozenset[int] = _NONE
    window: frozenset[int] = _NONE


class Finding(NamedTuple):
    """What the trace says of one weight.

    Attributes:
        place: `None` if the loss does not use it.
        is_sure: False if it is unknown, or only multiplies other weights.
    """

    place: Place | None
    is_sure: bool = False


def _union(sets: Iterable[frozenset[int]]) -> frozenset[int]:
    return _NONE.union(*sets)


def _sorted(axes: Iterable[int]) -> Axes:
    return tuple(sorted(axes))


@dataclasses.dataclass
class Evidence:
    """All that the walk has seen of one weight.

    Attributes:
        is_bilinear: Its input is an outer product, either side of which may be gates.
    """

    shape: Shape
    uses: set[Use] = dataclasses.field(default_factory=set)
    is_bilinear: bool = False

    def of(self, how: str) -> list[Use]:
        return [use for use in self.uses if use.how == how]

    @property
    def products(self) -> list[Use]:
        """Its uses as a matrix, and of those the best."""
        return self.of("matrix") or self.of("product")

    @property
    def sides(self) -> tuple[frozenset[int], frozenset[int]]:
        """The axes that are inputs, and those that are outputs, in any product."""
        uses = self.products
        return _union(x.inputs for x in uses), _union(x.outputs for x in uses)

    @property
    def chosen(self) -> frozenset[int]:
        """The axes along which an index chooses one of several matrices."""
        found = _union(use.indexed | use.gathered for use in self.products)
        found -= _union(self.sides)
        # A reshape drops any axis of size 1, such as a 1x1 convolution's window.
        return frozenset(axis for axis in found if self.shape[axis] > 1 or axis == 0)

    def finding(self, lengths: set[int], paired: set[int], is_last: bool) -> Finding:
        """What the weight is.

        Args:
            lengths: Of the model's stacks of matrices that are indexed. A bias or a
                gain that is indexed along such a length belongs to such a stack.
            paired: Its axes that line up with the experts of a mixture, or the members
                of an ensemble.
            is_last: Whether its result reaches the loss and no other matrix.
        """
        if not self.uses:
            return Finding(None)
        shape, (inputs, outputs) = self.shape, self.sides
        # One product may sum over the experts as well as over the inputs of each.
        summed = inputs & paired if inputs - paired else _NONE
        inputs -= summed
        stack = _union(use.stack for use in self.uses) - inputs - outputs | summed
        entries = _union(use.gathered for use in self.of("elementwise"))
        if self.products:
            stack |= self.chosen
        else:
            indexed = _union(use.indexed | use.gathered for use in self.uses)
            stack |= {axis for axis in indexed if shape[axis] in lengths}
        entries -= stack
        # A router's outputs line up with the experts too, but it has no other outputs.
        rest = others(len(shape), _sorted(stack | (entries or inputs)))
        stack |= paired.intersection(rest[:-1] if paired >= set(rest) else rest)

        stacks = _sorted(stack)
        own = others(len(shape), stacks)
        is_wide = sum(shape[axis] > 1 for axis in own) > 1
        if entries and (width := others(len(shape), stacks, _sorted(entries))):
            table = Place("embedding", "trace", stacks, _sorted(entries), width)
            return Finding(table, True)
        disagree = any(shape[axis] > 1 for axis in inputs & outputs)
        disagree |= self.is_bilinear and not summed
        if is_wide and (disagree or (self.of("opaque") and not self.products)):
            return Finding(Place("unknown", "trace", stacks, own[-2:-1], own[-1:]))
        rows = others(len(shape), stacks, _sorted(inputs))
        if disagree or not inputs or not rows:
            return Finding(Place("vector", "trace", stacks, own), True)
        window = _sorted(_union(use.window for use in self.products))
        columns = _sorted(inputs.difference(window)) + window
        matrix = Place("matrix", "trace", stacks, rows, columns, window, is_last)
        return Finding(matrix, bool(self.of("matrix")))


def findings(
    weights: Sequence[Evidence], paired: set[Label], last: int
) -> list[Finding]:
    """What each weight is. Bit `i` of `last` is `is_last` for weight `i`."""
    lengths = {x.shape[axis] for x in weights for axis in x.chosen}
    return [
        x.finding(
            lengths,
            {axis for axis in range(len(x.shape)) if Label(i, axis) in paired},
            bool(last >> i & 1),
        )
        for i, x in enumerate(weights)
    ]
