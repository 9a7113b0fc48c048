"""Every nesting that is refused for a pair of traits, in one table.

A `Rule` names two kinds of optimizer and how they stand to each other. The table is
checked when an optimizer is built, and again by `init`, which can also see into an
Optax chain and into what a user's hooks do. `docs/wrappers.md` shows it, as printed by
`python -m tests.core.test_order`.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from .._model.masks import AbstractSelector, is_uniform
from .streams import MultiStream
from .traits import ScalesLoss, Traits, is_stage


class OrderError(ValueError):
    """The stages of a recipe are in an order that cannot be right."""


class Nest(NamedTuple):
    """An optimizer and those directly inside it, with a wrapper's `inner` first.

    Attributes:
        inferred: The traits that it does not state, but was found to have.
    """

    optimizer: Traits
    children: list["Nest"]
    inferred: frozenset[str] = frozenset()

    @property
    def name(self) -> str:
        is_private = "_is_private" in self.inferred
        return "DP-SGD" if is_private else type(self.optimizer).__name__

    def flat(self) -> list["Nest"]:
        return [self, *(x for child in self.children for x in child.flat())]


def nest_of(optimizer: Traits, inferred: Callable[[Traits], Any] | None = None) -> Nest:
    """The nest that the fields of `optimizer` show."""

    def stops(x: Any) -> bool:  # also at a bound method, which holds its optimizer
        return x is not optimizer and (isinstance(x, Traits) or callable(x))

    found = jax.tree.leaves(optimizer, stops)
    children = [nest_of(x, inferred) for x in found if isinstance(x, Traits)]
    return Nest(optimizer, children, frozenset(inferred(optimizer) if inferred else ()))


Pairs = Iterator[tuple[Nest, Nest]]


def around(nest: Nest) -> Pairs:
    """At any depth."""
    return ((nest, x) for x in nest.flat()[1:])


def directly_around(nest: Nest) -> Pairs:
    return ((nest, child) for child in nest.children)


def reading(nest: Nest) -> Pairs:
    """With the optimizer that is to blame if `inner` gives no `Step`."""
    for blamed in nest.children[:1]:
        while not blamed.optimizer.gives_step:
            if not (
                found := [x for x in blamed.children if not x.optimizer.gives_step]
            ):
                break
            blamed = found[-1]
        yield nest, blamed


def before(nest: Nest) -> Pairs:
    """In an earlier stage of a `Chain`."""
    stages = nest.children if nest.optimizer._joins == "sequence" else []
    for i, stage in enumerate(stages):
        later = [x for other in stages[i + 1 :] for x in other.flat()]
        yield from ((x, y) for x in stage.flat() for y in later)


def ahead(nest: Nest) -> Pairs:
    """Around it, or in an earlier stage."""
    yield from around(nest) if nest.optimizer._wraps else ()
    yield from before(nest)


def outside(nest: Nest) -> Pairs:
    """Around it, or in any other stage or branch."""
    yield from around(nest)
    for child in nest.children:
        others = [
            x for other in nest.children if other is not child for x in other.flat()
        ]
        yield from ((x, y) for x in others for y in child.flat())


def outside_all_of(nest: Nest) -> Pairs:
    """As `outside`, unless a `Route` gives other leaves to another optimizer."""
    routes = (x.optimizer._joins == "route" and x.children[1:] for x in nest.flat())
    return iter(()) if any(routes) else outside(nest)


class Kind(NamedTuple):
    """Some optimizers: in the manual's words, and as a test or a trait that tells."""

    words: str
    test: Callable[[Any], Any] | str

    def has(self, nest: Nest) -> bool:
        if callable(self.test):
            return bool(self.test(nest.optimizer))
        return self.test in nest.inferred or bool(getattr(nest.optimizer, self.test))


class Rule(NamedTuple):
    """`outer` must not stand to `inner` as `where` says. The texts may name both."""

    outer: Kind
    where: Callable[[Nest], Pairs]
    inner: Kind
    why: str
    fix: str


def _has_masks(optimizer: Any) -> bool:
    values = (getattr(optimizer, x.name) for x in dataclasses.fields(optimizer))
    return not all(is_uniform(x) for x in values if isinstance(x, AbstractSelector))


ANYTHING = Kind("any stage", lambda x: True)
PUT_INSIDE = "Put it inside: `{inner}({outer}(...))`."
OWNS_WEIGHTS = Kind(
    "a wrapper that reads or sets the next weights: `EMA`, `Average`, `Lookahead`, "
    "`DiLoCo`, `EMANesterov`, `ScheduleFree`, `SAM`, `Proximal`, a rounding wrapper",
    "owns_weights",
)
GIVES_WEIGHTS = Kind("`Project`, `QKClip`, `Proximal`", "gives_weights")
GUARDS = Kind(
    "a guard: `ApplyIfFinite`, `LossScale`, `SkipSpikes`, a `MultiSteps` that skips",
    "guards",
)
POOLS = Kind("`MultiSteps`", "pools_batches")
SEARCHES = Kind("a search: `LBFGS`'s, `SSBroyden`'s or `GaussNewton`'s", "searches")
RESIDUALS = Kind("`GaussNewton`", "reads_residuals")
COMBINES = Kind("`PCGrad`, `ConFIG`, `UPGrad`", "takes_stacked")
SAMPLES = Kind("`SGLD`", "samples")
PRIVATE = Kind("Optax's DP-SGD", "_is_private")
EVALUATES = Kind(
    "what evaluates the loss: a search, `IVON`, `Sophia`, opaque `SAM`",
    "evaluates_loss",
)
SCALES_LOSS = Kind("`LossScale`", lambda x: isinstance(x, ScalesLoss))

IGNORES_CONSTRAINT = (
    "the search does not know the constraint, and would not stay at its optimum",
    "Use a first-order optimizer, or `eqopt.solve` with `bounds`.",
)
IGNORES_GRADIENTS = (
    "{inner} reads the residuals, and would ignore what is done to the gradients",
    "Put {inner} on its own.",
)
COMBINE_FIRST = (
    "{outer} would meet a gradient for each loss, before they are combined",
    "Put {inner} outside all others: `Chain({inner}(), {outer}(...))`.",
)
LAST_BATCH = (
    "{inner} would get only the last of the accumulated batches",
    "Leave {outer} out, and split the batch with `make_step(..., microbatches=k)`.",
)
SCALE_OUTERMOST = "Put {inner} around the whole optimizer."
VOIDS_PRIVACY = "one example could move the weights by more than its clipped gradient"
WRONG_POSTERIOR = "the samples would come from another distribution than the posterior"

RULES = [
    Rule(
        Kind("a wrapper, a route", lambda x: not isinstance(x, MultiStream)),
        directly_around,
        Kind("a stage with several streams", lambda x: (x.n_in, x.n_out) != (1, 1)),
        "{outer} needs an optimizer with one stream in and one out",
        "Put it in a `Chain`, between a `Reorder` that forks and a `Merge` that joins.",
    ),
    Rule(
        Kind(
            "`Cautious`, `CautiousWeightDecay`, `Hyperball`, `RadialBrake`, "
            "`RelativeSteps`, `Proximal`, `ScheduleFree`, `EMANesterov`",
            "needs_step",
        ),
        reading,
        Kind(
            "anything but an optimizer, the first five of these, `Freeze`, `Multiply`, "
            "`MuP`, `Stacked`, `WithLayout`, `PerShard`, `CompressState`, `Offload`, or"
            " a `Chain` or `Route` that ends in them",
            lambda x: not x.gives_step,
        ),
        "{outer} needs the direction, the learning rate and the weight decay apart",
        "Put {outer} directly around one of eqopt's optimizers, such as AdamW, and any "
        "other wrapper outside.",
    ),
    Rule(
        GUARDS,
        around,
        Kind("`DiLoCo` with several workers", "exchanges"),
        "one worker would skip an exchange that the others wait for",
        PUT_INSIDE,
    ),
    Rule(
        Kind("`EMA`, `Average`, `Lookahead`, `DiLoCo`", "averages"),
        around,
        Kind("`SAM`, unless opaque", "takes_detours"),
        "{outer} would average in the detours of {inner}",
        PUT_INSIDE,
    ),
    Rule(
        POOLS,
        around,
        EVALUATES,
        *LAST_BATCH,
    ),
    Rule(POOLS, around, Kind("`QKClip`", "reads_aux"), *LAST_BATCH),
    Rule(
        Kind(
            "`MultiSteps`, `SAM`",
            lambda x: x.pools_batches or x.takes_detours or x.evaluates_loss,
        ),
        around,
        COMBINES,
        *COMBINE_FIRST,
    ),
    Rule(
        POOLS,
        around,
        PRIVATE,
        "{outer} would average the gradients of different examples before DP-SGD has "
        "clipped them",
        "Put {outer} after the aggregation in a Chain, or split the batch with "
        "`make_step(..., per_example=True, microbatches=k)`.",
    ),
    Rule(
        PRIVATE,
        before,
        EVALUATES,
        f"{{inner}} evaluates the loss itself, so under DP-SGD {VOIDS_PRIVACY}",
        "Use an optimizer that reads only the gradients, such as Adam.",
    ),
    Rule(
        Kind("a transform, `SAM`, `SkipSpikes`, `Monitor`", "reads_gradients"),
        ahead,
        PRIVATE,
        f"{{outer}} sees all examples before they are clipped, so {VOIDS_PRIVACY}",
        "Put the aggregation first: `Chain(differentially_private_aggregate(...), "
        "{outer}(...))`.",
    ),
    Rule(
        GUARDS,
        outside,
        SCALES_LOSS,
        "{outer} would hide overflows, so that the scale would never fall",
        SCALE_OUTERMOST,
    ),
    Rule(
        Kind(
            "an optimizer, a transform, `Monitor`, `SAM`, `Masked`, "
            "`ConditionallyTransform`",
            lambda x: x.reads_gradients or x.passes_gradients,
        ),
        outside,
        SCALES_LOSS,
        "{outer} would meet scaled gradients or skipped steps without knowing",
        SCALE_OUTERMOST,
    ),
    Rule(
        Kind("`SAM`, `SkipSpikes`, `ReduceOnPlateau`", "_judges_loss"),
        outside_all_of,
        Kind("`Maximize`", "_maximises"),
        "{outer} would take the objective for a loss",
        "Put {inner} around the whole optimizer.",
    ),
    Rule(
        Kind("`Flatten`", lambda x: x._joins == "vector"),
        around,
        Kind(
            "a mask, or a stage that is not elementwise",
            lambda x: not x.flattenable or _has_masks(x),
        ),
        "{outer} hides the leaves and their shapes, which {inner} or its mask needs",
        "Put {outer} inside it, or leave it out. An elementwise rule of your own can "
        "set `flattenable`.",
    ),
    Rule(
        OWNS_WEIGHTS,
        before,
        ANYTHING,
        "{outer} takes its result to be the next weights, so nothing may change it",
        "Make {outer} the last stage, or put it around the Chain.",
    ),
    Rule(
        Kind("`Parallel`, `Graft`", lambda x: x._joins == "merge"),
        around,
        OWNS_WEIGHTS,
        "{inner} takes its result to be the next weights, so nothing may change it",
        "Put {inner} around the whole, not in a branch.",
    ),
    Rule(SEARCHES, before, GIVES_WEIGHTS, *IGNORES_CONSTRAINT),
    Rule(GIVES_WEIGHTS, around, SEARCHES, *IGNORES_CONSTRAINT),
    Rule(
        GIVES_WEIGHTS,
        before,
        Kind("any other stage", lambda x: is_stage(x) and not x.gives_weights),
        "{outer} sets the next weights",
        "Put {outer} last in its Chain, after the optimizer.",
    ),
    Rule(ANYTHING, before, RESIDUALS, *IGNORES_GRADIENTS),
    Rule(
        Kind("`Maximize`, opaque `SAM`", "changes_gradients"),
        around,
        RESIDUALS,
        *IGNORES_GRADIENTS,
    ),
    Rule(
        Kind(
            "any stage but a clip, a scale, `AddDecayedWeights` or `ZeroNaNs`",
            lambda x: is_stage(x) and not x.keeps_gradients,
        ),
        before,
        SAMPLES,
        WRONG_POSTERIOR,
        "Leave {outer} out. For a step size for each weight, use `Multiply`. A stage of"
        " your own that only clips can set `keeps_gradients`.",
    ),
    Rule(
        SAMPLES,
        before,
        Kind("any stage but `Project`", lambda x: is_stage(x) and not x.gives_weights),
        WRONG_POSTERIOR,
        "Leave {inner} out, and give {outer} a schedule as its `learning_rate`.",
    ),
    Rule(
        Kind(
            "`Graft`, or a wrapper that revises the step, such as `Cautious`",
            lambda x: x._joins == "merge" or (x.needs_step and not x.gives_weights),
        ),
        around,
        SAMPLES,
        WRONG_POSTERIOR,
        "Leave {outer} out.",
    ),
]

WORDS: dict[Any, str] = {
    before: "before",
    ahead: "ahead of",
    outside: "outside",
    outside_all_of: "outside",
}


def refusal(nest: Nest) -> str | None:
    """Why this optimizer cannot hold those inside it as it does, if it cannot."""
    pairs: dict[Any, list[tuple[Nest, Nest]]] = {}
    for rule in RULES if nest.children else ():
        if rule.where not in pairs:
            pairs[rule.where] = list(rule.where(nest))
        for outer, inner in pairs[rule.where]:
            if rule.outer.has(outer) and rule.inner.has(inner):
                where = WORDS.get(rule.where, "around")
                text = f"{{outer}} cannot go {where} {{inner}}: {rule.why}. {rule.fix}"
                return text.format(outer=outer.name, inner=inner.name)
    return None


def check_order(*nests: Nest) -> None:
    """Raise the first refusal of any of these optimizers."""
    for message in filter(None, map(refusal, nests)):
        raise OrderError(message)
