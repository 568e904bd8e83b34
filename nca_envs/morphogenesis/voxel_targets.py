"""Targets in three dimensions: float32 (4, X, Y, Z), premultiplied RGBA, with z upward."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..checks import check_int
from ..errors import MissingFileError
from ..interfaces import BoolArray, Grids
from .dynamics import ALPHA, LIFE_THRESHOLD
from .target import check_color_array, get_max_level, is_premultiplied
from .vox import MAX_SIDE, MAX_VOXELS, read_vox

VoxelSource = str | os.PathLike[str] | ArrayLike

# The color of a target that is passed as a boolean mask.
_MASK_COLOR = (217, 119, 66, 255)


def load_voxels(source: VoxelSource, size: int | None = None) -> Grids:
    """Load a voxel model as a 3-D target, with its empty margins cropped.

    Args:
        source: "turtle", a MagicaVoxel .vox file, booleans (X, Y, Z), an (X, Y, Z, 3 or 4) array with straight alpha
            (floats to 1, uint16, or other integers to 255), or a float (4, X, Y, Z) premultiplied array.
        size: the longest side, in cells. By default the model is not resampled.

    Returns:
        Premultiplied RGBA from 0 to 1, of shape (4, X, Y, Z), with z upward.

    Raises:
        ValueError: The source cannot be read, is too large or fits both array layouts, or no cell of the result would
            be alive.
    """
    array = _resolve_model(source) if isinstance(source, str | os.PathLike) else np.asarray(source)
    if array.dtype == bool and array.ndim == 3 and array.size:
        volume = _premultiply(array[_find_model_bounds(array)][..., None] * np.array(_MASK_COLOR, np.uint8))
    elif is_premultiplied(check_color_array(array, 3), 3):
        # A loaded or stored target, which `size` can have enlarged past MAX_VOXELS. The grid's limits apply to it.
        volume = array[:, *_find_bounds(array[ALPHA])].astype(np.float32)
    else:
        alpha = array[..., ALPHA] if array.shape[3] == 4 else np.broadcast_to(True, array.shape[:3])
        volume = _premultiply(array[_find_model_bounds(alpha)])
    if size is not None:
        volume = _resize_volume(volume, check_int("the target's size", size, 1, MAX_SIDE))
    if not (volume[ALPHA] > LIFE_THRESHOLD).any():
        raise ValueError(f"the target is empty: none of it has an alpha above {LIFE_THRESHOLD}")
    return np.ascontiguousarray(volume)


def _resolve_model(name: str | os.PathLike[str]) -> NDArray[np.uint8]:
    if name == "turtle":
        return _make_turtle()
    path = Path(name).expanduser()
    if not path.exists():
        raise MissingFileError(f"`target` must be an existing file or 'turtle', got {str(name)!r}")
    return read_vox(path)


def _find_bounds(alpha: np.ndarray) -> tuple[slice, ...]:
    """Return the bounding box of the nonzero entries of `alpha` (X, Y, Z), or one voxel if there are none."""
    indices = [np.flatnonzero(alpha.any(other_axes)) for other_axes in ((1, 2), (0, 2), (0, 1))]
    return tuple(slice(index[0], index[-1] + 1) if len(index) else slice(0, 1) for index in indices)


def _find_model_bounds(alpha: np.ndarray) -> tuple[slice, ...]:
    """Return `_find_bounds(alpha)`, if the model is within the limits that also apply to a .vox file."""
    bounds = _find_bounds(alpha)
    cropped = alpha[bounds]
    if max(cropped.shape) > MAX_SIDE:
        raise ValueError(f"the target spans {cropped.shape} voxels, and the limit is {MAX_SIDE} on a side")
    if (voxel_count := np.count_nonzero(cropped)) > MAX_VOXELS:
        raise ValueError(f"the target has {voxel_count:,} voxels, and the limit is {MAX_VOXELS:,}")
    return bounds


def _premultiply(array: np.ndarray) -> Grids:
    """Convert (X, Y, Z, 3 or 4) with straight alpha to premultiplied (4, X, Y, Z)."""
    volume = np.ones((4, *array.shape[:3]), np.float32)
    volume[: array.shape[3]] = np.moveaxis(array, 3, 0) / np.float32(get_max_level(array))
    volume[:ALPHA] *= volume[ALPHA]
    return volume


def _resize_volume(volume: Grids, size: int) -> Grids:
    """Resample `volume` with a box filter, so that its longest side is `size`."""
    longest = max(volume.shape[1:])
    if size == longest:
        return volume
    for axis, old_size in enumerate(volume.shape[1:], 1):
        new_size = max(1, round(old_size * size / longest))
        edges = np.linspace(0, old_size, new_size + 1)[:, None]
        starts = np.arange(old_size)
        overlaps = (np.minimum(edges[1:], starts + 1) - np.maximum(edges[:-1], starts)).clip(0)
        volume = np.moveaxis(np.tensordot(overlaps * new_size / old_size, volume, (1, axis)), 0, axis)
    return volume.clip(0, 1).astype(np.float32)


def _make_turtle() -> NDArray[np.uint8]:
    """Return the target of NCA/Regenerate3D-v0. Any change to it would change that id's results."""
    spatial_shape = 16, 12, 9
    x, y, z = np.indices(spatial_shape)
    model = np.zeros((*spatial_shape, 4), np.uint8)

    def make_ellipsoid(center: tuple[float, float, float], radii: tuple[float, float, float]) -> BoolArray:
        offsets = [(axis - c) / radius for axis, c, radius in zip((x, y, z), center, radii, strict=True)]
        return offsets[0] ** 2 + offsets[1] ** 2 + offsets[2] ** 2 <= 1

    def fill(mask: BoolArray, color: str) -> None:
        model[mask] = list(bytes.fromhex(f"{color}ff"))

    for foot_x in (3.5, 9.5):
        for foot_y in (1.5, 9.5):
            fill(make_ellipsoid((foot_x, foot_y, 0.5), (1.9, 1.9, 2.7)), "f4a63c")
    fill(make_ellipsoid((1, 5.5, 2), (2.1, 1.1, 0.9)), "f4a63c")  # The tail.
    fill(make_ellipsoid((11.5, 5.5, 3.5), (2, 1.7, 1.7)), "f4a63c")  # The neck.
    head = make_ellipsoid((13.5, 5.5, 5), (2.2, 2.3, 2.3))
    fill(head, "ffc93c")
    fill(head & (x >= 14) & (z == 6) & (abs(y - 5.5) == 1.5), "22223b")  # The eyes.

    shell = make_ellipsoid((6.5, 5.5, 2.5), (5.6, 5.2, 6.1)) & (z >= 2)
    fill(shell, "1b9e77")
    fill(shell & (z == 2), "f7e8b0")
    fill(shell & (z == 3), "0f5e63")
    for spot in ((6.5, 5.5, 8), (4.5, 2, 5.5), (8.5, 2, 5.5), (4.5, 9, 5.5), (8.5, 9, 5.5), (2, 5.5, 5.5)):
        fill(shell & make_ellipsoid(spot, (1.6, 1.6, 1.6)), "a6e35c")
    fill(make_ellipsoid((6.5, 5.5, 4.5), (1.8, 1.8, 1.8)), "e4572e")  # The heart, visible only after damage.
    return model
