"""The pixel positions of a tissue's cells in the fire map and the attention image."""

import numpy as np

from nca_policies.brainca.tissue import Tissue

IMAGE_SIZE = 400
TOP_MARGIN = 28
LESION_COLOR = (150, 150, 150)
_MAX_MAP_SIZE = (360, 256)


def compute_cell_pitch(tissue: Tissue) -> float:
    """Return the side length of a cell, in pixels."""
    return min(_MAX_MAP_SIZE[0] / tissue.layout.shape[1], _MAX_MAP_SIZE[1] / tissue.layout.shape[0])


def compute_cell_centers(tissue: Tissue) -> np.ndarray:
    """Return the row and the column of each cell's center, (N, 2), in pixels."""
    pitch = compute_cell_pitch(tissue)
    return (tissue.cell_coordinates + 0.5) * pitch + (TOP_MARGIN, (IMAGE_SIZE - tissue.layout.shape[1] * pitch) // 2)
