"""Edge tables. Cells are indexed in row-major order, and row i of a table lists the source cells of cell i."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from nca_envs.checks import check_choice, check_int

from ..kernels.attention import NO_EDGE
from .layout import EMPTY, SENSE, Layout

EdgeTable = NDArray[np.int32]

DEFAULT_EDGES = 6
MAX_EDGES = 256
_NAMED_WIRINGS = (False, True, "patch", "scale-free", "random", "learned")
_ZIPF_EXPONENT = 2.0


def make_local_table(layout: Layout, neighbourhood: int) -> EdgeTable:
    """Return each cell's 8 or 24 neighbors. A missing one has the cell count as its index, and sends zeros."""
    radius = check_choice("neighbourhood", neighbourhood, (3, 5)) // 2
    present = layout != EMPTY
    cells = int(present.sum())
    indices = np.pad(
        np.where(present, present.cumsum().reshape(layout.shape) - 1, cells), radius, constant_values=cells
    )
    windows = sliding_window_view(indices, (neighbourhood, neighbourhood))[present].reshape(cells, -1)
    return np.ascontiguousarray(np.delete(windows, neighbourhood**2 // 2, 1), np.int32)


def make_long_range_table(wiring: str | ArrayLike, layout: Layout, edges: int, rng: np.random.Generator) -> EdgeTable:
    """Return each cell's long-range source cells, padded with NO_EDGE.

    Args:
        wiring: "patch", "scale-free", "random", or a list of (target, source) cell indices.
        layout: the map of regions.
        edges: the maximum number of sources per cell in a named wiring.
        rng: samples the named wirings.
    """
    cells = int((layout != EMPTY).sum())
    if not isinstance(wiring, str):
        return _make_table_from_pairs(wiring, cells)
    table = np.full((cells, check_int("edges", edges, 1, MAX_EDGES)), NO_EDGE, np.int32)
    if check_choice("long_range", wiring, _NAMED_WIRINGS) == "patch":
        patches = _find_central_patches(layout)
        for patch in patches:
            others = np.array([cell for other in patches if other is not patch for cell in other], int)
            count = min(edges, len(others))
            for cell in patch:
                table[cell, :count] = rng.choice(others, count, replace=False)
    else:
        degrees = rng.zipf(_ZIPF_EXPONENT, cells) if wiring == "scale-free" else np.full(cells, edges)
        for cell, count in enumerate(degrees.clip(max=min(edges, cells - 1))):
            # Offsets start at the next cell, which excludes self-edges.
            table[cell, :count] = (cell + 1 + rng.choice(cells - 1, count, replace=False)) % cells
    return table


def _find_central_patches(layout: Layout) -> list[NDArray[np.intp]]:
    """Return the nine cells nearest to the center of each region, and to that of any sensor cells.

    With three or more regions, region 0 (the no-op) has no patch.
    """
    coordinates = np.argwhere(layout != EMPTY)
    regions = layout[layout != EMPTY]
    first_region = 1 if regions.max() >= 2 else 0
    sensor_regions = [SENSE] if SENSE in regions else []
    patches = []
    for region in [*range(first_region, regions.max() + 1), *sensor_regions]:
        members = np.flatnonzero(regions == region)
        distance = np.abs(coordinates[members] - np.floor(coordinates[members].mean(0))).max(1)
        patches.append(members[np.argsort(distance, kind="stable")[:9]])
    return patches


def _make_table_from_pairs(pairs: ArrayLike, cells: int) -> EdgeTable:
    edges = np.asarray(pairs)
    if edges.ndim != 2 or edges.shape[1] != 2 or edges.dtype.kind not in "iu":
        names = ", ".join(map(repr, _NAMED_WIRINGS))
        raise ValueError(f"`long_range` must be {names} or (target, source) pairs, got {pairs!r:.80}")
    for end in (edges.min(), edges.max()):
        check_int("a cell index in long_range", int(end), 0, cells - 1)
    targets, sources = np.unique(edges, axis=0).T
    # An edge's slot is its rank among its target's edges.
    slots = np.arange(len(targets)) - np.searchsorted(targets, targets)
    width = check_int("the number of long-range edges of one cell", int(slots.max()) + 1, 1, MAX_EDGES)
    table = np.full((cells, width), NO_EDGE, np.int32)
    table[targets, slots] = sources
    return table
