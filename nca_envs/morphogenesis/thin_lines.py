"""Detection of image lines that are too thin to stay alive as cells, and their redrawing about one cell wide.

The computation uses subcells, a grid at three times the cell resolution. Widths and lengths are in cells.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

from .dynamics import LIFE_THRESHOLD

_SUBCELLS = 3
# A line this wide that runs between two cells leaves each with an alpha at the life threshold.
_MIN_ALIVE_WIDTH = 0.2
# If any line is redrawn, all lines up to this width are. Otherwise lines near the limit would be dashed.
_MAX_REDRAWN_WIDTH = 0.6
_MIN_COMPONENT_LENGTH = 2  # A shorter connected component is treated as noise.


def has_thin_lines(image: Image.Image, shape: tuple[int, int]) -> bool:
    """Whether resizing an RGBA image to `shape` (H, W) would leave some line dead, or barely alive."""
    if max(image.size) * _MIN_ALIVE_WIDTH <= max(shape):
        return False  # Even a single pixel is wide enough.
    if image.getchannel("A").getcolors(1):
        return False  # Alpha is constant, as in a photograph.
    return bool(_find_lines(image, shape, _MIN_ALIVE_WIDTH, window=1).any())


def render_thin_lines(image: Image.Image, shape: tuple[int, int]) -> NDArray[np.float32]:
    """Render only the thin lines of `image`, about one cell wide, as premultiplied RGBA (*shape, 4) in [0, 1]."""
    vanishing = _find_lines(image, shape, _MIN_ALIVE_WIDTH, window=1)
    narrow = _find_lines(image, shape, _MAX_REDRAWN_WIDTH, window=_SUBCELLS)
    # Each subcell takes the maximum opacity and the mean color of the pixels within half a cell.
    opacity = _get_windows(np.maximum(vanishing, narrow), _SUBCELLS).max((-2, -1))
    premultiplied = np.asarray(image.convert("RGBa"))
    color_sums = _get_windows(_reduce_to_subcells(np.add, premultiplied, shape), _SUBCELLS).sum((-2, -1))
    subcells = color_sums / np.maximum(color_sums[..., 3:], 1) * opacity[..., None]
    height, width = shape
    return subcells.reshape(height, _SUBCELLS, width, _SUBCELLS, 4).mean((1, 3)).astype(np.float32)


def _find_lines(image: Image.Image, shape: tuple[int, int], width: float, *, window: int) -> NDArray[np.float64]:
    """Return, per subcell, the opacity of the line narrower than `width` that crosses it, or 0.

    Widths are measured in squares of `window` subcells, which must be wider than `width`. A small window finds lines
    closer to solid parts.
    """
    alpha = image.getchannel("A")
    opacity = _reduce_to_subcells(np.maximum, np.asarray(alpha), shape) / 255
    mean_alpha = np.asarray(alpha.convert("F").resize(opacity.shape[::-1], Image.Resampling.BOX)) / 255
    line_width = _get_windows(mean_alpha, window).mean((-2, -1)) * window / _SUBCELLS
    # The edge of a solid region also has low coverage, but high coverage nearby.
    max_nearby_width = _get_windows(line_width, window + 2).max((-2, -1))
    foreground = opacity > LIFE_THRESHOLD
    thin = foreground & (max_nearby_width < width * opacity)
    if thin.any():
        thin &= ~_find_specks(foreground)
    return opacity * thin


def _find_specks(foreground: NDArray[np.bool_]) -> NDArray[np.bool_]:
    from scipy import ndimage  # Imported lazily: it is slow, and most images do not need it.

    labels, _ = ndimage.label(foreground, np.ones((3, 3)))
    lengths = np.array([0, *(max(labels[box].shape) for box in ndimage.find_objects(labels))])
    return lengths[labels] < _MIN_COMPONENT_LENGTH * _SUBCELLS


def _reduce_to_subcells(reducer: np.ufunc, pixels: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Reduce the pixels of each subcell with `reducer`."""
    for axis, cells in enumerate(shape):
        count = cells * _SUBCELLS
        pixels = reducer.reduceat(pixels, np.arange(count) * pixels.shape[axis] // count, axis)
    return pixels


def _get_windows(values: np.ndarray, side: int) -> np.ndarray:
    """Return zero-padded `side` × `side` windows over the first two axes, as two trailing axes."""
    padding = [(side // 2, side // 2)] * 2 + [(0, 0)] * (values.ndim - 2)
    return sliding_window_view(np.pad(values, padding), (side, side), (0, 1))
