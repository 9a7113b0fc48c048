"""What one optimizer may know of another, in place of asking for its class.

A trait is a class attribute, or a property if it depends on the fields. `order.py`
reads pairs of them to refuse a nesting that cannot be right.

Forgetting a trait must never give a wrong number. So the default of a trait that
allows something, such as `flattenable`, is `False`. A trait that forbids something,
such as `owns_weights`, is inferred from what the hooks do: see `inference.py`.
"""

import difflib
import inspect
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

from jaxtyping import Array, Float

from .._numerics.trees import nodes
from .._typing import PyTree

if TYPE_CHECKING:
    from .optimizer import AbstractOptimizer


class Traits:
    """The traits of an optimizer. A misspelt one is an error.

    Attributes:
        flattenable: Whether the optimizer gives the same result on all parameters
            concatenated into one vector, which allows `Flatten`.
        descends: Whether it flips the gradient's sign, so that adding its updates
            lowers the loss; `None` if that is not known.
        scales_like: For `MuP`: `"adam"` if the size of its direction's elements does
            not depend on the gradient's, or `"sgd"` if it is in proportion.
        reads_gradients: Whether the gradients' size matters to it, which is assumed
            of your own classes. It must then be inside `LossScale`, and after DP-SGD.
        keeps_gradients: Whether its result is still the gradient of a loss, apart from
            outliers, so that it may come before a sampler.
        samples: Whether its weights are draws from a posterior, as under `SGLD`. No
            other stage may then change the size of its steps.
        takes_stacked: Whether it makes one gradient of several, which come along a
            leading axis: one for each loss, or each example. `None` if it may.
        searches: Whether it picks the next weights by trying them, so that no stage
            may then replace them.
        gives_weights: Whether its result is the next weights, and not a change to
            them. Only others like it may follow.
        gives_step: Whether it can give its direction, learning rate and weight decay
            separately, as `Step`s.
        needs_step: Whether a wrapper reads `Outcome.steps`. An `inner` that gives none
            is then refused.
        shares_state: Whether a wrapper's state is `inner`'s own, with nothing around
            it. The wrapper then has no count, and so no schedules.
        averages: Whether a wrapper averages the weights; by default, if it has
            `eval_weights`.
        takes_detours: Whether it leaves the model, after some calls, at weights that
            are only temporary, as `SAM` does. Weight averaging must not wrap it.
        passes_gradients: Whether it may hand gradients on as they are.
        exchanges: Whether it waits for other workers, which have gradients of their
            own. No wrapper that skips steps, such as `ApplyIfFinite`, may be outside
            it.
        owns_weights: Whether it reads or sets the next weights, so that no stage may
            follow it. Inferred.
        evaluates_loss: Whether it calls the objective, and does not only read it. It is
            then refused inside `MultiSteps`. Inferred.
        reads_residuals: Whether it reads the loss's residuals. Inferred.
        changes_gradients: Whether a wrapper gives `inner` other gradients than it got.
            Inferred.
        pools_batches: Whether a wrapper accumulates the gradients of several calls.
            Inferred.
        guards: Whether a wrapper drops gradients that are not finite. Inferred.
        reads_aux: Whether it reads the loss's `aux`, which `MultiSteps` cannot
            accumulate.
        reads_age: Whether it reads `leaf.t` or `context.ages`, which is assumed of a
            rule. Its state then keeps a separate step count for a parameter that misses
            steps.
        reads_layers: Whether its step depends on which axes of a parameter index
            stacked layers. `make_step` then checks those against the loss.
        transposable: Whether a stage that has `views` takes the same step for a matrix
            whichever side is its inputs, apart from a factor for its shape.
        n_in: How many streams of updates it takes from a `Chain`'s stack.
        n_out: How many streams it puts back.
    """

    flattenable: ClassVar[bool] = False
    descends: ClassVar[bool | None] = False
    scales_like: ClassVar[str | None] = None
    reads_gradients: ClassVar[bool] = False
    keeps_gradients: ClassVar[bool] = False
    samples: ClassVar[bool] = False
    takes_stacked: ClassVar[bool | None] = False
    searches: ClassVar[bool] = False
    gives_weights: ClassVar[bool] = False
    gives_step: ClassVar[bool] = False
    needs_step: ClassVar[bool] = False
    shares_state: ClassVar[bool] = False
    averages: ClassVar[bool] = False
    takes_detours: ClassVar[bool] = False
    passes_gradients: ClassVar[bool] = False
    exchanges: ClassVar[bool] = False
    owns_weights: ClassVar[bool] = False
    evaluates_loss: ClassVar[bool] = False
    reads_residuals: ClassVar[bool] = False
    changes_gradients: ClassVar[bool] = False
    pools_batches: ClassVar[bool] = False
    guards: ClassVar[bool] = False
    reads_aux: ClassVar[bool] = False
    reads_age: ClassVar[bool] = False
    reads_layers: ClassVar[bool] = False
    transposable: ClassVar[bool] = False
    n_in: ClassVar[int] = 1
    n_out: ClassVar[int] = 1

    # How a combinator joins the optimizers inside it: "sequence" for `Chain`, "merge"
    # for `Parallel` and `Graft`, "vector" for `Flatten`, and "route" if it only decides
    # which of them a leaf meets.
    _joins: ClassVar[str | None] = None
    # Whether it has an `inner`.
    _wraps: ClassVar[bool] = False
    # Whether it decides how 16-bit weights are rounded.
    _rounds: ClassVar[bool] = False
    # Whether it takes a lower value of the objective for better, or a higher one.
    _judges_loss: ClassVar[bool] = False
    _maximises: ClassVar[bool] = False
    # Whether its factors come from the weights' shapes, as `MuP`'s do.
    _reads_shapes: ClassVar[bool] = False
    # Whether it is Optax's DP-SGD, which only its state shows.
    _is_private: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, value in vars(cls).items():
            _check_spelling(cls, name, value)
        if isinstance(cls.scales_like, str) and cls.scales_like not in ("adam", "sgd"):
            raise TypeError(
                f'{cls.__name__}: `scales_like` must be "adam", "sgd" or None, but '
                f"is {cls.scales_like!r}."
            )


_NAMES = [name for name in inspect.get_annotations(Traits) if name[0] != "_"]


def _check_spelling(cls: type, name: str, value: Any) -> None:
    hint = inspect.get_annotations(cls).get(name, "ClassVar")
    is_field = "ClassVar" not in str(hint)
    is_new = name[0] != "_" and name not in _NAMES and not is_field
    if is_new and isinstance(value, bool | str | property):
        for meant in difflib.get_close_matches(name, _NAMES, 1, cutoff=0.87):
            raise TypeError(
                f"{cls.__name__} sets `{name}`, which is no trait. Did you mean "
                f"`{meant}`? If not, give it another name."
            )


@runtime_checkable
class ScalesLoss(Protocol):
    """A wrapper such as `LossScale`, which expects the gradients of a scaled loss."""

    def loss_scale(self, state: Any) -> Float[Array, ""] | None: ...


def is_stage(x: Any) -> bool:
    """Whether `x` is an optimizer that does the arithmetic itself."""
    return isinstance(x, Traits) and x.reads_gradients and not x._wraps


def is_ours(optimizer: Traits) -> bool:
    """Whether its class is eqopt's own, all of whose traits are stated."""
    return type(optimizer).__module__.startswith("eqopt.")


def within(optimizer: PyTree) -> list["AbstractOptimizer[Any]"]:
    """`optimizer` and every optimizer inside it, outer ones first."""
    found: list[Any] = [x for x in nodes(optimizer).values() if isinstance(x, Traits)]
    return found
