"""The rule that is frozen with NCA/Surgeon-v0: a Growing NCA that runs without torch.

Tests check that it equals `nca_policies.GrowingRule.from_arrays(*FrozenRule().weights)`.
"""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ..interfaces import BoolArray, Grids, RecurrentState
from ..jit import compiled, helper
from ..jit.simd import LANES, clamp_min, load, make_tile_operation, store
from ..storage import read_document

FORMAT = "nca-surgeon-rule"
VERSION = 1
WEIGHTS_FILE = Path(__file__).with_name("rule.safetensors")
CHANNELS = 16
# The number of cells per matrix multiplication.
_TILE_CELLS = 8
_multiply_tile = make_tile_operation(_TILE_CELLS, 1)


@helper
def _perceive(padded: Grids, row: int, col: int, features: Grids, cell: int) -> None:
    """Fill row `cell` of `features` with the channels at (row, col), and their Sobel x- and y-gradients."""
    up, middle, down = np.uint32(row), np.uint32(row + 1), np.uint32(row + 2)
    left, center, right = np.uint32(col), np.uint32(col + 1), np.uint32(col + 2)
    for channel in range(CHANNELS):
        diagonal = padded[channel, down, right] - padded[channel, up, left]
        antidiagonal = padded[channel, up, right] - padded[channel, down, left]
        horizontal = padded[channel, middle, right] - padded[channel, middle, left]
        vertical = padded[channel, down, center] - padded[channel, up, center]
        features[cell, channel] = padded[channel, middle, center]
        features[cell, CHANNELS + channel] = (diagonal + antidiagonal + (horizontal + horizontal)) / np.float32(8)
        features[cell, 2 * CHANNELS + channel] = (diagonal - antidiagonal + (vertical + vertical)) / np.float32(8)


@compiled
def _compute_updates(grids: Grids, mask: BoolArray, w1: Grids, b1: Grids, w2: Grids, b2: Grids, updates: Grids) -> None:
    """Write the `updates` of the cells in `mask` (B, H, W). Each result is independent of the rest of `mask`."""
    _, _, height, width = grids.shape
    padded = np.zeros((CHANNELS, height + 2, width + 2), np.float32)
    features = np.zeros((_TILE_CELLS, len(w1)), np.float32)
    hidden = np.empty((_TILE_CELLS, len(w2)), np.float32)
    out = np.empty((_TILE_CELLS, CHANNELS), np.float32)
    rows = np.empty(height * width + 1, np.uint32)
    cols = np.empty(height * width + 1, np.uint32)
    for b in range(len(grids)):
        count = 0
        for row in range(height):
            for channel in range(CHANNELS):
                for col in range(width):
                    padded[channel, row + 1, col + 1] = grids[b, channel, row, col]
            for col in range(width):
                rows[count] = row
                cols[count] = col
                count += mask[b, row, col]

        for first in range(0, count, _TILE_CELLS):
            cells = min(_TILE_CELLS, count - first)
            for cell in range(cells):
                _perceive(padded, rows[first + cell], cols[first + cell], features, cell)
            for unit in range(0, len(w2), LANES):
                _multiply_tile(hidden, b1, features, w1, 0, unit, len(w1))
                for cell in range(_TILE_CELLS):
                    store(hidden, cell, unit, clamp_min(load(hidden, cell, unit), 0.0))
            for channel in range(0, CHANNELS, LANES):
                _multiply_tile(out, b2, hidden, w2, 0, channel, len(w2))
            for cell in range(cells):
                for channel in range(CHANNELS):
                    updates[b, channel, rows[first + cell], cols[first + cell]] = out[cell, channel]


class FrozenRule:
    """A rule that grows, maintains and repairs the 24-cell gecko. It was trained by backpropagation with disc damage.

    `weights` holds w1, b1, w2 and b2, as `GrowingRule.from_arrays` takes them.
    """

    def __init__(self) -> None:
        saved = read_document(WEIGHTS_FILE, FORMAT, VERSION)
        self.weights = tuple(np.array(saved[name], np.float32) for name in ("w1", "b1", "w2", "b2"))

    def compute_updates(self, grids: Grids, mask: BoolArray) -> Grids:
        """Return the updates of `grids` (B, 16, H, W), with zeros outside `mask` (B, H, W)."""
        if grids.ndim != 4 or grids.shape[1] != CHANNELS or mask.shape != (len(grids), *grids.shape[2:]):
            raise ValueError(f"`grids` must have shape (B, {CHANNELS}, H, W) and match the mask, got {grids.shape}")
        w1, b1, w2, b2 = self.weights
        updates = np.zeros_like(grids)
        _compute_updates(grids, np.ascontiguousarray(mask), w1, b1[None], w2, b2[None], updates)
        return updates

    def predict(
        self,
        observation: ArrayLike,
        state: RecurrentState = None,
        episode_start: object = None,
        deterministic: bool = True,
    ) -> tuple[Grids, None]:
        """Return every cell's update for a batch of grids, with the signature of SB3's `predict`."""
        grids = np.require(observation, np.float32, ["C", "W"])
        return self.compute_updates(grids, np.ones(grids[:, 0].shape, bool)), None
