"""What one optimizer knows of another: its traits, its parts, and how to run it."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import equinox as eqx
from jaxtyping import Array, ArrayLike, Bool, Float

from .._fields.checked import AbstractChecked
from .._numerics.trees import nodes
from .._typing import KeyPath, OptState, Params, PyTree, Updates
from .call import Call

State = TypeVar("State")


class Child(NamedTuple):
    """An optimizer inside another, with its share of the state and the weights.

    Attributes:
        optimizer: `None` for leaves that are frozen.
        group: The name of the branch, if the outer optimizer has branches.
        is_optional: Whether the gradients sometimes go past it as they are.
        is_flat: Whether it sees those weights joined into one vector.
        hidden: The parts of those weights that are frozen, and that it sees as zeros.
        model: The model as it reads it, if that is not as the outer one does.
    """

    optimizer: "AbstractNode[Any] | None"
    state: OptState
    params: Params
    group: str | None = None
    is_optional: bool = False
    is_flat: bool = False
    hidden: dict[KeyPath, Any] | None = None
    model: PyTree = None


class Window(NamedTuple):
    """Whether a stage holds gradients that it has not stepped with, and their loss."""

    is_open: Bool[Array, ""]
    value: Float[Array, ""]


class AbstractNode(AbstractChecked, Generic[State]):
    """One node of a nesting of optimizers.

    Tools and other optimizers ask it what they need to know, and know no classes. A
    trait is a class attribute, or a property if it depends on the fields.

    Attributes:
        n_in: How many streams of updates it takes from a `Chain`'s stack.
        n_out: How many it puts back.
        flattenable: Whether it gives the same result on all leaves joined into one
            vector, which allows `Flatten`.
        descends: Whether it turns a gradient downhill; `None` if that is not known.
        gives_step: Whether it can give its direction, rate and decay apart, as `Step`s.
        evaluates_loss: Whether it calls the objective, and does not only read it. It is
            then refused inside `MultiSteps`.
        reads_aux: Whether it reads the loss's `aux`, which `MultiSteps` cannot pool.
        searches: Whether it picks the next weights by trying them, so that no stage
            may then replace them.
        owns_weights: Whether it takes its result to be the next weights, so that no
            stage may follow it.
        gives_weights: Whether its result is the next weights, and not a change to
            them. Only others like it may follow.
        takes_detours: Whether it leaves the model, after some calls, at weights that
            are no step of the training. No average may be outside it.
        passes_gradients: Whether it may hand gradients on as they are.
        guards: Whether it drops gradients that are not finite.
        scales_like: For `MuP`: `"adam"` if the size of its direction's elements does
            not depend on the gradient's, or `"sgd"` if it is in proportion.
        exchanges: Whether it waits for other workers, which have gradients of their
            own. No guard may be outside it.
        takes_stacked: Whether it makes one gradient of several, which come along a
            leading axis: one for each loss, or each example. `None` if it may.
    """

    n_in: eqx.AbstractVar[int]
    n_out: eqx.AbstractVar[int]

    flattenable: ClassVar[bool] = False
    descends: ClassVar[bool | None] = False
    gives_step: ClassVar[bool] = False
    evaluates_loss: ClassVar[bool] = False
    reads_aux: ClassVar[bool] = False
    searches: ClassVar[bool] = False
    owns_weights: ClassVar[bool] = False
    gives_weights: ClassVar[bool] = False
    takes_detours: ClassVar[bool] = False
    passes_gradients: ClassVar[bool] = False
    guards: ClassVar[bool] = False
    scales_like: ClassVar[str | None] = None
    exchanges: ClassVar[bool] = False
    takes_stacked: ClassVar[bool | None] = False

    # Whether it only decides which stages a leaf meets, and so needs no mention.
    _only_routes: ClassVar[bool] = False

    def metrics(self, state: State) -> Mapping[str, ArrayLike]:
        """This stage's values for `eqopt.metrics`, which adds the rate and count."""
        return {}

    def deviations(self, state: State) -> Params | None:
        """Each weight's standard deviation for `sample_params`, if it keeps them."""
        return None

    def loss_scale(self, state: State) -> Float[Array, ""] | None:
        """What this stage expects the loss to be multiplied by, if anything."""
        return None

    def last_evaluation(self, state: State) -> tuple[Array, Updates] | None:
        """The loss and its conjugated gradient where the last step ended, if known.

        `run` starts the next step from them when it is on the same loss.
        """
        return None

    @abc.abstractmethod
    def _init(self, params: Params, model: PyTree, key: Array | None) -> State:
        """The state for `params`, which is the part of `model` that it trains."""

    @abc.abstractmethod
    def _apply(
        self, grads: Updates, state: State, params: Params, call: Call
    ) -> tuple[PyTree, State]:
        """The result in the form of `call.want`, with holes where leaves stay still."""

    @abc.abstractmethod
    def _carry(self, params: Params) -> Params:
        """The weights that belong to the streams that come out."""

    @abc.abstractmethod
    def _check_streams(self, params: Params) -> None:
        """Refuse `params` if this cannot stand alone as an optimizer for it."""

    def _children(self, state: State, params: Params, model: PyTree) -> Sequence[Child]:
        """The optimizers directly inside this one, which the gradients go through."""
        return ()

    def _helpers(self, state: State) -> Sequence[Child]:
        """Those that it runs on the side, on all weights that are not frozen."""
        return ()

    def _window(self, state: State) -> Window | None:
        """Its window, which it ends when it gets the extra argument `flush=True`."""
        return None

    def _readings(self, state: State) -> Mapping[str, ArrayLike]:
        """`metrics`, and what the base adds to them."""
        return self.metrics(state)

    def _remarks(self, params: Params, model: PyTree) -> dict[KeyPath, str]:
        """What it does differently to some of its leaves, for `describe`."""
        return {}

    def _evaluated(self, state: State, params: Params, model: PyTree) -> Params | None:
        """The weights to evaluate, with holes where they are the model's."""
        return None

    def _spectral_norm(self, rows: int, columns: int) -> float | None:
        """That of its direction for such a matrix, if it is known, up to a constant."""
        return math.sqrt(rows * columns) if self.scales_like == "adam" else None

    @property
    def _title(self) -> str:
        return type(self).__name__


def within(optimizer: PyTree) -> list[AbstractNode[Any]]:
    """`optimizer` and every optimizer inside it, outer ones first."""
    return [x for x in nodes(optimizer).values() if isinstance(x, AbstractNode)]
