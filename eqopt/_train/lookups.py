"""Running a loss on some rows of its tables, in place of the whole tables.

The loss is traced with tables of their full shapes, and its jaxpr is then evaluated
with only the rows. Each lookup is pointed at the place of its id among those rows. So
the model needs no change, and the gradient is only as large as the rows. Any other use
of a table has no meaning on its rows, and is an error.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int

from .._numerics.arrays import placed
from .._numerics.packed import pack
from .._numerics.programs import opened
from .._numerics.trees import leaves, only, quoted
from .._typing import KeyPath, PyTree
from .rows import unsharded

_UNCHANGED = "convert_element_type", "copy", "stop_gradient", "name"


@dataclasses.dataclass(frozen=True, eq=False)
class _Table:
    """Stands for a table of `size` rows. `ids` are sorted, and padded with `size`."""

    path: KeyPath
    size: int
    ids: Int[Array, " n"]
    rows: Array

    def places(self, ids: Array, is_filled: bool = False) -> Array:
        """Where `ids` are among the rows. With `is_filled`, some may be in no table."""
        wanted = unsharded(ids).astype(self.ids.dtype)
        places = jnp.searchsorted(self.ids, wanted)
        is_outside = (wanted < 0) | (wanted >= self.size)
        is_missing = jnp.take(self.ids, places, mode="clip") != wanted
        places = eqx.error_if(
            places,
            is_missing & ~is_outside if is_filled else is_missing | is_outside,
            f"The loss looks up a row of {quoted(self.path)} that is out of range, or "
            "is not among the ids that `rows` gave. Give `rows` every id that is used.",
        )
        return placed(jnp.where(is_outside, len(self.ids), places), ids)


def _bound(eqn: Any, values: Sequence[Any], **changes: Any) -> list[Any]:
    params = eqn.primitive.get_bind_params(eqn.params | changes)
    # Up to JAX 0.9, the functions among the parameters come apart.
    functions, params = params if isinstance(params, tuple) else ((), params)
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*functions, *values, **params)
    return result if eqn.primitive.multiple_results else [result]


def _looked_up(eqn: Any, table: _Table, rest: Sequence[Any]) -> list[Any] | None:
    """The result of a lookup of single rows, or `None` if `eqn` is not one."""
    name, params = eqn.primitive.name, eqn.params
    if name in _UNCHANGED:
        return [dataclasses.replace(table, rows=_bound(eqn, [table.rows])[0])]
    if name == "sharding_constraint":  # the rows are on every device
        return [table]
    if name == "reshard":  # and stay so, but the mesh's axes may change their types
        whole = params["dst_sharding"].update(spec=PartitionSpec())
        ids, rows = (
            _bound(eqn, [x], dst_sharding=whole)[0] for x in (table.ids, table.rows)
        )
        return [dataclasses.replace(table, ids=ids, rows=rows)]
    if name == "gather" and params["slice_sizes"][0] == 1:
        if 0 not in (axes := params["dimension_numbers"].start_index_map):
            return None
        is_filled = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        columns = [*jnp.unstack(jnp.asarray(rest[0]), axis=-1)]
        columns[axes.index(0)] = table.places(columns[axes.index(0)], is_filled)
        indices = jnp.stack([x.astype(table.ids.dtype) for x in columns], -1)
        flags = dict(unique_indices=False, indices_are_sorted=False)
        return _bound(eqn, [table.rows, indices], **flags)
    if name == "dynamic_slice" and params["slice_sizes"][0] == 1:
        place = table.places(first := jnp.asarray(rest[0]))
        return _bound(eqn, [table.rows, place.astype(first.dtype), *rest[1:]])
    if name == "slice" and eqn.outvars[0].aval.shape[0] == 1:
        starts, limits = params["start_indices"], params["limit_indices"]
        row = lax.dynamic_slice_in_dim(
            table.rows, table.places(jnp.int32(starts[0])), 1
        )
        return [lax.slice(row, (0, *starts[1:]), (1, *limits[1:]), params["strides"])]
    return None


def _scanned(eqn: Any, values: Sequence[Any]) -> list[Any] | None:
    """A scan that closes over a table. Its stacked operands have one more axis."""
    body = eqn.params["jaxpr"]

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(x.aval.ndim == y.ndim for x, y in zip(outer, inner, strict=True))

    carried, end = (
        unstacked(eqn.outvars, body.out_avals),
        unstacked(eqn.invars, body.in_avals),
    )
    start = end - carried
    if any(isinstance(x, _Table) for x in values[start:]):
        return None

    def advance(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _arrays(_evaluated(body, [*values[:start], *carry, *xs]))
        return results[:carried], results[carried:]

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(advance, [*values[start:end]], [*values[end:]], **options)
    return [*carry, *ys]


def _with_table(eqn: Any, values: Sequence[Any]) -> list[Any] | None:
    name, params = eqn.primitive.name, eqn.params

    def closure(jaxpr: Any, values: Sequence[Any]) -> Callable[[], list[Any]]:
        return lambda: _arrays(_evaluated(jaxpr, values))

    if name in ("jit", "closed_call"):
        return _evaluated(params.get("jaxpr") or params["call_jaxpr"], values)
    if name == "remat2":
        options = {key: params[key] for key in ("prevent_cse", "policy")}
        return jax.checkpoint(closure(params["jaxpr"], values), **options)()
    if name == "cond":
        return lax.switch(
            values[0], [closure(x, values[1:]) for x in params["branches"]]
        )
    if name == "scan":
        return _scanned(eqn, values)
    table, *rest = values
    if any(isinstance(x, _Table) for x in rest):
        return None
    with eqn.ctx.manager:
        return _looked_up(eqn, table, rest)


def _misused(values: Sequence[Any], use: str) -> ValueError:
    path = next(x.path for x in values if isinstance(x, _Table))
    return ValueError(
        f"`rows` names {quoted(path)}, so the loss may only look its rows up, as in "
        f"`table[ids]`, but it {use}. That needs every row, as a tied head or a penalty"
        " on all weights does. Leave this table out of `rows`."
    )


def _arrays(values: list[Any]) -> list[Any]:
    if any(isinstance(x, _Table) for x in values):
        raise _misused(values, "returns the whole table")
    return values


def _evaluated(closed: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = opened(closed)
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    known.update(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))

    def read(x: Any) -> Any:
        return x.val if isinstance(x, Literal) else known[x]

    for eqn in jaxpr.eqns:
        values = [*map(read, eqn.invars)]
        has_table = any(isinstance(x, _Table) for x in values)
        results = _with_table(eqn, values) if has_table else _bound(eqn, values)
        if results is None:
            raise _misused(values, f"gives the table to `{eqn.primitive.name}`")
        known.update(zip(eqn.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def on_rows(
    fn: Callable[..., Any], tables: PyTree, ids: Mapping[KeyPath, Array]
) -> Callable[..., Any]:
    """`fn(model, ...)`, for a model that has only the rows `ids` of its `tables`."""

    def call(model: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        def whole(tables: PyTree) -> Any:
            return pack(fn(eqx.combine(tables, model), *args, **kwargs))

        jaxpr, like = jax.make_jaxpr(whole, return_shape=True)(tables)
        rows = leaves(only(model, ids))
        given = [_Table(p, len(x), ids[p], rows[p]) for p, x in leaves(tables).items()]
        return like._replace(arrays=_arrays(_evaluated(jaxpr, given))).unpack()

    return call
