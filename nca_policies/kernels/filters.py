"""Depthwise filters on selected cells, with fixed or trainable weights."""

import numpy as np
import torch
from torch import Tensor

from nca_envs.jit import compiled, helper, inlined
from nca_envs.jit.simd import LANES, Vector, load, load_partial, splat, store, store_partial

from .blocks import Float32Array, Int32Array, compile_no_alloc
from .dispatch import allocate, check_indices, check_shapes, with_kernel

# The number of filters that are applied together, so that each neighbor is read once for all of them.
_GROUP = 4


@helper
def pack_filters(filters: Float32Array, channels: int) -> Float32Array:
    """Return `filters` (F, K, `channels` or 1) as (groups of filters, vectors of channels, K, filter and lane)."""
    count, taps, width = filters.shape
    packed = np.zeros((-(-count // _GROUP), -(-channels // LANES), taps, _GROUP * LANES), np.float32)
    for f in range(count):
        for k in range(taps):
            for c in range(channels):
                packed[f // _GROUP, c // LANES, k, f % _GROUP * LANES + c % LANES] = filters[f, k, min(c, width - 1)]
    return packed


@compile_no_alloc
def unpack_filters(filters: Float32Array, packed: Float32Array) -> None:
    """Fill `filters` (F, K, C) from the layout of `pack_filters`."""
    count, taps, channels = filters.shape
    for f in range(count):
        for k in range(taps):
            for c in range(channels):
                filters[f, k, c] = packed[f // _GROUP, c // LANES, k, f % _GROUP * LANES + c % LANES]


@inlined
def _store_within_row(matrix: Float32Array, row: int, col: int, values: Vector) -> None:
    """Store the lanes that fit in the row. Without AVX-512, a masked store is many times slower than a full one."""
    count = matrix.shape[1] - col
    if count >= LANES:
        store(matrix, row, col, values)
    elif count > 0:
        store_partial(matrix, row, col, count, values)


@inlined
def _load_group(features: Float32Array, row: int, col: int, channels: int) -> tuple[Vector, Vector, Vector, Vector]:
    """Load a vector at `col` and at the same channel of the next three filters. Lanes past the row are zero."""
    count = features.shape[1] - col
    return (
        load_partial(features, row, col, count),
        load_partial(features, row, col + channels, count - channels),
        load_partial(features, row, col + 2 * channels, count - 2 * channels),
        load_partial(features, row, col + 3 * channels, count - 3 * channels),
    )


@compile_no_alloc
def gather_responses(
    states: Float32Array, patches: Int32Array, cells: Int32Array, packed: Float32Array, channels: int, out: Float32Array
) -> None:
    """Set row i of `out` to the filters' responses on `patches[cells[i]]`. Both matrices may have padded rows."""
    for group in range(len(packed)):
        # A vector overruns into the next filter's first channels, so those are written last.
        for vector in range(packed.shape[1] - 1, -1, -1):
            weights = packed[group, vector]
            col = vector * LANES
            out_col = group * _GROUP * channels + col
            for row in range(len(cells)):
                cell = np.uint32(cells[row])
                sum_a = sum_b = sum_c = sum_d = splat(0.0)
                for k in range(patches.shape[1]):
                    neighbor = load_partial(states, patches[cell, k], col, channels - col)
                    sum_a = sum_a + load(weights, k, 0) * neighbor
                    sum_b = sum_b + load(weights, k, LANES) * neighbor
                    sum_c = sum_c + load(weights, k, 2 * LANES) * neighbor
                    sum_d = sum_d + load(weights, k, 3 * LANES) * neighbor
                _store_within_row(out, row, out_col, sum_a)
                _store_within_row(out, row, out_col + channels, sum_b)
                _store_within_row(out, row, out_col + 2 * channels, sum_c)
                _store_within_row(out, row, out_col + 3 * channels, sum_d)


@compile_no_alloc
def add_state_gradients(
    dstates: Float32Array, patches: Int32Array, cells: Int32Array, packed: Float32Array, channels: int,
    dout: Float32Array,
) -> None:  # fmt: skip
    """Add the gradient of `gather_responses` with respect to `states` to `dstates`."""
    for group in range(len(packed)):
        for vector in range(packed.shape[1]):
            weights = packed[group, vector]
            col = vector * LANES
            for row in range(len(cells)):
                cell = np.uint32(cells[row])
                # The lanes that belong to another filter have zero weights.
                d_a, d_b, d_c, d_d = _load_group(dout, row, group * _GROUP * channels + col, channels)
                for k in range(patches.shape[1]):
                    grad = load(weights, k, 0) * d_a + load(weights, k, LANES) * d_b
                    grad = grad + load(weights, k, 2 * LANES) * d_c + load(weights, k, 3 * LANES) * d_d
                    neighbor = patches[cell, k]
                    total = load_partial(dstates, neighbor, col, dstates.shape[1] - col) + grad
                    _store_within_row(dstates, neighbor, col, total)


@compile_no_alloc
def add_filter_gradients(
    states: Float32Array, patches: Int32Array, cells: Int32Array, dpacked: Float32Array, channels: int,
    dout: Float32Array,
) -> None:  # fmt: skip
    """Add the gradient of `gather_responses` with respect to `packed` to `dpacked`."""
    for group in range(len(dpacked)):
        for vector in range(dpacked.shape[1]):
            sums = dpacked[group, vector]
            col = vector * LANES
            for row in range(len(cells)):
                cell = np.uint32(cells[row])
                d_a, d_b, d_c, d_d = _load_group(dout, row, group * _GROUP * channels + col, channels)
                for k in range(patches.shape[1]):
                    neighbor = load_partial(states, patches[cell, k], col, channels - col)
                    store(sums, k, 0, load(sums, k, 0) + d_a * neighbor)
                    store(sums, k, LANES, load(sums, k, LANES) + d_b * neighbor)
                    store(sums, k, 2 * LANES, load(sums, k, 2 * LANES) + d_c * neighbor)
                    store(sums, k, 3 * LANES, load(sums, k, 3 * LANES) + d_d * neighbor)


@compiled
def _forward_cells(states: Float32Array, patches: Int32Array, filters: Float32Array, out: Float32Array) -> None:
    channels = states.shape[1]
    cells = np.arange(len(patches), dtype=np.int32)
    gather_responses(states, patches, cells, pack_filters(filters, channels), channels, out)


@compiled
def _backward_cells(
    dout: Float32Array, states: Float32Array, patches: Int32Array, filters: Float32Array, dstates: Float32Array,
    dfilters: Float32Array,
) -> None:  # fmt: skip
    """The filters' gradient is skipped if `dfilters` is empty."""
    channels = states.shape[1]
    cells = np.arange(len(patches), dtype=np.int32)
    packed = pack_filters(filters, channels)
    add_state_gradients(dstates, patches, cells, packed, channels, dout)
    if dfilters.size:
        dpacked = np.zeros(packed.shape, np.float32)
        add_filter_gradients(states, patches, cells, dpacked, channels, dout)
        unpack_filters(dfilters, dpacked)


def _forward(states: Float32Array, patches: Int32Array, filters: Float32Array) -> tuple[Float32Array]:
    filters = np.atleast_3d(filters)
    check_shapes(patches=(patches, (len(patches), filters.shape[1])))
    check_indices("patches", patches, 0, len(states) - 1)
    out = allocate(len(patches), len(filters) * states.shape[1])
    _forward_cells(states, patches, filters, out)
    return (out,)


def _forward_learned(states: Float32Array, patches: Int32Array, filters: Float32Array) -> tuple[Float32Array]:
    check_shapes(filters=(filters, (*filters.shape[:2], states.shape[1])))
    return _forward(states, patches, filters)


def _backward_fixed(
    dout: Float32Array, states: Float32Array, patches: Int32Array, filters: Float32Array
) -> tuple[Float32Array, None]:
    dstates = np.zeros_like(states)
    _backward_cells(dout, states, patches, np.atleast_3d(filters), dstates, allocate(0, 0, 0))
    return dstates, None


def _backward_learned(
    dout: Float32Array, states: Float32Array, patches: Int32Array, filters: Float32Array
) -> tuple[Float32Array, None, Float32Array]:
    dstates = np.zeros_like(states)
    dfilters = allocate(*filters.shape)
    _backward_cells(dout, states, patches, filters, dstates, dfilters)
    return dstates, None, dfilters


@with_kernel(_forward, _backward_fixed)
def apply_filters(states: Tensor, patches: Tensor, filters: Float32Array) -> Tensor:
    """Return (N, FC): every channel's response to the first of `filters` (F, K), then to the second, and so on.

    `patches` (N, K) gives the rows of `states` (M, C) in each cell's neighborhood.
    """
    neighbors = states[patches].unbind(1)
    responses = []
    for weights in filters.tolist():
        terms = [weight * neighbor for weight, neighbor in zip(weights, neighbors, strict=True) if weight]
        responses.append(sum(terms[1:], terms[0]))
    return torch.cat(responses, 1)


@with_kernel(_forward_learned, _backward_learned)
def apply_learned_filters(states: Tensor, patches: Tensor, filters: Tensor) -> Tensor:
    """As `apply_filters`, for `filters` (F, K, C) that differ between channels and receive a gradient."""
    neighbors = states[patches].unbind(1)
    terms = [neighbor[:, None] * weights for neighbor, weights in zip(neighbors, filters.unbind(1), strict=True)]
    return sum(terms[1:], terms[0]).flatten(1)
