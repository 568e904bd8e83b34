"""Padded scratch matrices and their product, for the fused kernels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba.core.dispatcher import Dispatcher
from numpy.typing import NDArray

from nca_envs.jit import helper
from nca_envs.jit.simd import (
    AVX512,
    LANES,
    absolute,
    load,
    load_partial,
    make_tile_operation,
    prefetch,
    splat,
    store,
    store_partial,
    sum_lanes,
)

Float32Array = NDArray[np.float32]
Int32Array = NDArray[np.int32]

# Rows per chunk: few enough for a layer's activations to stay in the L1 cache.
CHUNK = 64 if AVX512 else 48

# A tile's accumulators must fit in the registers: 32 with AVX-512, else 16. The suffix is its width in vectors.
_TALL_ROWS = 8 if AVX512 else 6
_SHORT_ROWS = 4
_multiply_tile_1 = make_tile_operation(_TALL_ROWS, 1)
_multiply_tile_2 = make_tile_operation(_TALL_ROWS, 2)
_multiply_tile_3 = make_tile_operation(_SHORT_ROWS, 3)
_multiply_tile_4 = make_tile_operation(_SHORT_ROWS, 4)
_multiply_ragged_tile_1 = make_tile_operation(_TALL_ROWS, 1, ragged=True)
_multiply_ragged_tile_4 = make_tile_operation(_SHORT_ROWS, 4, ragged=True)


# glibc releases freed memory once it exceeds twice the largest array freed so far. Every gradient step would then page-
# fault its arrays in again and take a sixth longer. This untouched array raises that threshold.
np.empty(30 * 2**20, np.uint8)


def compile_no_alloc(function: Callable[..., Any]) -> Dispatcher:
    """Compile a helper that allocates no array, without reference counting, which costs 10% on small blocks."""
    dispatcher = helper(function)
    dispatcher.targetoptions["_nrt"] = False
    return dispatcher


def as_rows(array: Float32Array) -> Float32Array:
    """Return a view of `array` (..., C) as a matrix with one row per cell."""
    if array.ndim == 2:
        return array
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def round_up_to_lanes(count: int) -> int:
    """Return the smallest multiple of LANES that is at least `count`."""
    return math.ceil(count / LANES) * LANES


def allocate_aligned(rows: int, cols: int) -> Float32Array:
    """Return an uninitialized matrix that is aligned to the vector size."""
    return torch.empty(rows, cols, dtype=torch.float32, device="cpu").numpy()


@compile_no_alloc
def prefetch_rows(matrix: Float32Array) -> None:
    """Prefetch `matrix` into the cache."""
    for row in range(matrix.shape[0]):
        for col in range(0, matrix.shape[1], LANES):
            prefetch(matrix, row, col)


@helper
def make_scratch(rows: int, cols: int) -> Float32Array:
    """Return a scratch matrix: zeros, with each row padded and aligned to a multiple of LANES."""
    cols = (cols + LANES - 1) // LANES * LANES
    buffer = np.zeros(rows * cols + LANES, np.float32)
    offset = -np.intp(buffer.ctypes.data) // 4 % LANES
    return buffer[offset : offset + rows * cols].reshape(rows, cols)


@compile_no_alloc
def clear(matrix: Float32Array) -> None:
    """Set every entry to zero."""
    for row in range(matrix.shape[0]):
        for col in range(0, matrix.shape[1], LANES):
            store_partial(matrix, row, col, matrix.shape[1] - col, splat(0.0))


@compile_no_alloc
def copy_columns(out: Float32Array, out_col: int, source: Float32Array, source_col: int, count: int) -> None:
    """Copy `count` columns, for as many rows as both matrices have."""
    for col in range(0, count, LANES):
        for row in range(min(len(out), len(source))):
            values = load_partial(source, row, source_col + col, count - col)
            store_partial(out, row, out_col + col, count - col, values)


@compile_no_alloc
def is_zero(matrix: Float32Array) -> bool:
    """Return whether every entry is zero. NaN counts as nonzero."""
    for row in range(matrix.shape[0]):
        for col in range(0, matrix.shape[1], LANES):
            if sum_lanes(absolute(load_partial(matrix, row, col, matrix.shape[1] - col))) != 0:
                return False
    return True


@compile_no_alloc
def pad(out: Float32Array, source: Float32Array) -> None:
    """Copy `source` to the top left of a scratch matrix."""
    for row in range(source.shape[0]):
        for col in range(0, source.shape[1], LANES):
            store(out, row, col, load_partial(source, row, col, source.shape[1] - col))


@helper
def copy_padded(matrix: Float32Array) -> Float32Array:
    """Return a scratch copy of `matrix`."""
    out = make_scratch(*matrix.shape)
    pad(out, matrix)
    return out


@helper
def copy_transposed(matrix: Float32Array) -> Float32Array:
    """Return a scratch copy of `matrix.T`."""
    out = make_scratch(matrix.shape[1], matrix.shape[0])
    for row in range(matrix.shape[0]):
        for col in range(matrix.shape[1]):
            out[col, row] = matrix[row, col]
    return out


@compile_no_alloc
def unpad(out: Float32Array, source: Float32Array) -> None:
    """Fill `out` from the top left of a scratch matrix."""
    for row in range(out.shape[0]):
        for col in range(0, out.shape[1], LANES):
            store_partial(out, row, col, out.shape[1] - col, load(source, row, col))


@compile_no_alloc
def add_rows(sums: Float32Array, rows: Float32Array) -> None:
    """Add every row to the one-row scratch matrix `sums`."""
    for col in range(0, rows.shape[1], LANES):
        partial = load(sums, 0, col)
        for row in range(rows.shape[0]):
            partial = partial + load_partial(rows, row, col, rows.shape[1] - col)
        store(sums, 0, col, partial)


@compile_no_alloc
def matmul(out: Float32Array, start: Float32Array, a: Float32Array, b: Float32Array) -> None:
    """`out[:len(a)] = start + a @ b`, ignoring excess rows or columns of `a`, and excess rows of `b`.

    All but `a` are scratch matrices. `start` may be one row, or `out` itself.
    """
    rows = min(len(a), len(out))
    depth = min(a.shape[1], b.shape[0])
    col = 0
    while col < b.shape[1]:
        vectors = min((b.shape[1] - col) // LANES, 4 if AVX512 else 2)
        height = _SHORT_ROWS if vectors > 2 else _TALL_ROWS
        tiled_rows = rows - rows % height
        if AVX512 and vectors == 4:
            for row in range(0, tiled_rows, _SHORT_ROWS):
                _multiply_tile_4(out, start, a, b, row, col, depth)
        elif AVX512 and vectors == 3:
            for row in range(0, tiled_rows, _SHORT_ROWS):
                _multiply_tile_3(out, start, a, b, row, col, depth)
        elif vectors == 2:
            for row in range(0, tiled_rows, _TALL_ROWS):
                _multiply_tile_2(out, start, a, b, row, col, depth)
        else:
            for row in range(0, tiled_rows, _TALL_ROWS):
                _multiply_tile_1(out, start, a, b, row, col, depth)
        if tiled_rows < rows and AVX512 and vectors == 4:
            _multiply_ragged_tile_4(out, start, a, b, tiled_rows, col, depth)
        elif tiled_rows < rows:
            for vector in range(vectors):
                _multiply_ragged_tile_1(out, start, a, b, tiled_rows, col + vector * LANES, depth)
        col += vectors * LANES
