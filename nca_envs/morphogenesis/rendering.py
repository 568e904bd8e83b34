"""Rendering of grids whose first channels are premultiplied RGBA."""

import functools
from collections.abc import Sequence

import numpy as np

from ..frames import Frame
from ..interfaces import Grids
from .dynamics import ALPHA

# Cells with a lower alpha are not rendered, because they would occlude the model.
_MIN_CUBE_ALPHA = 0.3
# In pixels: half of a cube's width, half the height of its top, and the height of its sides.
_HALF_WIDTH = 6
_HALF_TOP = 3
_SIDE_HEIGHT = 7
# Of a cube's top, left and right faces.
_FACE_BRIGHTNESS = (1.0, 0.82, 0.66)


def render_on_white(grids: Grids, background: float | np.ndarray = 1) -> Frame:
    """Render (..., C, H, W) as (..., H, W, 3), one pixel per cell, over the gray level `background`."""
    alpha = grids[..., ALPHA : ALPHA + 1, :, :].clip(0, 1)
    rgb = grids[..., :ALPHA, :, :] + background * (1 - alpha)
    return np.moveaxis((rgb.clip(0, 1) * 255 + 0.5).astype(np.uint8), -3, -1)


def render_on_checkerboard(grids: Grids) -> Frame:
    """Render over a checkerboard, which distinguishes white from transparent."""
    squares = (np.indices(grids.shape[-2:]) // 2).sum(0) % 2
    return render_on_white(grids, 0.7 + 0.15 * squares)


def render_cubes(grids: Grids) -> Frame:
    """Render (B, C, X, Y, Z) as (B, H, W, 3): isometric cubes, seen from above the corner of max x and min y."""
    length, width, height = grids.shape[2:]
    shape = _HALF_TOP * (length + width) + _SIDE_HEIGHT * height, _HALF_WIDTH * (length + width)
    rows, cols, brightness = _make_cube_sprite()
    frames = np.full((len(grids), *shape, 3), 255, np.uint8)
    for grid, frame in zip(grids, frames, strict=True):
        x, y, z = np.nonzero(grid[ALPHA] > _MIN_CUBE_ALPHA)
        colors = render_on_white(grid[: ALPHA + 1, None, x, y, z])[0]
        tops, lefts = _project_corners(x, y, z, grid.shape[1:])
        pixels = ((tops[:, None] + rows) * shape[1] + lefts[:, None] + cols).ravel()

        proximity = (x + (width - y) + z).repeat(len(rows))
        z_buffer = np.zeros(frame.size // 3, proximity.dtype)
        np.maximum.at(z_buffer, pixels, proximity)
        visible = proximity == z_buffer[pixels]
        frame.reshape(-1, 3)[pixels[visible]] = (colors[:, None] * brightness[:, None]).reshape(-1, 3)[visible]
    return frames


def project_cube_centers(spatial_shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixel row and column, each (X, Y, Z), of each cell's center in `render_cubes`."""
    x, y, z = np.indices(spatial_shape)
    tops, lefts = _project_corners(x, y, z, spatial_shape)
    return tops + _HALF_TOP + _SIDE_HEIGHT / 2, lefts + _HALF_WIDTH


def _project_corners(x: np.ndarray, y: np.ndarray, z: np.ndarray, shape: Sequence[int]) -> tuple[np.ndarray, ...]:
    """Return the top pixel row and the left pixel column of the cubes at `x`, `y`, `z`."""
    _, width, height = shape
    return _HALF_TOP * (x + width - 1 - y) + _SIDE_HEIGHT * (height - 1 - z), _HALF_WIDTH * (x + y)


@functools.cache
def _make_cube_sprite() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows, columns and brightness of one cube's pixels."""
    rows, cols = np.indices((2 * _HALF_TOP + _SIDE_HEIGHT, 2 * _HALF_WIDTH))
    dx = cols + 0.5 - _HALF_WIDTH
    dy = rows + 0.5 - _HALF_TOP
    rim = _HALF_TOP * (1 - abs(dx) / _HALF_WIDTH)  # The top face's half-height in each column.
    inside = (-rim < dy) & (dy < rim + _SIDE_HEIGHT)
    brightness = np.select([dy < rim, dx < 0], _FACE_BRIGHTNESS[:2], _FACE_BRIGHTNESS[2])
    return rows[inside], cols[inside], brightness[inside]
