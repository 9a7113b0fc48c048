"""What `describe` returns, and how it looks in a terminal and in a notebook."""

import dataclasses
import html
import math
import os
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from rich.text import Text

RAW_GRADIENT = "raw gradient"
NOT_TRAINABLE = "not trainable"
_ADVICE = {
    NOT_TRAINABLE: "these get no gradient, but have state, and an Optax stage may "
    "decay them. Use Freeze(opt, select.type(paramax.NonTrainable)).",
    RAW_GRADIENT: "no stage always descends on these leaves, so they may move uphill. "
    "Use Freeze or Route in place of Masked, or end the Chain with a learning rate.",
}


class Row(NamedTuple):
    path: tuple[str, ...]
    shape: tuple[int, ...]
    stacked: int
    kind: str
    origin: str
    dtype: str
    stages: tuple[str, ...]
    remarks: tuple[str, ...]
    state_bytes: int
    frozen: float  # the share of its elements
    warnings: tuple[str, ...]


class Line(NamedTuple):
    leaf: str
    shape: str
    state: str
    notes: str


_WIDTH = 80
_PLURALS = {"matrix": "matrices", "vector": "vectors", "embedding": "embeddings"}
_HEAD = Line("leaf", "shape", "state", "")


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, break_long_words=False, break_on_hyphens=False)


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


def _runs(rows: Iterable[Row]) -> Iterator[tuple[str, Row, int]]:
    """Leaves that differ only in their paths' indices: their name, a row, how many."""
    runs = defaultdict(list)
    for row in rows:
        pattern = tuple("#" if key.isdecimal() else key for key in row.path)
        runs[row._replace(path=pattern)].append(row.path)
    for row, paths in runs.items():
        yield (
            ".".join(map(_span, zip(*paths, strict=True))) or "(root)",
            row,
            len(paths),
        )


def _readings(rows: Iterable[Row]) -> Iterator[str]:
    """What each leaf was read as. Of Equinox's layers, whose class says it, a count."""
    groups = defaultdict(lambda: defaultdict(list))
    for row in rows:
        groups[row.origin][row.kind].append(row)
    for origin, kinds in groups.items():
        if origin == "from its layer":
            counts = (
                f"{len(x)} {_PLURALS[k] if x[1:] else k}" for k, x in kinds.items()
            )
            yield f"Read from their layers: {', '.join(counts)}."
            continue
        for kind, own in kinds.items():
            names = ", ".join(name for name, _, _ in _runs(own))
            yield f"Read as {kind}, {origin}: {names}."


def _lines(rows: list[Row], shows_dtype: bool) -> Iterator[Line]:
    for name, row, count in _runs(rows):
        name += f" (x{count})" if count > 1 else ""
        parts = *row.shape[: row.stacked], row.shape[row.stacked :]
        shape = " x ".join(map(str, parts)) + f" {row.dtype}" * shows_dtype
        notes = ", ".join([*row.remarks, *(f"! {w}" for w in row.warnings)])
        yield Line(name, shape, _size(row.state_bytes * count), notes)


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

    def _sections(self) -> tuple[str, dict[str, list[Line]]]:
        """The stages that all meet, and by their other stages, the lines of leaves."""
        groups = defaultdict(list)
        for row in self._rows:
            groups[row.stages, row.frozen == 1].append(row)
        paths = [stages[:-1] for stages, is_frozen in groups if not is_frozen]
        shared = tuple(os.path.commonprefix(paths)) if len(paths) > 1 else ()
        is_mixed = len({row.dtype for row in self._rows}) > 1
        sections = defaultdict(list)
        for (stages, _), rows in groups.items():
            own = stages[len(shared) :] if stages[: len(shared)] == shared else stages
            heading, remarks = " > ".join(own), {row.remarks for row in rows}
            if len(rows) > 1 and len(remarks) == 1 and rows[0].remarks:
                heading += f" ({', '.join(rows[0].remarks)})"
                rows = [row._replace(remarks=()) for row in rows]
            sections[heading] += _lines(rows, is_mixed)
        return f"First {' > '.join(shared)}, then:" if shared else "", sections

    def _notes(self) -> list[str]:
        frozen = sum(round(math.prod(row.shape) * row.frozen) for row in self._rows)
        dtypes = ", ".join(sorted({row.dtype for row in self._rows})) or "weights"
        each = self.state_bytes / max(self.parameters, 1)
        shared = self.state_bytes - sum(row.state_bytes for row in self._rows)
        met = {warning for row in self._rows for warning in row.warnings}
        return [
            *_readings(self._rows),
            f"Total: {self.parameters:,} parameters ({frozen:,} frozen) in "
            f"{_size(self.weight_bytes)} of {dtypes}.",
            f"State: {self.state_bytes:,} bytes ({_size(self.state_bytes)}), "
            f"{each:.2f} a parameter; {_size(shared)} is shared.",
            *(f"! {w}: {text}" for w, text in _ADVICE.items() if w in met),
        ]

    def __repr__(self) -> str:
        first, sections = self._sections()
        lines = [_HEAD, *(line for lines in sections.values() for line in lines)]
        a, b, c, _ = (max(map(len, column)) for column in zip(*lines, strict=True))

        def row(x: Line) -> str:
            start = f"  {x.leaf:{a}}  {x.shape:{b}}  {x.state:>{c}}"
            gap = "  " if len(start + x.notes) + 2 <= _WIDTH else "\n      "
            return f"{start}{gap}{x.notes}".rstrip()

        text = [*_wrapped(first), row(_HEAD)]
        for stages, lines in sections.items():
            text += [*_wrapped(stages), *map(row, lines)]
        return "\n".join(text + [x for note in self._notes() for x in _wrapped(note)])

    def __rich__(self) -> "Text":
        from rich.text import Text  # not at import time, which it would slow

        text = Text(repr(self))  # so that brackets are not markup
        text.highlight_regex(r"(?m)^\S.*", "bold")
        text.highlight_regex(r"! .*", "yellow")
        return text

    def _repr_html_(self) -> str:
        def tags(tag: str, texts: Iterable[str], more: str = "") -> str:
            start = f'<{tag} style="text-align: left"{more}>'
            return "".join(f"{start}{html.escape(x)}</{tag}>" for x in texts if x)

        first, sections = self._sections()
        rows = [tags("th", _HEAD)]
        for stages, lines in sections.items():
            rows.append(tags("th", [stages], " colspan=4"))
            rows += [tags("td", line) for line in lines]
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"{tags('p', [first])}<table>{table}</table>{tags('p', self._notes())}"
