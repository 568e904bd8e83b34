"""The spatial parts of the substrate envs' vector and image observations."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..jit import compiled
from .genome import Float32Array, Int32Array, Labels
from .networks import wrap_index
from .world import Substrate

Images = NDArray[np.uint8]
WHITE = 255
# The number of maps (in a vector) or planes (in an image) that describe the cells.
CELL_MAP_COUNT = 2


@compiled
def _fill_zone_maps(maps: Float32Array, rows: Int32Array, labels: Labels, genome_count: int) -> None:
    """Fill `maps` (2, zones, zones) for one world, as `compute_zone_maps` describes."""
    height, width = rows.shape
    zones = maps.shape[1]
    last_zone = np.full(genome_count, -1, np.int32)
    for zone in range(zones * zones):
        down, across = divmod(zone, zones)
        top, bottom = height * down // zones, height * (down + 1) // zones
        left, right = width * across // zones, width * (across + 1) // zones
        alive = 0
        distinct = 0
        last_zone[0] = zone  # Dead cells map to row 0, which must not count as a genome.
        for row in range(top, bottom):
            for col in range(left, right):
                is_alive = labels[np.uint32(row), np.uint32(col)] != 0
                genome = np.uint32(rows[np.uint32(row), np.uint32(col)] * is_alive)
                alive += is_alive
                distinct += last_zone[genome] != zone
                last_zone[genome] = zone
        area = (bottom - top) * (right - left)
        maps[0, down, across] = alive / area
        maps[1, down, across] = distinct / area


def compute_zone_maps(worlds: Sequence[Substrate], zones: int) -> Float32Array:
    """Return (B, 2, zones, zones): the counts of living cells and of their distinct genomes, over the zone's area."""
    maps = np.empty((len(worlds), CELL_MAP_COUNT, zones, zones), np.float32)
    for world_maps, world in zip(maps, worlds, strict=True):
        _fill_zone_maps(world_maps, world.cells.rows, world.cells.labels, len(world.table))
    return maps


def compute_zone_fractions(masks: NDArray[np.bool_], zones: int) -> NDArray[np.float64]:
    """Return (B, zones, zones): the mean of `masks` (B, H, H) over each zone."""
    edges = masks.shape[-1] * np.arange(zones + 1) // zones
    counts = np.add.reduceat(np.add.reduceat(masks, edges[:-1], 1, np.int32), edges[:-1], 2)
    return counts / np.outer(np.diff(edges), np.diff(edges))


@compiled
def _fill_cell_planes(planes: Images, rows: Int32Array, labels: Labels) -> None:
    height, width = rows.shape
    for row in range(height):
        for col in range(width):
            different_count = 0
            for down, across in ((-1, 0), (1, 0), (0, -1), (0, 1)):
                other = wrap_index(row + down, height), wrap_index(col + across, width)
                different_count += (labels[other] != 0) & (rows[other] != rows[row, col])
            planes[0, row, col] = labels[row, col] * WHITE // 10
            planes[1, row, col] = (labels[row, col] != 0) * different_count * WHITE // 4


def compute_cell_planes(worlds: Sequence[Substrate]) -> Images:
    """Return (B, 2, H, W): each living cell's label, and its count of living 4-neighbors with a different genome."""
    planes = np.empty((len(worlds), CELL_MAP_COUNT, *worlds[0].shape), np.uint8)
    for world_planes, world in zip(planes, worlds, strict=True):
        _fill_cell_planes(world_planes, world.cells.rows, world.cells.labels)
    return planes
