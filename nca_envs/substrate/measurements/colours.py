"""Genome clusters, and the agreement of each cell coloring with the genealogy."""

import warnings

import numpy as np

from ...checks import check_int
from .. import diversity
from ..clades import require_genealogy
from ..genome import Int32Array
from ..world import Substrate
from .measures import hash_genomes, pack_weight_triples

_CLUSTER_SAMPLE = 10_000


def cnwa(world: Substrate, clusters: int = 8, *, seed: int = 0) -> Int32Array:
    """Return the genome clusters (the paper's CNWA) as (H, W): each living cell's cluster, and −1 elsewhere.

    Args:
        world: the world whose genomes are clustered by k-means.
        clusters: the maximum number of clusters.
        seed: seeds the k-means initialization and the sample of cells that it is fitted to.
    """
    from scipy.cluster.vq import kmeans2, vq

    rows, counts = world.living_genomes()
    rng = np.random.default_rng(seed)
    cluster_by_row = np.full(len(world.table), -1, np.int32)
    if len(rows):
        sample = rng.choice(np.repeat(rows, counts), min(int(counts.sum()), _CLUSTER_SAMPLE), replace=False)
        k = min(check_int("clusters", clusters, 1, 1000), len(np.unique(sample)))
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # An empty cluster is harmless.
            centers, _ = kmeans2(world.table[sample].astype(float), k, minit="++", rng=rng)
        cluster_by_row[rows] = vq(world.table[rows].astype(float), centers)[0]
    return np.where(world.alive, cluster_by_row[world.cells.rows], np.int32(-1))


def _count_matching_pairs(*columns: np.ndarray) -> int:
    counts = np.unique(np.stack(columns, 1), axis=0, return_counts=True)[1]
    return int((counts * (counts - 1) // 2).sum())


def score_colours(world: Substrate) -> dict[str, dict[str, float | None]]:
    """Return how well three colorings of the living cells agree with the genealogy.

    The colorings are by genome hash ("GHC"), weight triple ("RWSP") and genome cluster ("CNWA"). `classes` is the
    number of colors. `same_genotype` and `same_founder` are the probabilities that two cells of one color have the same
    genotype or founder, or None if no two cells have the same color.
    """
    tree = require_genealogy(world)
    alive = world.alive
    truth = {name: tree[name][tree.cells[alive]] for name in ("genotype", "founder")}
    colors = {
        "true genotypes": truth["genotype"],
        "true founders": truth["founder"],
        "GHC": hash_genomes(world)[alive],
        "RWSP": pack_weight_triples(world)[alive],
        "CNWA": cnwa(world)[alive].astype(np.int64),
    }
    scores: dict[str, dict[str, float | None]] = {}
    for name, color in colors.items():
        pairs = _count_matching_pairs(color)
        scores[name] = {"classes": diversity.count_distinct(color)}
        for column, reference in truth.items():
            scores[name][f"same_{column}"] = _count_matching_pairs(color, reference) / pairs if pairs else None
    return scores
