"""The genome layout: the parameters of a network with one hidden layer, as a flat vector.

A network of H hidden units and C channels has W1 (H × 9C, row by row), b1 (H), W2 (C × H) and b2 (C). Its input is the
3×3 alphas, and then the 3×3 patch of each further channel.
"""

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

Float32Array = NDArray[np.float32]
Int32Array = NDArray[np.int32]
Labels = NDArray[np.uint8]

PATCH = 9
MAX_HIDDEN = 256
MAX_CHANNELS = 32


@register_jitable
def get_gene_offsets(hidden: int, channels: int) -> tuple[int, int, int]:
    """Return the offsets of b1, W2 and b2 in a genome. It is callable from kernels too."""
    b1 = hidden * PATCH * channels
    w2 = b1 + hidden
    return b1, w2, w2 + channels * hidden


class Layout:
    """The layout of a genome with `hidden` units and `channels` state channels. W1 is at offset 0."""

    def __init__(self, hidden: int, channels: int) -> None:
        self.hidden = hidden
        self.channels = channels
        self.inputs = PATCH * channels
        self.b1, self.w2, self.b2 = get_gene_offsets(hidden, channels)
        self.genes = self.b2 + channels  # The genome's length.
        # The indices of W1 and W2, the only genes that mutate.
        self.weights = np.concatenate([np.arange(self.b1), np.arange(self.w2, self.b2)])

    def make_founder_table(self, count: int, rng: np.random.Generator) -> Float32Array:
        """Return a table of the empty genome and `count` genomes with Xavier-uniform weights and zero biases."""
        first_bound = (6 / (self.inputs + self.hidden)) ** 0.5
        second_bound = (6 / (self.hidden + self.channels)) ** 0.5
        table = np.zeros((count + 1, self.genes), np.float32)
        table[1:, : self.b1] = rng.uniform(-1, 1, (count, self.b1)) * first_bound
        table[1:, self.w2 : self.b2] = rng.uniform(-1, 1, (count, self.b2 - self.w2)) * second_bound
        return table


def infer_hidden_units(genes: int, channels: int) -> int | None:
    """Return the hidden width of a genome of length `genes`, or None if no width gives that length."""
    _, _, genes_per_unit = get_gene_offsets(1, channels)
    hidden, remainder = divmod(genes - channels, genes_per_unit)
    return hidden if hidden > 0 and not remainder else None
