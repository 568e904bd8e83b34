"""Diversity measures in the paper's general form: a coarse-graining that labels cells, and a functional of the labels.

`Substrate.diversity` computes the measures of `PAPER_MEASURES` in one kernel call. These definitions are its reference.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from ...checks import check_float
from ...errors import ArgumentTypeError
from ...interfaces import IndexArray
from .. import diversity
from ..genome import Labels
from ..world import Substrate

# Returns a label for each cell, as (H, W), or a vector that is its label, as (H, W, K).
CoarseGraining = Callable[[Substrate], ArrayLike]
# Takes the classes (H, W) of `DiversityMeasure.classify_cells`, and the world.
Functional = Callable[[IndexArray, Substrate], float]


@dataclass(frozen=True)
class HillNumber:
    """The functional (Σ pᵢ^q)^(1/(1−q)) of the living cells' class frequencies p: the effective number of classes.

    It is 0 for an extinct world.

    Attributes:
        order: q, from 0 to infinity. 0 gives the number of classes, 1 the exponential of the Shannon entropy, 2 the
            inverse Simpson index, and infinity the reciprocal of the largest frequency.
    """

    order: float

    def __post_init__(self) -> None:
        check_float("order", self.order, 0, math.inf)

    def __call__(self, classes: IndexArray, world: Substrate) -> float:
        counts = np.unique_counts(classes[classes != 0]).counts
        if self.order == 0 or not len(counts):
            return len(counts)
        frequencies = counts / counts.sum()
        if self.order == 1:
            return math.exp(-frequencies @ np.log(frequencies))
        if self.order == math.inf:
            return float(1 / frequencies.max())
        # Dividing by the largest frequency avoids underflow at a high order. expm1 keeps the precision near order 1.
        exponent = self.order - 1
        log_sum = math.log1p(frequencies @ np.expm1(exponent * np.log(counts / counts.max())))
        return float(math.exp(-log_sum / exponent) / frequencies.max())


@dataclass(frozen=True)
class DiversityMeasure:
    """A measure of a world's diversity. Call it with a world, or pass it in the `measures` of a run or a sweep.

    Example:
        ```python
        effective_genome_count = DiversityMeasure(hash_genomes, HillNumber(2))
        effective_genome_count(world)
        ```

    Attributes:
        coarse_graining: a function `(world) -> labels`, which returns numbers of shape (H, W) or (H, W, K). Living
            cells with equal labels are in one class. The labels of dead cells are ignored.
        functional: a `HillNumber`, or a function `(classes, world) -> float` of the result of `classify_cells`.
    """

    coarse_graining: CoarseGraining
    functional: Functional

    def __post_init__(self) -> None:
        for name, example in {"coarse_graining": "hash_genomes", "functional": "HillNumber(1)"}.items():
            if not callable(function := getattr(self, name)):
                raise ArgumentTypeError(f"`{name}` must be callable, such as {example}, got {function!r}")

    def classify_cells(self, world: Substrate) -> IndexArray:
        """Return each cell's class (H, W): 0 if it is dead, and otherwise 1, 2, ... in the order of the labels."""
        labels = np.asarray(self.coarse_graining(world))
        if labels.shape[:2] != world.shape or labels.ndim > 3 or labels.dtype.kind not in "biuf":
            raise ValueError(
                f"`coarse_graining` must return numbers of shape {world.shape}, with an optional third axis, "
                f"got {labels.dtype} of shape {labels.shape}"
            )
        alive = world.alive
        living_labels = labels[alive]
        if np.isnan(living_labels).any():
            raise ValueError("`coarse_graining` must return a number for each living cell, got NaN")
        classes = np.zeros(world.shape, np.intp)
        classes[alive] = 1 + np.unique(living_labels, return_inverse=True, axis=0)[1]
        return classes

    def __call__(self, world: Substrate) -> float:
        return self.functional(self.classify_cells(world), world)


def label_phenotypes(world: Substrate) -> Labels:
    """The coarse-graining of GEP, GCVP and CLOGV: round(10 · alpha)."""
    return world.cells.labels.copy()


def hash_genomes(world: Substrate) -> NDArray[np.int64]:
    """The coarse-graining of GHC: a 24-bit hash of the whole genome."""
    return _compute_cell_signatures(world)[0]


def pack_weight_triples(world: Substrate) -> NDArray[np.int64]:
    """The coarse-graining of RWSP: the three weights at `world.loci`, rounded to one decimal, in one integer."""
    return _compute_cell_signatures(world)[1]


def _compute_cell_signatures(world: Substrate) -> list[NDArray[np.int64]]:
    rows, inverse = np.unique(world.cells.rows, return_inverse=True)
    loci = np.arange(world.layout.genes)[world.loci]  # The kernel has no bounds checks.
    return [values[inverse] for values in diversity.compute_signatures(world.table, rows.astype(np.intp), loci)]


def _compute_phenotype_entropy(classes: IndexArray, world: Substrate) -> float:
    return diversity.compute_entropy(np.bincount(classes.ravel()), world.lowest_label)


def _compute_spread(classes: IndexArray, world: Substrate) -> float:
    return math.sqrt(np.mean(classes != np.quantile(classes, 0.5, method="lower")))


def _compute_local_spread(classes: IndexArray, world: Substrate) -> float:
    counts = np.bincount(classes.ravel())[classes]
    windows = sliding_window_view(np.pad(counts, 1, "wrap"), (3, 3))
    return float(windows.std((2, 3)).std() / max(int(np.ptp(counts)), 1))


PAPER_MEASURES = {
    "gep": DiversityMeasure(label_phenotypes, _compute_phenotype_entropy),
    "gcvp": DiversityMeasure(label_phenotypes, _compute_spread),
    "clogv": DiversityMeasure(label_phenotypes, _compute_local_spread),
    "ghc": DiversityMeasure(hash_genomes, HillNumber(0)),
    "rwsp": DiversityMeasure(pack_weight_triples, HillNumber(0)),
}
