"""The public names and signatures. `python -m tests.test_api` records them."""

import dataclasses
import inspect
from pathlib import Path

import eqopt

RECORD = Path(__file__).with_name("api.txt")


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


def lines(module):
    for name in sorted(module.__all__):
        x, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(x):
            yield from lines(x)
        elif is_ours(x) and (inspect.isfunction(x) or dataclasses.is_dataclass(x)):
            yield f"{path}{signature(x) if callable(x) else ''}"
        else:
            yield path
        if inspect.isclass(x) and is_ours(x):
            for key in vars(x):
                method = getattr(x, key, None)
                if inspect.isfunction(method) and not key.startswith("_"):
                    yield f"{path}.{key}{signature(method)}"
            if not dataclasses.is_dataclass(x) and "__init__" in vars(x):
                yield f"{path}.__init__{signature(x.__init__)}"


def test_the_public_api_is_as_recorded():
    assert list(lines(eqopt)) == RECORD.read_text().splitlines()


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in lines(eqopt)))
