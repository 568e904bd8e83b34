"""Neighbor indexing for kernels, in any number of dimensions and on a torus.

Each grid is padded by a one-cell margin, and the batch is flattened, so that each neighbor is at a constant offset from
a cell's flat index. On a torus, each margin entry mirrors the cell at the opposite edge.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..jit import helper

# One byte of flags per flat index.
Plane = NDArray[np.uint8]
FlatIndices = NDArray[np.int32]

NO_CELL = -1
_ALL_FLAGS = 255


class Lattice(NamedTuple):
    """The flat layout of a batch of grids. Cells are numbered in row-major order.

    Attributes:
        cell_indices: each cell's flat index.
        inside: all flags set at cells, and none in the margins. Its length is a multiple of 8 bytes.
        strides: the flat distance between neighbors along each axis.
        offsets: the flat offsets from a cell to its neighborhood, in row-major order.
        mirrors: the flat indices of each margin entry and of the cell that it mirrors. Empty unless on a torus.
    """

    cell_indices: FlatIndices
    inside: Plane
    strides: FlatIndices
    offsets: FlatIndices
    mirrors: FlatIndices


@functools.lru_cache(32)
def get_lattice(grid_count: int, spatial_shape: tuple[int, ...], torus: bool) -> Lattice:
    """Return the layout of `grid_count` grids. The result is cached, so its arrays must not be modified."""
    padded = [side + 2 for side in spatial_shape]
    all_indices = np.arange(grid_count * np.prod(padded), dtype=np.int32).reshape(grid_count, *padded)
    cell_indices = all_indices[:, *[slice(1, -1)] * len(spatial_shape)]
    inside = np.zeros(all_indices.size + -all_indices.size % 8, np.uint8)
    inside[cell_indices] = _ALL_FLAGS

    strides = np.array([np.prod(padded[axis + 1 :]) for axis in range(len(spatial_shape))], np.int32)
    directions = np.array(list(itertools.product((-1, 0, 1), repeat=len(spatial_shape))), np.int32)
    mirrors = np.empty((0, 2), np.int32)
    if torus:
        mirrored = np.pad(cell_indices, [(0, 0), *[(1, 1)] * len(spatial_shape)], "wrap")
        in_margin = mirrored != all_indices
        mirrors = np.stack([all_indices[in_margin], mirrored[in_margin]], 1)
    return Lattice(cell_indices.flatten(), inside, strides, directions @ strides, mirrors)


def build_neighbor_table(spatial_shape: tuple[int, ...], torus: bool) -> FlatIndices:
    """Return the cell numbers of each cell's neighborhood, (cells, 9 or 27), with `NO_CELL` outside the grid."""
    lattice = get_lattice(1, spatial_shape, torus)
    cell_numbers = np.full(len(lattice.inside), NO_CELL, np.int32)
    cell_numbers[lattice.cell_indices] = np.arange(len(lattice.cell_indices))
    cell_numbers[lattice.mirrors[:, 0]] = cell_numbers[lattice.mirrors[:, 1]]
    return cell_numbers[lattice.cell_indices[:, None] + lattice.offsets]


@helper
def fill_margins(values: np.ndarray, mirrors: FlatIndices) -> None:
    """Copy into each margin entry of a torus the value of the cell that it mirrors."""
    for pair in range(len(mirrors)):
        values[mirrors[pair, 0]] = values[mirrors[pair, 1]]


@helper
def _dilate_axis(source: Plane, shift: int) -> Plane:
    out = np.zeros(len(source), np.uint8)
    before = source[: -2 * shift]
    center = source[shift:-shift]
    after = source[2 * shift :]
    interior = out[shift:-shift]
    for index in range(len(interior)):
        interior[index] = before[index] | center[index] | after[index]
    return out


@helper
def dilate_flags(flags: Plane, lattice: Lattice) -> Plane:
    """Apply `physics.dilate_mask` to each bit of `flags`. Fills the margins of `flags`; the result's are zero."""
    fill_margins(flags, lattice.mirrors)
    for stride in lattice.strides:
        flags = _dilate_axis(flags, np.intp(stride))
    inside = lattice.inside
    for index in range(len(flags)):
        flags[index] &= inside[index]
    return flags
