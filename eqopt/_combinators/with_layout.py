import dataclasses
from typing import Any, TypeVar

import equinox as eqx

from .._model.layers import Reading
from .._model.traced import TracedLayout
from ._reader import AbstractReader

State = TypeVar("State")


def _as_layout(layout: Any) -> TracedLayout:
    if not isinstance(layout, TracedLayout):
        raise TypeError(
            "WithLayout: `layout` must be the result of `eqopt.trace_layout(loss, "
            f"model, batch)`, but is a {type(layout).__name__}."
        )
    return layout


class WithLayout(AbstractReader[State]):
    """Tell every stage and selector inside what each array of the model is.

    Matrix optimizers, `MuP`, per-layer norms and `select.matrices` then treat a Flax or
    Haliax model, or a dict of bare arrays, as they would the same model in Equinox's
    layers. The matrix optimizers give the output head to their fallback. Put
    `WithLayout` around the whole optimizer. The wrapper adds no state.

    Args:
        inner: An optimizer or an Optax transformation.
        layout: The model's layout, from `trace_layout`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> w = {"up": jnp.ones((4, 2, 8)), "head": jnp.ones((2, 8, 3))}
        >>> def loss(w, x):
        ...     return jnp.einsum("hk,hkv", jnp.einsum("d,dhk", x, w["up"]), w["head"])
        >>> layout = eqopt.trace_layout(loss, w, jnp.ones(4))
        >>> opt = eqopt.WithLayout(eqopt.Muon(0.02), layout)
        >>> print(opt.init(w).mu["head"])
        None
    """

    layout: Any = eqx.field(converter=_as_layout, static=True)

    def _read(self, reading: Reading) -> Reading:
        found = self.layout._findings(reading)
        if reading.is_final:
            found |= reading.traced
        return dataclasses.replace(reading, traced=found)
