"""The physics of Growing NCA, and the names under which files and env kwargs hold the built-in physics."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..checks import check_choice
from ..errors import ArgumentTypeError
from ..grid.lattice import get_lattice
from ..grid.physics import FixedMaskPhysics, Physics, dilate_mask
from ..interfaces import Array, BoolArray, Grids, Metrics
from . import dynamics, kernel


class GrowingPhysics(Physics):
    """A cell is alive only while it or a neighbor has an alpha above 0.1. An empty grid is extinct.

    It takes the arguments of `Physics`. A subclass uses the reference implementation instead of the Numba kernels.
    """

    def alive(self, grids: Array, inputs: Array) -> Array:
        dimensions = grids.ndim - 2
        return dilate_mask(dynamics.get_mature_mask(grids, dimensions), dimensions, torus=self.torus)

    def advance(self, grids: Grids, updates: Grids, fire: BoolArray, inputs: Grids) -> None:
        if self.has_kernels and grids.flags.c_contiguous:
            row_shape = (*grids.shape[:2], -1, grids.shape[-1])
            lattice = get_lattice(1, grids.shape[2:], self.torus)
            fire = fire.reshape(len(grids), -1, grids.shape[-1])
            max_update = np.float32(self.max_update)
            kernel.advance(grids.reshape(row_shape), updates.reshape(row_shape), fire, max_update, lattice)
        else:
            super().advance(grids, updates, fire, inputs)

    def extinct(self, grids: Grids) -> BoolArray:
        return kernel.find_empty_grids(grids.reshape(*grids.shape[:2], -1))

    def figures(self, grids: Grids) -> Metrics:
        mature = dynamics.get_mature_mask(grids, grids.ndim - 2)
        return {"alive": mature.reshape(len(grids), -1).sum(1)}

    @property
    def has_kernels(self) -> bool:
        return type(self) is GrowingPhysics


BUILT_IN_PHYSICS: dict[str, type[Physics]] = {
    "growing": GrowingPhysics,
    "always-alive": Physics,
    "fixed-mask": FixedMaskPhysics,
}

# A key of `BUILT_IN_PHYSICS`, a class or other factory that takes the four settings as keywords, or an instance.
PhysicsSource = str | Callable[..., Physics] | Physics


def make_physics(source: PhysicsSource, **settings: Any) -> Physics:
    """Return the physics that a name or a class builds from `settings`. An instance is returned unchanged."""
    if isinstance(source, Physics):
        return source
    if isinstance(source, str):
        source = BUILT_IN_PHYSICS[check_choice("`physics`, if it is a string,", source, BUILT_IN_PHYSICS)]
    physics = source(**settings) if callable(source) else None
    if not isinstance(physics, Physics):
        raise ArgumentTypeError(f"`physics` must be a subclass or instance of nca_envs.Physics, got {source!r}")
    return physics


def check_settings_match(physics: Physics, kwargs: Mapping[str, Any]) -> None:
    """Raise a ValueError if `kwargs`, which came with the instance `physics`, contradict one of its settings."""
    for name, value in physics.get_settings().items():
        if kwargs.get(name, value) != value:
            raise ValueError(
                f"{name}={kwargs[name]!r} contradicts the physics instance, which has {name}={value!r}: "
                f"pass the same {name} to both, or pass the class as `physics`"
            )


def get_built_in_name(physics: Physics) -> str | None:
    """Return the key of `physics` in `BUILT_IN_PHYSICS`, or None if it is custom code."""
    return next((name for name, cls in BUILT_IN_PHYSICS.items() if type(physics) is cls), None)
