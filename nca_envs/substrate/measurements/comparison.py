"""Similarity metrics for two worlds."""

from typing import NamedTuple

import numpy as np

from .. import diversity
from ..world import Substrate


def compare(first: Substrate, second: Substrate) -> dict[str, float | None]:
    """Return the similarity of two worlds in phenotype and genotype. A metric that does not apply is None.

    - phenotype_overlap: the overlap of their label distributions, from 0 to 1; `living_…` excludes dead cells.
    - same_label: the fraction of positions with the same label, if the shapes are equal.
    - shared_genomes: the Jaccard index of their sets of living genomes.
    - genome_distance: the distance between their mean living genomes; `genome_spread` is that within them.
    """
    counts = np.array([diversity.count_labels(world.cells.labels) for world in (first, second)])
    same_shape = first.shape == second.shape
    result: dict[str, float | None] = {
        "phenotype_overlap": _compute_overlap(counts),
        "same_label": float((first.cells.labels == second.cells.labels).mean()) if same_shape else None,
    }
    if not (first.alive.any() and second.alive.any()):
        undefined_keys = ("living_phenotype_overlap", "shared_genomes", "genome_distance", "genome_spread")
        return result | dict.fromkeys(undefined_keys)
    result["living_phenotype_overlap"] = _compute_overlap(counts[:, 1:])
    if (first.layout.hidden, first.layout.channels) != (second.layout.hidden, second.layout.channels):
        return result | {"shared_genomes": 0.0, "genome_distance": None, "genome_spread": None}
    pool_a, pool_b = _summarize_genomes(first), _summarize_genomes(second)
    return result | {
        "shared_genomes": len(pool_a.genomes & pool_b.genomes) / len(pool_a.genomes | pool_b.genomes),
        "genome_distance": float(np.linalg.norm(pool_a.mean - pool_b.mean)),
        "genome_spread": float(np.sqrt((pool_a.variance + pool_b.variance) / 2)),
    }


def _compute_overlap(counts: np.ndarray) -> float:
    fractions = counts / counts.sum(1, keepdims=True)
    return float(fractions.min(0).sum())


class _GenomeSummary(NamedTuple):
    genomes: set[bytes]
    mean: np.ndarray
    variance: float  # Summed over the genes.


def _summarize_genomes(world: Substrate) -> _GenomeSummary:
    rows, cell_counts = world.living_genomes()
    genomes = world.table[rows]
    mean = np.average(genomes, 0, cell_counts)
    variance = np.average(np.square(genomes - mean).sum(1), 0, cell_counts)
    return _GenomeSummary({genome.tobytes() for genome in genomes}, mean, float(variance))
