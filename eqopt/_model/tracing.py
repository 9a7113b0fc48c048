"""Read what each weight is from the loss's jaxpr.

Shapes cannot tell `(layers, in, out)` from `(in, heads, dim)`, but the program can. The
walk runs the jaxpr on `_Value`s in place of arrays. A value that is still a weight,
though cast, masked, sliced or rearranged, has a `_Trail` that says where the weight's
axes now lie. The trail ends in a `Use`:

    x @ w.astype(bf16).T          a matrix, whose contracted axes are its inputs
    scan(layer, x, w)             the same, and the scanned axis is a stack
    w[tokens]                     gathered, and then an activation: an embedding
    x * w                         elementwise

`uses.py` weighs each weight's uses. Two more facts travel with the activations. To find
the heads, a value knows the last matrices that it came through. And its axes keep the
labels of the weights' axes that they came from, from which `roles.py` tells experts
from attention heads, and learned queries from a LoRA factor.

Primitives are known by name and sub-programs by their shapes, since both their objects
and their parameters change from one JAX to the next.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from .._numerics.programs import opened
from . import axes as ax
from .axes import Factor, Label, Origins, Shape
from .roles import Roles, labels
from .uses import Evidence, Finding, Use, findings

_ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "rem", "pow", "max", "min", "atan2"),
    *("nextafter", "complex", "clamp", "select_n"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor"),
}
_REDUCING = {
    *("reduce_sum", "reduce_prod", "reduce_max", "reduce_min"),
    *("reduce_and", "reduce_or", "argmax", "argmin"),
}
_RANKING = {"reduce_max", "argmax", "top_k"}
_REARRANGING = {
    *("transpose", "reshape", "broadcast_in_dim", "squeeze", "unstack", "tile"),
    *("slice", "split", "pad", "all_gather"),
    *("reduce_window_sum", "reduce_window_max", "reduce_window_min"),
}
_NONE = frozenset[int]()


class _Trail(NamedTuple):
    """Where one weight lies in a value, and what has become of its other axes.

    Attributes:
        contracted: The axes that a product with another weight has summed over.
    """

    origins: Origins
    scanned: frozenset[int] = _NONE
    gathered: frozenset[int] = _NONE
    contracted: frozenset[int] = _NONE


@dataclasses.dataclass(frozen=True)
class _Value:
    """What the walk knows of one array.

    Attributes:
        origins: For each axis, that of some weight which it lines up with.
        trails: The weights that it still is. There are several after `w + a @ b`.
        is_activation: Whether a matrix or an embedding went into it.
        last: A bit for each matrix that it came through with no other after it.
    """

    origins: Origins
    trails: Mapping[int, _Trail] = dataclasses.field(default_factory=dict)
    is_activation: bool = False
    last: int = 0


class _Side(NamedTuple):
    """The parts that the axes of one operand play in a product."""

    value: _Value
    contracted: Sequence[int]
    batch: Sequence[int]
    group: Sequence[int] = ()

    @property
    def free(self) -> list[int]:
        taken = {*self.contracted, *self.batch, *self.group}
        return [i for i in range(len(self.value.origins)) if i not in taken]

    @property
    def is_wide(self) -> bool:
        """Whether it has a free axis that is longer than 1."""
        return any(ax.size_of(x) > 1 for x in _at(self.value.origins, self.free))


def _shape(var: Any) -> Shape:
    return getattr(var.aval, "shape", ())  # a token has none


def _at(origins: Origins, positions: Iterable[int]) -> Origins:
    return tuple(origins[i] for i in positions)


def _last(values: Iterable[_Value]) -> int:
    return functools.reduce(operator.or_, (x.last for x in values), 0)


def _callee(eqn: JaxprEqn) -> Jaxpr | None:
    """The program of a `jit`, a `checkpoint`, a custom derivative or a `shard_map`."""

    def ranks(variables: Sequence[Any]) -> list[int]:
        return [len(_shape(var)) for var in variables]

    for program in (eqn.params.get(name) for name in ("jaxpr", "call_jaxpr")):
        if isinstance(inner := opened(program), Jaxpr):
            ends = ranks(inner.invars), ranks(inner.outvars)
            return inner if ends == (ranks(eqn.invars), ranks(eqn.outvars)) else None
    return None


class _Walk:
    """One pass over a loss, and the evidence that it collects."""

    def __init__(self, shapes: Sequence[Shape], queries: frozenset[int]):
        self.weights = [Evidence(shape) for shape in shapes]
        self.feeding = 0  # a bit for each matrix whose result meets another
        self.roles = Roles(shapes)
        self.queries = queries  # the weights that are known to be a matrix's input
        # The factors of a product, with their free axes and the other factor's bits.
        self.factors: dict[int, tuple[set[Label], int]] = {}

    def run(self, program: Any, given: Sequence[_Value]) -> list[_Value]:
        jaxpr = opened(program)
        # Inside a `shard_map` the arrays are smaller.
        known = {
            var: self.sharded(x, _shape(var))
            for var, x in zip(jaxpr.invars, given, strict=True)
        }

        def read(var: Any) -> _Value:
            found = None if isinstance(var, Literal) else known.get(var)
            return found or _Value(ax.unlabelled(_shape(var)))

        for eqn in jaxpr.eqns:
            results = self.apply(eqn, [read(var) for var in eqn.invars])
            known.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def apply(self, eqn: JaxprEqn, values: list[_Value]) -> list[_Value]:
        name, shapes = eqn.primitive.name, [_shape(var) for var in eqn.outvars]
        if "transpose(" in str(eqn.source_info.name_stack):
            # A `grad` inside the loss, as in a PINN, uses every matrix backwards too.
            return [_Value(ax.unlabelled(x), {}, True, _last(values)) for x in shapes]
        if name in _RANKING:
            axes = eqn.params.get("axes", [-1])
            self.roles.ranked |= self.roles.wholes(_at(values[0].origins, axes))
        match name:
            case "mul":
                return [self.times(values[0], values[1], shapes[0])]
            case "dot_general" | "ragged_dot_general":
                return [self.dot(eqn, *values[:2])]
            case "conv_general_dilated":
                return [self.convolution(eqn, *values)]
            case "gather" | "dynamic_slice":
                return [self.gather(eqn, values[0])]
            case "scan":
                return self.scan(eqn, values)
            case "while":
                rest = values[eqn.params["cond_nconsts"] :]
                n = eqn.params["body_nconsts"]
                return self.loop(eqn.params["body_jaxpr"], rest[:n], rest[n:], [])
            case "cond":
                results = (self.run(x, values[1:]) for x in eqn.params["branches"])
                return list(map(self.merged, zip(*results, strict=True)))
            case "concatenate" | "stack":
                return [self.merged([self.moved(eqn, x, *shapes) for x in values])]
            case _ if name in _REARRANGING:
                return [self.moved(eqn, values[0], shape) for shape in shapes]
            case _ if name in _ELEMENTWISE:
                # Which elements are chosen, as by `vmap` of a `cond`, changes no use.
                values = values[name == "select_n" :]
                return [self.merged([self.stretched(x, *shapes) for x in values])]
            case _ if name in _REDUCING:
                origins = ax.without(values[0].origins, eqn.params["axes"])
                return [dataclasses.replace(self.ended(values[0]), origins=origins)]
            case _ if name.startswith(("scatter", "dynamic_update_slice")):
                return [self.merged([values[0], *self.opaque(values[1:], shapes)])]
        if (callee := _callee(eqn)) is not None:
            return list(map(self.sharded, self.run(callee, values), shapes))
        if shapes == [_shape(var) for var in eqn.invars]:  # a cast, `tanh`, a barrier
            return values
        return self.opaque(values, shapes)

    # How a trail goes on, and how it ends.

    def rearranged(
        self, value: _Value, shape: Shape, move: Callable[[Origins], Origins | None]
    ) -> _Value:
        trails = {}
        for weight, trail in value.trails.items():
            if (origins := move(trail.origins)) is None:
                self.record(weight, trail, "opaque")
            else:
                trails[weight] = trail._replace(origins=origins)
        origins = move(value.origins) or ax.unlabelled(shape)
        return _Value(origins, trails, value.is_activation, value.last)

    def moved(self, eqn: JaxprEqn, value: _Value, shape: Shape) -> _Value:
        return self.rearranged(value, shape, lambda x: ax.moved(eqn, x, shape))

    def sharded(self, value: _Value, shape: Shape) -> _Value:
        if tuple(map(ax.size_of, value.origins)) == shape:
            return value
        return self.rearranged(value, shape, lambda x: ax.sharded(x, shape))

    def stretched(self, value: _Value, shape: Shape) -> _Value:
        """An operand that is a scalar, or has axes of size 1, in the result's shape."""
        if tuple(map(ax.size_of, value.origins)) == shape:
            return value
        return self.rearranged(
            value, shape, lambda x: ax.broadcast(x, shape, range(len(x)))
        )

    def merged(self, values: Sequence[_Value]) -> _Value:
        """Arrays of one shape, combined element by element."""
        is_activation = any(x.is_activation for x in values)
        if is_activation:
            values = [self.ended(x) for x in values]
        trails = {i: x for value in reversed(values) for i, x in value.trails.items()}
        axes = zip(*(x.origins for x in values), strict=True)
        origins = tuple(functools.reduce(self.roles.linked, axis) for axis in axes)
        return _Value(origins, trails, is_activation, _last(values))

    def record(self, weight: int, trail: _Trail, how: Any, **sides: Any) -> None:
        evidence, present = self.weights[weight], ax.weight_axes(trail.origins)
        gone = frozenset(range(len(evidence.shape))) - present - trail.contracted
        stack = (trail.scanned & gone) | sides.pop("stack", _NONE)
        indexed = (gone - stack) | sides.pop("indexed", _NONE)
        evidence.uses.add(Use(how, stack, indexed, trail.gathered & gone, **sides))

    def ended(self, value: _Value) -> _Value:
        """`value`, whose weights have been used, but not on activations as matrices."""
        for weight, trail in value.trails.items():
            if trail.contracted:
                outputs = ax.weight_axes(trail.origins)
                self.record(
                    weight, trail, "product", inputs=trail.contracted, outputs=outputs
                )
            else:
                self.record(weight, trail, "elementwise")
        return dataclasses.replace(value, trails={}) if value.trails else value

    def opaque(self, values: Sequence[_Value], shapes: list[Shape]) -> list[_Value]:
        """A primitive that is not known. It may well be a kernel for a product."""
        trails = [item for value in values for item in value.trails.items()]
        for weight, trail in trails:
            self.record(weight, trail, "opaque")
        is_product = any(len(ax.weight_axes(x.origins)) > 1 for _, x in trails)
        self.feeding |= _last(values) if is_product else 0
        is_activation = is_product or any(x.is_activation for x in values)
        return [
            _Value(ax.unlabelled(x), {}, is_activation, _last(values)) for x in shapes
        ]

    # Products.

    def matrices(self, side: _Side) -> dict[int, _Trail]:
        """The weights in an operand that have both inputs and outputs in the product.

        A weight that is repeated along one of those, as a position table is over the
        batch, is rather the input of the other operand.
        """

        def is_matrix(trail: _Trail) -> bool:
            sides = _at(trail.origins, side.contracted), _at(trail.origins, side.free)
            axes = (axis for x in sides for axis in x if ax.size_of(axis) > 1)
            has_both = (any if trail.contracted else all)(map(ax.weight_axes, sides))
            return has_both and all(map(ax.is_labelled, axes))

        trails = side.value.trails.items()
        return {i: x for i, x in trails if i not in self.queries and is_matrix(x)}

    def multiplied(
        self, side: _Side, weights: Mapping[int, _Trail], window: Sequence[int] = ()
    ) -> int:
        """Record the use of these weights as matrices, and return their bits."""
        for weight, trail in weights.items():
            inputs, outputs, batch, group, positions = (
                ax.weight_axes(_at(trail.origins, x))
                for x in (side.contracted, side.free, side.batch, side.group, window)
            )
            # Of two factors, the first has the product's inputs, and gives the second
            # its own.
            if inputs:
                outputs |= trail.contracted
            self.record(
                weight,
                trail,
                "product" if trail.contracted else "matrix",
                inputs=inputs or trail.contracted,
                outputs=outputs,
                stack=batch,
                indexed=group,
                window=positions,
            )
            self.roles.batched |= self.roles.wholes(_at(trail.origins, side.batch))
        return sum(1 << weight for weight in weights)

    def fed(self, matrix: _Side, given: _Side) -> None:
        """Note what a matrix does to the axes of its input."""
        own, summed = (_at(x.value.origins, x.contracted) for x in (matrix, given))
        self.roles.summed |= labels(summed)
        self.roles.carried |= labels(_at(given.value.origins, given.free))
        if len(self.roles.wholes(own)) > 1:
            for axes in zip(own, summed, strict=True):
                self.roles.meetings.update(self.roles.pairs(*axes))
            if sum(x.is_outer for axis in summed for x in axis) > 1:
                for weight in matrix.value.trails:
                    self.weights[weight].is_bilinear = True

    def met(self, left: _Side, right: _Side) -> bool:
        """Note what a product of activations shows. Is it an outer product?"""
        if left.value.trails or right.value.trails:
            return False
        for side, gate in (left, right), (right, left):
            shared, other = (
                _at(x.value.origins, (*x.batch, *x.contracted)) for x in (side, gate)
            )
            own = _at(side.value.origins, side.free)
            if not gate.is_wide:
                self.roles.weigh(shared, own, other, gate.value.is_activation)
            if side.contracted:
                kept = ax.without(side.value.origins, side.contracted)
                self.roles.attended |= labels(kept)
        return left.is_wide and right.is_wide and not left.contracted

    def times(self, a: _Value, b: _Value, shape: Shape) -> _Value:
        sizes = zip(*(map(ax.size_of, x.origins) for x in (a, b)), strict=False)
        shared = [i for i, (m, n) in enumerate(sizes) if m == n]
        is_outer = self.met(_Side(a, (), shared), _Side(b, (), shared))
        new = self.merged([self.stretched(x, shape) for x in (a, b)])
        if is_outer:
            return dataclasses.replace(new, origins=ax.crossed(new.origins, shared))
        return new

    def applied(self, origins: Origins, sides: Sequence[_Side], used: int) -> _Value:
        """The result of a product in which the weights `used` were matrices."""
        last, has_weights = _last(x.value for x in sides), False
        for value in (side.value for side in sides):
            rest = {i: x for i, x in value.trails.items() if not used >> i & 1}
            self.ended(dataclasses.replace(value, trails=rest))
            has_weights |= bool(value.trails)
        if has_weights and sides[0].contracted:  # a readout may be a mere vector
            self.feeding |= last
            return _Value(origins, {}, True, used)
        return _Value(origins, {}, any(x.value.is_activation for x in sides), last)

    def dot(self, eqn: JaxprEqn, lhs: _Value, rhs: _Value) -> _Value:
        ragged = eqn.params.get("ragged_dot_dimension_numbers")
        contracted, batch = (
            ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]
        )
        left = _Side(lhs, contracted[0], batch[0])
        right = _Side(
            rhs, contracted[1], batch[1], ragged.rhs_group_dimensions if ragged else ()
        )

        def result(a: Origins, b: Origins) -> Origins:
            shared = map(self.roles.linked, _at(a, left.batch), _at(b, right.batch))
            return (*shared, *_at(a, left.free), *_at(b, right.free))

        origins, shape = result(lhs.origins, rhs.origins), _shape(eqn.outvars[0])
        if len(origins) != len(shape):  # ragged along the contracted axis
            return self.opaque([lhs, rhs], [shape])[0]
        first, second = self.matrices(left), self.matrices(right)
        if not (first and second):
            if first or second:
                self.fed(*((left, right) if first else (right, left)))
            if self.met(left, right):
                origins = ax.crossed(origins, range(len(left.batch)))
            used = self.multiplied(left, first) | self.multiplied(right, second)
            return self.applied(origins, (left, right), used)

        # A product of weights is a weight, whose use will say which factor is first.
        trails = {}
        for side, weights, other in (left, first, rhs), (right, second, lhs):
            beside = tuple((Factor(ax.size_of(x), ax.JOINED),) for x in other.origins)
            for weight, trail in weights.items():
                if trail.contracted:
                    self.multiplied(side, {weight: trail})
                    continue
                free = labels(_at(trail.origins, side.free))
                self.factors[weight] = free, sum(1 << i for i in other.trails)
                pair = trail.origins, beside
                trails[weight] = trail._replace(
                    origins=result(*pair if side is left else reversed(pair)),
                    contracted=ax.weight_axes(_at(trail.origins, side.contracted)),
                )
            rest = {i: x for i, x in side.value.trails.items() if i not in weights}
            self.ended(dataclasses.replace(side.value, trails=rest))
        return _Value(origins, trails)

    def convolution(self, eqn: JaxprEqn, image: _Value, kernel: _Value) -> _Value:
        given, (outputs, inputs, *window), made = eqn.params["dimension_numbers"]
        origins = list(ax.unlabelled(_shape(eqn.outvars[0])))
        origins[made[1]] = filters = kernel.origins[outputs]
        side = _Side(kernel, (inputs, *window), ())
        used = self.multiplied(side, self.matrices(side), window)
        self.roles.summed |= labels([image.origins[given[1]]])
        # This is how `vmap` runs the members of an ensemble side by side.
        if len(filters) > 1 and eqn.params["feature_group_count"] > 1:
            self.roles.linked(filters[:1], image.origins[given[1]])
            self.roles.batched |= self.roles.wholes([filters[:1]])
        return self.applied(tuple(origins), (side, _Side(image, (), ())), used)

    # Indexing and loops.

    def gather(self, eqn: JaxprEqn, table: _Value) -> _Value:
        before, shape = _shape(eqn.invars[0]), _shape(eqn.outvars[0])
        numbers, sizes = eqn.params.get("dimension_numbers"), eqn.params["slice_sizes"]
        looked_up = numbers.start_index_map if numbers else range(len(before))
        rows = [i for i in looked_up if sizes[i] == 1 < before[i]]
        if shape == before and rows == [len(shape) - 1]:  # its columns, reordered
            return table

        def forget(origins: Origins) -> Origins | None:
            blank = ax.unlabelled(before)
            kept = (blank[i] if i in rows else x for i, x in enumerate(origins))
            return ax.moved(eqn, tuple(kept), shape)

        trails = {
            i: x._replace(gathered=x.gathered | ax.weight_axes(_at(x.origins, rows)))
            for i, x in table.trails.items()
        }
        new = self.rearranged(dataclasses.replace(table, trails=trails), shape, forget)
        # One row may be a layer's gain, and many slices may be the tokens' experts.
        are_vectors = sum(size > 1 for size in sizes) < 2
        if rows and trails and are_vectors and math.prod(shape) > math.prod(sizes):
            return dataclasses.replace(self.ended(new), is_activation=True)
        return new

    def loop(
        self, body: Any, fixed: list[_Value], carry: list[_Value], rows: list[_Value]
    ) -> list[_Value]:
        """The results of `body`, run until its carry shows nothing new."""

        def outline(values: list[_Value]) -> list[Any]:
            return [(x.last, x.is_activation, x.trails.keys()) for x in values]

        while True:
            results = self.run(body, fixed + carry + rows)
            new = [self.merged(pair) for pair in zip(carry, results, strict=False)]
            if outline(new) == outline(carry):
                return new + results[len(carry) :]
            carry = new

    def scan(self, eqn: JaxprEqn, values: list[_Value]) -> list[_Value]:
        body = opened(eqn.params["jaxpr"])

        def unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            pairs = zip(outer, inner, strict=True)
            return sum(len(_shape(x)) == len(_shape(y)) for x, y in pairs)

        def row(value: _Value) -> _Value:
            trails = {
                i: x._replace(
                    origins=x.origins[1:],
                    scanned=x.scanned | ax.weight_axes(x.origins[:1]),
                )
                for i, x in value.trails.items()
            }
            return dataclasses.replace(value, origins=value.origins[1:], trails=trails)

        def stacked(value: _Value, var: Any) -> _Value:
            shape = _shape(var)
            return self.rearranged(
                value, shape, lambda x: ax.joined_along(x, 0, shape[0])
            )

        n, end = (
            unscanned(eqn.outvars, body.outvars),
            unscanned(eqn.invars, body.invars),
        )
        rows = [row(x) for x in values[end:]]
        results = self.loop(body, values[: end - n], values[end - n : end], rows)
        return [*results[:n], *map(stacked, results[n:], eqn.outvars[n:])]


def read_jaxpr(jaxpr: Any, n: int, queries: frozenset[int] = _NONE) -> list[Finding]:
    """What each weight is, for a loss whose first `n` arguments are the weights."""
    shapes = [_shape(var) for var in opened(jaxpr).invars]
    walk = _Walk(shapes[:n], queries)
    given = [_Value(ax.unlabelled(x)) for x in shapes]
    for weight, shape in enumerate(shapes[:n]):
        origins = tuple((Factor(x, Label(weight, i)),) for i, x in enumerate(shape))
        given[weight] = _Value(origins, {weight: _Trail(origins)})
    last = _last([walk.ended(value) for value in walk.run(jaxpr, given)])
    # Only their later use shows that what looked like a factor was the input.
    if found := {
        weight
        for weight, (free, other) in walk.factors.items()
        if walk.feeding & other and walk.roles.are_tokens(free)
    }:
        return read_jaxpr(jaxpr, n, queries | found)
    return findings(walk.weights, walk.roles.experts(), last & ~walk.feeding)
