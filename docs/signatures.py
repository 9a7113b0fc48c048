"""Give each class in the reference its real constructor, which Equinox generates."""

import inspect
import pkgutil

import griffe


class Signatures(griffe.Extension):
    def on_class(self, *, cls: griffe.Class, **_: object) -> None:
        if cls.name.startswith("_"):
            return
        real = pkgutil.resolve_name(cls.path)
        if inspect.isabstract(real) or issubclass(real, Exception):
            return
        if "__call__" in cls.members and not cls.bases:
            return
        parameters = griffe.Parameters(griffe.Parameter("self"))
        for p in inspect.signature(real).parameters.values():
            default = None if p.default is p.empty else repr(p.default)
            kind = griffe.ParameterKind[p.kind.name.lower()]
            parameters.add(griffe.Parameter(p.name, kind=kind, default=default))
        cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))
