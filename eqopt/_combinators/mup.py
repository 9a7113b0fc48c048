import dataclasses
import math
from dataclasses import KW_ONLY
from typing import Annotated, Any, NamedTuple, Protocol, runtime_checkable

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import SequenceKey

from .._fields.checked import FRACTION, hyperparameters
from .._fields.printing import tree_of
from .._model.layers import as_reading
from .._model.layout import Layout, natural_layouts
from .._numerics.trees import nodes, quoted, swapped
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.traits import within
from .._protocol.walk import Child, rate_stages
from .._typing import KeyPath, Params, PyTree
from ..schedules import Product
from .multiply import AbstractMultiplier, Table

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
    parts = nodes(model).items()
    kinds = jax.Array | np.ndarray | jax.ShapeDtypeStruct
    return Base(
        tuple((path, x.shape) for path, x in parts if isinstance(x, kinds)),
        tuple((path, len(x)) for path, x in parts if type(x) in (list, tuple)),
    )


class _Growth(NamedTuple):
    """One leaf now and in the base model, and by how much its stack has grown."""

    now: Layout
    then: Layout
    depth: float

    @property
    def fans(self) -> tuple[float, float]:
        """The ratios of its outputs and of its inputs. A table's row is an output."""
        rows, columns = (
            self.now.rows / self.then.rows,
            self.now.columns / self.then.columns,
        )
        return (columns, 1.0) if self.now.kind == "embedding" else (rows, columns)


class MuP(AbstractMultiplier):
    r"""Scale rates and decays with a model's width, so that a tuned rate carries over.

    With $w$ and $d$ the width and the depth over those of `base`:

    | rate of | under Adam and its like | under SGD |
    |---|---|---|
    | a hidden matrix | $1 / w$ | 1 |
    | an input matrix, an embedding, a vector, the head | 1 | $w$ |

    Muon's matrices get the factor that gives their steps a spectral norm in proportion
    to $\sqrt{\text{out} / \text{in}}$. Each decay is divided by its rate's factor. With
    `depth_alpha`, the rates inside the blocks are also multiplied by $d^{\alpha - 1}$,
    or under SGD by $d^{2 \alpha - 1}$, and Adam's `eps` by $d^{-\alpha} / w$.

    The model itself must multiply its logits by $1 / w$ and each residual branch by
    $d^{-\alpha}$, divide attention scores by the size of a head and not by its root,
    and draw hidden matrices with a deviation of $1 / \sqrt{\text{in}}$ and the head
    with one that is free of $w$. The state is `inner`'s.

    From Yang et al., *Tensor Programs V*, arXiv 2203.03466, and Dey et al., *Don't be
    lazy: CompleteP enables compute-efficient deep transformers*, arXiv 2505.01618.

    Args:
        inner: An optimizer whose `scales_like` is set, or Muon, in any wrappers.
        base: The model that the rate was tuned on. It may be abstract.
        depth_alpha: $\alpha$, which is 1 for CompleteP. By default depth is ignored.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.MuP(eqopt.Adam(1.0), jnp.ones((2, 2))), jnp.ones((8, 8))
        >>> print(f"{opt.step(w, w, opt.init(w))[0][0, 0]:.2f}")
        0.75
    """

    base: Base = eqx.field(converter=_as_base)
    _: KW_ONLY
    depth_alpha: Annotated[float, FRACTION] | None = eqx.field(
        default=None, static=True
    )

    def _arguments(self) -> dict[str, Any]:
        shapes = {path: jax.ShapeDtypeStruct(x, "f4") for path, x in self.base.shapes}
        return {"base": tree_of(shapes)}

    def _growths(self, params: Params, model: PyTree) -> dict[KeyPath, _Growth]:
        shapes, lengths = dict(self.base.shapes), dict(self.base.lengths)
        known, found = as_reading(model).nodes, {}
        for path, now in natural_layouts(params, model).items():
            if path not in known or known[path] is None:  # a probe, not the model
                continue
            twin, depth = (), 1.0
            for n, key in enumerate(path):
                if isinstance(key, SequenceKey) and twin in lengths:
                    # The first and last layers of a list may be unlike the others.
                    size, last = len(known[path[:n]]), lengths[twin] - 1
                    if size != last + 1:
                        inner = min(key.idx, max(last - 1, 0))
                        key = SequenceKey(last if key.idx == size - 1 else inner)
                        depth *= size / (last + 1)
                twin = (*twin, key)
            if twin not in shapes or len(shapes[twin]) != len(now.shape):
                raise ValueError(
                    f"MuP: {quoted(path)}, of shape {now.shape}, has no counterpart in "
                    "`base`. Build both models with the same code."
                )
            then = dataclasses.replace(now, shape=shapes[twin])
            depth *= math.prod(now.stack) / math.prod(then.stack)
            found[path] = _Growth(now, then, 1.0 if self.depth_alpha is None else depth)
        return found

    def _factors(self, inner: Child, model: PyTree, count: Any) -> tuple[Table, Table]:
        stages, rates, decays = rate_stages(inner, model), {}, {}
        alpha = self.depth_alpha or 0.0
        for path, growth in self._growths(inner.params, model).items():
            if path in stages:
                stage = stages[path].optimizer
                assert stage is not None
                width = _width_factor(stage, growth, path)
                power = 2 * alpha - 1 if stage.scales_like == "sgd" else alpha - 1
                rates[path], decays[path] = width * growth.depth**power, 1 / width
        rates, decays = (
            {p: x for p, x in t.items() if x != 1} for t in (rates, decays)
        )
        return rates, decays

    def _adapted(self, params: Params, model: PyTree) -> AbstractOptimizer[Any]:
        """With Adam's `eps` shrunk as the gradients are, for CompleteP."""
        adams = [x for x in within(self.inner) if x.scales_like == "adam"]
        growths = self._growths(params, model).values()
        if self.depth_alpha is None or not growths:
            return self.inner
        depth, width = max(x.depth for x in growths), max(x.fans[1] for x in growths)
        factor, inner = depth**-self.depth_alpha / width, self.inner
        for adam in {id(x): x for x in adams if "eps" in hyperparameters(x)}.values():
            eps = hyperparameters(adam)["eps"]
            eps = Product(factor, eps) if callable(eps) else factor * eps
            inner = swapped(inner, adam, dataclasses.replace(adam, eps=eps))
        return inner


def _width_factor(
    stage: AbstractOptimizer[Any], growth: _Growth, path: KeyPath
) -> float:
    """What makes the step's spectral norm grow as the root of outputs over inputs."""
    (outputs, inputs), (now, then, _) = growth.fans, growth
    head = inputs if outputs == 1 else 1.0  # which makes up for the logits' factor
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
