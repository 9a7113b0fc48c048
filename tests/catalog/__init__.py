"""An instance of every exported optimizer, for the tests that run on all of them.

Each module here has a dict `OPTIMIZERS` from a name to an instance, which must fit any
tree of weights.
"""

import importlib
import pkgutil

OPTIMIZERS = {
    name: opt
    for module in pkgutil.iter_modules(__path__)
    for name, opt in importlib.import_module(
        f"{__name__}.{module.name}"
    ).OPTIMIZERS.items()
}
