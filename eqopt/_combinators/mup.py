import dataclasses
import math
from collections import defaultdict
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import SequenceKey

from .._bases.hooked import AbstractHooked
from .._fields.checked import FRACTION, hyperparameters
from .._fields.printing import tree_of
from .._model.layers import TRACE_IT, Reading, as_reading
from .._model.layout import Layout
from .._model.masks import Mask, chosen, mask_field
from .._model.places import unboxed
from .._model.views import Views, check_known, layouts, views_field
from .._numerics.trees import leaves, nodes, only, path_names, quoted, swapped
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.traits import within
from .._protocol.walk import Child, rate_stages
from .._typing import KeyPath, Params, PyTree
from ..schedules import Product
from .multiply import AbstractMultiplier, Table

_ByName = dict[tuple[str, ...], Any]
Shapes = tuple[tuple[KeyPath, tuple[int, ...]], ...]


@runtime_checkable
class Orthogonalizes(Protocol):
    """A matrix rule such as Muon, whose direction has a known spectral norm."""

    def _spectral_norm(self, rows: int, columns: int) -> float: ...


class Base(eqx.Module):
    """The shapes of a model's weights, and the lengths of its lists, by path."""

    shapes: Shapes = eqx.field(static=True)
    lengths: tuple[tuple[KeyPath, int], ...] = eqx.field(static=True)


def _as_base(model: PyTree) -> Base:
    if isinstance(model, Base):
        return model
    parts = nodes(model)
    kinds = jax.Array | np.ndarray | jax.ShapeDtypeStruct
    arrays = ((path, x) for path, x in parts.items() if isinstance(x, kinds))
    return Base(
        tuple((unboxed(path, parts), x.shape) for path, x in arrays),
        tuple((path, len(x)) for path, x in parts.items() if type(x) in (list, tuple)),
    )


def _in_base(
    shapes: _ByName, lengths: _ByName, path: KeyPath, reading: Reading
) -> tuple[Any, float]:
    """The shape of a leaf's counterpart, and how much its lists have grown."""
    twin, depth = (), 1.0
    for n, key in enumerate(unboxed(path, reading.nodes)):
        if isinstance(key, SequenceKey) and twin in lengths:
            # The first and last layers of a list may be unlike the others.
            size, last = len(reading.nodes[path[:n]]), lengths[twin] - 1
            if size != last + 1:
                inner = min(key.idx, max(last - 1, 0))
                key = SequenceKey(last if key.idx == size - 1 else inner)
                depth *= size / (last + 1)
        twin += path_names((key,))
    shape, now = shapes.get(twin), reading.weights[path].shape
    if shape is None or len(shape) != len(now):
        raise ValueError(
            f"MuP: {quoted(path)}, of shape {now}, has no counterpart in `base`. "
            "Build both models with the same code."
        )
    return shape, depth


class _Growth(NamedTuple):
    """One leaf now and in the base model, and by how much its stack has grown."""

    now: Layout
    then: Layout
    depth: float
    reading: Reading

    @property
    def fans(self) -> tuple[float, float]:
        """The ratios of its outputs and of its inputs. A table's row is an output."""
        rows, columns = (
            self.now.rows / self.then.rows,
            self.now.columns / self.then.columns,
        )
        return (columns, 1.0) if self.now.kind == "embedding" else (rows, columns)


class MuP(AbstractMultiplier):
    r"""Maximal update parametrization (muP): transfer a learning rate across widths.

    `MuP` multiplies each parameter's learning rate by a factor. With $w$ and $d$ the
    model's width and depth divided by those of `base`, the factors are:

    | rate of | under Adam and its like | under SGD |
    |---|---|---|
    | a hidden matrix | $1 / w$ | 1 |
    | an input matrix, an embedding, a vector, the head | 1 | $w$ |
    | another matrix whose outputs do not grow, such as a router | $1 / w$ | $1 / w$ |

    Muon's matrices get the factor that gives their steps a spectral norm in proportion
    to $\sqrt{\text{out} / \text{in}}$. Each weight decay is divided by its learning
    rate's factor. With `depth_alpha`, the rates inside the blocks are also multiplied
    by $d^{\alpha - 1}$, or under SGD by $d^{2 \alpha - 1}$, and Adam's `eps` by
    $d^{-\alpha} / w$.

    The model itself must multiply the input of its head by $1 / w$ and each residual
    branch by $d^{-\alpha}$, divide attention scores by the size of a head and not by
    its root, and initialise hidden matrices with a standard deviation of
    $1 / \sqrt{\text{in}}$, and the head with one that does not depend on $w$. The
    wrapper adds no state.

    From Yang et al., *Tensor Programs V*, arXiv 2203.03466, and Dey et al., *Don't be
    lazy: CompleteP enables compute-efficient deep transformers*, arXiv 2505.01618.

    Args:
        inner: An optimizer whose `scales_like` is set, or Muon, in any wrappers.
        base: The small model that the learning rate was tuned on. It may be abstract.
        depth_alpha: The depth exponent $\alpha$, which is 1 for CompleteP. By default
            depth is ignored.
        heads: The output heads. By default they are those of `WithLayout`'s trace, or
            else the one matrix whose inputs grow and whose outputs do not.
        views: How to read parameters as matrices, as for `Muon`. Use `None` for a
            parameter that is no matrix. The views of a matrix optimizer in `inner`
            apply too.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.MuP(eqopt.Adam(1.0), jnp.ones((2, 2)))
        >>> w = jnp.ones((8, 8))
        >>> print(f"{opt.step(w, w, opt.init(w))[0][0, 0]:.2f}")
        0.75
    """

    base: Base = eqx.field(converter=_as_base)
    _: KW_ONLY
    depth_alpha: Annotated[float, FRACTION] | None = eqx.field(
        default=None, static=True
    )
    heads: Mask = mask_field()
    views: Views = views_field()

    _reads_shapes: ClassVar[bool] = True

    def _arguments(self) -> dict[str, Any]:
        shapes = {path: jax.ShapeDtypeStruct(x, "f4") for path, x in self.base.shapes}
        return {"base": tree_of(shapes)}

    def _layouts(self, paths: set[KeyPath], reading: Reading) -> dict[KeyPath, Layout]:
        """Those of whole weights, as they are stored. A stage may see only a piece."""
        reading = dataclasses.replace(reading, orders={})
        # Inside a matrix optimizer, `None` only sends a leaf to the fallback.
        hooked = (x for x in within(self.inner) if isinstance(x, AbstractHooked))
        views = [pair for x in hooked for pair in x._views() if pair[1] is not None]
        weights = only(reading.model, paths & reading.weights.keys())
        found = layouts([*self.views, *views], weights, reading)
        for path, x in layouts((), weights, reading).items():
            own = (*range(x.stacked, len(x.shape)),)
            found.setdefault(
                path, Layout(x.shape, own, (), "vector", stacked=x.stacked)
            )
        return found

    def _growths(self, inner: Child, model: PyTree) -> dict[KeyPath, _Growth]:
        """Each leaf is read as the stage that applies its rate reads it."""
        # By names, which an NNX Module shares with its `State`.
        shapes, lengths = (
            {path_names(path): x for path, x in pairs}
            for pairs in (self.base.shapes, self.base.lengths)
        )
        outer, readers = as_reading(model), defaultdict(set)
        stages, found = rate_stages(inner, outer), {}
        for path in leaves(inner.params):
            readers[stages[path].model if path in stages else outer].add(path)
        for reading, paths in readers.items():
            for path, now in self._layouts(paths, reading).items():
                shape, depth = _in_base(shapes, lengths, path, reading)
                stack = reading.places[path].stack
                depth *= math.prod(now.shape[axis] / shape[axis] for axis in stack)
                depth = 1.0 if self.depth_alpha is None else depth
                then = dataclasses.replace(now, shape=shape)
                found[path] = _Growth(now, then, depth, reading)
        check_known({p: x.now for p, x in found.items() if p in stages}, self)
        return found

    def _heads(self, growths: dict[KeyPath, _Growth]) -> set[KeyPath]:
        if self.heads is not None:
            readings = {x.reading for x in growths.values()}
            return {path for x in readings for path in chosen(self.heads, x)}
        narrow = {
            p: x.reading for p, x in growths.items() if x.fans[0] == 1 != x.fans[1]
        }
        untraced = [path for path, reading in narrow.items() if reading.traced is None]
        if len(untraced) > 1:
            raise ValueError(
                f"MuP cannot tell which of {', '.join(map(quoted, untraced[:4]))} is "
                "the output head: each has inputs that grow and outputs that do not. "
                f"Name it with `heads=select.path(...)`, or trace the loss: {TRACE_IT}."
            )
        return {*untraced, *(p for p, x in narrow.items() if x.places[p].is_head)}

    def _factors(self, inner: Child, model: PyTree, count: Any) -> tuple[Table, Table]:
        stages, rates, decays = rate_stages(inner, model), {}, {}
        alpha, growths = self.depth_alpha or 0.0, self._growths(inner, model)
        heads = self._heads(growths)
        for path, growth in growths.items():
            if path in stages:
                stage = stages[path].optimizer
                assert stage is not None
                width = _width_factor(stage, growth, path, path in heads)
                power = 2 * alpha - 1 if stage.scales_like == "sgd" else alpha - 1
                rates[path], decays[path] = width * growth.depth**power, 1 / width
        rates, decays = (
            {p: x for p, x in t.items() if x != 1} for t in (rates, decays)
        )
        return rates, decays

    def _reads(self, state: Any, params: Params, model: PyTree) -> Table:
        return self._factors(Child(self.inner, state, params), model, None)[0]

    def _adapted(self, inner: Child, model: PyTree) -> AbstractOptimizer[Any]:
        """With Adam's `eps` shrunk as the gradients are, for CompleteP."""
        adams = [x for x in within(self.inner) if x.scales_like == "adam"]
        if self.depth_alpha is None:
            return self.inner
        if not (growths := self._growths(inner, model).values()):
            return self.inner
        depth, width = max(x.depth for x in growths), max(x.fans[1] for x in growths)
        factor, adapted = depth**-self.depth_alpha / width, self.inner
        for adam in {id(x): x for x in adams if "eps" in hyperparameters(x)}.values():
            eps = hyperparameters(adam)["eps"]
            eps = Product(factor, eps) if callable(eps) else factor * eps
            adapted = swapped(adapted, adam, dataclasses.replace(adam, eps=eps))
        return adapted


def _width_factor(
    stage: AbstractOptimizer[Any], growth: _Growth, path: KeyPath, is_head: bool
) -> float:
    """What makes the step's spectral norm grow as the root of outputs over inputs."""
    (outputs, inputs), (now, then, *_) = growth.fans, growth
    head = inputs if is_head else 1.0  # which makes up for the factor on its input
    if stage.scales_like == "sgd":
        return outputs / inputs * head**2
    if stage.scales_like == "adam":
        return head / inputs
    if not isinstance(stage, Orthogonalizes) or now.kind != "matrix":
        raise ValueError(
            f"MuP does not know how the steps of {type(stage).__name__} grow with the "
            f"width of {quoted(path)}. Use an optimizer like Adam, SGD or Muon, or "
            "`Multiply`."
        )
    new, old = (stage._spectral_norm(x.rows, x.columns) for x in (now, then))
    return head * math.sqrt(outputs / inputs) * old / new
