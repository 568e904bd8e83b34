"""The recovery of a world from damage."""

import copy
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from ...checks import check_int
from .. import diversity
from ..genealogy import Genealogy
from ..world import Substrate

# For each metric, such as "hole alive", the time series of the "wounded" copy and of the "control".
Series = dict[str, dict[str, list[float]]]


class Recovery(TypedDict):
    """The result of `wound_recovery`. The "hole" is the damaged disc."""

    recovery_time: dict[str, int | None]
    """For each metric, the first generation at which the copies' difference is 10% of its initial value, or None."""
    refill: dict[str, float]
    """The ancestry of the cells finally alive in the hole, traced to the cells present at the time of damage."""
    series: Series
    """The living fraction and the phenotype entropy (`gep`) of the hole and of the world, from the damage on."""


def wound_recovery(world: Substrate, row: float, col: float, radius: float, generations: int) -> Recovery:
    """Damage a copy of `world` and compare it with an undamaged copy over time. `world` is not modified.

    Args:
        world: the world to copy.
        row, col, radius: the damage disc.
        generations: the number of generations to run both copies for.

    Raises:
        ValueError: if the disc covers no cell.
    """
    damage_mask = world.disc(row, col, radius)
    if not damage_mask.any():
        raise ValueError(f"`radius` must be large enough to cover a cell at ({row}, {col}), got {radius}")
    control = _copy_without_genealogy(world)
    wounded = _copy_without_genealogy(world)
    wounded.wound(row, col, radius)
    tree = Genealogy.founded(wounded.cells.rows, wounded.generation)
    wounded.genealogy = tree
    rim_distances = world.distances(row, col).ravel()[tree["place"]] - radius

    series: Series = {}
    prune_threshold = 4 * world.size
    for generation in range(check_int("generations", generations, 1, 10**7) + 1):
        for name, twin in (("wounded", wounded), ("control", control)):
            if generation:
                twin.step()
            for metric, value in _measure_regions(twin, damage_mask).items():
                series.setdefault(metric, {}).setdefault(name, []).append(value)
        if tree.count > prune_threshold:
            tree.prune()
            prune_threshold = max(prune_threshold, 2 * tree.count)

    times = {name: _find_recovery_time(np.subtract(pair["control"], pair["wounded"])) for name, pair in series.items()}
    refill = _summarize_refill(tree, tree.cells[damage_mask & wounded.alive], rim_distances)
    return {"recovery_time": times, "refill": refill, "series": series}


def _copy_without_genealogy(world: Substrate) -> Substrate:
    return copy.deepcopy(world, memo={id(world.genealogy): None})


def _measure_regions(world: Substrate, damage_mask: NDArray[np.bool_]) -> dict[str, float]:
    metrics = {}
    for region, labels in (("hole", world.cells.labels[damage_mask]), ("world", world.cells.labels)):
        counts = diversity.count_labels(labels)
        metrics[f"{region} alive"] = float(1 - counts[0] / labels.size)
        metrics[f"{region} gep"] = diversity.compute_entropy(counts, world.lowest_label)
    return metrics


def _summarize_refill(
    tree: Genealogy, nodes: NDArray[np.int32], rim_distances: NDArray[np.float64]
) -> dict[str, float]:
    """Summarize the ancestry of `nodes`, which belong to the living cells in the damaged disc."""
    ancestors = tree["founder"][nodes]
    refill: dict[str, float] = {"cells": len(nodes), "ancestors": diversity.count_distinct(ancestors)}
    if len(nodes):
        refill["largest_share"] = float(np.bincount(ancestors).max() / len(nodes))
        refill["median_distance_from_rim"] = float(np.median(rim_distances[ancestors]))
        refill["new_genotypes_share"] = float((tree["genotype"][nodes] >= len(rim_distances)).mean())
    return refill


def _find_recovery_time(gaps: NDArray[np.float64]) -> int | None:
    closed = np.flatnonzero(gaps * np.sign(gaps[0]) <= 0.1 * abs(gaps[0]))
    return int(closed[0]) if len(closed) else None
