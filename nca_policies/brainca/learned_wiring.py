"""Learned long-range wiring with a fixed number of incoming edges per cell."""

import torch
from torch import Tensor, nn

from nca_envs.checks import check_int

from .wiring import MAX_EDGES

_MAX_CELLS = 2048
# As large as a few optimizer steps, so that a consistent gradient soon rewires a cell.
_INITIAL_STD = 0.01


class LearnedWiring(nn.Module):
    """Each cell has an affinity for every other cell, and receives from the `edges` cells with the highest.

    Top-k selection has no gradient, so the affinities use a straight-through estimator: the gradient of receiving the
    softmax-weighted mean of all other cells' messages. Unused edges therefore get a gradient too.

    Args:
        cells: N. The affinities are the only weights of a tissue that depend on it.
        edges: the number of incoming edges per cell.
    """

    def __init__(self, cells: int, edges: int) -> None:
        super().__init__()
        check_int("the number of cells with long_range='learned'", cells, 2, _MAX_CELLS)
        self.edges = min(check_int("edges", edges, 1, MAX_EDGES), cells - 1)
        self.affinity = nn.Parameter(_INITIAL_STD * torch.randn(cells, cells))

    def select_sources(self) -> Tensor:
        """Return each cell's source cells, (N, edges), by descending affinity."""
        return self._mask_self_edges().detach().topk(self.edges).indices.int()

    def attach_gradient(self, received: Tensor, messages: Tensor) -> Tensor:
        """Return `received` (B, N, M) unchanged in value, with a gradient for the affinities from `messages`."""
        if not torch.is_grad_enabled():
            return received
        mean = self._mask_self_edges().softmax(1) @ messages.detach()
        return received + (mean - mean.detach())

    def _mask_self_edges(self) -> Tensor:
        affinity = self.affinity
        is_diagonal = torch.eye(len(affinity), device=affinity.device) > 0
        return affinity.masked_fill(is_diagonal, -torch.inf)
