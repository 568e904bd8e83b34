"""The index kernels of the sparse rollout: which cells are alive, fire and survive.

Only living cells are stored, as rows of a table. The table begins with rows for empty cells: row 0 is zeros, and any
others contain the inputs of empty cells. `row_at` maps each flat index of the `Lattice` to a row.
"""

import numpy as np

from nca_envs.grid.lattice import Lattice, Plane, dilate_flags, fill_margins
from nca_envs.jit import compiled, generate_random_bits, helper, sample_bernoulli
from nca_envs.morphogenesis.dynamics import ALPHA
from nca_envs.morphogenesis.kernel import THRESHOLD, clip

from .blocks import Float32Array, Int32Array

_NO_SLOT = -1


@helper
def _find_nonzero(mask: Plane) -> Int32Array:
    """Return the flat indices at which `mask` is nonzero, skipping zeros eight at a time."""
    indices = np.empty(len(mask) + 1, np.int32)
    words = mask.view(np.uint64)
    count = 0
    for word in range(len(words)):
        if words[word]:
            for index in range(8 * word, 8 * word + 8):
                indices[count] = index
                count += mask[index]
    return indices[:count]


@helper
def _should_fire(index: int, fire_mask: Plane, key: int, fire_rate: float) -> bool:
    """Read `fire_mask` or, if it is empty, hash `key` and `index`, so that empty cells cost no random numbers."""
    return fire_mask[index] != 0 if len(fire_mask) else sample_bernoulli(generate_random_bits(key, index), fire_rate)


@helper
def _gather_firing(
    indices: Int32Array, row_at: Int32Array, offsets: Int32Array, fire_mask: Plane, key: int, fire_rate: float
) -> tuple[Int32Array, Int32Array]:
    """Return each cell's slot (its rank among the firing cells, or _NO_SLOT), and the firing cells' patches."""
    slots = np.empty(len(indices), np.int32)
    firing = np.empty(len(indices) + 1, np.int32)
    count = 0
    for cell, index in enumerate(indices):
        fires = int(_should_fire(index, fire_mask, key, fire_rate))
        slots[cell] = fires * (count + 1) + _NO_SLOT
        firing[count] = index
        count += fires
    patches = np.empty((count, len(offsets)), np.int32)
    for slot in range(count):
        center = firing[slot]
        for k in range(0, len(offsets), 3):  # A patch consists of runs of three adjacent cells.
            left = center + offsets[k]
            for col in range(3):
                patches[slot, np.uint32(k + col)] = row_at[np.uint32(left + col)]
    return slots, patches


@compiled
def select_living_cells(
    states: Float32Array, stored: Int32Array, row_at: Int32Array, lattice: Lattice, fire_mask: Plane, key: int,
    fire_rate: float,
) -> tuple[Plane, Int32Array, Int32Array, Int32Array]:  # fmt: skip
    """Return the alive mask, the living cells' flat indices, and their slots and patches from `_gather_firing`."""
    fill_margins(row_at, lattice.mirrors)
    mature = np.zeros(len(row_at), np.uint8)
    first = len(states) - len(stored)
    for row, index in enumerate(stored):
        mature[index] = states[first + row, ALPHA] > THRESHOLD
    alive = dilate_flags(mature, lattice)
    living = _find_nonzero(alive)
    slots, patches = _gather_firing(living, row_at, lattice.offsets, fire_mask, key, fire_rate)
    return alive, living, slots, patches


@compiled
def mark_mature(
    mature: Plane, indices: Int32Array, slots: Int32Array, states: Float32Array, row_at: Int32Array,
    update: Float32Array, max_update: float,
) -> None:  # fmt: skip
    """Set `mature[indices]` to whether alpha exceeds the threshold after `update` is added."""
    alpha_updates = np.zeros(len(update) + 1, np.float32)  # _NO_SLOT indexes the last entry.
    for slot in range(len(update)):
        alpha_updates[slot] = clip(update[slot, ALPHA], max_update)
    for cell, index in enumerate(indices):
        mature[index] = states[row_at[index], ALPHA] + alpha_updates[slots[cell]] > THRESHOLD


@compiled
def find_border_cells(
    mature: Plane, alive: Plane, row_at: Int32Array, lattice: Lattice, fire_mask: Plane, key: int, fire_rate: float
) -> tuple[Int32Array, Int32Array, Int32Array]:
    """Return the dead neighbors of dying cells. Their updates are discarded, but their alphas decide survival."""
    dying = dilate_flags(mature, lattice)
    for index in range(len(dying)):
        dying[index] = alive[index] > dying[index]
    border = dilate_flags(dying, lattice)
    for index in range(len(border)):
        border[index] = border[index] > alive[index]
    indices = _find_nonzero(border)
    slots, patches = _gather_firing(indices, row_at, lattice.offsets, fire_mask, key, fire_rate)
    return indices, slots, patches


@compiled
def compact_survivors(
    mature: Plane, living: Int32Array, slots: Int32Array, stored: Int32Array, row_at: Int32Array, lattice: Lattice,
    empty_row_at: Int32Array, empty_rows: int,
) -> tuple[Int32Array, Int32Array]:  # fmt: skip
    """Renumber `row_at`. Return the survivors' flat indices, and an (old row, new row) pair for each retained row.

    The first pairs correspond to the updates, in order. A cell that died has the new row 0.
    """
    alive = dilate_flags(mature, lattice)
    moves = np.empty((len(living) + empty_rows - 1, 2), np.int32)
    survivors = np.empty_like(living)
    count = 0
    idle_start = len(living)
    for cell, index in enumerate(living):
        idle_start -= slots[cell] == _NO_SLOT
        move = idle_start if slots[cell] == _NO_SLOT else slots[cell]
        survivors[count] = index
        moves[move, 0] = row_at[index]
        moves[move, 1] = (empty_rows + count) * alive[index]
        count += alive[index]
    for row in range(1, empty_rows):
        moves[len(living) + row - 1, 0] = row
        moves[len(living) + row - 1, 1] = row
    for index in stored:
        row_at[index] = empty_row_at[index]
    for row in range(count):
        row_at[survivors[row]] = empty_rows + row
    return survivors[:count], moves
