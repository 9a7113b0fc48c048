"""The public names and signatures. `python -m tests.test_api` records them."""

import dataclasses
import inspect
from pathlib import Path

import eqopt

RECORD = Path(__file__).with_name("api.txt")
BASES = [getattr(eqopt.extend, name) for name in eqopt.extend.__all__]


class Opaque:
    """Stands for a default whose `repr` holds an address or a private detail."""

    def __repr__(self):
        return "..."


def signature(fn):
    def plain(p):
        kinds = bool, int, float, str, tuple, type(None)
        is_plain = p.default is p.empty or type(p.default) in kinds
        return p.replace(
            annotation=p.empty, default=p.default if is_plain else Opaque()
        )

    return inspect.Signature(map(plain, inspect.signature(fn).parameters.values()))


def is_ours(x):
    return (getattr(x, "__module__", None) or "").startswith("eqopt")


def members(cls):
    """What a user can reach on an instance, wherever it is defined."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    arguments = {field.name for field in fields}  # the signature has these
    ours = [base for base in cls.__mro__ if is_ours(base)]
    for key in sorted({key for base in ours for key in vars(base)} - arguments):
        if not key.startswith("_"):
            member = inspect.getattr_static(cls, key)
            is_method = inspect.isfunction(member := getattr(member, "method", member))
            yield f".{key}{signature(member) if is_method else ''}"
    if not dataclasses.is_dataclass(cls) and "__init__" in vars(cls):
        yield f".__init__{signature(cls.__init__)}"


def lines(module):
    for name in sorted(module.__all__):
        x, path = getattr(module, name), f"{module.__name__}.{name}"
        is_class = inspect.isclass(x) and is_ours(x)
        is_record = is_class and (dataclasses.is_dataclass(x) or issubclass(x, tuple))
        if inspect.ismodule(x):
            yield from lines(x)
        elif is_record or (is_ours(x) and inspect.isfunction(x)):
            yield f"{path}{signature(x)}"
        else:
            yield path
        if is_class:
            # What a public base has is listed once, under that base.
            bases = [base for base in x.__mro__[1:] if base in BASES]
            yield from (f"{path} < {base.__name__}" for base in bases[:1])
            common = {line for base in bases for line in members(base)}
            yield from (path + line for line in sorted({*members(x)} - common))


def test_the_public_api_is_as_recorded():
    assert list(lines(eqopt)) == RECORD.read_text().splitlines()


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in lines(eqopt)))
