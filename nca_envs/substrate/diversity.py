"""The paper's diversity metrics. A cell's phenotype is its label: round(10 · alpha), or 0 if the cell is dead."""

from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from ..interfaces import IndexArray
from ..jit import compiled, generate_random_bits, helper
from .genome import Float32Array, Int32Array, Labels

_LABEL_COUNT = 11
# No hash, triple or id has this value.
_EMPTY_SLOT = np.iinfo(np.int64).min


class Diversity(TypedDict):
    """The result of `Substrate.diversity`. The keys are the paper's abbreviations."""

    alive: int
    """The number of living cells."""
    ctfp: dict[float, int]
    """Cells by phenotype: the count of each possible label, keyed by alpha."""
    gep: float
    """Phenotype entropy: the labels' Shannon entropy over ln(the number of possible labels)."""
    gcvp: float
    """Phenotype spread: the square root of the fraction of cells whose label is not the median one."""
    clogv: float
    """Spread of local variety: the standard deviation, over all wrapped 3×3 windows, of the window's standard
    deviation of label counts. The counts are min-max scaled over the labels present."""
    ghc: int
    """Genome hashes: the distinct 24-bit hashes of the whole genome among living cells."""
    rwsp: int
    """Weight triples: the distinct triples of three weights, rounded to one decimal, among living cells."""


@compiled
def count_labels(labels: Labels) -> NDArray[np.int64]:
    """Return how many cells have each label."""
    counts = np.zeros(_LABEL_COUNT, np.int64)
    flat = labels.ravel()
    for label in range(_LABEL_COUNT):  # Eleven vectorized passes are faster than one with dependent increments.
        count = np.int32(0)
        for index in range(len(flat)):
            count = np.int32(count + (flat[index] == np.uint8(label)))
        counts[label] = count
    return counts


@helper
def _compute_std_of_local_stds(labels: Labels, values: NDArray[np.float64]) -> float:
    """Return the std of the 3×3 windows' stds of `values[labels]`. `values` are integers, so variances are exact."""
    height, width = labels.shape
    lines = np.empty((3, width))  # The values of the last three rows, in any order.
    # Column sums over those rows, with one column of circular padding at each end.
    sums = np.empty(width + 2)
    squares = np.empty(width + 2)
    variances = np.empty(width)  # 81 times the variance of each window in the row.
    std_totals = np.zeros(width)
    variance_totals = np.zeros(width)
    for line in range(height + 2):
        row = np.uint32((line + height - 1) % height)
        oldest = np.uint32(line % 3)
        for col in range(width):
            lines[oldest, col] = values[labels[row, col]]
        if line < 2:
            continue
        for col in range(width):
            first, second, third = lines[0, col], lines[1, col], lines[2, col]
            sums[col + 1] = first + second + third
            squares[col + 1] = first * first + second * second + third * third
        sums[0], sums[-1] = sums[-2], sums[1]
        squares[0], squares[-1] = squares[-2], squares[1]
        for col in range(width):
            total = sums[col] + sums[col + 1] + sums[col + 2]
            variances[col] = max(9 * (squares[col] + squares[col + 1] + squares[col + 2]) - total * total, 0)
        for col in range(width):
            std_totals[col] += np.sqrt(variances[col])
            variance_totals[col] += variances[col]
    std_total = 0.0
    variance_total = 0.0
    for col in range(width):
        std_total += std_totals[col]
        variance_total += variance_totals[col]
    return np.sqrt(max(variance_total / labels.size - (std_total / labels.size) ** 2, 0)) / 9


@compiled
def compute_entropy(counts: NDArray[np.int64], lowest_label: int) -> float:
    """Return the phenotype entropy (GEP), from the result of `count_labels`."""
    cells = 0
    for count in counts:
        cells += count
    total = 0.0
    for count in counts:
        if count:
            total += count / cells * np.log(cells / count)
    return total / np.log(1 + _LABEL_COUNT - lowest_label)


@helper
def _compute_spreads(labels: Labels, counts: NDArray[np.int64]) -> tuple[float, float]:
    """Return GCVP and CLOGV."""
    min_count, max_count = labels.size, 0
    below, at_median = 0, 0
    for count in counts:
        min_count = min(min_count, count) if count else min_count
        max_count = max(max_count, count)
        at_median = count if below < labels.size / 2 else at_median
        below += count
    values = np.empty(_LABEL_COUNT)
    for label in range(_LABEL_COUNT):
        values[label] = counts[label] - min_count
    local = _compute_std_of_local_stds(labels, values) / (max_count - min_count) if max_count > min_count else 0.0
    return np.sqrt(1 - at_median / labels.size), local


@compiled
def count_cells_per_genome(rows: Int32Array, labels: Labels, row_count: int) -> Int32Array:
    """Return the number of living cells that reference each of the first `row_count` rows of the genome table."""
    counts = np.zeros(row_count, np.int32)
    for row in range(rows.shape[0]):
        for col in range(rows.shape[1]):
            counts[np.uint32(rows[row, col])] += labels[row, col] != 0
    return counts


@compiled
def compute_signatures(
    table: Float32Array, genome_rows: IndexArray, loci: IndexArray
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the 24-bit hash and the packed weight triple of each genome in `table[genome_rows]`.

    The triple packs the three weights at `loci`, rounded to tenths and clipped to ±100,000.
    """
    words = table.view(np.uint32)
    hashes = np.empty(len(genome_rows), np.int64)
    triples = np.zeros(len(genome_rows), np.int64)
    for i in range(len(genome_rows)):
        genome = np.uint32(genome_rows[i])
        total = np.uint64(0)
        for gene in range(table.shape[1]):
            total += generate_random_bits(np.uint64(words[genome, gene]), gene)
        hashes[i] = total >> np.uint64(40)
        for locus in loci:
            tenths = np.rint(np.float64(table[genome, locus]) * 10)
            triples[i] = triples[i] * 2**21 + np.int64(min(max(tenths, -1e6), 1e6))
    return hashes, triples


@compiled
def count_distinct(values: NDArray[np.int64]) -> int:
    """Return the number of distinct `values`. An open-addressing hash table is several times faster than sorting."""
    slots = 4
    while slots < 3 * len(values):
        slots *= 2
    index_mask = np.uint64(slots - 1)
    hash_table = np.full(slots, _EMPTY_SLOT, np.int64)
    count = 0
    for value in values:
        slot = generate_random_bits(np.uint64(value), np.intp(0)) & index_mask
        while (hash_table[slot] != _EMPTY_SLOT) & (hash_table[slot] != value):
            slot = (slot + np.uint64(1)) & index_mask
        count += hash_table[slot] == _EMPTY_SLOT
        hash_table[slot] = value
    return count


@compiled
def _measure_diversity(
    labels: Labels, rows: Int32Array, table: Float32Array, loci: IndexArray, lowest_label: int
) -> tuple:
    """Return the counts of the labels, GEP, GCVP, CLOGV, GHC and RWSP."""
    is_referenced = np.zeros(len(table), np.bool_)  # Setting flags is several times faster than counting.
    for row in range(rows.shape[0]):
        for col in range(rows.shape[1]):
            is_referenced[np.uint32(rows[row, col] * (labels[row, col] != 0))] = True
    is_referenced[0] = False
    living = np.empty(len(table) + 1, np.intp)
    count = np.intp(0)
    for genome in range(len(table)):
        living[count] = genome
        count += is_referenced[genome]
    hashes, triples = compute_signatures(table, living[:count], loci)
    counts = count_labels(labels)
    gcvp, clogv = _compute_spreads(labels, counts)
    return counts, compute_entropy(counts, lowest_label), gcvp, clogv, count_distinct(hashes), count_distinct(triples)


def measure_diversity(
    labels: Labels, rows: Int32Array, table: Float32Array, loci: IndexArray, lowest_label: int
) -> Diversity:
    """Return every metric for the cells' `labels` and their `rows` in the genome `table`."""
    # The kernel has no bounds checks, and the user may have set `loci`.
    gene_indices = np.array([range(table.shape[1])[locus] for locus in loci.tolist()], np.intp)
    label_counts, gep, gcvp, clogv, ghc, rwsp = _measure_diversity(labels, rows, table, gene_indices, lowest_label)
    counts = label_counts.tolist()
    return {
        "alive": labels.size - counts[0],
        "ctfp": {label / 10: counts[label] for label in (0, *range(lowest_label, _LABEL_COUNT))},
        "gep": gep,
        "gcvp": gcvp,
        "clogv": clogv,
        "ghc": ghc,
        "rwsp": rwsp,
    }
