"""The texture score: how far a grid's statistics are from an image's, in units of the spread between its crops."""

import math

import numpy as np

from ..grid.objective import Objective
from ..interfaces import BoolArray, Float64Array, Grids, IndexArray, Metrics
from .statistics import WINDOW_SIZE, compute_statistics

FAILURE_SCORE = 0.5
_CROP_COUNT = 256
_NOISE_COUNT = 16
# The fraction of the image's crops whose error is 0.
_CROP_QUANTILE = 0.95
# The score is undefined if noise or an empty grid is within this error of the image.
_MIN_BASELINE_ERROR = 0.1


class TextureObjective(Objective):
    """Compares the first three channels, clipped to [0, 1], with the RGB `image` (3, H, W). It ignores `targets`.

    Each statistic of a 48×48 window is standardized by its mean and spread over crops of the image. The window's
    distance is the largest root mean square of a group of them: the colors, or one of four scales. Its error is the
    fraction by which that exceeds the distance within which 95% of the crops lie. A grid's error is the mean over
    windows that cover it. The score is 1 ÷ (1 + error), rescaled so that uniform noise gives 0, and is at least 0.

    It takes NumPy arrays only, and has no gradient.
    """

    def __init__(self, image: Grids) -> None:
        if image.ndim != 3 or len(image) != 3 or min(image.shape[1:]) < WINDOW_SIZE:
            raise ValueError(
                f"`image` must have shape (3, H, W) with sides of {WINDOW_SIZE} or more, got {image.shape}"
            )
        if not np.ptp(image, axis=(1, 2)).any():
            raise ValueError(f"`target` must have more than one color, got only RGB {image[:, 0, 0].round(3).tolist()}")
        rng = np.random.default_rng(0)
        corners = rng.integers(np.subtract(image.shape[1:], WINDOW_SIZE - 1), size=(_CROP_COUNT, 2))
        crops = np.array([image[:, y : y + WINDOW_SIZE, x : x + WINDOW_SIZE] for y, x in corners], np.float32)
        groups = compute_statistics(crops)
        self._means = [group.mean(0) for group in groups]
        self._spreads = [np.sqrt(group.var(0) + 1) for group in groups]
        self._crop_distance = max(1.0, float(np.quantile(self._compute_distances(groups), _CROP_QUANTILE)))

        noise = rng.random((_NOISE_COUNT, 3, WINDOW_SIZE, WINDOW_SIZE), np.float32)
        self._noise_error = self._compute_errors(noise).min()
        empty_error = self._compute_errors(np.zeros_like(noise[:1]))[0]
        for name, error in (("the starting noise", self._noise_error), ("a black grid", empty_error)):
            if error < _MIN_BASELINE_ERROR:
                raise ValueError(
                    f"`target` must be distinguishable from {name}, got an image whose crops differ as much from each "
                    "other; crop it to a region of uniform texture"
                )

    def errors(self, grids: Grids, targets: Grids) -> Float64Array:
        if not isinstance(grids, np.ndarray):
            raise ValueError("the texture score has no gradient: train with the recipe 'texture', or set `loss`")
        return self._compute_errors(grids)

    def figures(self, grids: Grids, targets: Grids) -> Metrics:
        errors = self.errors(grids, targets)
        return {"score": ((1 - errors / self._noise_error) / (1 + errors)).clip(min=0)}

    def get_failure_mask(self, grids: Grids, targets: Grids) -> BoolArray:
        """Return the mask (B,) of the grids that score below 0.5."""
        return self.figures(grids, targets)["score"] < FAILURE_SCORE

    def _compute_errors(self, grids: Grids) -> Float64Array:
        distances = self._compute_distances(compute_statistics(_extract_windows(grids)))
        return (distances / self._crop_distance - 1).clip(min=0).reshape(len(grids), -1).mean(1)

    def _compute_distances(self, groups: list[Float64Array]) -> Float64Array:
        terms = zip(groups, self._means, self._spreads, strict=True)
        return np.sqrt(np.max([np.square((group - mean) / spread).mean(1) for group, mean, spread in terms], 0))


def _extract_windows(grids: Grids) -> Grids:
    """Return the clipped RGB windows that cover each grid, (B · windows per grid, 3, 48, 48)."""
    colors = grids[:, :3].clip(0, 1).astype(np.float32, copy=False)
    rows, columns = map(_get_window_indices, grids.shape[2:])
    windows = colors.take(rows, 2).take(columns, 4).transpose(0, 2, 4, 1, 3, 5)
    return np.ascontiguousarray(windows).reshape(-1, 3, WINDOW_SIZE, WINDOW_SIZE)


def _get_window_indices(side: int) -> IndexArray:
    """Return the indices (count, 48) of evenly spaced windows along an axis. A shorter axis wraps around."""
    count = math.ceil(side / WINDOW_SIZE)
    starts = np.arange(count) * (side - WINDOW_SIZE) // max(count - 1, 1)
    return (starts[:, None] + np.arange(WINDOW_SIZE)) % side
