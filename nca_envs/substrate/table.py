"""Kernels for the genome table. Each cell stores a row index into it, and row 0 means no genome."""

import numpy as np

from ..jit import compiled, generate_random_bits, helper, sample_bernoulli, sample_uniform
from .genome import Float32Array, Int32Array, get_gene_offsets


@compiled
def compact(rows: Int32Array, table: Float32Array, row_count: int) -> int:
    """Remove unreferenced rows in place, preserving order, and return the new row count."""
    flat = rows.ravel()
    new_rows = np.zeros(row_count, np.int32)
    for genome_row in flat:
        new_rows[np.uint32(genome_row)] = 1
    new_rows[0] = 0
    kept_count = 1
    for genome in range(1, row_count):
        if new_rows[genome]:
            _copy_row(table, kept_count, table, genome)
            new_rows[genome] = kept_count
            kept_count += 1
    for index in range(len(flat)):
        flat[index] = new_rows[np.uint32(flat[index])]
    return kept_count


@helper
def _copy_row(out: Float32Array, out_row: int, table: Float32Array, row: int) -> None:
    for gene in range(table.shape[1]):
        out[np.uint32(out_row), gene] = table[np.uint32(row), gene]


@helper
def _ensure_capacity(
    rows: Int32Array, table: Float32Array, row_count: int, free_count: int
) -> tuple[Float32Array, int]:
    """Return `table` or a larger copy with `free_count` free rows, and the number of rows in use."""
    if row_count + free_count <= len(table):
        return table, row_count
    row_count = compact(rows, table, row_count)
    # The slack amortizes compaction, a pass over all cells, across many generations.
    slack = rows.size // 16 + row_count // 2
    if row_count + free_count + slack <= len(table):
        return table, row_count
    larger = np.empty((row_count + free_count + 2 * slack, table.shape[1]), np.float32)
    for row in range(row_count):
        _copy_row(larger, row, table, row)
    return larger, row_count


@compiled
def mutate(
    rows: Int32Array, births: Int32Array, table: Float32Array, row_count: int,
    hidden: int, channels: int, mutate_prob: float, mutation_size: float, seed: int, generation: int,
) -> tuple[Float32Array, int, int]:  # fmt: skip
    """Append a table row for each newborn that mutates.

    Return the table, which may be reallocated, the index of the first new row, and the number of rows in use.
    """
    height, width = rows.shape
    birth_count = 0
    for row in range(height):
        birth_count += births[row, width]
    table, row_count = _ensure_capacity(rows, table, row_count, birth_count)
    first_mutant = row_count

    b1, w2, b2 = get_gene_offsets(hidden, channels)
    weights = b2 - hidden
    changes = np.empty(weights)
    key = generate_random_bits(seed, generation)
    for row in range(height):
        for birth in range(births[row, width]):
            col = np.uint32(births[row, birth])
            stream = generate_random_bits(key, (height + row) * width + col)
            mutations = 0
            for weight in range(weights):
                bits = generate_random_bits(stream, weight)
                mutates = sample_bernoulli(bits, mutate_prob)
                changes[weight] = (2 * sample_uniform(bits) - 1) * (mutation_size if mutates else 0.0)
                mutations += mutates
            if mutations and mutation_size:
                _copy_row(table, row_count, table, rows[row, col])
                for gene in range(b1):
                    table[np.uint32(row_count), gene] += changes[gene]
                for weight in range(b2 - w2):
                    table[np.uint32(row_count), np.uint32(w2 + weight)] += changes[np.uint32(b1 + weight)]
                rows[row, col] = row_count
                row_count += 1
    return table, first_mutant, row_count
