"""BraiNCA (arXiv 2604.01932): a tissue of graph-attention cells that acts by confidence-weighted regional vote."""
