"""The index kernels of a rollout under a fixed alive mask: which cells fire."""

import numpy as np

from nca_envs.interfaces import BoolArray
from nca_envs.jit import compiled, generate_random_bits, helper, sample_bernoulli

from .blocks import Int32Array


@helper
def find_true_indices(mask: BoolArray, out: Int32Array) -> Int32Array:
    """Return the indices at which `mask` is set, as a view of `out`, which must be as long as `mask`."""
    count = 0
    for index in range(len(mask)):
        out[np.uintp(count)] = index
        count += mask[index]
    return out[:count]


@compiled
def sample_fire_masks(keys: np.ndarray, alive: BoolArray, flat_indices: Int32Array, fire_rate: float) -> BoolArray:
    """Return a mask (steps, cells) of the `alive` cells that fire, from one of `keys` per step.

    `flat_indices` are the cells' indices in their `Lattice`, so that equal keys give the masks of `kernels.living`.
    """
    cells = find_true_indices(alive, np.empty(len(alive), np.int32))
    fire = np.zeros((len(keys), len(alive)), np.bool_)
    for step in range(len(keys)):
        for index in range(len(cells)):
            cell = np.uint32(cells[index])
            fire[step, cell] = sample_bernoulli(generate_random_bits(keys[step], flat_indices[cell]), fire_rate)
    return fire


@compiled
def select_firing_cells(fire: BoolArray, patches: Int32Array, row_count: int) -> tuple[Int32Array, Int32Array]:
    """Return the `patches` that `fire` selects, and the `moves` with which `Merge` keeps every row at its index."""
    taps = patches.shape[1]
    cells = find_true_indices(fire, np.empty(len(fire), np.int32))
    selected = np.empty((len(cells), taps), np.int32)
    moves = np.empty((row_count, 2), np.int32)
    is_idle = np.ones(row_count, np.bool_)
    for slot in range(len(cells)):
        cell = np.uint32(cells[slot])
        for k in range(taps):
            selected[slot, k] = patches[cell, k]
        row = patches[cell, taps // 2]
        moves[slot, 0] = moves[slot, 1] = row
        is_idle[row] = False
    for slot, row in enumerate(find_true_indices(is_idle, np.empty(row_count, np.int32)), len(cells)):
        moves[slot, 0] = moves[slot, 1] = row
    return selected, moves
