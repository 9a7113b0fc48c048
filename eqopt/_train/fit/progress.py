"""The progress bar."""

import contextlib
from collections.abc import Callable, Iterator

import jax
import numpy as np

from ..step import Logs


@contextlib.contextmanager
def progress_bar(
    start: int, total: int | None, is_shown: bool
) -> Iterator[Callable[[Logs], None]]:
    if not is_shown or jax.process_index() > 0:
        yield lambda logs: None
        return
    from rich import progress  # slow to import

    columns = (
        progress.BarColumn(20),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(*columns) as bar:
        task = bar.add_task("", total=total, completed=start)

        def show(logs: Logs) -> None:
            text = "  ".join(
                f"{name} {float(x):.4g}"
                for name, x in logs.items()
                if name not in ("step", "steps", "aux")
                and not name.startswith("monitor/")
                and np.ndim(x) == 0
            )
            bar.update(task, completed=int(logs["step"]), description=text)

        yield show
