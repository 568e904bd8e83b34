"""Rendering utilities for frames, which are (H, W, 3) uint8 arrays."""

import math

import numpy as np
from numpy.typing import NDArray

Frame = NDArray[np.uint8]

FRAME_SIZE = 256
WALL_COLOR = (40, 40, 56)
_LABEL_COLORS = np.frombuffer(
    bytes.fromhex("e8f0f7 ffc93c 33334d e4572e 17bebb 76b041 7768ae f49cbb 8c564b 1f77b4 bcbd22 7f7f7f"), np.uint8
).reshape(-1, 3)


def enlarge_frame(frame: Frame, size: int = FRAME_SIZE) -> Frame:
    """Scale `frame` by the smallest integer factor that makes its longer side at least `size`."""
    factor = math.ceil(size / max(frame.shape[-3:-1]))
    return frame.repeat(factor, -2).repeat(factor, -3)


def render_signed(planes: NDArray[np.float32]) -> Frame:
    """Render (..., H, W) as (..., H, W, 3): white at 0, red toward 1 and blue toward −1."""
    values = np.tanh(2 * planes)[..., None]
    darkening = np.where(values > 0, (50, 215, 210), (220, 155, 70))
    return (255 - np.abs(values) * darkening).astype(np.uint8)


def render_rgb(grids: NDArray[np.float32]) -> Frame:
    """Render the first three channels of (B, C, H, W), clipped to [0, 1], as the colors of (B, H, W, 3)."""
    return (255 * np.moveaxis(grids[:, :3], 1, -1).clip(0, 1)).round().astype(np.uint8)


def render_labels(labels: NDArray[np.integer]) -> Frame:
    """Render integer labels (..., H, W) as (..., H, W, 3), with one color per label."""
    return _LABEL_COLORS[labels % len(_LABEL_COLORS)]


def tile_layers(volumes: np.ndarray) -> np.ndarray:
    """Return (..., X, Y, Z) as (..., X, Z × Y): the layers side by side, in order of z."""
    return volumes.swapaxes(-1, -2).reshape(*volumes.shape[:-2], -1)
