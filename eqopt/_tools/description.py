"""What `describe` returns, and how it looks in a terminal and in a notebook."""

import dataclasses
import html
import io
import math
from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from rich.console import Group

RAW_GRADIENT = "raw gradient"
PLAIN_ROUNDING = "plain rounding"
NOT_TRAINABLE = "not trainable"
_ADVICE = {
    NOT_TRAINABLE: "these get no gradient, but have state, and an Optax stage may "
    "decay them. Use Freeze(opt, select.type(paramax.NonTrainable)).",
    RAW_GRADIENT: "no stage always descends on these leaves, so they may move uphill. "
    "Use Freeze or Route in place of Masked, or end the Chain with a learning rate.",
    PLAIN_ROUNDING: "small steps vanish when added to 16-bit weights. Wrap the "
    "optimizer in StochasticRounding, Kahan or MasterWeights.",
}
_COLUMNS = ("leaf", "shape", "dtype", "stages", "state")


class Row(NamedTuple):
    path: tuple[str, ...]
    shape: tuple[int, ...]
    stacked: int
    dtype: str
    stages: tuple[str, ...]
    state_bytes: int
    is_frozen: bool
    warnings: tuple[str, ...]


def _size(n: float) -> str:
    units = ("B", "kB", "MB", "GB", "TB")
    power = min(int(math.log10(max(n, 1))) // 3, len(units) - 1)
    return f"{n / 1000**power:.4g} {units[power]}"


def _span(keys: tuple[str, ...]) -> str:
    """One component of the paths in a run: `attn`, `0-11` or `{0,2}`."""
    if len(set(keys)) == 1:
        return keys[0]
    numbers = sorted(set(map(int, keys)))
    if numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{numbers[0]}-{numbers[-1]}"
    return "{" + ",".join(map(str, numbers)) + "}"


@dataclasses.dataclass(frozen=True, repr=False)
class Description:
    """The result of `describe`.

    Attributes:
        weight_bytes: The size of the model's floating-point arrays.
        state_bytes: The size of the optimizer's whole state.
    """

    _rows: tuple[Row, ...]
    weight_bytes: int
    state_bytes: int

    @property
    def parameters(self) -> int:
        """How many numbers those arrays hold, frozen or not."""
        return sum(math.prod(row.shape) for row in self._rows)

    def _cells(self) -> list[tuple[str, ...]]:
        """A line for each run of leaves that differ only in their paths' indices."""
        runs = defaultdict(list)
        for row in self._rows:
            pattern = tuple("#" if key.isdecimal() else key for key in row.path)
            runs[row._replace(path=pattern)].append(row.path)
        cells = []
        for row, paths in runs.items():
            name = ".".join(map(_span, zip(*paths, strict=True))) or "(root)"
            name += f" (x{len(paths)})" if len(paths) > 1 else ""
            stages = " > ".join(row.stages) + "".join(f"  ! {w}" for w in row.warnings)
            size = _size(row.state_bytes * len(paths))
            parts = *row.shape[: row.stacked], row.shape[row.stacked :]
            cells.append((name, " x ".join(map(str, parts)), row.dtype, stages, size))
        if shared := self.state_bytes - sum(row.state_bytes for row in self._rows):
            cells.append(("(shared)", "", "", "", _size(shared)))
        return cells

    def _notes(self) -> list[str]:
        frozen = sum(math.prod(row.shape) for row in self._rows if row.is_frozen)
        each = self.state_bytes / max(self.parameters, 1)
        total = (
            f"Total: {self.parameters:,} parameters ({frozen:,} frozen) in "
            f"{_size(self.weight_bytes)}; state {self.state_bytes:,} bytes "
            f"({_size(self.state_bytes)}, {each:.2f} a parameter)."
        )
        met = {warning for row in self._rows for warning in row.warnings}
        return [total, *(f"! {w}: {text}" for w, text in _ADVICE.items() if w in met)]

    def __rich__(self) -> "Group":
        from rich import box  # not at import time, which it would slow
        from rich.console import Group
        from rich.table import Column, Table
        from rich.text import Text

        columns = (Column(name, overflow="fold") for name in _COLUMNS)
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
        for cells in self._cells():
            table.add_row(*map(Text, cells))  # so that brackets are not markup
        total, *warnings = self._notes()
        return Group(table, Text(total), *(Text(w, style="yellow") for w in warnings))

    def __repr__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        console = Console(
            file=text, width=10_000, color_system=None, force_jupyter=False
        )
        console.print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            style = 'style="text-align: left"'
            return "".join(f"<{tag} {style}>{html.escape(x)}</{tag}>" for x in cells)

        rows = [line("th", _COLUMNS), *(line("td", cells) for cells in self._cells())]
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<table>{table}</table>{line('p', tuple(self._notes()))}"
