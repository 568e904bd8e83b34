"""The damage families. Each samples a boolean mask of the cells to erase, from the target's geometry.

In three dimensions a disc is a ball, a band a slab, a rectangle a box, and a half-plane a half-space.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.random import Generator

from ..checks import check_choice
from ..grid.task import DamageType
from ..interfaces import BoolArray, Grids, IndexArray
from .dynamics import ALPHA, get_mature_mask

# Bounds on the fraction of the target's squared mass that a built-in damage mask removes.
MIN_REMOVED_FRACTION = 0.05
MAX_REMOVED_FRACTION = 0.8
_MAX_ATTEMPTS = 1000

Damage = DamageType | Sequence[DamageType] | None


class UndrawableDamageError(ValueError):
    """No mask of the family removes an accepted fraction of the target."""


class TargetGeometry:
    """The geometry of `target` (4, *spatial_shape), whose image is `size` cells across, for sampling damage."""

    def __init__(self, target: Grids, size: int) -> None:
        self.size = size
        self.dimensions = target.ndim - 1
        self.axes: Sequence[np.ndarray] = np.indices(target.shape[1:], sparse=True)
        # The vertical axis is the rows of an image, and z of a voxel model.
        self.upright_axis = 0 if self.dimensions == 2 else 2

        mature = get_mature_mask(target, self.dimensions)[0]
        padded = np.pad(mature, 1)
        enclosed = np.all([np.roll(padded, step, axis) for axis in range(self.dimensions) for step in (-1, 1)], 0)
        self.cells = np.argwhere(mature)
        self.outline = np.argwhere(mature & ~enclosed[(slice(1, -1),) * self.dimensions])

        alpha = target[ALPHA]
        coordinates = self.compute_offsets([0] * self.dimensions)
        self.centre = [float(np.sum(coordinate * alpha) / alpha.sum()) for coordinate in coordinates]
        mass = np.square(target, dtype=np.float64).sum(0)
        self.mass = mass / mass.sum()

    def compute_offsets(self, center: Sequence[float]) -> list[np.ndarray]:
        """Return each cell's offset from `center` along each axis, as arrays that broadcast to the grid."""
        return [axis - coordinate for axis, coordinate in zip(self.axes, center, strict=True)]

    def make_disc(self, center: Sequence[float], radius: float) -> BoolArray:
        return np.asarray(sum(offset**2 for offset in self.compute_offsets(center)) <= radius**2)

    def make_box(self, center: Sequence[float], extents: Iterable[float]) -> BoolArray:
        inside = np.ones(self.mass.shape, bool)
        for offset, extent in zip(self.compute_offsets(center), extents, strict=True):
            inside &= (-extent / 2 <= offset) & (offset < extent / 2)
        return inside

    def make_band(self, center: Sequence[float], thin_axis: int) -> BoolArray:
        """Return a band that is `size / 8` wide along `thin_axis`."""
        extents = [self.size / 8 if axis == thin_axis else np.inf for axis in range(self.dimensions)]
        return self.make_box(center, extents)


def _sample_cell(cells: IndexArray, rng: Generator) -> Sequence[float]:
    return cells[rng.integers(len(cells))]


def _draw_small_discs(geometry: TargetGeometry, rng: Generator) -> BoolArray:
    # Balls need a larger radius than discs to remove the same fraction.
    radius = (0.075 if geometry.dimensions == 2 else 0.125) * geometry.size
    return np.asarray(np.any([geometry.make_disc(_sample_cell(geometry.cells, rng), radius) for _ in range(6)], 0))


def _draw_half_plane(geometry: TargetGeometry, rng: Generator) -> BoolArray:
    if geometry.dimensions == 2:
        angle = rng.uniform(0, 2 * np.pi)
        normal = np.array([np.sin(angle), np.cos(angle)])
    else:
        normal = rng.standard_normal(geometry.dimensions)
    compute_offsets = geometry.compute_offsets(geometry.centre)
    return np.asarray(sum(offset * component for offset, component in zip(compute_offsets, normal, strict=True)) > 0)


FAMILIES: dict[str, Callable[[TargetGeometry, Generator], BoolArray]] = {
    "disc": lambda target, rng: target.make_disc(
        _sample_cell(target.cells, rng), rng.uniform(0.15, 0.325) * target.size
    ),
    "central": lambda target, rng: target.make_disc(target.centre, 0.2 * target.size),
    "edge": lambda target, rng: target.make_disc(_sample_cell(target.outline, rng), 0.25 * target.size),
    "multiple": _draw_small_discs,
    "horizontal": lambda target, rng: target.make_band(_sample_cell(target.cells, rng), target.upright_axis),
    "catastrophic": _draw_half_plane,
    "vertical": lambda target, rng: target.make_band(_sample_cell(target.cells, rng), thin_axis=1),
    "rectangle": lambda target, rng: target.make_box(
        _sample_cell(target.cells, rng), rng.uniform(0.25, 0.5, target.dimensions) * target.size
    ),
}
# Training on any of these families makes the others in-distribution.
DISCS = ("disc", "central", "edge", "multiple")


def check_damage(damage: Damage) -> tuple[DamageType, ...]:
    """Validate `damage`, which is None, a family's name, a function or a list of those, and return it as a tuple."""
    if damage is None:
        return ()
    items = damage if isinstance(damage, list | tuple) else (damage,)
    return tuple(item if callable(item) else check_choice("damage", item, FAMILIES) for item in items)


def draw_family(family: str, geometry: TargetGeometry, rng: Generator) -> BoolArray:
    """Sample masks of `family` until one removes an accepted fraction of the target."""
    for _ in range(_MAX_ATTEMPTS):
        mask = FAMILIES[family](geometry, rng)
        if MIN_REMOVED_FRACTION <= geometry.mass[mask].sum() <= MAX_REMOVED_FRACTION:
            return mask
    bounds = f"{MIN_REMOVED_FRACTION:.0%} to {MAX_REMOVED_FRACTION:.0%}"
    raise UndrawableDamageError(f"`damage` must be a family that can remove {bounds} of the target, got {family!r}")


Anatomy = TargetGeometry  # SB3 zips of release 0.2 pickle the class under this name.
