"""Training with each point of a grid of hyperparameters, to find the best.

`grid` builds each point's optimizer from Python numbers, so that all are checked before
the first step. Those that differ only in numbers form a group, whose `Runs` take their
steps under one `vmap`, in `fit`'s own loop. A group that is too large for memory goes
in chunks of one size, which share their program. The `Judge` then scores each run.
"""

import contextlib
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..._optax.bridge import OptimizerLike, as_optimizer
from ..._protocol.optimizer import AbstractOptimizer
from ..._protocol.traits import within
from ..._typing import checked
from ..carry import Carry
from ..fit.feed import Feed
from ..fit.history import History, joined
from ..fit.plateau import is_waiting, waiting_for_scores
from ..fit.progress import progress_bar
from ..fit.stepper import Stepper
from ..loss import Loss
from ..rows import Rows
from ..step import Logs, Trainer
from .data import Data, as_for_fit
from .grid import Grid, as_grid, candidates, groups, points
from .judge import Judge, Outcome, scores_of
from .result import Sweep, edges
from .room import chunks, runs_that_fit
from .runs import Runs

_SPAN = 32  # steps in one compiled call, if they are small


class _Chunk(NamedTuple):
    """`runs` may end with copies, to have the size of the others in its group."""

    runs: Runs
    indices: list[int]


def _planned(
    trainer: Trainer,
    opts: Sequence[AbstractOptimizer[Any]],
    start: Carry,
    args: tuple[Any, ...],
    chunk_size: int | None,
) -> list[_Chunk]:
    plan = []
    for group in groups(opts):
        runs, nbytes = Runs.of(trainer, [opts[i] for i in group], start, args)
        ranges = chunks(len(group), chunk_size or runs_that_fit(nbytes))
        for rows in ranges:
            padded = [*rows, *[rows[-1]] * (len(ranges[0]) - len(rows))]
            plan.append(_Chunk(runs.chunk(padded), [group[i] for i in rows]))
    return plan


def _outcomes(
    chunk: _Chunk, judge: Judge, show: Callable[[Logs], None], before: int
) -> dict[int, Outcome]:
    """Train and judge a chunk. Earlier chunks have taken `before` steps."""
    runs, history = chunk.runs, History()
    stepper = Stepper(runs, runs.init(judge.start), history, 0, _SPAN)

    def report() -> None:
        if history.last:
            last = history.last
            show({"step": before + last["step"], "lowest loss": last["loss"]})

    for batch in judge.data:
        stepper.add(batch)
        report()
    carry, logs = stepper.wait(), history.arrays()["runs"]
    report()

    def of_run(row: int) -> Logs:  # a column of strings has no axis for the runs
        return jax.tree.map(lambda x: x[:, row] if x.ndim > 1 else x, logs)

    return {
        index: judge(*runs.member(carry, row), of_run(row))
        for row, index in enumerate(chunk.indices)
    }


def _check_plateau(opt: AbstractOptimizer[Any], feed: Feed) -> None:
    with contextlib.suppress(ValueError):  # whose advice is for `fit`
        if not any(map(is_waiting, within(waiting_for_scores(opt, feed, False)))):
            return
    raise ValueError(
        "ReduceOnPlateau would take the noise of single batches for a plateau, and "
        "`sweep` validates only at the end. Judge means of the loss with "
        "`ReduceOnPlateau(accumulation_size=200)`."
    )


def _result(grid: Grid, opts: list[Any], outcomes: list[Outcome]) -> Sweep:
    scores, shape = scores_of(outcomes), tuple(map(len, grid.values()))
    if np.isinf(scores).all():
        is_judged = any(x.marks is not None for x in outcomes)
        raise FloatingPointError(
            "No run has a finite score, although some have finite weights. Look for "
            "inf or NaN in `validate` and its data, or try lower learning rates."
            if is_judged
            else "Every run of the sweep diverged. Try lower learning rates, or look "
            "for inf or NaN in the data and the loss."
        )
    rows = [jax.tree.map(lambda x: x[None], x.validation) for x in outcomes]
    validation = joined([(1, x) for x in rows])
    return Sweep(
        points(grid)[best := int(scores.argmin())],
        opts[best],
        grid,
        scores.reshape(shape),
        np.stack([x.losses for x in outcomes]).reshape(*shape, -1),
        jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), validation),
    )


@checked
def sweep(
    loss: Callable[..., Any],
    model: Any,
    opt: OptimizerLike | Callable[..., Any],
    batches: Any = None,
    *,
    grid: Mapping[str, Any],
    validate: Callable[[Any], Any] | None = None,
    score: Callable[[Any], Any] | None = None,
    steps: int | None = None,
    epochs: int = 1,
    key: PRNGKeyArray | None = None,
    has_aux: bool = False,
    microbatches: int = 1,
    weight: Callable[..., Any] | None = None,
    per_example: bool = False,
    in_backward: bool = False,
    rows: Rows | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Sweep:
    """Grid search: train `model` with each combination of values, and find the best.

    All runs start from `model`, and get the same batches and keys. Those that differ
    only in numbers are trained together, in one compiled program. A run that diverges
    gets the score `inf`. There is a warning if the best of three or more numbers is the
    smallest or the largest.

    Args:
        loss: As for `fit`.
        model: As for `fit`. It is not donated.
        opt: An optimizer, in which the names of `grid` are set as `replace` sets them:
            a number for a schedule is its peak. Or a function that takes those names
            as keywords, and returns an optimizer or an Optax transformation.
        batches: As for `fit`, or as for `run`: a tree of arrays with a row for each
            step.
        grid: The values to try for each name.
        validate: Called once for each run, with its last model from `eval_params`.
            Without it, the score is that model's mean loss on the last 20 batches.
        score: A function from a result of `validate` to the number to minimize. By
            default it is that result, if it is one number.
        steps: As for `fit`.
        epochs: As for `fit`.
        key: As for `fit`.
        has_aux: As for `fit`.
        microbatches: As for `make_step`.
        weight: As for `make_step`.
        per_example: As for `make_step`.
        in_backward: As for `make_step`.
        rows: As for `make_step`.
        chunk_size: The most runs to train at once. By default, as many as surely fit
            in memory. For later chunks, a loader's batches wait in a temporary file.
        progress: Whether to show a progress bar.

    Raises:
        FloatingPointError: If every run diverges.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> found = eqopt.sweep(
        ...     lambda w: (w - 4) ** 2,
        ...     jnp.zeros(()),
        ...     eqopt.SGD(1.0),
        ...     grid={"learning_rate": [0.125, 0.25, 1e30]},
        ...     steps=2,
        ...     progress=False,
        ... )
        >>> found
        Sweep: 3 runs of 2 steps, of which 1 diverged
        learning_rate     score
                 0.25         1
                0.125    5.0625
                1e+30  diverged
        >>> found.optimizer
        SGD(0.25)
    """
    for name, value in dict(steps=steps, epochs=epochs, chunk_size=chunk_size).items():
        if value is not None and value < 1:
            raise ValueError(f"`{name}` must be at least 1, but got {value}.")
    if score is not None and validate is None:
        raise ValueError("`score` is given, but no `validate` to call.")
    given = candidates(opt, grid := as_grid(grid))
    opts = [as_optimizer(x) for x in given]
    options = Loss(
        loss,
        has_aux,
        microbatches,
        weight,
        per_example,
        in_backward=in_backward,
        rows=rows,
    )
    trainer = Trainer(options, opts[0], key)
    (start := Carry.of(model)).check_trainable()
    feed = Feed(as_for_fit(batches, trainer, start), epochs, steps)
    for x in opts:
        _check_plateau(x, feed)
    data = Data(feed)
    plan = _planned(trainer, opts, start, data.first().unpack(), chunk_size)

    judge, outcomes = Judge(start, data, validate, score), {}
    with contextlib.ExitStack() as stack:
        if len(plan) > 1 and not data.is_repeatable:
            data.file = stack.enter_context(tempfile.TemporaryFile())
        total = None if feed.total is None else feed.total * len(plan)
        show = stack.enter_context(progress_bar(0, total, progress))
        for i, chunk in enumerate(plan):
            outcomes |= _outcomes(chunk, judge, show, i * feed.done)

    found = _result(grid, given, [outcomes[i] for i in range(len(opts))])
    # Of two values the best is always on an edge, which only the table mentions.
    remarks = [text for name, text in edges(found).items() if len(grid[name]) > 2]
    for text in filter(None, [feed.shortfall(), *remarks]):
        warnings.warn(text, stacklevel=5)
    return found
