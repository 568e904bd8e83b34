"""Image resizing that keeps pixel art sharp and thin lines above the alive threshold."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .thin_lines import has_thin_lines, render_thin_lines

Pixels = NDArray[np.uint8]  # (H, W, 4)
Cells = NDArray[np.float32]  # (H, W, 4), premultiplied, from 0 to 1

# Pixel art has a palette, no soft outline, and pixels that are not much smaller than cells.
_MAX_COLORS = 256
_MAX_ALPHAS = 4
_MAX_PIXELS_PER_CELL = 2
# On a tiny grid every detail is thin, so thin lines are detected at this size or larger.
_MIN_DETECTION_SIZE = 24


def resize_image(image: Image.Image, size: int) -> NDArray[np.float32]:
    """Resize a straight-alpha RGBA `image` to premultiplied (4, H, W) in [0, 1], with max(H, W) = `size`.

    Pixel art keeps its palette and hard edges. Other images are resampled with a Lanczos filter, and lines that would
    vanish are redrawn one cell wide.
    """
    if _is_pixel_art(image, size):
        cells = _resize_nearest(image, size)
    else:
        cells = _resize_lanczos(image, size)
        if has_thin_lines(image, _scale_shape(image, max(size, _MIN_DETECTION_SIZE))):
            lines = render_thin_lines(image, _scale_shape(image, size))
            cells = np.where(lines[..., 3:] > cells[..., 3:], lines, cells)
    return np.ascontiguousarray(cells.transpose(2, 0, 1))


def _scale_shape(image: Image.Image, size: int) -> tuple[int, int]:
    height, width = (max(1, round(side * size / max(image.size))) for side in (image.height, image.width))
    return height, width


def _premultiply(pixels: Pixels) -> Cells:
    cells = pixels.astype(np.float32)
    cells /= 255
    cells[..., :3] *= cells[..., 3:]
    return cells


def _resize_lanczos(image: Image.Image, size: int) -> Cells:
    height, width = _scale_shape(image, size)
    # Pillow weights color by alpha as it resamples, so color under zero alpha never bleeds in.
    return _premultiply(np.asarray(image.resize((width, height), Image.Resampling.LANCZOS)))


def _is_pixel_art(image: Image.Image, size: int) -> bool:
    """Upscaled pixel art also counts, because the pixel size is measured from runs of equal rows and columns."""
    visible = image.convert("RGBa")
    if visible.getcolors(_MAX_COLORS) is None or image.getchannel("A").getcolors(_MAX_ALPHAS) is None:
        return False
    pixels = np.asarray(visible).view(np.uint32)  # One uint32 per pixel compares faster than four bytes.
    min_run_length = min(np.diff(_find_run_bounds(rows)).min() for rows in (pixels, pixels.swapaxes(0, 1)))
    return min_run_length * size * _MAX_PIXELS_PER_CELL >= max(image.size)


def _find_run_bounds(pixels: np.ndarray) -> NDArray[np.intp]:
    """Return the start index of each run of equal rows, followed by the row count."""
    changes = (pixels[1:] != pixels[:-1]).any((1, 2))
    return np.flatnonzero(np.concatenate([[True], changes, [True]]))


def _resize_nearest(image: Image.Image, size: int) -> Cells:
    height, width = _scale_shape(image, size)
    pixels = np.array(image)
    pixels[pixels[..., 3] == 0] = 0
    pixels = _resample_rows(pixels, height)
    pixels = _resample_rows(pixels.swapaxes(0, 1), width).swapaxes(0, 1)
    return _premultiply(pixels)


def _resample_rows(pixels: Pixels, row_count: int) -> Pixels:
    """Resample to `row_count` rows by nearest neighbor, without dropping features that are one pixel thick."""
    indices = (2 * np.arange(row_count) + 1) * len(pixels) // (2 * row_count)
    # The second half mirrors the first, so that a symmetric sprite stays symmetric.
    half = row_count // 2
    indices[row_count - half :] = len(pixels) - 1 - indices[:half][::-1]
    result = pixels[indices]
    for start, stop in pairwise(_find_run_bounds(pixels)):
        if not ((start <= indices) & (indices < stop)).any():
            # A skipped run fills the transparent pixels of the output row that covers it.
            row = result[(start + stop) * row_count // (2 * len(pixels))]
            empty = row[:, 3] == 0
            row[empty] = pixels[start, empty]
    return result
