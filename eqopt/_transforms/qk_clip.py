import itertools
import math
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import DictKey
from jaxtyping import Array

from .._numerics.trees import leaves, nodes, quoted
from .._typing import KeyPath, PyTree
from ..extend import (
    AbstractTransform,
    Context,
    CountState,
    Layout,
    Mask,
    Positive,
    Size,
    Updates,
    Views,
    each,
    mask_field,
    views_field,
    widen,
)

_Projection: TypeAlias = tuple[str, dict[KeyPath, Layout]]


def _layers(layout: Layout) -> int:
    return layout.count // layout.split


def _sizes(group: dict[KeyPath, Layout]) -> list[int]:
    """The number of rows in each layer."""
    return [x.rows * x.split for x in group.values() for _ in range(_layers(x))]


def _spelling(key: Any) -> list[Any]:
    """A dict's key, with its numbers at the odd places: `["layer_", 2, ""]`."""
    parts = re.split(r"(\d+)", str(key.key))
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def _in_order(tree: PyTree) -> dict[KeyPath, Any]:
    """The leaves, with `layer_2` before `layer_10`. JAX sorts dict keys as text."""
    found = nodes(tree)
    places = {path: i for i, path in enumerate(found)}

    def rank(path: KeyPath) -> list[Any]:
        return [
            _spelling(key)
            if _is_sorted(found[path[:n]], key)
            else places[path[: n + 1]]
            for n, key in enumerate(path)
        ]

    return dict(sorted(leaves(tree).items(), key=lambda pair: rank(pair[0])))


def _is_sorted(node: Any, key: Any) -> bool:
    """Whether `node` has forgotten the order in which its keys were written."""
    return isinstance(key, DictKey) and not isinstance(node, OrderedDict)


def _check_order(layers: list[KeyPath], weights: PyTree, logits: PyTree) -> None:
    """Refuse layers whose order is only that of the alphabet, unless `logits` agree."""
    named, found = {key for path in leaves(logits) for key in path}, nodes(weights)
    for first, second in itertools.pairwise(layers):
        n = next(n for n, key in enumerate(first) if key != second[n])
        keys = first[n], second[n]
        if not _is_sorted(found[first[:n]], first[n]) or named.issuperset(keys):
            continue
        if _spelling(keys[0])[::2] != _spelling(keys[1])[::2]:
            raise ValueError(
                f"QKClip cannot tell whether the logits of {quoted(first)} or of "
                f"{quoted(second)} come first. Give them as a dict with the model's "
                f"keys, {keys[0].key!r} and {keys[1].key!r}."
            )


class QKClip(AbstractTransform[CountState]):
    r"""Shrink the queries and keys of each attention head whose logits are too large.

    It goes last in a `Chain`. The loss reports $S$, each head's largest logit over the
    batch, in its `aux`, and after the step that head's weights and biases are scaled:

    $$k = \min(1, \tau / S), \qquad W_q \leftarrow \sqrt{k} W_q, \qquad
    W_k \leftarrow \sqrt{k} W_k$$

    Where heads share a key, the key is left alone and the query takes all of $k$. A
    head whose $S$ is negative or not finite is left alone. `QKClip` does nothing for a
    model that normalises its queries and keys.

    From *Kimi K2: Open Agentic Intelligence*, arXiv 2507.20534.

    Args:
        threshold: The largest logit to allow, $\tau$.
        query: The query projections, whose rows are one head after another.
        key: The key projections. Leave it out if heads share keys.
        fused: In place of those two, projections whose rows are all the queries, then
            all the keys, then all the values.
        key_heads: The number of keys in a fused projection, if heads share them.
        logits: A function from `aux` to $S$; by default `aux` is $S$. That is an array
            of shape `(layers, heads)` or a list of its rows, from the first layer to
            the last. For layers in a dict, it may be a dict with the same keys, and
            must be unless the keys are numbered, as in `layer_0`.
        views: As for `Muon`, for projections that are not laid out as `(out, in)`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> clip = eqopt.QKClip(threshold=100.0, fused=eqopt.select.path("qkv"))
        >>> opt = eqopt.Chain(eqopt.SGD(0.0), clip)
        >>> w = {"qkv": jnp.ones((6, 2))}
        >>> w, _ = opt.step(w, w, opt.init(w), aux=jnp.array([[400.0, 50.0]]))
        >>> print(w["qkv"][:, 0])
        [0.5 1.  0.5 1.  1.  1. ]
    """

    threshold: Positive = 100.0
    _: KW_ONLY
    query: Mask = mask_field()
    key: Mask = mask_field()
    fused: Mask = mask_field()
    key_heads: Size | None = eqx.field(default=None, static=True)
    logits: Callable[[Any], Any] | None = eqx.field(default=None, static=True)
    views: Views = views_field()

    gives_weights: ClassVar[bool] = True
    reads_aux: ClassVar[bool] = True

    def __check_init__(self) -> None:
        separate = self.query is not None and self.key_heads is None
        fused = self.query is None and self.key is None
        if not (separate if self.fused is None else fused):
            raise ValueError(
                "QKClip needs to be told the attention's projections: either `query` "
                "and perhaps `key`, or `fused` and perhaps `key_heads`. Give a "
                "selector, such as `select.path('*.query_proj')`."
            )

    def _projections(self, context: Context) -> list[_Projection]:
        """The weights, and apart from them the biases, that each selector picks."""
        layouts, found = _in_order(context.layouts), []
        for role in ("query", "key", "fused"):
            if (mask := getattr(self, role)) is not None:
                picks = leaves(context.is_in(mask))
                own = {path: x for path, x in layouts.items() if picks[path]}
                biases = {path: x for path, x in own.items() if x.kind == "vector"}
                weights = {path: x for path, x in own.items() if path not in biases}
                found += [(role, weights)] + [(role, biases)] * bool(biases)
        first = _sizes(found[0][1])
        for role, group in found:
            if not group:
                raise ValueError(f"QKClip: `{role}` picks no matrix that is trained.")
            if _sizes(group) != first:
                raise ValueError(
                    f"QKClip: each selector must pick one projection in every layer, "
                    f"but `{role}` picks leaves with {_sizes(group)} rows, and "
                    f"`{found[0][0]}` matrices with {first}. If heads share keys, "
                    "leave `key` out."
                )
        return found

    def _shrinks(self, context: Context, group: dict[KeyPath, Layout]) -> Array:
        """$k$, for each head of each layer of `group`."""
        if (aux := context.extra.get("aux")) is None:
            raise ValueError(
                "QKClip needs the largest logits. Return them from the loss and pass "
                "`has_aux=True`, or give them to `step` as `aux=`."
            )
        logits = aux if self.logits is None else self.logits(aux)
        if "microbatches" in context.extra:
            logits = jax.tree.map(lambda x: x.max(0), logits)
        _check_order([*group], context.weights, logits)
        keys = {key for path in group for key in path if isinstance(key, DictKey)}
        if isinstance(logits, Mapping) and keys.issuperset(map(DictKey, logits)):
            logits = jnp.vstack([*_in_order(logits).values()])
        top = None if isinstance(logits, Mapping) else widen(jnp.asarray(logits))
        layers = len(_sizes(group))
        if top is None or not top.size or math.prod(top.shape[:-1]) != layers:
            raise ValueError(
                f"QKClip: the logits must have the shape ({layers}, heads), but are "
                f"{eqx.tree_pformat(logits)}. Take the maximum over the batch, and "
                "pick them out of `aux` with `logits=`."
            )
        top = lax.stop_gradient(top).reshape(layers, -1)
        top = jnp.where(jnp.isfinite(top), jnp.maximum(top, 0), 0)
        return jnp.minimum(1, self.threshold / (top + 1e-6))

    def _by_row(self, role: str, k: Array, path: KeyPath, layout: Layout) -> Array:
        """The factor for each element of a leaf, given its layers' $k$."""
        layers, heads = k.shape
        keys = self.key_heads or heads
        is_shared = keys != heads if role == "fused" else self.key is None
        parts = [k if is_shared else jnp.sqrt(k)]
        if role == "fused":
            ones = jnp.ones((layers, keys), k.dtype)
            parts += [ones if is_shared else parts[0], ones]
        factors, rows = jnp.concatenate(parts, 1), layout.rows * layout.split
        if rows % factors.shape[1]:
            raise ValueError(
                f"QKClip: the logits are for {heads} heads, which does not fit the "
                f"{rows} rows of {quoted(path)}."
            )
        factors = factors.repeat(rows // factors.shape[1], 1)
        shape = layout.count, layout.rows, layout.columns
        factors = jnp.broadcast_to(factors.reshape(*shape[:2], 1), shape)
        return layout.from_matrices(factors)

    def transform(
        self, grads: Updates, state: CountState, context: Context
    ) -> tuple[Updates, CountState]:
        projections, factors = self._projections(context), {}
        k = self._shrinks(context, projections[0][1])
        for role, group in projections:
            ends = itertools.accumulate(map(_layers, group.values()))
            for (path, layout), end in zip(group.items(), ends, strict=True):
                own = k[end - _layers(layout) : end]
                factors[path] = self._by_row(role, own, path, layout)

        def scaled(path: KeyPath, weight: Array) -> Array:
            is_picked = path in factors
            return weight * factors[path].astype(weight.dtype) if is_picked else weight

        moved = each(lambda u, w: w + u.astype(w.dtype), grads, context.weights)
        return jax.tree.map_with_path(scaled, moved), state
