"""A substrate as (H, W, 3) uint8 frames, a pixel for each cell. Dead cells are black."""

import numpy as np

from ..frames import Frame
from . import diversity
from .world import Substrate

VIEWS = ("phenotype", "ghc", "rwsp")
LABEL_COLORS = np.frombuffer(
    bytes.fromhex("000000 5b2a86 7d3ac1 af4bce db4cb2 eb548c 3d6fe0 1fb5c9 4cd07d f2d43f f2703f"), np.uint8
).reshape(-1, 3)


def compute_weight_intensity(tenths: np.ndarray) -> np.ndarray:
    """Return the uint8 color intensity for weights of `tenths` / 10."""
    return (140 + 115 * np.tanh(tenths / 8)).astype(np.uint8)


def render_views(world: Substrate, every: int = 1) -> dict[str, Frame]:
    """Return `VIEWS`, colored by label, genome hash and weight triple. `every` is the stride over rows and columns."""
    labels = world.cells.labels[::every, ::every]
    cell_rows = np.where(labels, world.cells.rows[::every, ::every], 0)
    living_rows, _ = world.living_genomes()
    hashes, _ = diversity.compute_signatures(world.table, living_rows, world.loci)
    tenths = np.rint(world.table[np.ix_(living_rows, world.loci)].astype(float) * 10)
    hash_colors = np.zeros((living_rows.max(initial=0) + 1, 3), np.uint8)
    hash_colors[living_rows] = hashes[:, None] >> np.array([16, 8, 0]) & 255
    weight_colors = np.zeros_like(hash_colors)
    weight_colors[living_rows] = compute_weight_intensity(tenths)
    frames = LABEL_COLORS.take(labels, 0), hash_colors.take(cell_rows, 0), weight_colors.take(cell_rows, 0)
    return dict(zip(VIEWS, frames, strict=True))


def concatenate_frames(frames: list[Frame], gap: int = 4) -> Frame:
    """Concatenate `frames` of equal height horizontally, with `gap` white pixels between them."""
    padded = [np.pad(frame, ((0, 0), (0, gap), (0, 0)), constant_values=255) for frame in frames]
    return np.hstack(padded)[:, :-gap]
