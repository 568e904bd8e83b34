"""Measurements beyond `Substrate.diversity`."""

from .colours import cnwa, score_colours
from .comparison import compare
from .measures import PAPER_MEASURES, DiversityMeasure, HillNumber, hash_genomes, label_phenotypes, pack_weight_triples
from .recovery import wound_recovery
from .weights import FOUNDER_VARIANCE, founder_variance, predicted_sd, saturation, weight_histogram

__all__ = [
    "FOUNDER_VARIANCE",
    "PAPER_MEASURES",
    "DiversityMeasure",
    "HillNumber",
    "cnwa",
    "compare",
    "founder_variance",
    "hash_genomes",
    "label_phenotypes",
    "pack_weight_triples",
    "predicted_sd",
    "saturation",
    "score_colours",
    "weight_histogram",
    "wound_recovery",
]
