"""Tissue layouts: 2-D integer maps that hold each cell's region index, or a negative code."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nca_envs.checks import check_choice, check_int

EMPTY = -1  # No cell.
RELAY = -2  # A cell that does not vote.
SENSE = -3  # A sensor cell, which does not vote. If a layout has any, only they receive the observation.
MAX_CELLS = 65_536
Layout = NDArray[np.int64]

_NOOP, _LEFT, _MAIN, _RIGHT = range(4)  # LunarLander's actions.


def make_layout(layout: str | ArrayLike, regions: int, region_size: int) -> Layout:
    """Return the validated map for `layout`, which is a key of NAMED_LAYOUTS or a custom map.

    Args:
        layout: the name or the map.
        regions: the number of regions that the action space needs.
        region_size: the side length of each region. It is ignored for a custom map.
    """
    if not isinstance(layout, str):
        return _check_layout(layout, regions)
    size = check_int("region_size", region_size, 1, math.isqrt(MAX_CELLS // regions))
    return _check_layout(NAMED_LAYOUTS[check_choice("layout", layout, NAMED_LAYOUTS)](regions, size), regions)


def _make_grid(regions: int, size: int) -> Layout:
    """Return square regions, arranged in rows."""
    column_count = math.ceil(math.sqrt(regions))
    blocks = np.arange(math.ceil(regions / column_count) * column_count).reshape(-1, column_count)
    return np.where(blocks < regions, blocks, EMPTY).repeat(size, 0).repeat(size, 1)


def _make_t(regions: int, size: int) -> Layout:
    """Return the lander's T: side engines at the top corners, and the main engine between two noop strips below."""
    if regions != 4:
        raise ValueError(f"layout='t' requires the lander's 4 regions, got an action space with {regions}; use 'grid'")
    layout = np.full((2 * size, 3 * size), EMPTY)
    layout[:size, :size] = _LEFT
    layout[:size, 2 * size :] = _RIGHT
    layout[size:, size - size // 2 : 3 * size - size // 2] = _NOOP
    layout[size:, size : 2 * size] = _MAIN
    return layout


def _make_interleaved(regions: int, size: int) -> Layout:
    """Return as many cells as `_make_grid`, with each region spread evenly so that no disc covers a whole one."""
    return np.tile(_make_grid(regions, 1), (size, size))


def _make_far(regions: int, size: int) -> Layout:
    """Return `size` rows of sensor cells, `size` rows of relay cells, and `_make_grid` below them."""
    voters = _make_grid(regions, size)
    band_shape = (size, voters.shape[1])
    return np.vstack([np.full(band_shape, SENSE), np.full(band_shape, RELAY), voters])


NAMED_LAYOUTS = {"grid": _make_grid, "t": _make_t, "interleaved": _make_interleaved, "far": _make_far}


def _check_layout(values: ArrayLike, regions: int) -> Layout:
    layout = np.asarray(values)
    if layout.ndim != 2 or layout.dtype.kind not in "iu":
        raise ValueError(
            f"`layout` must be {', '.join(map(repr, NAMED_LAYOUTS))} or a 2-D integer array, "
            f"got {layout.dtype} of shape {layout.shape}"
        )
    check_int("the number of cells in layout", int((layout != EMPTY).sum()), 1, MAX_CELLS)
    region_indices = np.setdiff1d(layout, [EMPTY, RELAY, SENSE]).tolist()
    if region_indices != list(range(regions)):
        raise ValueError(
            f"`layout` must contain each region from 0 to {regions - 1}, and otherwise only {EMPTY} (no cell), "
            f"{RELAY} (relay) and {SENSE} (sensor), got regions {region_indices}"
        )
    return layout.astype(np.int64)
