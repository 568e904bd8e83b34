"""Support for objects that earlier releases stored. A `GridPolicy` zip pickles its rule's task and objective."""

import sys


def register_pickled_modules() -> None:
    """Resolve `nca_envs.morphogenesis.turning:AnyRotation` through the package's lazy public names."""
    sys.modules["nca_envs.morphogenesis.turning"] = sys.modules["nca_envs"]
