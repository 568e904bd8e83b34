"""Seed placement, seed states, and the check that a seed can reach the whole target."""

import itertools

import numpy as np

from ..interfaces import BoolArray, Float64Array, Grids, IndexArray
from . import dynamics

# The fraction of the target's squared mass that must be connected.
_MIN_REACHABLE_FRACTION = 0.9


def find_seed_cell(target: Grids) -> tuple[int, ...]:
    """Return the grid's center if it is in the target's main component, or else the nearest opaque cell of that."""
    center = tuple(side // 2 for side in target.shape[1:])
    component = _find_main_component(target)
    if component[center]:
        return center
    alpha = target[dynamics.ALPHA] * component
    opaque_cells = np.argwhere(alpha >= alpha.max() / 2)
    distances = np.square(opaque_cells - center).sum(1)
    return tuple(opaque_cells[distances.argmin()].tolist())


def has_life(target: Grids) -> bool:
    """Return whether any cell of a target is mature."""
    return bool(dynamics.get_mature_mask(target, target.ndim - 1).any())


def select_seed_points(target: Grids, center: tuple[int, ...], count: int, radius: float) -> IndexArray:
    """Return the offsets (count, dimensions) of opaque cells within `radius`, by farthest-point sampling."""
    alpha = target[dynamics.ALPHA]
    offsets = np.argwhere(alpha >= alpha.max() / 2) - center
    offsets = offsets[np.linalg.norm(offsets, axis=1) <= radius]
    if len(offsets) < count:
        raise ValueError(f"`seed_points` must be offsets, or at most {len(offsets)} for this target, got {count}")
    points = [offsets[np.square(offsets).sum(1).argmax()]]
    while len(points) < count:
        distances = np.square(offsets[:, None] - points).sum(2).min(1)
        points.append(offsets[distances.argmax()])
    return np.array(points)


def make_seed_grid(shape: tuple[int, ...], points: Float64Array | IndexArray) -> Grids:
    """Return a grid that holds a seed at each of `points` (N, dimensions).

    Each has 1 in alpha and in every N-th hidden channel, so that the points are distinguishable. A point with
    fractional coordinates is distributed multilinearly over the adjacent cells.
    """
    grid = np.zeros(shape, np.float32)
    for index, point in enumerate(points):
        channels = [dynamics.ALPHA, *range(dynamics.VISIBLE + index, shape[0], len(points))]
        for corner in itertools.product((0, 1), repeat=len(point)):
            cell = np.floor(point).astype(int) + corner
            weight = np.prod(1 - np.abs(point - cell))
            if weight > 0:
                if (cell < 0).any() or (cell >= shape[1:]).any():
                    raise ValueError(f"`seed_points` must lie inside the grid, got {point.round(1).tolist()}")
                grid[channels, *cell] += weight
    return grid


def check_growable(target: Grids) -> None:
    """Raise a ValueError if the main component has less than `_MIN_REACHABLE_FRACTION` of the target's mass."""
    mass = np.square(target).sum(0)
    reachable = mass[_find_main_component(target)].sum() / mass.sum()
    if reachable < _MIN_REACHABLE_FRACTION:
        raise ValueError(
            f"`target` must be connected, got separate parts, and the largest is only {reachable:.0%} of it. "
            f"Cells are alive only next to an alpha above {dynamics.LIFE_THRESHOLD}, so join the parts or train on one"
        )


def _find_main_component(target: Grids) -> BoolArray:
    """Return the mask of the connected component of alive cells with the largest squared mass."""
    from scipy import ndimage  # Imported lazily: it would double the env's import time.

    dimensions = target.ndim - 1
    labels, _ = ndimage.label(dynamics.get_alive_mask(target, dimensions)[0], np.ones((3,) * dimensions))
    masses = np.bincount(labels.ravel(), np.square(target).sum(0).ravel())
    return labels == 1 + masses[1:].argmax()
