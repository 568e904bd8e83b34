"""The compiled forward pass of the cells' networks. Each SIMD lane evaluates one cell of a row."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..jit import helper, inlined
from ..jit.activations import sigmoid, tanh
from ..jit.lanes import allocate_aligned, gather_columns, multiply_add
from ..jit.simd import LANES, Vector, load, prefetch, store
from .genome import PATCH, Float32Array, Int32Array, get_gene_offsets

# Genomes are prefetched if the table has more genes than fit in the CPU cache.
_CACHED_GENES = 2**20
_PREFETCH_DISTANCE = 32
_CACHE_LINE = 16  # In genes.


@helper
def wrap_index(index: int, count: int) -> np.uint32:
    """Wrap `index`, which is from -1 to `count`, onto the torus."""
    return np.uint32(count - 1 if index < 0 else 0 if index == count else index)


class Workspace(NamedTuple):
    """Scratch scratch for one row. Each extends at least one vector beyond the row's end."""

    genome_rows: Int32Array  # Each cell's row in the genome table, or 0 to skip the cell. The caller fills it.
    lanes: Int32Array  # The same for each lane.
    cols: Int32Array  # In a packed row, each lane's column.
    inputs: Float32Array  # (1, N): the networks' inputs.
    input_starts: NDArray[np.intp]  # The offset in `inputs` of each input of lane 0. Other lanes are adjacent.
    genes: Float32Array  # The genomes of LANES lanes, a column for each.
    units: Float32Array  # Each hidden unit's pre-activation, for each lane.
    output_genes: Float32Array  # W2 and b2, for each lane.
    outputs: Float32Array  # The new states.


@helper
def allocate_workspace(state: Float32Array, table: Float32Array, hidden: int) -> Workspace:
    channels, _, width = state.shape
    stride = (width + _PREFETCH_DISTANCE) // LANES * LANES + 2 * LANES
    return Workspace(
        np.zeros(stride, np.int32),
        np.zeros(stride, np.int32),
        np.zeros(stride, np.int32),
        allocate_aligned(np.intp(1), PATCH * channels * stride),
        np.zeros(PATCH * channels, np.intp),
        allocate_aligned(table.shape[1] + LANES, np.intp(LANES)),
        allocate_aligned(hidden, stride),
        allocate_aligned((hidden + 1) * channels, stride),
        allocate_aligned(channels, stride),
    )


@inlined
def fill_lanes(scratch: Workspace, state: Float32Array, row: int) -> int:
    """Assign genomes and inputs to the lanes, and return the lane count.

    If more than half of the row's cells have a genome, every cell gets a lane and the inputs are copied in bulk.
    Otherwise the row is packed: only the cells with a genome get a lane.
    """
    width = state.shape[2]
    active_count = 0
    for col in range(width):
        active_count += scratch.genome_rows[col] != 0
    if 2 * active_count > width:
        _fill_dense(scratch, state, row)
        return width
    _fill_packed(scratch, state, row)
    return active_count


@inlined
def _fill_dense(scratch: Workspace, state: Float32Array, row: int) -> None:
    """Copy rows of `state` with one column of circular padding. Each serves as three inputs, at offsets 0 to 2."""
    channels, height, width = state.shape
    for col in range(width):
        scratch.lanes[col] = scratch.genome_rows[col]
    for lane in range(width, width + LANES):
        scratch.lanes[np.uint64(lane)] = 0
    for line in range(3 * channels):
        channel = np.uint32(line // 3)
        source = wrap_index(row + line % 3 - 1, height)
        start = line * len(scratch.lanes)
        for col in range(width):
            scratch.inputs[0, np.uint64(start + col + 1)] = state[channel, source, col]
        scratch.inputs[0, start] = state[channel, source, width - 1]
        scratch.inputs[0, start + width + 1] = state[channel, source, 0]
        for shift in range(3):
            scratch.input_starts[3 * line + shift] = start + shift


@inlined
def _fill_packed(scratch: Workspace, state: Float32Array, row: int) -> None:
    channels, height, width = state.shape
    count = np.uint32(0)
    for col in range(width):
        scratch.cols[count] = col
        count = np.uint32(count + (scratch.genome_rows[col] != 0))
    for lane in range(count):
        scratch.lanes[lane] = scratch.genome_rows[np.uint32(scratch.cols[lane])]
    for lane in range(count, count + LANES):
        scratch.lanes[np.uint64(lane)] = 0
    stride = len(scratch.lanes)
    for line in range(3 * channels):
        channel = np.uint32(line // 3)
        source = wrap_index(row + line % 3 - 1, height)
        start = 3 * line * stride
        for lane in range(count):
            col = scratch.cols[lane]
            scratch.inputs[0, np.uint64(start + lane)] = state[channel, source, wrap_index(col - 1, width)]
            scratch.inputs[0, np.uint64(start + stride + lane)] = state[channel, source, np.uint32(col)]
            scratch.inputs[0, np.uint64(start + 2 * stride + lane)] = state[channel, source, wrap_index(col + 1, width)]
        for shift in range(3):
            scratch.input_starts[3 * line + shift] = start + shift * stride


@inlined
def compute_first_layer(scratch: Workspace, table: Float32Array, first: int) -> None:
    """Fill `genes` and `units` for the LANES lanes from `first`."""
    if table.size > _CACHED_GENES:
        for ahead in range(first + _PREFETCH_DISTANCE, first + _PREFETCH_DISTANCE + LANES):
            for gene in range(0, table.shape[1] + _CACHE_LINE - 1, _CACHE_LINE):
                prefetch(table, scratch.lanes[np.uint64(ahead)], gene)
    for gene in range(0, table.shape[1], LANES):
        gather_columns(scratch.genes, table, scratch.lanes, first, gene)
    hidden = len(scratch.units)
    inputs = len(scratch.input_starts)
    for unit in range(hidden):
        total = load(scratch.genes, hidden * inputs + unit, 0)  # The bias.
        for patch in range(0, inputs, PATCH):
            for tap in range(PATCH):  # A loop of fixed length is unrolled.
                weight = load(scratch.genes, unit * inputs + patch + tap, 0)
                value = load(scratch.inputs, 0, scratch.input_starts[np.uint64(patch + tap)] + first)
                total = multiply_add(total, weight, value)
        store(scratch.units, unit, first, total)


@inlined
def _apply_activation(x: Vector, use_tanh: bool) -> Vector:
    return tanh(x) if use_tanh else sigmoid(x)


@inlined
def _compute_second_layer(scratch: Workspace, lanes: int, hidden_tanh: bool, board_tanh: bool) -> None:
    """Fill `outputs`. Each activation is a separate pass over the row, so that its vectors are independent."""
    hidden = len(scratch.units)
    channels = len(scratch.outputs)
    for unit in range(hidden):
        for first in range(0, lanes, LANES):
            store(scratch.units, unit, first, _apply_activation(load(scratch.units, unit, first), hidden_tanh))
    for channel in range(channels):
        weights = channel * hidden
        for first in range(0, lanes, LANES):
            # The summation order determines the rounding, and so the trajectory of a saved world.
            total = load(scratch.output_genes, weights + hidden - 1, first) * load(scratch.units, hidden - 1, first)
            for unit in range(hidden - 2, -1, -1):
                total = load(scratch.output_genes, weights + unit, first) * load(scratch.units, unit, first) + total
            bias = load(scratch.output_genes, channels * hidden + channel, first)
            store(scratch.outputs, channel, first, _apply_activation(total + bias, board_tanh))


@inlined
def run_networks(
    scratch: Workspace, state: Float32Array, table: Float32Array, row: int, hidden_tanh: bool, board_tanh: bool
) -> None:
    """Write the new state of each cell with a nonzero `genome_rows` entry to `outputs`. Other columns are undefined."""
    _, w2, _ = get_gene_offsets(len(scratch.units), len(state))
    lanes = fill_lanes(scratch, state, row)
    for first in range(0, lanes, LANES):
        compute_first_layer(scratch, table, first)
        for gene in range(len(scratch.output_genes)):
            store(scratch.output_genes, gene, first, load(scratch.genes, w2 + gene, 0))
    _compute_second_layer(scratch, lanes, hidden_tanh, board_tanh)
    if lanes < state.shape[2]:
        outputs = scratch.outputs
        for channel in range(len(outputs)):
            for lane in range(lanes - 1, -1, -1):  # Unpack in reverse, so that no unread lane is overwritten.
                outputs[channel, np.uint32(scratch.cols[np.uint32(lane)])] = outputs[channel, np.uint32(lane)]
