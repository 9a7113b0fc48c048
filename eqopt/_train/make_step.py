from collections.abc import Callable, Collection
from typing import Any, Protocol, TypeVar, runtime_checkable

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from .._numerics.packed import Packed, pack
from .._numerics.trees import leaves, quoted
from .._optax.bridge import OptaxLike, as_optimizer
from .._protocol.optimizer import AbstractOptimizer
from .._typing import checked
from .carry import Carry
from .loss import Loss
from .offloading import offloads, settled
from .rows import Rows
from .step import Trainer

Model = TypeVar("Model")
State = TypeVar("State")


@runtime_checkable
class TrainingStep(Protocol):
    def __call__(
        self, model: Model, state: State, /, *args: Any, **kwargs: Any
    ) -> tuple[Model, State, Any]: ...


def train(carry: Packed, trainer: Packed, given: Packed) -> Packed:
    (args, kwargs, extra), own = given.unpack(), trainer.unpack()
    new = own.step(carry.unpack(), (args, kwargs), extra)
    value = new.value if new.losses is None else new.losses
    return pack((new.carry, (value, new.aux) if own.loss.has_aux else value))


def _train_keeping(carry: Packed, trainer: Packed, given: Packed) -> Packed:
    """`train`, with `None` for the frozen weights, since returning one copies it."""
    new, result = train(carry, trainer, given).unpack()
    old = carry.unpack().model
    moved = jax.tree.map(lambda x, y: None if x is y else x, new.model, old)
    return pack((new._replace(model=moved), result))


_donating, _keeping = jax.jit(train, donate_argnums=0), jax.jit(_train_keeping)


@jax.jit
def _rehearse(carry: Packed, trainer: Packed, given: Packed) -> Any:
    return trainer.unpack().value_on_rows(carry.unpack(), given.unpack()[:2])


def _check_valid(carry: Carry) -> None:
    for name, tree in ("model", carry.joined), ("state", carry.state):
        for path, x in leaves(tree).items():
            if (
                isinstance(x, jax.Array)
                and not isinstance(x, jax.core.Tracer)
                and x.is_deleted()
            ):
                raise RuntimeError(
                    f"`{name}` was donated to an earlier step, which reused the memory "
                    f"of {quoted(path)}. Go on with the model and the state that the "
                    "step returned, or pass `donate=False` to `make_step`."
                ) from None


def _unshare(donated: list[Any], kept: list[Any]) -> None:
    """Copy each array that appears again, as a buffer can be given away only once."""
    seen = set(map(id, kept))
    for i, x in enumerate(donated):
        if id(x) in seen:
            donated[i] = jnp.copy(x)
        seen.add(id(x))


@checked
def make_step(
    loss: Callable[..., Any],
    opt: AbstractOptimizer[Any] | OptaxLike,
    *,
    has_aux: bool = False,
    microbatches: int = 1,
    weight: Callable[..., Any] | None = None,
    per_example: bool = False,
    in_backward: bool = False,
    rows: Rows | None = None,
    donate: bool = True,
    extra: Collection[str] = (),
) -> TrainingStep:
    """A compiled training step: `step(model, state, *args) -> (model, state, loss)`.

    It does not differentiate frozen leaves, conjugates complex gradients, and passes
    `value`, `grad`, `value_fn` and `aux` to the stages that want them. With a
    `LossScale` it differentiates the scaled loss, but those arguments and the returned
    loss are unscaled.

    For a stage that combines several losses, such as `ConFIG`, `loss` returns a vector,
    and so does the step. The stages' `value` is then its sum.

    `model` may be a pair `(model, eqx.nn.State)`. Then the layers' state is the last
    positional argument of `loss`, which returns the next one after its value.

    Args:
        loss: `loss(model, *args, **kwargs)`, which gets the step's other arguments.
        opt: An optimizer or an Optax transformation.
        has_aux: Whether `loss` returns `(value, aux)`. The step then returns that pair.
        microbatches: Gradient accumulation within one step: the number of microbatches
            to split the batch into, which run one after another. Each array among the
            arguments is split along its leading axis, and each key into new keys. A
            floating-point scalar in `aux` is averaged as the loss is, and any other
            array is stacked.
        weight: `weight(*args)` is a microbatch's weight in the mean, such as its number
            of tokens. A `MultiSteps` gets the whole batch's weight.
        per_example: Whether `loss` takes one example, and `opt` gets a gradient for
            each, as DP-SGD does. The step returns the mean loss, and `aux` stacked.
        in_backward: Whether to step each layer of a `Layerwise` loss as soon as its
            gradient exists. The step and the state are the same, and the whole gradient
            is never in memory.
        rows: For large tables, as in `{select.path("table"): lambda batch: batch[0]}`.
            Each function takes the positional arguments of `loss` after the model, and
            gives the ids that `loss` looks up. Only those rows of the table and of its
            state are read and stepped, as by PyTorch's `SparseAdam`.
        donate: Whether the step reuses the memory of `model` and `state`, so that only
            the returned model and state are valid.
        extra: Which of the step's keyword arguments go to the stages and not to `loss`.
            They replace the step's own, such as `value`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> def loss(w, targets):
        ...     return jnp.mean((w - targets) ** 2)
        >>> opt = eqopt.SGD(0.25)
        >>> w = jnp.zeros(())
        >>> step = eqopt.make_step(loss, opt, microbatches=2)
        >>> w, state, value = step(w, opt.init(w), jnp.array([1.0, 3.0]))
        >>> print(w, value)
        1.0 5.0
    """
    names = (extra,) if isinstance(extra, str) else tuple(extra)
    options = Loss(
        loss,
        has_aux,
        microbatches,
        weight,
        per_example,
        version=object(),
        in_backward=in_backward,
        rows=rows,
    )
    optimizer = as_optimizer(opt)
    trainer, has_offload = pack(Trainer(options, optimizer)), offloads(optimizer)
    unrehearsed = bool(rows)

    def step(
        model: Model, state: State, /, *args: Any, **kwargs: Any
    ) -> tuple[Model, State, Any]:
        nonlocal unrehearsed
        if missing := [name for name in names if name not in kwargs]:
            raise TypeError(f"`extra` names `{missing[0]}`: pass it to the step.")
        # As arrays, Python numbers can change without another compilation.
        for_stages = {name: kwargs.pop(name) for name in names}
        for_stages |= {
            name: np.asarray(x)
            for name, x in for_stages.items()
            if isinstance(x, int | float) and name != "flush"  # which is static
        }
        start = Carry.of(model, state)
        start = settled(optimizer, start) if has_offload else start
        carry, given = pack(start), pack((args, kwargs, for_stages))
        # The step runs in the background, while a loader may refill its buffer.
        given.arrays[:] = [
            x.copy() if isinstance(x, np.ndarray) else x for x in given.arrays
        ]
        kept = trainer.arrays + given.arrays
        # Under `jax.grad` the backward pass still needs the weights.
        donates = donate and not any(
            issubclass(kind, jax.core.Tracer)
            for kind in set(map(type, carry.arrays + kept))
        )
        try:
            if donates and unrehearsed:  # so that wrong ids do not cost the model
                jax.block_until_ready(_rehearse(carry, trainer, given))
                unrehearsed = False
            if donates:
                _unshare(carry.arrays, kept)
                new, result = _donating(carry, trainer, given).unpack()
            else:
                new, result = _keeping(carry, trainer, given).unpack()
                new = new._replace(model=eqx.combine(new.model, start.model))
        except (RuntimeError, ValueError) as error:
            if "deleted" in str(error):
                _check_valid(start)
            raise
        return new.joined, new.state, result

    return step
