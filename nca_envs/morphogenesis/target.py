"""Targets: float32 (4, size, size), premultiplied RGBA."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from ..checks import check_int
from ..errors import MissingFileError
from .background import crop_margins, remove_background
from .dynamics import LIFE_THRESHOLD
from .emoji import is_emoji, render_emoji
from .image_reader import as_rgba, check_pixel_count, read_image
from .resizing import resize_image

MAX_GRID_SIZE = 1024
_TARGET_DIRECTORY = Path(__file__).parent / "targets"
BUILT_IN = tuple(sorted(path.stem for path in _TARGET_DIRECTORY.glob("*.png")))

TargetSource = str | os.PathLike[str] | Image.Image | ArrayLike


def load_target(source: TargetSource, size: int = 40, *, background: str | None = None) -> NDArray[np.float32]:
    """Load an image as a target.

    The image is oriented by its EXIF tag and converted to sRGB. If its subject spans less than two thirds of it, the
    transparent margins are cropped. It is then resized, keeping its aspect ratio, and centered. Pixel art stays sharp,
    and lines too thin to stay alive are redrawn one cell wide. An image whose longer side is `size` is not resampled.

    Args:
        source: A built-in name, an image file, an emoji, a Pillow image, an (H, W, 3 or 4) array with straight alpha
            (floats to 1, uint16, or other integers to 255), or a float (4, H, W) array that is premultiplied already.
        size: The target's side, in cells.
        background: A color, such as "white" or "#f0e8d8", to make transparent where it reaches the image's border.

    Returns:
        Premultiplied RGBA from 0 to 1, of shape (4, size, size). Loading it again at that size changes nothing.

    Raises:
        ValueError: The source cannot be read, is too large or fits both array layouts, or no cell of the result would
            be alive.
    """
    size = check_int("the target's size", size, 1, MAX_GRID_SIZE)
    if isinstance(source, str | os.PathLike):
        target = _fit_image(_resolve_image(source), size, background)
    elif isinstance(source, Image.Image):
        target = _fit_image(as_rgba(source, apply_profile=True), size, background)
    else:
        array = check_color_array(np.asarray(source))
        if is_premultiplied(array) and max(array.shape[1:]) == size and background is None:
            target = array.astype(np.float32)
        else:
            target = _fit_image(_as_image(array), size, background)
    if not (target[3] > LIFE_THRESHOLD).any():
        raise ValueError(f"the target is empty: at {size} px none of it has an alpha above {LIFE_THRESHOLD}")
    return center_in_grid(target, (size, size))


def center_in_grid(image: NDArray[np.float32], spatial_shape: int | Sequence[int]) -> NDArray[np.float32]:
    """Center `image` (C, ...) in an empty grid of `spatial_shape`, cropping empty margins if necessary."""
    grid_size = np.broadcast_to(spatial_shape, image.ndim - 1).tolist()
    gaps = np.subtract(grid_size, image.shape[1:]).tolist()
    padded = np.pad(image, [(0, 0), *((gap // 2, gap - gap // 2) if gap > 0 else (0, 0) for gap in gaps)])
    starts = [max(0, -gap // 2) for gap in gaps]
    centered = padded[:, *(slice(start, start + side) for start, side in zip(starts, grid_size, strict=True))]
    if np.count_nonzero(centered) < np.count_nonzero(image):
        extent = np.ptp(np.argwhere(image.any(0)), axis=0) + 1
        raise ValueError(f"`grid_size` must be at least the target's extent, {extent.tolist()}, got {grid_size}")
    return np.ascontiguousarray(centered)


def _fit_image(image: Image.Image, size: int, background: str | None) -> NDArray[np.float32]:
    if background is not None:
        image = remove_background(image, background)
    if max(image.size) != size:
        image = crop_margins(image)
    return resize_image(image, size)


def _resolve_image(name: str | os.PathLike[str]) -> Image.Image:
    path = _TARGET_DIRECTORY / f"{name}.png" if name in BUILT_IN else Path(name).expanduser()
    if path.suffix.lower() == ".vox":
        raise ValueError(f"the 3-D `target` {str(name)!r} requires NCA/Regenerate3D-v0 or the recipe 'regenerate3d'")
    if path.exists():
        return read_image(path, apply_profile=True)
    if isinstance(name, str) and is_emoji(name):
        return render_emoji(name)
    raise MissingFileError(
        f"`target` must be an existing file, an emoji or one of {', '.join(BUILT_IN)}, got {str(name)!r}"
    )


def is_premultiplied(array: np.ndarray, dimensions: int = 2) -> bool:
    """Return whether `array` has the layout of a loaded target: premultiplied floats, channels first."""
    if array.dtype.kind != "f" or array.ndim != dimensions + 1 or len(array) != 4:
        return False
    # If the shape also fits channels last, a color above alpha implies that layout.
    return array.shape[-1] not in (3, 4) or not _has_color_above_alpha(array)


def _has_color_above_alpha(array: np.ndarray) -> bool:
    return bool((array[:3] > array[3] + 1 / 255).any())


def get_max_level(array: np.ndarray) -> int:
    """Return the value of full intensity for the dtype of `array`."""
    return 1 if array.dtype.kind == "f" else 65_535 if array.dtype == np.uint16 else 255


def check_color_array(array: np.ndarray, dimensions: int = 2) -> np.ndarray:
    """Return `array`, if it has one of the layouts and value ranges that are accepted for a target."""
    axes, alternatives = {2: ("H, W", "an emoji"), 3: ("X, Y, Z", "booleans (X, Y, Z)")}[dimensions]
    premultiplied = is_premultiplied(array, dimensions)
    has_pixels = array.dtype.kind in "fiu" and array.ndim == dimensions + 1 and array.size > 0
    if not has_pixels or not (premultiplied or array.shape[-1] in (3, 4)):
        raise ValueError(
            f"`target` must be a name, a path, {alternatives}, an ({axes}, 3 or 4) array or a float (4, {axes}) array, "
            f"got {array.dtype} of shape {array.shape}"
        )
    max_level = get_max_level(array)
    if not 0 <= array.min() <= array.max() <= max_level:
        raise ValueError(f"a {array.dtype} `target` must be from 0 to {max_level}, got {array.min()} to {array.max()}")
    if premultiplied and _has_color_above_alpha(array):
        raise ValueError(f"a (4, {axes}) `target` must be premultiplied, got color above alpha: pass ({axes}, 4)")
    if premultiplied and array.shape[-1] in (3, 4):
        _report_ambiguous_layout(array, axes)
    return array


def _report_ambiguous_layout(array: np.ndarray, axes: str) -> None:
    """Reject an array whose two readings differ, or only warn if it can be a target from an agent file."""
    if array.shape[-1] == 4:
        transposed = np.moveaxis(array, -1, 0).copy()
        transposed[:3] *= transposed[3]
        if np.array_equal(transposed, array):
            return
    problem = (
        f"a {array.dtype} target of shape {array.shape} is ambiguous: "
        f"it can be channels first, (4, {axes}), or channels last, ({axes}, {array.shape[-1]})"
    )
    # `load_target` returns square float32 arrays, and `load_voxels` float32 arrays of any shape.
    if array.dtype != np.float32 or (array.ndim == 3 and array.shape[1] != array.shape[2]):
        raise ValueError(f"{problem}. Pass it as uint8 or uint16 with channels last")
    warnings.warn(
        f"{problem}. It is read as channels first, which is correct for a loaded or stored target. "
        "Pass a channels-last array as uint8 or uint16",
        stacklevel=4,
    )


def _as_image(array: np.ndarray) -> Image.Image:
    premultiplied = is_premultiplied(array)
    height, width = array.shape[1:] if premultiplied else array.shape[:2]
    check_pixel_count(width, height)
    if premultiplied:
        color = (array[:3] / array[3].clip(1e-6)).clip(0, 1)
        array = np.concatenate([color, array[3:]]).transpose(1, 2, 0)
    return Image.fromarray((array * (255 / get_max_level(array))).round().astype(np.uint8)).convert("RGBA")
