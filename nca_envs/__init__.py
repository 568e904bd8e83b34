"""Gymnasium environments for neural cellular automata. Importing this package registers their ids."""

import lazy_loader

from .migration import register_pickled_modules
from .registration import register_all

# `__init__.pyi` lists the public names. Each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

register_all()
register_pickled_modules()
