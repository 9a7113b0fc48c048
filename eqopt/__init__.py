"""Optimizers for Equinox."""

import lazy_loader

# Equinox takes over a millisecond to build a class, so each is built on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
