"""A fused kernel for `dynamics.step` on batches of float32 grids. Tests compare it with that reference."""

import numpy as np

from ..grid.lattice import Lattice, dilate_flags
from ..grid.lattice import Plane as Plane
from ..grid.physics import MAX_STATE
from ..interfaces import BoolArray, Grids
from ..jit import compiled, helper
from .dynamics import ALPHA, LIFE_THRESHOLD

THRESHOLD = np.float32(LIFE_THRESHOLD)
STATE_LIMIT = np.float32(MAX_STATE)
# Two bits of one byte, so that one pass of `dilate_flags` serves both.
_BEFORE = 1
_AFTER = 2
_BOTH = _BEFORE | _AFTER


@helper
def clip(value: float, limit: float) -> float:
    return limit if value > limit else -limit if value < -limit else value


@compiled
def advance(grids: Grids, updates: Grids, fire: BoolArray, limit: np.float32, lattice: Lattice) -> None:
    """Step `grids` (B, C, rows, W) in place. `fire` is (B, rows, W), and `lattice` is that of one grid.

    In three dimensions, the rows of all layers are concatenated. A cell that does not fire has an update limit of 0,
    and a dead cell a state limit of 0, so the last loop, which dominates the run time, is branch-free.
    """
    _, channels, height, width = grids.shape
    cells = height * width
    zero = np.float32(0)
    row_starts = lattice.cell_indices[::width]
    mature = np.zeros(len(lattice.inside), np.uint8)
    update_limits = np.empty(cells, np.float32)
    state_limits = np.empty(cells, np.float32)
    for b in range(len(grids)):
        fires = fire[b].ravel()
        for cell in range(cells):
            update_limits[cell] = limit if fires[cell] else zero

        for row in range(height):
            alphas = grids[b, ALPHA, row]
            deltas = updates[b, ALPHA, row]
            flags = mature[row_starts[row] :]
            limits = update_limits[row * width :]
            for col in range(width):
                after = alphas[col] + clip(deltas[col], limits[col])
                flags[col] = _BEFORE * (alphas[col] > THRESHOLD) + _AFTER * (after > THRESHOLD)

        alive = dilate_flags(mature, lattice)
        for row in range(height):
            flags = alive[row_starts[row] :]
            limits = state_limits[row * width :]
            for col in range(width):
                limits[col] = STATE_LIMIT if flags[col] == _BOTH else zero

        grid = grids[b].reshape(channels, cells)
        update = updates[b].reshape(channels, cells)
        for channel in range(channels):
            states = grid[channel]
            deltas = update[channel]
            for cell in range(cells):
                states[cell] = clip(states[cell] + clip(deltas[cell], update_limits[cell]), state_limits[cell])


@compiled
def find_empty_grids(grids: Grids) -> BoolArray:
    """Return the mask of the all-zero `grids` (B, C, cells). Alpha, which is usually nonzero, is scanned first."""
    channels = grids.shape[1]
    is_empty = np.ones(len(grids), np.bool_)
    for b in range(len(grids)):
        for channel in range(channels):
            if grids[b, (channel + ALPHA) % channels].any():
                is_empty[b] = False
                break
    return is_empty
