"""The reference implementation of Growing NCA's step: a cell is alive while a neighbor's alpha exceeds 0.1.

Grids are (..., C, H, W), masks (..., 1, H, W). Every function takes NumPy arrays, or torch tensors on any device, and
is differentiable on tensors.
"""

from ..grid.physics import MAX_STATE, dilate_mask, step_living
from ..interfaces import Array

VISIBLE = 4
ALPHA = 3
# The hidden channel that stores a steerable cell's heading.
HEADING = 4
LIFE_THRESHOLD = 0.1


def get_mature_mask(grid: Array, dimensions: int = 2) -> Array:
    """Return the mask of the cells whose alpha exceeds `LIFE_THRESHOLD`."""
    spatial_slices = (slice(None),) * dimensions
    return grid[..., ALPHA : ALPHA + 1, *spatial_slices] > LIFE_THRESHOLD


def get_alive_mask(grid: Array, dimensions: int = 2) -> Array:
    """Return the mask of the mature cells and their neighbors."""
    return dilate_mask(get_mature_mask(grid, dimensions), dimensions)


def step(grid: Array, update: Array, fire: Array, *, max_update: float = MAX_STATE) -> Array:
    """Add `update` where `fire` is set, and clear the cells that are not alive both before and after."""
    return step_living(grid, update, fire, get_alive_mask, max_update)
