"""Clade frequencies over time, as the bands of a Muller plot."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..jit import compiled
from .genealogy import Genealogy, Nodes
from .kernel import NO_INDEX
from .world import Substrate

_CENSUS_SAMPLE_SIZE = 2000
# A clade's id, and the band's fraction of the living cells at each census.
Band = tuple[int, NDArray[np.float64]]


class Census(NamedTuple):
    """A sample of the living cells in one generation."""

    generation: int
    alive: int
    ids: Nodes  # The node ids of evenly spaced living cells.


def take_census(world: Substrate) -> Census:
    """Return the census of a world that has a genealogy."""
    ids = require_genealogy(world)["id"][sample_living_nodes(world, _CENSUS_SAMPLE_SIZE)]
    return Census(world.generation, int(np.count_nonzero(world.cells.labels)), ids)


def sample_living_nodes(world: Substrate, max_count: int) -> Nodes:
    """Return the node positions of at most `max_count` evenly spaced living cells."""
    living = require_genealogy(world).cells[world.cells.labels != 0]
    indices = np.linspace(0, len(living), min(len(living), max_count), endpoint=False).astype(int)
    return living[indices].astype(np.int64)


def require_genealogy(world: Substrate) -> Genealogy:
    """Return the world's genealogy. Raise a ValueError if it has none."""
    if world.genealogy is None:
        raise ValueError("`world` must be created with genealogy=True, got a world without a genealogy")
    return world.genealogy


@compiled
def _assign_clades(parents: Nodes, weights: NDArray[np.float64], min_weight: float) -> Nodes:
    """Return each node's clade head. From the leaves up, a node becomes a head once it accumulates `min_weight`."""
    heads = np.full(len(parents), NO_INDEX, np.int64)
    for node in range(len(parents) - 1, -1, -1):
        if weights[node] >= min_weight:
            heads[node] = node
        elif parents[node] != NO_INDEX:
            weights[parents[node]] += weights[node]
    for node in range(len(parents)):
        if heads[node] == NO_INDEX and parents[node] != NO_INDEX:
            heads[node] = heads[parents[node]]
    return heads


def compute_muller_bands(tree: Genealogy, censuses: list[Census], clades: int = 40) -> list[Band]:
    """Return the bands of a Muller plot with about `clades` clades, ordered from bottom to top.

    A clade is identified by its head's id, and −1 merges those too small to show. Each clade has two bands of half its
    fraction, with its descendants' bands between them.
    """
    samples = [tree.positions(sample.ids) for sample in censuses]
    sizes = np.array([len(sample) for sample in samples])
    # For each sampled cell: its node, its census index, and the fraction of that census that it represents.
    nodes = np.concatenate(samples)
    times = np.repeat(np.arange(len(samples)), sizes)
    weights = 1 / sizes[times]

    heads = _assign_clades(tree["parent"], np.bincount(nodes, weights, tree.count).astype(float), len(samples) / clades)
    clade_heads = np.union1d(heads, [NO_INDEX])  # NO_INDEX sorts first.
    fractions = np.zeros((len(clade_heads), len(samples)))
    np.add.at(fractions, (np.searchsorted(clade_heads, heads[nodes]), times), weights)
    parent_heads = np.append(heads, NO_INDEX)[tree["parent"][clade_heads[1:]]]

    def build_bands(index: int) -> list[Band]:
        clade = NO_INDEX if index == 0 else int(tree["id"][clade_heads[index]])
        half = (clade, fractions[index] / 2)
        children = np.flatnonzero(parent_heads == clade_heads[index]) + 1
        inner = [band for child in children.tolist() for band in build_bands(child)]
        return [half, *inner, half]

    return build_bands(0)
