"""Count what a compiled program does, from the text that XLA prints for it.

A kernel is charged for reading its operands and writing its results, as if there were
no cache. One that only slices an operand is charged for the slices.
"""

import dataclasses
import math
import re
from collections import Counter

# These give a buffer a name, and launch nothing.
ALIASES = {"bitcast", "get-tuple-element", "opt-barrier", "tuple"}
SOURCES = {"after-all", "constant", "parameter", "partition-id", "replica-id"}
SLICES = {"slice", "dynamic-slice"}
COLLECTIVES = "all-gather", "all-reduce", "all-to-all", "collective", "reduce-scatter"


@dataclasses.dataclass
class Instruction:
    nbytes: int
    op: str
    arguments: str
    attributes: str

    @property
    def operands(self):
        return names(self.arguments)

    def callees(self, *keys):
        found = re.findall(rf"\b(?:{'|'.join(keys)})=({{.*?}}|\S+)", self.attributes)
        return names(" ".join(found))


def names(text):
    return re.findall(r"%([\w.\-]+)", text)


def nbytes(shape):
    """Of a shape such as `(f32[2,3]{1,0}, pred[])`."""
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape)
    return sum(
        int(bits or 8) * math.prod(map(int, re.findall(r"\d+", sizes))) // 8
        for bits, sizes in arrays
    )


class Program:
    def __init__(self, compiled):
        text = compiled.as_text()
        self.temp_bytes = compiled.memory_analysis().temp_size_in_bytes
        self.entry = re.search(r"^ENTRY %(\S+)", text, re.M)[1]
        line = re.compile(r"%(\S+) = (\(.*?\)|\S+) ([\w\-]+)\((.*?)\)(.*)")
        blocks = re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*{\n(.*?)^}", text, re.M | re.S)
        self.bodies = {
            block: {
                name: Instruction(nbytes(shape), *rest)
                for name, shape, *rest in line.findall(body)
            }
            for block, body in blocks
        }

    def counts(self, path=max, block=None):
        """`bytes`, `kernels`, `branches`, `collectives` and their results, `received`.

        At each branch, `path` picks the side by its bytes.
        """
        body, total = self.bodies[block or self.entry], Counter()
        for x in body.values():
            if x.op == "conditional":
                sides = x.callees("branch_computations", r"\w+e_computation")
                costs = [self.counts(path, side) for side in sides]
                total.update(path(costs, key=lambda cost: cost["bytes"]), branches=1)
            elif x.op == "while":
                trips = re.search(r"known_trip_count\D+(\d+)", x.attributes)
                once = self.counts(path, *x.callees("body"))
                total.update(
                    {k: n * int(trips[1] if trips else 1) for k, n in once.items()}
                )
            elif x.op in ("call", "async-start"):
                total.update(self.counts(path, *x.callees("to_apply", "calls")))
            elif x.op.startswith(COLLECTIVES):
                if not x.op.endswith("-start"):
                    total.update(collectives=1, received=x.nbytes)
            elif x.op not in ALIASES | SOURCES and not x.op.endswith("-done"):
                total.update(kernels=1, bytes=x.nbytes + self._read(x, body))
        return total

    def _read(self, kernel, body):
        if kernel.op in SLICES:
            return kernel.nbytes
        sizes = [body[name].nbytes for name in kernel.operands]
        if kernel.op == "fusion":
            inside = self.bodies[kernel.callees("calls")[0]]
            for name, x in inside.items():
                if x.op == "parameter":
                    sizes[int(x.arguments)] = _used(name, inside)
        return sum(dict(zip(kernel.operands, sizes, strict=True)).values())


def _used(name, body):
    """How many bytes of one value the rest of a fusion reads."""
    whole, total = body[name].nbytes, 0
    for user, x in body.items():
        if name in x.operands:
            if x.op == "bitcast":
                total += _used(user, body)
            else:
                total += x.nbytes if x.op in SLICES else whole
    return min(total, whole) or whole
