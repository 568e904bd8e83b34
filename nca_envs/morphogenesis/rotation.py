"""Rotation of images and points about a cell, and the rotation-invariant objective.

Angles are in degrees, counterclockwise as the grid is drawn.
"""

import sys
from collections.abc import Sequence

import numpy as np

from ..grid.objective import SquaredError
from ..interfaces import Array, Float64Array, Grids

# The number of angles that `AnyRotation` searches.
_ANGLE_COUNT = 128
_RING_SPACING = 0.5


def rotate_offsets(offsets: Float64Array, angle: float) -> Float64Array:
    """Rotate (row, column) `offsets` of shape (2, ...) by `angle`."""
    cosine, sine = np.round([np.cos(np.radians(angle)), np.sin(np.radians(angle))], 12)  # Right angles are exact.
    rows, cols = offsets
    return np.stack([cosine * rows - sine * cols, sine * rows + cosine * cols])


def rotate_image(image: Grids, angle: float, center: Sequence[float]) -> Grids:
    """Rotate `image` (C, H, W) about `center`, with bilinear interpolation."""
    origin = np.reshape(center, (2, 1, 1))
    return _sample_bilinear(image, origin + rotate_offsets(np.indices(image.shape[1:]) - origin, -angle))


def check_rotation_fits(target: Grids, center: Sequence[int]) -> None:
    """Raise a ValueError if a rotation about `center` can move part of `target` outside the grid."""
    radius = np.linalg.norm(np.argwhere(target.any(0)) - center, axis=1).max()
    max_radius = min(min(index, side - 1 - index) for index, side in zip(center, target.shape[1:], strict=True))
    if radius > max_radius:
        min_size = max(target.shape[1:]) + 2 * int(np.ceil(radius - max_radius))
        raise ValueError(f"`grid_size` must be at least {min_size} to rotate the target, got {target.shape[1:]}")


class AnyRotation(SquaredError):
    """The squared error from the target, after rotating the target to the best-fitting angle.

    Args:
        centre: the row and column of the center of rotation. By default, the grid's middle cell.
        mirror: also allow the target's mirror image, which an isotropic rule cannot distinguish from the target.
    """

    def __init__(self, centre: Sequence[float] | None = None, *, mirror: bool = True) -> None:
        self.centre = centre
        self.mirror = mirror

    def cell_errors(self, grids: Array, targets: Array) -> Array:
        if grids.ndim != 4:
            raise ValueError(f"`grids` must have shape (B, C, H, W) for AnyRotation, got {tuple(grids.shape)}")
        visible = grids[:, : targets.shape[1]]
        fitted = np.stack([self.fitted(*pair) for pair in zip(_to_numpy(visible), _to_numpy(targets), strict=True)])
        return super().cell_errors(grids, fitted if isinstance(grids, np.ndarray) else _to_tensor_like(targets, fitted))

    def fitted(self, picture: Grids, target: Grids) -> Grids:
        """Return the rotation, and possibly reflection, of `target` that best matches `picture`."""
        if not picture.any():
            return target
        center = [side // 2 for side in target.shape[1:]] if self.centre is None else self.centre
        candidates = [target, _mirror_image(target, center)] if self.mirror else [target]
        # In polar coordinates a rotation is a shift, so one FFT gives the cross-correlation at every angle.
        radii = np.arange(0, max(target.shape[1:]) / 2, _RING_SPACING)
        angles = np.arange(_ANGLE_COUNT) * 2 * np.pi / _ANGLE_COUNT
        rings = np.reshape(center, (2, 1, 1)) + radii[:, None] * np.stack([-np.sin(angles), np.cos(angles)])[:, None]
        spectrum, *candidate_spectra = np.fft.rfft(_sample_bilinear(np.stack([picture, *candidates]), rings))
        overlaps = np.fft.irfft((spectrum * np.conj(candidate_spectra) * radii[:, None]).sum((1, 2)))
        candidate_index, angle_index = np.unravel_index(overlaps.argmax(), overlaps.shape)
        return rotate_image(candidates[candidate_index], 360 * int(angle_index) / _ANGLE_COUNT, center)


def _mirror_image(image: Grids, center: Sequence[float]) -> Grids:
    rows, cols = np.indices(image.shape[1:])
    return _sample_bilinear(image, np.stack([rows, 2 * center[1] - cols]))


def _sample_bilinear(images: Grids, points: Float64Array) -> Grids:
    """Interpolate `images` (..., H, W) at `points` (2, *shape), with zero padding."""
    height, width = images.shape[-2:]
    padded = np.pad(images, [*[(0, 0)] * (images.ndim - 2), (1, 2), (1, 2)])
    flat = padded.reshape(*images.shape[:-2], -1)
    row, row_weight = np.divmod(points[0].clip(-1, height) + 1, 1)
    col, col_weight = np.divmod(points[1].clip(-1, width) + 1, 1)
    corner = (row * (width + 3) + col).astype(np.intp)
    row_weight, col_weight = row_weight.astype(np.float32), col_weight.astype(np.float32)
    upper = flat.take(corner, -1) * (1 - col_weight) + flat.take(corner + 1, -1) * col_weight
    lower = flat.take(corner + width + 3, -1) * (1 - col_weight) + flat.take(corner + width + 4, -1) * col_weight
    return (upper * (1 - row_weight) + lower * row_weight).astype(np.float32)


def _to_numpy(values: Array) -> Grids:
    """Detach a tensor, because the choice of angle is not differentiable."""
    return values if isinstance(values, np.ndarray) else values.detach().cpu().numpy()


def _to_tensor_like(tensor: Array, values: Grids) -> Array:
    return sys.modules["torch"].from_numpy(values).to(tensor)
