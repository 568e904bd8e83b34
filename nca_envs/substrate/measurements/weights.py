"""Weight magnitudes, and the saturation of hidden units that they cause."""

import math

import numpy as np
from numpy.typing import NDArray

from ...jit import inlined, split_range
from ...jit.simd import LANES, Vector, absolute, load, select_if_positive, splat, sum_lanes
from ...jit.threads import choose_thread_count, threaded
from ..genome import PATCH, Float32Array, Int32Array, Labels, get_gene_offsets
from ..networks import allocate_workspace, compute_first_layer, fill_lanes
from ..world import Substrate

# Beyond this input magnitude, a sigmoid's slope is under 10% of its maximum.
SATURATION_THRESHOLD = 3.64
_HISTOGRAM_GENES = 200_000


def founder_variance(hidden: int = 2, channels: int = 2) -> float:
    """Return the square of the founders' `unit_sd`. A unit sums n weights, each of variance 2 / (n + hidden)."""
    inputs = PATCH * channels
    return inputs * 2 / (inputs + hidden)


FOUNDER_VARIANCE = founder_variance()


@threaded
def _sum_rows(
    part: int, parts: int, sums: NDArray[np.float64],
    state: Float32Array, rows: Int32Array, labels: Labels, table: Float32Array, hidden: int,
) -> None:  # fmt: skip
    """Fill `sums` (H, 5) with sums over each row's living cells.

    The columns sum the pre-activations, their squares, the saturated units, and the squares of W1 and of W2.
    """
    channels, height, width = state.shape
    b1, w2, b2 = get_gene_offsets(hidden, channels)
    workspace = allocate_workspace(state, table, hidden)
    first_row, last_row = split_range(part, parts, height)
    for row in range(first_row, last_row):
        for col in range(width):
            workspace.genome_rows[col] = rows[np.uint32(row), col] * (labels[np.uint32(row), col] != 0)
        preactivations = squares = saturated = first_weights = second_weights = splat(0.0)
        # A dead cell uses the empty genome, so it adds 0.
        for first in range(0, fill_lanes(workspace, state, row), LANES):
            compute_first_layer(workspace, table, first)
            for unit in range(hidden):
                preactivation = load(workspace.units, unit, first)
                preactivations = preactivations + preactivation
                squares = squares + preactivation * preactivation
                saturated = saturated + select_if_positive(absolute(preactivation) - SATURATION_THRESHOLD, 1.0, 0.0)
            for patch in range(0, b1, PATCH):  # Short independent sums shorten the dependency chain.
                first_weights = first_weights + _sum_squares(workspace.genes, patch, np.intp(PATCH))
            second_weights = second_weights + _sum_squares(workspace.genes, w2, b2 - w2)
        for column, vector in enumerate((preactivations, squares, saturated, first_weights, second_weights)):
            sums[row, column] = sum_lanes(vector)


@inlined
def _sum_squares(genes: Float32Array, start: int, count: int) -> Vector:
    total = splat(0.0)
    for gene in range(count):
        weight = load(genes, start + gene, 0)
        total = total + weight * weight
    return total


def saturation(world: Substrate) -> dict[str, float]:
    """Return four metrics of the living cells' networks, which are NaN if the world is extinct.

    - weight_rms: the root mean square of the weights.
    - unit_sd: the standard deviation of a hidden unit's pre-activation, given independent inputs of variance 1.
    - preactivation_sd: the actual standard deviation of the pre-activations, across cells and units.
    - saturated: the fraction of hidden units whose pre-activation exceeds 3.64 in magnitude.
    """
    layout = world.layout
    cells = world.cells
    height, width = world.shape
    sums = np.empty((height, 5))
    threads = choose_thread_count(height, width * world.work_per_cell)
    _sum_rows(threads, sums, cells.state, cells.rows, cells.labels, world.table, layout.hidden)
    preactivations, squares, saturated, first_weights, second_weights = sums.sum(0).tolist()
    alive = int(np.count_nonzero(cells.labels)) or math.nan
    units = alive * layout.hidden
    return {
        "weight_rms": math.sqrt((first_weights + second_weights) / (alive * len(layout.weights))),
        "unit_sd": math.sqrt(first_weights / units),
        "preactivation_sd": math.sqrt(max(squares / units - (preactivations / units) ** 2, 0)),
        "saturated": saturated / units,
    }


def weight_histogram(world: Substrate, edges: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the fraction of the living cells' weights in each bin of `edges`. The outer bins include all outliers.

    A large world is estimated from evenly spaced cells.
    """
    genome_rows = world.cells.rows[world.cells.labels != 0]
    sample = genome_rows[:: 1 + len(genome_rows) * world.layout.genes // _HISTOGRAM_GENES]
    weights = world.table[np.ix_(sample, world.layout.weights)]
    counts, _ = np.histogram(weights.clip(edges[0], edges[-1]), edges)
    return counts / max(weights.size, 1)


def predicted_sd(
    mutate_prob: float, births: float | np.ndarray, *, channels: int = 2, mutation_size: float = 1
) -> NDArray[np.float64]:
    """Return the `unit_sd` that a lineage gains by drift. The paper takes `births` = inherit_prob × generations."""
    variance_per_birth = PATCH * channels / 3 * mutation_size**2 * mutate_prob
    return np.sqrt(variance_per_birth * births)
