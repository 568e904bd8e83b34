"""Sensor masks, which select the observation features that each cell receives."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nca_envs.checks import check_choice, check_float, check_int

from .layout import EMPTY, SENSE, Layout

_MAX_MASK_SIZE = 2**24


def is_tagged(sensors: float | str | ArrayLike | None) -> bool:
    """Return whether cells receive different features, and therefore also a tag that identifies them."""
    return isinstance(sensors, str) or np.ndim(sensors) == 3  # type: ignore[arg-type]


def make_sensor_mask(
    sensors: float | str | ArrayLike | None, layout: Layout, feature_count: int, rng: np.random.Generator
) -> NDArray[np.bool_] | None:
    """Return the mask of the features that each cell receives.

    Args:
        sensors: as in `TissueSettings`.
        layout: the map of regions.
        feature_count: the length of the observation.
        rng: samples the cells for a fraction, and the features for "scattered".

    Returns:
        (N, feature_count) for tagged sensors, and otherwise (N, 1). None if every cell receives every feature.
    """
    is_sensor = layout[layout != EMPTY] == SENSE
    if sensors is None:
        return is_sensor[:, None] if is_sensor.any() else None
    eligible = np.flatnonzero(is_sensor) if is_sensor.any() else np.arange(len(is_sensor))
    if is_tagged(sensors):
        check_int("cells × features with tagged sensors", len(is_sensor) * feature_count, 1, _MAX_MASK_SIZE)

    if isinstance(sensors, str):
        check_choice("sensors, if a string,", sensors, ("scattered",))
        mask = np.zeros((len(is_sensor), feature_count), bool)
        mask[eligible, _assign_features(feature_count, len(eligible), rng)] = True
    elif np.ndim(sensors) == 0:
        fraction = check_float("sensors", sensors, 0, 1, above=True)
        mask = np.zeros((len(is_sensor), 1), bool)
        mask[eligible, 0] = rng.permutation(len(eligible)) < fraction * len(eligible)
    elif np.shape(sensors) in (layout.shape, (*layout.shape, feature_count)):
        mask = np.asarray(sensors, bool)[layout != EMPTY].reshape(len(is_sensor), -1)
    else:
        raise ValueError(
            f"`sensors` must be 'scattered', a fraction, or an array of shape {layout.shape} or "
            f"{(*layout.shape, feature_count)}, got shape {np.shape(sensors)}"
        )
    if not mask.any():
        raise ValueError("`sensors` must select at least one cell to receive the observation, got none")
    return mask


def _assign_features(feature_count: int, cell_count: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """Return a random feature index per cell, such that the features' counts differ by at most 1."""
    if cell_count < feature_count:
        raise ValueError(
            f"sensors='scattered' requires at least one sensor cell per feature ({feature_count}), got {cell_count}; "
            "increase `region_size`, or pass an array with several features per cell"
        )
    return rng.permutation(cell_count) % feature_count
