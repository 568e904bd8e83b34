"""Functions that the kernels share: indexing a tile's cells and their neighbors, perception, and bit masks.

A program processes a tile of 8×8 cells. A `region` is the tuple (rows, columns, in-bounds mask, height, width) of some
cells of one grid. A plane has one value, or one row of C values, for each cell of the batch. These functions take
pointers to the first cell of the region's grid, so their offsets fit in 32 bits.

Under `GrowingPhysics`, a cell's survival depends on its neighbors' new alphas, which other programs are still
computing. So a step stores unmasked states and a plane of flags, and the next step derives the survival mask from the
flags. Under a fixed alive mask, a step stores masked states, and there is no survival mask.
"""

import triton
import triton.language as tl

from nca_envs.grid import physics
from nca_envs.morphogenesis import dynamics

TILE = tl.constexpr(8)
ALPHA = tl.constexpr(dynamics.ALPHA)
THRESHOLD = tl.constexpr(dynamics.LIFE_THRESHOLD)
MAX_STATE = tl.constexpr(physics.MAX_STATE)

# The flags of a stored state.
WAS_ALIVE = tl.constexpr(1)  # The cell was alive before the step.
SUSTAINS = tl.constexpr(2)  # Its alpha was above the threshold after the update.
MATURE = tl.constexpr(4)  # Its alpha is above the threshold after any noise.
INITIAL = tl.constexpr(8)  # It belongs to the initial grid, which is not masked.

# The threads among which a tensor core distributes one row of an operand. Column k belongs to thread k % 4.
ROW_THREADS = tl.constexpr(4)


@triton.jit
def get_grid_offset(tile: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Return the index in a plane of the first cell of the grid that contains `tile`."""
    return (tile // (tl.cdiv(width, TILE) * tl.cdiv(height, TILE))).to(tl.int64) * height * width


@triton.jit
def get_region(
    tile: tl.tensor, height: tl.tensor, width: tl.tensor, MARGIN: tl.constexpr, SIZE: tl.constexpr
) -> tl.tuple:
    """Return the cells within MARGIN of `tile`, padded to SIZE entries, a power of two."""
    SIDE: tl.constexpr = TILE + 2 * MARGIN
    tiles_per_row = tl.cdiv(width, TILE)
    index = tl.arange(0, SIZE)
    rows = tile // tiles_per_row % tl.cdiv(height, TILE) * TILE + index // SIDE - MARGIN
    columns = tile % tiles_per_row * TILE + index % SIDE - MARGIN
    in_bounds = (index < SIDE * SIDE) & (rows < height + MARGIN) & (columns < width + MARGIN)
    return rows, columns, in_bounds, height, width


@triton.jit
def _wrap_index(index: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.where(index < 0, index + count, tl.where(index >= count, index - count, index))


@triton.jit
def shift_region(region: tl.tuple, DY: tl.constexpr, DX: tl.constexpr, TORUS: tl.constexpr) -> tl.tuple:
    """Return the flat indices of the region's cells shifted by (DY, DX), and their in-bounds mask."""
    rows, columns, in_bounds, height, width = region
    rows = rows + DY
    columns = columns + DX
    if TORUS:
        rows = _wrap_index(rows, height)
        columns = _wrap_index(columns, width)
    exists = in_bounds & (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return rows * width + columns, exists


@triton.jit
def load_flags(
    plane: tl.tensor, region: tl.tuple, DY: tl.constexpr, DX: tl.constexpr, TORUS: tl.constexpr
) -> tl.tensor:
    cells, exists = shift_region(region, DY, DX, TORUS)
    return tl.load(plane + cells, mask=exists, other=0)


@triton.jit
def pool_flags(plane: tl.tensor, region: tl.tuple, TORUS: tl.constexpr) -> tl.tensor:
    """Return the bitwise OR of `plane` over each cell's 3×3 neighborhood."""
    pooled = load_flags(plane, region, -1, -1, TORUS)
    for k in tl.static_range(1, 9):
        pooled |= load_flags(plane, region, k // 3 - 1, k % 3 - 1, TORUS)
    return pooled


@triton.jit
def find_survivors(
    survival: tl.tensor, region: tl.tuple, DY: tl.constexpr, DX: tl.constexpr, TORUS: tl.constexpr,
    GROWING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the mask of the shifted cells that keep their stored state."""
    cells, mask = shift_region(region, DY, DX, TORUS)
    if GROWING:
        mask = tl.load(survival + cells, mask=mask, other=0) != 0
    return mask


@triton.jit
def load_rows(plane: tl.tensor, cells: tl.tensor, mask: tl.tensor, C: tl.constexpr, PITCH: tl.constexpr) -> tl.tensor:
    return tl.load(plane + (cells[:, None] * PITCH + tl.arange(0, C)[None, :]), mask=mask[:, None], other=0)


@triton.jit
def perceive(
    states: tl.tensor, inputs: tl.tensor, survival: tl.tensor, region: tl.tuple, C: tl.constexpr, F: tl.constexpr,
    FILTERS: tl.constexpr, HAS_INPUTS: tl.constexpr, TORUS: tl.constexpr, GROWING: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return the response (cells, C) of each of the F `FILTERS`, the first of which is the identity."""
    patch = ()
    for k in tl.static_range(9):
        cells, exists = shift_region(region, k // 3 - 1, k % 3 - 1, TORUS)
        value = load_rows(states, cells, find_survivors(survival, region, k // 3 - 1, k % 3 - 1, TORUS, GROWING), C, C)
        if HAS_INPUTS:  # Inputs occupy channels in which `states` is zero.
            value += load_rows(inputs, cells, exists, C, C)
        patch += (value,)
    features = (patch[4],)
    for index in tl.static_range(1, F):
        response = tl.zeros((TILE * TILE, C), tl.float32)
        for k in tl.static_range(9):
            if FILTERS[9 * index + k] != 0:
                response += patch[k] * FILTERS[9 * index + k]
        features += (response,)
    return features


@triton.jit
def get_block_offsets(
    MATRIX: tl.constexpr, unit: tl.tensor, C: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Return the offsets (BLOCK, C) of the hidden units from `unit` on, in one matrix of the weights (F + 1, N, C)."""
    return (MATRIX * N + unit + tl.arange(0, BLOCK)[:, None]) * C + tl.arange(0, C)[None, :]


@triton.jit
def load_transposed_block(
    transposed: tl.tensor, MATRIX: tl.constexpr, unit: tl.tensor, C: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Return a block (BLOCK, C) of the weights (F + 1, C, N). TF32 tensor cores need the summed axis contiguous."""
    return tl.trans(tl.load(transposed + (MATRIX * C + tl.arange(0, C)[:, None]) * N + unit + tl.arange(0, BLOCK)))


@triton.jit
def reorder_columns(matrix: tl.tensor) -> tl.tensor:
    """Put each group of 8 columns in the order 0, 2, 4, 6, 1, 3, 5, 7.

    A thread holds columns 2t and 2t + 1 of a product, and columns t and t + 4 of a left operand. In this order a
    product becomes the next operand with no exchange between threads. The right operand's rows need the same order.
    """
    ROWS: tl.constexpr = matrix.shape[0]
    COLUMNS: tl.constexpr = matrix.shape[1]
    return matrix.reshape(ROWS, COLUMNS // 8, ROW_THREADS, 2).permute(0, 1, 3, 2).reshape(ROWS, COLUMNS)


@triton.jit
def reorder_rows(matrix: tl.tensor) -> tl.tensor:
    return tl.trans(reorder_columns(tl.trans(matrix)))


@triton.jit
def _get_word_offsets(cells: tl.tensor, unit: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    return (cells[:, None] * (N // BLOCK) + unit // BLOCK) * ROW_THREADS + tl.arange(0, ROW_THREADS)[None, :]


@triton.jit
def store_relu_mask(
    words: tl.tensor, is_positive: tl.tensor, cells: tl.tensor, exists: tl.tensor, unit: tl.tensor,
    N: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Pack the mask `is_positive` (cells, BLOCK) into one word for each of a row's threads."""
    bits = is_positive.reshape(TILE * TILE, BLOCK // ROW_THREADS, ROW_THREADS)
    bit_values = 1 << tl.arange(0, BLOCK // ROW_THREADS)[None, :, None]
    packed = tl.sum(tl.where(bits, bit_values, 0), 1)
    tl.store(words + _get_word_offsets(cells, unit, N, BLOCK), packed.to(words.dtype.element_ty), mask=exists[:, None])


@triton.jit
def load_relu_mask(
    words: tl.tensor, cells: tl.tensor, exists: tl.tensor, unit: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Return the mask (cells, BLOCK) that `store_relu_mask` packed."""
    packed = tl.load(words + _get_word_offsets(cells, unit, N, BLOCK), mask=exists[:, None], other=0).to(tl.int32)
    bit_values = 1 << tl.arange(0, BLOCK // ROW_THREADS)[None, :, None]
    return ((packed[:, None, :] & bit_values) != 0).reshape(TILE * TILE, BLOCK)
