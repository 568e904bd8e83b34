"""The compiled kernels for one generation of the substrate.

Each cell reads only the previous generation, and its random numbers are hashes of (seed, generation, flat index), so
the result is independent of the thread count. Neighbors are indexed 0 to 8 in row-major order; the cell itself is 4.
"""

import numpy as np
from numpy.typing import NDArray

from ..jit import compiled, generate_random_bits, helper, sample_bernoulli, sample_uniform, split_range
from ..jit.threads import threaded
from .genome import PATCH, Float32Array, Int32Array, Labels
from .networks import allocate_workspace, run_networks, wrap_index
from .table import mutate

NO_INDEX = -1
# For each cell, the index of the neighbor that it would copy, or NO_INDEX.
DonorChoices = NDArray[np.int8]
# For each cell of a row, a bit mask of its living neighbors.
NeighborMasks = NDArray[np.uint16]
# A generation's states, genome table rows, ages and labels.
Planes = tuple[Float32Array, Int32Array, Int32Array, Labels]

# For each bit mask: the number of living neighbors, and their indices in ascending order.
_IS_ALIVE = np.arange(2**PATCH)[:, None] >> np.arange(PATCH) & 1
_LIVING_COUNT = _IS_ALIVE.sum(1).astype(np.uint8)
_LIVING_NEIGHBORS = np.argsort(-_IS_ALIVE, 1, kind="stable").astype(np.int8)


@helper
def compute_label(alpha: float, lowest_label: int) -> np.int32:
    """Return round(10 · alpha), or 0 if that is below `lowest_label`."""
    tenths = np.int32(np.rint(np.float64(alpha) * 10))
    return tenths if tenths >= lowest_label else np.int32(0)


@helper
def _find_neighbors(neighbor_masks: NeighborMasks, columns: NeighborMasks, labels: Labels, row: int) -> None:
    width = labels.shape[1]
    up = wrap_index(row - 1, len(labels))
    down = wrap_index(row + 1, len(labels))
    for col in range(width):
        above = labels[up, col] != 0
        middle = labels[np.uint32(row), col] != 0
        below = labels[down, col] != 0
        columns[col + 1] = above | middle << 3 | below << 6
    columns[0] = columns[width]
    columns[width + 1] = columns[1]
    for col in range(width):
        neighbor_masks[col] = columns[col] | columns[col + 1] << 1 | columns[col + 2] << 2


@compiled
def advance_part(
    part: int, parts: int, state: Float32Array, rows: Int32Array, age: Int32Array, labels: Labels,
    new_state: Float32Array, new_rows: Int32Array, new_age: Int32Array, new_labels: Labels,
    table: Float32Array, donors: Int32Array, births: Int32Array, choices: DonorChoices,
    hidden: int, inherit_prob: float, budget: int, lowest_label: int, hidden_tanh: bool, board_tanh: bool,
    seed: int, generation: int,
) -> None:  # fmt: skip
    """Compute one generation, except mutation, for partition `part` of `parts` of the rows.

    If `choices` is empty, a recipient copies a uniformly sampled living neighbor. `donors` receives the flat index from
    which each genome was copied. `births[r]` receives the columns of row r's newborns, with their count last.
    """
    channels, height, width = state.shape
    workspace = allocate_workspace(state, table, hidden)
    genome_rows = workspace.genome_rows
    outputs = workspace.outputs
    columns = np.empty(width + 2, np.uint16)
    neighbor_masks = np.empty(width, np.uint16)
    inherits = np.empty(width, np.int32)
    recipients = np.empty(width + 1, np.int32)
    key = generate_random_bits(seed, generation)
    first, last = split_range(part, parts, height)
    for row in range(first, last):
        urow = np.uint32(row)  # Unsigned indices avoid Numba's check for negative indices.
        _find_neighbors(neighbor_masks, columns, labels, row)
        for col in range(width):
            genome_rows[col] = rows[urow, col] * (neighbor_masks[col] != 0)
        run_networks(workspace, state, table, row, hidden_tanh, board_tanh)

        # The loops are branchless, as an irregular alive mask defeats branch prediction, and touch few arrays each.
        for col in range(width):
            may_live = (genome_rows[col] != 0) & (age[urow, col] + 1 < budget)
            new_labels[urow, col] = compute_label(outputs[0, col], lowest_label) * may_live
        for channel in range(channels):
            for col in range(width):
                new_state[channel, urow, col] = outputs[channel, col] * np.float32(new_labels[urow, col] != 0)
        for col in range(width):
            new_age[urow, col] = (age[urow, col] + 1) * (new_labels[urow, col] != 0)
        for col in range(width):
            new_rows[urow, col] = genome_rows[col] * (new_labels[urow, col] != 0)
        for col in range(width):
            donors[urow, col] = NO_INDEX

        for col in range(width):
            bits = generate_random_bits(key, row * width + col)
            inherits[col] = (neighbor_masks[col] != 0) & sample_bernoulli(bits, inherit_prob)
        recipient_count = np.uint32(0)
        for col in range(width):
            recipients[recipient_count] = col
            recipient_count = np.uint32(recipient_count + inherits[col])

        birth_count = np.uint32(0)
        for recipient in range(recipient_count):
            ucol = np.uint32(recipients[recipient])
            if choices.size:
                donor = choices[urow, ucol]
                if donor == NO_INDEX:
                    continue
            else:
                draw = sample_uniform(generate_random_bits(key, row * width + ucol))
                donor = _LIVING_NEIGHBORS[neighbor_masks[ucol], np.uint32(draw * _LIVING_COUNT[neighbor_masks[ucol]])]
            donor_row = wrap_index(row + np.uint8(donor) // 3 - 1, height)
            donor_col = wrap_index(recipients[recipient] + np.uint8(donor) % 3 - 1, width)
            newborn = rows[urow, ucol] == 0
            copies = newborn | (new_labels[urow, ucol] != 0)
            new_rows[urow, ucol] = rows[donor_row, donor_col] * copies
            donors[urow, ucol] = donor_row * width + donor_col if copies else NO_INDEX
            births[urow, birth_count] = ucol
            birth_count = np.uint32(birth_count + newborn)
        births[urow, width] = birth_count


advance = threaded(advance_part)


@compiled
def run(
    generations: int, old: Planes, new: Planes, table: Float32Array, row_count: int,
    donors: Int32Array, births: Int32Array, rule: tuple, mutation: tuple, seed: int, generation: int,
) -> tuple[Float32Array, int]:  # fmt: skip
    """Run `advance` and `mutate` for `generations` on one thread without the GIL. Return the table and its row count.

    `rule` and `mutation` hold the settings of those two functions. If `generations` is odd, the result is in `new`.
    """
    no_choices = np.empty((0, 0), np.int8)
    for current in range(generation, generation + generations):
        random_key = (seed, current)
        advance_part(np.intp(0), np.intp(1), *(old + new + (table, donors, births, no_choices) + rule + random_key))
        table, _, row_count = mutate(new[1], births, table, row_count, *(mutation + random_key))
        old, new = new, old
    return table, row_count


@compiled
def erase(mask: NDArray[np.bool_], state: Float32Array, rows: Int32Array, age: Int32Array, labels: Labels) -> None:
    """Clear the cells in `mask` (H, W)."""
    height, width = rows.shape
    for row in range(height):
        for col in range(width):
            if mask[row, col]:
                for channel in range(len(state)):
                    state[channel, row, col] = 0
                rows[row, col] = 0
                age[row, col] = 0
                labels[row, col] = 0


@helper
def compute_ring_offset(index: float, center: float, side: int) -> float:
    """Return the shortest signed offset of `index` from `center` on a ring of length `side`."""
    return (index - center + side / 2) % side - side / 2


@compiled
def compute_distances(height: int, width: int, urow: float, center_col: float) -> NDArray[np.float64]:
    """Return (H, W): each cell's distance from a point, on the torus."""
    col_offsets = np.empty(width)
    for col in range(width):
        col_offsets[col] = compute_ring_offset(col, center_col, width)
    distances = np.empty((height, width))
    for row in range(height):
        row_offset = compute_ring_offset(row, urow, height)
        for col in range(width):
            distances[row, col] = np.sqrt(row_offset * row_offset + col_offsets[col] * col_offsets[col])
    return distances


@compiled
def fill_labels(labels: Labels, alphas: Float32Array, rows: Int32Array, lowest_label: int) -> None:
    for row in range(rows.shape[0]):
        for col in range(rows.shape[1]):
            labels[row, col] = compute_label(alphas[row, col], lowest_label) * (rows[row, col] != 0)
