"""Agents for the NCA environments, and BraiNCA for any other."""

import sys

import lazy_loader

# `__init__.pyi` lists the public names. Each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# SB3 zips pickle classes by module path. These aliases resolve the paths in zips of release 0.1.
for _stored_name in ("grid_policy", "growing.rule", "cell_rule", "brainca.rules", "rule"):
    sys.modules[f"{__name__}.{_stored_name}"] = sys.modules[__name__]
