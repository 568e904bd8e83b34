"""Conversion between grids and the table of cells on which a local rule operates.

The Numba backend uses kernels where no gradient is required. Tests compare them with the reference implementations.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from nca_envs.grid.lattice import Lattice, fill_margins, get_lattice
from nca_envs.grid.physics import dilate_mask
from nca_envs.interfaces import BoolArray
from nca_envs.jit import compiled

from .backend import Backend, as_array, select_backend
from .blocks import Float32Array, Int32Array
from .dispatch import allocate, check_shapes


class CellTable(NamedTuple):
    cells: Tensor  # (N,): each selected cell's index in the flattened (B, *spatial).
    states: Tensor  # (M, C): a row of zeros, then the cells in their patches.
    patches: Tensor  # (N, 9), or (N, 27) in three dimensions: each patch as rows of `states`.


def _can_use_kernel(*tensors: Tensor) -> bool:
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return not needs_gradient and select_backend(*tensors) is Backend.NUMBA


def find_occupied_cells(grids: Tensor, *, torus: bool = False) -> Tensor:
    """Return the mask (B, 1, *spatial) of cells with a nonzero value in their patch."""
    if select_backend(grids) is Backend.NUMBA:
        nonzero = _find_nonzero_cells(as_array(grids.flatten(2))).reshape(len(grids), 1, *grids.shape[2:])
        return torch.from_numpy(dilate_mask(nonzero, grids.ndim - 2, torus=torus))
    return dilate_mask((grids != 0).any(1, keepdim=True), grids.ndim - 2, torus=torus)


def gather_cells(grids: Tensor, where: Tensor, *, torus: bool = False) -> CellTable:
    """Return the cells of `grids` (B, C, *spatial) that `where` (B, 1, *spatial) marks."""
    spatial_shape = tuple(grids.shape[2:])
    if _can_use_kernel(grids):
        selected = as_array(where.bool())
        check_shapes(where=(selected, (len(grids), 1, *spatial_shape)))
        flat_shape = len(grids), math.prod(spatial_shape)
        masks = selected.reshape(flat_shape), dilate_mask(selected, len(spatial_shape), torus=torus).reshape(flat_shape)
        table = _gather_table(as_array(grids.flatten(2)), *masks, get_lattice(1, spatial_shape, torus))
        return CellTable(*map(torch.from_numpy, table))
    read_mask = dilate_mask(where, len(spatial_shape), torus=torus)[:, 0]
    states = F.pad(to_channels_last(grids)[read_mask], (0, 0, 1, 0))
    rows = read_mask.flatten().cumsum(0, dtype=torch.int32).view_as(read_mask)
    return CellTable(where.flatten().nonzero()[:, 0], states, _gather_patches(rows, torus=torus)[where[:, 0]])


def gather_all_cells(grids: Tensor, *, torus: bool = False) -> CellTable:
    """Return every cell. No shape depends on the data, which torch's transforms and GPUs need."""
    channels_last = to_channels_last(grids)
    rows = torch.ones_like(channels_last[..., 0], dtype=torch.int32)
    rows = rows.flatten().cumsum(0, dtype=torch.int32).view_as(rows)
    states = F.pad(channels_last.flatten(0, -2), (0, 0, 1, 0))
    return CellTable(rows.flatten().long() - 1, states, _gather_patches(rows, torus=torus).flatten(0, -2))


def to_channels_last(grids: Tensor) -> Tensor:
    """Return a view of (B, C, *spatial) as (B, *spatial, C)."""
    return grids.permute(0, *range(2, grids.ndim), 1)


def to_channels_first(channels_last: Tensor) -> Tensor:
    """Return a view of (B, *spatial, C) as (B, C, *spatial)."""
    return channels_last.permute(0, channels_last.ndim - 1, *range(1, channels_last.ndim - 1))


def _gather_patches(rows: Tensor, *, torus: bool) -> Tensor:
    """Return each cell's patch (B, *spatial, 9 or 27) of `rows` (B, *spatial), with row 0 beyond an edge."""
    dimensions = rows.ndim - 1
    padded = rows
    if torus:
        for axis in range(1, rows.ndim):
            leading_axes = (slice(None),) * axis
            padded = torch.cat([padded[*leading_axes, -1:], padded, padded[*leading_axes, :1]], axis)
    else:
        padded = F.pad(rows, (1, 1) * dimensions)
    shifts = slice(None, -2), slice(1, -1), slice(2, None)
    return torch.stack([padded[:, *shift] for shift in itertools.product(shifts, repeat=dimensions)], -1)


def scatter_rows(rows: Tensor, cells: Tensor, fill: Tensor, shape: torch.Size) -> Tensor:
    """Return grids of `shape` with `rows` (N, C) at a table's `cells`, and `fill` (1, C) at every other."""
    batch, channels, *spatial_shape = shape
    if _can_use_kernel(rows, fill):
        values = as_array(rows)
        fill_values = as_array(fill)
        check_shapes(rows=(values, (len(cells), channels)), fill=(fill_values, (1, channels)))
        out = allocate(batch, channels, math.prod(spatial_shape))
        _scatter_table(values, cells.numpy(), fill_values[0], out)
        return torch.from_numpy(out).view(shape)
    channels_last = fill.expand(batch * math.prod(spatial_shape), -1).index_copy(0, cells, rows)
    return to_channels_first(channels_last.view(batch, *spatial_shape, channels))


@compiled
def _find_nonzero_cells(grids: Float32Array) -> BoolArray:
    """Return the mask of cells of `grids` (B, C, cells) that have a nonzero channel."""
    batch, channels, size = grids.shape
    nonzero = np.zeros((batch, size), np.bool_)
    for b in range(batch):
        for channel in range(channels):
            plane = grids[b, channel]
            flags = nonzero[b]
            for cell in range(size):
                flags[cell] |= plane[cell] != 0
    return nonzero


@compiled
def _gather_table(
    grids: Float32Array, where: BoolArray, read_mask: BoolArray, lattice: Lattice
) -> tuple[NDArray[np.int64], Float32Array, Int32Array]:
    """The kernel of `gather_cells`, for `grids` (B, C, cells) and the `lattice` of a single grid."""
    batch, channels, size = grids.shape
    flat_indices = lattice.cell_indices
    offsets = lattice.offsets
    count = np.count_nonzero(where)
    states = np.empty((np.count_nonzero(read_mask) + 1, channels), np.float32)
    cells = np.empty(count, np.int64)
    patches = np.empty((count, len(offsets)), np.int32)
    row_at = np.zeros(len(lattice.inside), np.int32)
    row_count = 0
    cell_count = 0
    states[0] = 0
    for b in range(batch):
        for cell in range(size):
            if read_mask[b, cell]:
                row_count += 1
                row_at[np.uintp(flat_indices[cell])] = row_count
                for channel in range(channels):
                    states[np.uintp(row_count), channel] = grids[b, channel, cell]
        fill_margins(row_at, lattice.mirrors)
        for cell in range(size):
            if where[b, cell]:
                cells[cell_count] = b * size + cell
                center = flat_indices[cell]
                for k in range(len(offsets)):
                    patches[np.uintp(cell_count), k] = row_at[np.uintp(center + offsets[k])]
                cell_count += 1
    return cells, states, patches


@compiled
def _scatter_table(rows: Float32Array, cells: NDArray[np.int64], fill: Float32Array, out: Float32Array) -> None:
    """Fill `out` one grid at a time, for cache locality. `cells` must be in ascending order."""
    row = 0
    size = out.shape[2]
    for b in range(len(out)):
        for channel in range(len(fill)):
            out[b, channel] = fill[channel]
        while row < len(cells) and cells[row] < (b + 1) * size:
            for channel in range(len(fill)):
                out[b, channel, np.uintp(cells[row] - b * size)] = rows[np.uintp(row), channel]
            row += 1
