"""All steps of Growing NCA's physics in one kernel, with separate weights for each grid and without gradients.

A grid runs to its last step before the next one starts, so its states and weights stay in the cache. The arithmetic is
that of the sparse rollout's primitives, so the two results are equal bit for bit.
"""

from typing import NamedTuple

import numpy as np

from nca_envs.grid.lattice import NO_CELL, Lattice, Plane, build_neighbor_table, dilate_flags, get_lattice
from nca_envs.interfaces import BoolArray
from nca_envs.jit import helper, split_range
from nca_envs.jit.simd import LANES, clamp_max, clamp_min, load, load_partial, store
from nca_envs.jit.threads import choose_thread_count, threaded
from nca_envs.morphogenesis.dynamics import ALPHA
from nca_envs.morphogenesis.kernel import STATE_LIMIT, THRESHOLD, clip

from .blocks import CHUNK, Float32Array, Int32Array, compile_no_alloc, make_scratch, matmul, round_up_to_lanes
from .dispatch import check_shapes
from .filters import _store_within_row, gather_responses, pack_filters
from .grouped import GroupedLayer
from .living import _find_nonzero
from .perception import _gather_sobel


class _Network(NamedTuple):
    """One grid's weights as scratch matrices, and the buffers for one chunk of cells."""

    packed_filters: Float32Array
    w1_t: Float32Array
    b1: Float32Array
    w2_t: Float32Array
    b2: Float32Array
    features: Float32Array
    hidden: Float32Array
    zero: Float32Array


@helper
def _select_firing(mask: Plane, cell_at: Int32Array, fire: BoolArray) -> Int32Array:
    """Return the numbers of the cells that are in `mask` and fire."""
    cells = _find_nonzero(mask)
    count = 0
    for position in range(len(cells)):
        cell = cell_at[np.uint32(cells[position])]
        cells[np.uint32(count)] = cell
        count += fire[np.uint32(cell)]
    return cells[:count]


@helper
def _compute_updates(
    network: _Network, states: Float32Array, patches: Int32Array, cells: Int32Array, updates: Float32Array
) -> None:
    """Set row i of `updates` to the update of `cells[i]`."""
    features, hidden = network.features, network.hidden
    for start in range(0, len(cells), CHUNK):
        chunk = cells[start : start + CHUNK]
        if len(network.packed_filters):
            gather_responses(states, patches, chunk, network.packed_filters, states.shape[1], features)
        else:
            _gather_sobel(states, patches[chunk], features)
        matmul(hidden, network.zero, features[: len(chunk)], network.w1_t)
        for col in range(0, hidden.shape[1], LANES):
            bias = load(network.b1, 0, col)
            for row in range(len(chunk)):
                store(hidden, row, col, clamp_min(load(hidden, row, col) + bias, 0.0))
        matmul(updates[start:], network.b2, hidden[: len(chunk)], network.w2_t)


@compile_no_alloc
def _mark_mature(
    mature: Plane, cell_indices: Int32Array, states: Float32Array, cells: Int32Array, updates: Float32Array,
    max_update: float,
) -> None:  # fmt: skip
    for row in range(len(cells)):
        cell = np.uint32(cells[row])
        mature[np.uint32(cell_indices[cell])] = states[cell, ALPHA] + clip(updates[row, ALPHA], max_update) > THRESHOLD


@compile_no_alloc
def _add_updates(
    states: Float32Array, channels: int, cells: Int32Array, updates: Float32Array, max_update: float
) -> None:
    """Apply `physics.add_update` to the first `channels` columns. Any other columns are inputs."""
    for col in range(0, channels, LANES):
        for row in range(len(cells)):
            update = clamp_max(clamp_min(load_partial(updates, row, col, channels - col), -max_update), max_update)
            total = load_partial(states, cells[row], col, states.shape[1] - col) + update
            _store_within_row(states, cells[row], col, clamp_max(clamp_min(total, -STATE_LIMIT), STATE_LIMIT))


@helper
def _subtract_mask(mask: Plane, excluded: Plane) -> Plane:
    difference = np.empty_like(mask)
    for index in range(len(mask)):
        difference[index] = mask[index] > excluded[index]
    return difference


@threaded
def _run_grids(
    part: int, parts: int, grids: Float32Array, channels: int, fire: BoolArray, max_update: float,
    filters: Float32Array, w1_t: Float32Array, b1: Float32Array, w2_t: Float32Array, b2: Float32Array,
    patches: Int32Array, cell_indices: Int32Array, inside: Plane, strides: Int32Array, offsets: Int32Array,
    mirrors: Int32Array,
) -> None:  # fmt: skip
    lattice = Lattice(cell_indices, inside, strides, offsets, mirrors)
    _, width, cell_count = grids.shape
    cell_at = np.zeros(len(inside), np.int32)
    for cell in range(cell_count):
        cell_at[cell_indices[cell]] = cell
    # One row per cell, and then a row of zeros for the neighbors outside the grid.
    states = make_scratch(cell_count + 1, width).ravel()[: (cell_count + 1) * width].reshape(-1, width)
    updates = make_scratch(cell_count, width)
    buffers = make_scratch(CHUNK, w1_t.shape[1]), make_scratch(CHUNK, w1_t.shape[2]), make_scratch(1, w1_t.shape[2])

    first, last = split_range(part, parts, len(grids))
    for b in range(first, last):
        network = _Network(pack_filters(filters[b], width), w1_t[b], b1[b], w2_t[b], b2[b], *buffers)
        mature = np.zeros(len(inside), np.uint8)
        for cell in range(cell_count):
            for channel in range(width):
                states[cell, channel] = grids[b, channel, cell]
            mature[cell_indices[cell]] = states[cell, ALPHA] > THRESHOLD
        occupied = np.minimum(inside, np.uint8(1))  # The cells whose states may be nonzero.
        alive = dilate_flags(mature, lattice)

        for step in range(len(fire)):
            cells = _select_firing(alive, cell_at, fire[step, b])
            _compute_updates(network, states, patches, cells, updates)
            _mark_mature(mature, cell_indices, states, cells, updates, max_update)
            next_alive = dilate_flags(mature, lattice)

            # The updates of a dying cell's dead neighbors are discarded, but their alphas decide its survival.
            dying = _subtract_mask(alive, next_alive)
            if dying.max():
                border = _select_firing(_subtract_mask(dilate_flags(dying, lattice), alive), cell_at, fire[step, b])
                _compute_updates(network, states, patches, border, updates[len(cells) :])
                mature_border = np.zeros_like(mature)
                _mark_mature(mature_border, cell_indices, states, border, updates[len(cells) :], max_update)
                if mature_border.max():
                    dying = _subtract_mask(dying, dilate_flags(mature_border, lattice))

            _add_updates(states, channels, cells, updates, max_update)
            survivors = _subtract_mask(alive, dying)
            for index in _find_nonzero(_subtract_mask(occupied | alive, survivors)):
                for channel in range(channels):
                    states[cell_at[index], channel] = 0
            occupied, alive = survivors, next_alive

        for channel in range(channels):
            for cell in range(cell_count):
                grids[b, channel, cell] = states[cell, channel]


def run_population_steps(
    observations: Float32Array, channels: int, fire: BoolArray, filters: Float32Array | None, first: GroupedLayer,
    second: GroupedLayer, *, max_update: float, torus: bool,
) -> None:  # fmt: skip
    """Advance the first `channels` channels of the contiguous `observations` (B, C + I, *spatial) in place.

    `fire` is (steps, B, cells). Grid b has group b of the layers, and `filters[b]` (F, 3 ** dimensions, C + I) or, if
    `filters` is None, the perception of `perceive`.
    """
    grid_count, width, *spatial_shape = observations.shape
    lattice = get_lattice(1, tuple(spatial_shape), torus)
    neighbors = build_neighbor_table(tuple(spatial_shape), torus)
    cell_count, patch_size = neighbors.shape
    feature_count = width * (3 if filters is None else filters.shape[1])
    if filters is None:
        filters = np.empty((grid_count, 0, 9, width), np.float32)
    check_shapes(
        fire=(fire, (len(fire), grid_count, cell_count)),
        filters=(filters, (grid_count, filters.shape[1], patch_size, width)),
        first=(first.weight_t, (grid_count, feature_count, first.weight_t.shape[2])),
        second=(second.weight_t, (grid_count, first.output_count, round_up_to_lanes(width))),
    )
    patches = np.where(neighbors == NO_CELL, np.int32(cell_count), neighbors)
    grids = observations.reshape(grid_count, width, cell_count, copy=False)
    parts = choose_thread_count(grid_count, fire[:, 0].size * first.output_count * feature_count // 8)
    _run_grids(
        parts, grids, channels, fire, np.float32(max_update), filters, *first[:2], *second[:2], patches, *lattice
    )
