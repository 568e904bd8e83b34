"""The confidence-weighted regional vote."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import compute_regional_vote
from .tissue import Tissue

# A dead cell's fire logit is 0. It thus votes 0, with negligible weight relative to any living cell.
_DEAD_CELL_NOOP_LOGIT = 1e4


def compute_confidence(logits: Tensor) -> Tensor:
    """Return each cell's vote weight w = softmax(noop, fire)[fire], from `logits` (..., 2)."""
    return torch.sigmoid(logits[..., 1] - logits[..., 0])


def compute_vote(logits: Tensor, tissue: Tissue, alive: Tensor | None = None) -> Tensor:
    """Return each region's Σ w·fire ÷ Σ w, (B, R), from the cells' (noop, fire) `logits` (B, N, 2).

    Only cells that are True in `alive` (B, N) count. A region with no cells left votes 0.
    """
    if alive is not None:
        dead_logits = F.pad(logits.new_full((1,), _DEAD_CELL_NOOP_LOGIT), (0, 1))
        logits = torch.where(alive[..., None], logits, dead_logits)
    return compute_regional_vote(logits, tissue.voters, tissue.voting)


def find_empty_regions(tissue: Tissue, alive: Tensor | None = None) -> Tensor | None:
    """Return the mask of regions with no cells left, (R,) or (B, R), or None if the tissue is intact."""
    if alive is not None:
        return ~(tissue.voting & alive[:, tissue.voters]).any(-1)
    return ~tissue.voting.any(-1) if tissue.lesioned else None
