"""Display labels for the substrate's result keys, which include the paper's abbreviations."""

import re

_FULL_NAMES = {
    "gep": "phenotype entropy",
    "gcvp": "phenotype spread",
    "clogv": "spread of local variety",
    "ghc": "genome hashes",
    "rwsp": "weight triples",
    "cnwa": "genome clusters",
    "ctfp": "cells by phenotype",
}
_ABBREVIATION = re.compile(rf"\b({'|'.join(_FULL_NAMES)})(?![a-z])", re.IGNORECASE)
# The paper writes this as √(6·ppp·ip·g).
PREDICTED_DRIFT = "√(6 · mutation rate ·\ninheritance rate · generations)"
EXTINCT_CAPTION = "extinct: no living cells"
LIVING_FRACTION = "living fraction"
_MEASURE_LABELS = {
    "alive": "living cells",
    "births": "mean lineage depth",
    "weight_rms": "root mean square of weights",
    "unit_sd": "pre-activation s.d., noise inputs",
    "preactivation_sd": "pre-activation s.d., actual inputs",
    "saturated": "saturated fraction of hidden units",
    # In the keys of `wound_recovery`, "alive" is a fraction of the region instead of a count.
    "hole alive": f"{LIVING_FRACTION} in the hole",
    "world alive": f"{LIVING_FRACTION} in the world",
    "hole gep": "gep in the hole",
    "world gep": "gep in the world",
}


def expand_abbreviations(text: str) -> str:
    """Return `text` with words for each abbreviation: "hole gep" becomes "hole phenotype entropy (GEP)"."""
    expanded = _ABBREVIATION.sub(lambda match: f"{_FULL_NAMES[match[0].lower()]} ({match[0].upper()})", text)
    return expanded.replace(")_", ") ")  # As in ctfp_0.6.


def get_metric_label(key: str) -> str:
    """Return the label under which tables and charts show the result key `key`."""
    return expand_abbreviations(_MEASURE_LABELS.get(key, key.replace("_", " ")))
