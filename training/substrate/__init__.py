"""A single run of the substrate, and its report. Nothing here imports torch."""
