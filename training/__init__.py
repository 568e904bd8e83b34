"""Train, evaluate and film agents. The `nca` command calls the same functions."""

import lazy_loader

from .migration import register_pickled_modules

# `__init__.pyi` lists the public names. Each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
register_pickled_modules()
