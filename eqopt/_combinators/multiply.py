"""Factors on the learning rate and the decay, for each group, layer or element."""

import abc
import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from wadler_lindig import AbstractDoc, pdoc

from .._bases.wrapper import WrapperState
from .._fields.checked import AbstractChecked
from .._inspect.sample_params import HasPosterior
from .._model.layers import Reading, as_reading
from .._model.lining import check_lines_up, lined_up
from .._model.masks import AbstractSelector, as_mask, list_items, picked
from .._numerics.arrays import working_dtype
from .._numerics.piece import cut
from .._numerics.trees import ancestor, leaves, quoted
from .._optax.bridge import FromOptax, as_optimizer
from .._protocol.call import Call
from .._protocol.optimizer import AbstractAround, AbstractOptimizer, Report
from .._protocol.state import increment, zero_count
from .._protocol.step import times
from .._protocol.walk import Child, is_frozen, rate_stages, stages_by_leaf
from .._typing import KeyPath, Params, PyTree, Updates

Table = dict[KeyPath, Any]


class AbstractMultiplier(AbstractAround[Any]):
    """Hands factors down to the stages that apply the rate and the decay.

    Scaling the result instead would also scale an average's pull or a rounding error,
    and be lost on a wrapper that keeps the weights.
    """

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)

    @abc.abstractmethod
    def _factors(self, inner: Child, model: PyTree, count: Any) -> tuple[Table, Table]:
        """The factors on the rates and on the decays, lined up with their leaves."""

    @property
    def gives_step(self) -> bool:
        return self.inner.gives_step

    @property
    def _counts(self) -> bool:
        """Whether it needs a count of its own, around `inner`'s state."""
        return False

    def _adapted(self, inner: Child, model: PyTree) -> AbstractOptimizer[Any]:
        return self.inner

    def _init(self, params: Params, model: PyTree, key: Array | None) -> Any:
        inner = Child(self.inner, self.inner._init(params, model, key), params)
        rates, decays = self._factors(inner, model, zero_count())
        met, stages = stages_by_leaf(inner, model), rate_stages(inner, model)
        for path in (path for path in met if not is_frozen(met[path])):
            if path in rates and path not in stages:
                raise ValueError(
                    f"{type(self).__name__}: no stage of `inner` applies a learning "
                    f"rate to {quoted(path)}. Put {type(self).__name__} around the "
                    "optimizer."
                )
            if path not in stages or (stage := stages[path].optimizer) is None:
                continue
            name, other = type(self).__name__, type(stage).__name__
            if path in decays and isinstance(stage, FromOptax):
                raise ValueError(
                    f"{name} cannot reach the decay of {quoted(path)} inside Optax. "
                    "Use one of eqopt's optimizers."
                )
            if path in decays and isinstance(stage, HasPosterior):
                raise ValueError(
                    f"{name} cannot change the decay of {quoted(path)}, which is the "
                    f"prior of {other}. Give that parameter a {other} of its own with "
                    "`Route`."
                )
            if path in rates and stage.searches:
                raise ValueError(
                    f"{other} searches for its next weights, and {name}'s factor for "
                    f"{quoted(path)} would move them. Leave that factor out, or use "
                    "`Freeze`."
                )
        return (
            WrapperState(inner.state, count=zero_count())
            if self._counts
            else inner.state
        )

    def _apply(
        self, grads: Updates, state: Any, params: Params, call: Call
    ) -> tuple[PyTree, Any]:
        (inner,) = self._children(state, params, call.model)
        count = state.count if self._counts else None
        rates, decays = map(cut, self._factors(inner, call.model, count))
        call = dataclasses.replace(
            call,
            rates=_product(call.rates, rates),
            decays=_product(call.decays, decays),
        )
        adapted = self._adapted(inner, call.model)
        results, new = adapted._apply(grads, inner.state, params, call)
        return results, new if count is None else WrapperState(
            new, count=increment(count)
        )

    def _children(self, state: Any, params: Params, model: PyTree) -> Sequence[Child]:
        return [Child(self.inner, state.inner_state if self._counts else state, params)]

    def _report(self, state: Any, params: Params, model: PyTree) -> Report:
        def shown(x: Any) -> str:
            is_known = not isinstance(x, jax.Array) and np.ndim(x) == 0
            return f"x{x:.3g}" if is_known else "varies"

        (inner,) = self._children(state, params, model)
        tables = zip(
            ("rate", "decay"), self._factors(inner, model, zero_count()), strict=True
        )
        found = defaultdict(list)
        for name, table in tables:
            for path, factor in table.items():
                found[path].append(f"{name} {shown(factor)}")
        remarks = {path: ", ".join(parts) for path, parts in found.items()}
        return Report(type(self).__name__, remarks=remarks)


def _product(first: Mapping[KeyPath, Any], second: Mapping[KeyPath, Any]) -> Table:
    return {**first, **{path: times(x, first.get(path)) for path, x in second.items()}}


class Factors(eqx.Module):
    """A factor for each selector, or with no selectors, a tree like the model."""

    selectors: tuple[AbstractSelector, ...] | None = eqx.field(static=True)
    values: PyTree

    def __pdoc__(self, **options: Any) -> AbstractDoc:
        if self.selectors is None:
            return pdoc(self.values, **options)
        pairs = list(zip(self.selectors, self.values, strict=True))
        return pdoc(dict(pairs) if len(dict(pairs)) == len(pairs) else pairs, **options)

    def of(self, model: PyTree, count: Any) -> Table:
        reading = as_reading(model)
        if self.selectors is None:
            given = leaves(eqx.filter(self.values, eqx.is_array_like))
            for path in (
                p for p in given if reading.weights and p not in reading.nodes
            ):
                raise ValueError(
                    f"Multiply has a factor at {quoted(path)}, but the model has "
                    "nothing there. Give a tree of the model's own classes, or "
                    "selectors as keys, as in `{select.path('head'): 10}`."
                )
            roots = {path: ancestor(path, given) for path in reading.weights}
            return {
                path: _lined_up(given[root], path, reading, by_layer=False)
                for path, root in roots.items()
                if root is not None
            }
        found: Table = {}
        for selector, value in zip(self.selectors, self.values, strict=True):
            value: Any = value(count) if callable(value) else value
            items = list_items(selector, reading) if np.ndim(value) else {}
            for path, pick in picked(selector, reading).items():
                factor = value
                if path in items:
                    layer, layers = items[path]
                    shape = (layers, *reading.layers_first(path))
                    check_lines_up("A factor of Multiply's", value, shape, path)
                    factor = value[layer % len(value)]
                factor = _lined_up(factor, path, reading, by_layer=True)
                factor = factor if pick is True else jnp.where(pick, factor, 1)
                found[path] = times(factor, found.get(path))
        return found


def _lined_up(factor: Any, path: KeyPath, reading: Reading, by_layer: bool) -> Any:
    """With `by_layer` its first axes count layers, wherever the weight has those."""
    weight = reading.weights[path]
    shape = reading.layers_first(path) if by_layer else weight.shape
    check_lines_up("A factor of Multiply's", factor, shape, path)
    if isinstance(factor, int | float):
        return factor
    dtype = jnp.finfo(working_dtype(weight)).dtype
    factor = lined_up(jnp.asarray(factor, dtype), weight.ndim)
    return reading.as_seen(
        reading.along_layers(factor, path) if by_layer else factor, path
    )


def _is_pair(x: Any) -> bool:
    is_two = isinstance(x, list | tuple) and len(x) == 2
    return is_two and isinstance(x[0], AbstractSelector)


def _as_factors(given: Any) -> Factors:
    if isinstance(given, Factors):
        return given
    is_model = isinstance(given, eqx.Module) and not isinstance(given, AbstractChecked)
    if callable(given) and not is_model:
        given = {True: given}
    pairs = list(given.items()) if isinstance(given, Mapping) else []
    if isinstance(given, list | tuple) and all(map(_is_pair, given)):
        pairs, given = list(given), None  # since YAML has no selectors as keys
    if any(isinstance(key, AbstractSelector | bool) for key, _ in pairs):
        values = (np.asarray(x) if isinstance(x, list | tuple) else x for _, x in pairs)
        factors = Factors(tuple(as_mask(key) for key, _ in pairs), tuple(values))
        for value in factors.values:
            if not callable(value) and not eqx.is_array_like(value):
                raise TypeError(
                    "Multiply: a factor is a number, an array or a schedule, but got "
                    f"{value!r}."
                )
    else:
        factors = Factors(None, given)
    for value in factors.values if factors.selectors else jax.tree.leaves(given):
        if isinstance(value, int | float) and not value >= 0:
            raise ValueError(f"Multiply: a factor must be at least 0, but got {value}.")
    return factors


class Multiply(AbstractMultiplier):
    r"""Set learning rate and weight decay multipliers by group, layer or element.

    $$w \leftarrow w - a \eta (u + b \lambda w)$$

    This does the job of PyTorch's parameter groups, and of layer-wise learning rate
    decay. It works around any optimizer that has no line search or other search.
    Factors that are numbers, or one number for each layer, add no pass over memory. A
    factor that is an array can be swept or differentiated. The state is the state of
    `inner`, wrapped with a step count if a factor is a schedule.

    Args:
        inner: An optimizer or an Optax transformation.
        factors: The multipliers $a$ of the learning rate: a dict (or a list of pairs)
            from selectors to factors, or a pytree like the model. Where selectors
            overlap, their factors multiply. A factor is a number, an array that matches
            the parameter's leading axes, or (in a dict) a schedule. If a selector names
            a list of layers, the array's first axis indexes the layers.
        weight_decay: The multipliers $b$ of the weight decay, in the same forms.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> rows = {eqopt.select.path("table"): jnp.array([1.0, 0.5])}
        >>> opt = eqopt.Multiply(eqopt.SGD(1.0), factors=rows)
        >>> w = {"table": jnp.ones((2, 1))}
        >>> print(opt.step(w, w, opt.init(w))[0]["table"].ravel())
        [0.  0.5]
    """

    factors: Factors = eqx.field(converter=_as_factors)
    _: KW_ONLY
    weight_decay: Factors = eqx.field(default=None, converter=_as_factors)

    @property
    def _counts(self) -> bool:
        dicts = (x for x in (self.factors, self.weight_decay) if x.selectors)
        return any(callable(value) for x in dicts for value in x.values)

    def _factors(self, inner: Child, model: PyTree, count: Any) -> tuple[Table, Table]:
        return self.factors.of(model, count), self.weight_decay.of(model, count)
